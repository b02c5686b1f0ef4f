"""What is stored, as of one commit.

Format 3, in a cluster's history folder:

    manifest.json                   `Manifest`; replaced in one step, which is the commit
    open/<table>-<n>.arrows         the newest rows: an Arrow IPC stream, valid up to `Segment.bytes`
    <table>/<first cursor>.parquet  older rows; never changed
    index/<first cursor>.ids        the first 8 bytes of each entity id in that file of events
    damaged/<epoch>/                files that a new head found torn
    fetched/                        the archive's files, while a new head downloads them
    unreadable/                     bytes of damaged records
    store.lock                      held by the one process that may write

Invariants:

- Rows, the sequence numbers and the metrics' totals change together, in one manifest. Files that it does not
  name, and bytes past the length that it gives, mean nothing.
- Each table's cursors count from 1, and skip only `Table.holes`, which lie between segments. Those up to
  `Table.expired` are gone, except for events of entities that outlived them, which are in the segment marked `kept`.
  A segment that is `rolled_up` has fewer rows than cursors.
- Files that a head after the first makes have its epoch in their names.

Format 2 is the same with one head and no holes. Format 1 is also without the tables `stacks`, `samples`, `usage` and
`metrics`. It is read with those empty.
"""

import msgspec

from obsray.history.model import HistoryError
from obsray.history.store.files import Readable
from obsray.history.store.sequences import Sequences

FORMAT = 3
NAME = "manifest.json"
TABLES = ("events", "logs", "spans", "stacks", "samples", "usage", "metrics")


class Segment(msgspec.Struct, frozen=True, omit_defaults=True):
    file: str
    first: int
    last: int
    rows: int
    bytes: int
    earliest: int
    latest: int
    stored: int
    """When its last row was stored; for an open segment, its first."""
    names: dict[str, int] = {}
    """How many events of each name."""
    groups: tuple[str, ...] = ()
    """The event name that fills each leading row group. One more row group holds the other rows."""
    index: str | None = None
    kept: bool = False
    rolled_up: bool = False

    @property
    def is_open(self) -> bool:
        return self.file.endswith(".arrows")

    @property
    def files(self) -> set[str]:
        return {self.file, self.index} if self.index else {self.file}


class Table(msgspec.Struct, frozen=True):
    segments: tuple[Segment, ...] = ()
    last: int = 0
    expired: int = 0
    holes: tuple[tuple[int, int], ...] = ()
    """In order. No row has a cursor after the first number of a pair and up to the second."""

    @property
    def bytes(self) -> int:
        return sum(segment.bytes for segment in self.segments)

    def rows_between(self, after: int, last: int) -> int:
        """How many rows were ever stored with a cursor after `after` and up to `last`."""
        skipped = sum(max(min(end, last) - max(start, after), 0) for start, end in self.holes)
        return max(last - after, 0) - skipped

    def past_holes(self, cursor: int) -> int:
        """The last cursor before the row that follows `cursor`."""
        for start, end in self.holes:
            cursor = end if start <= cursor < end else cursor
        return cursor

    def skipping_to(self, cursor: int) -> "Table":
        if cursor <= self.last:
            return self
        return Table(self.segments, cursor, self.expired, (*self.holes, (self.last, cursor)))


class Loss(msgspec.Struct, frozen=True):
    """What a reader inferred when it found the head dead. It is withdrawn if another head carries on."""

    open_from: int | None
    """As it was before."""
    files: frozenset[str] = frozenset()
    """The segments of events that hold the inferred endings, and nothing else."""
    writers: frozenset[str] = frozenset()
    """Those that were marked as unreachable."""


class Manifest(msgspec.Struct):
    format: int = FORMAT
    generation: int = 0
    tables: dict[str, Table] = msgspec.field(default_factory=lambda: dict.fromkeys(TABLES, Table()))
    sequences: Sequences = msgspec.field(default_factory=Sequences, name="ledger")
    open_from: int | None = None
    """No event of an unfinished task is before this cursor. `None` if every task has ended."""
    ended: str | None = None
    """SHUTDOWN or CLUSTER_LOST, once the cluster has ended."""
    infers: bool = True
    """False for another system's history, whose silence means nothing."""
    states: dict[str, msgspec.Raw] = msgspec.field(default_factory=dict, name="components")
    """What the aggregator computes from the records and needs after a restart, such as the metrics."""
    heads: dict[int, int] = {}
    """For the epoch of each head whose records are here, the generation of the last of its commits that is."""
    began: int = 0
    """The generation at which this head took the history on. What was stored before may have been lost since."""
    adopted: int = 0
    """The last generation at which the history was replaced by the archive's."""
    loss: Loss | None = None
    withdrawn: int = 0
    """The events of the `Loss` that this head withdrew when it took the history on."""

    @property
    def epoch(self) -> int:
        return max(self.heads, default=1)

    def missing_heads(self) -> list[int]:
        return [epoch for epoch in range(1, self.epoch) if epoch not in self.heads]

    def includes(self, other: "Manifest") -> bool:
        """Whether every commit that a head made to the other history was made to this one."""
        return all(self.heads.get(epoch, 0) >= generation for epoch, generation in other.heads.items())

    def files(self) -> set[str]:
        segments = [segment for table in self.tables.values() for segment in table.segments]
        return {name for segment in segments for name in segment.files}


class Damaged(HistoryError):
    """The manifest cannot be decoded."""


class _Version(msgspec.Struct):
    format: int


def load(files: Readable) -> Manifest:
    try:
        data = files.read(NAME)
    except FileNotFoundError:
        return Manifest()
    try:
        if (found := msgspec.json.decode(data, type=_Version).format) not in range(1, FORMAT + 1):
            raise HistoryError(
                f"the history in {files} has format {found}, and this obsray reads formats up to {FORMAT}. "
                "Read it with the version that wrote it."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
        return msgspec.structs.replace(manifest, format=FORMAT, tables=Manifest().tables | manifest.tables)
    except msgspec.DecodeError as error:
        raise Damaged(
            f"{NAME} in {files} is damaged ({error}). The Parquet files beside it can still be opened."
        ) from None
