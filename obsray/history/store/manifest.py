"""What is stored, as of one commit.

Format 2, in a cluster's history folder:

    manifest.json                   `Manifest`; replaced in one step, which is the commit
    open/<table>-<n>.arrows         the newest rows: an Arrow IPC stream, valid up to `Segment.bytes`
    <table>/<first cursor>.parquet  older rows; never changed
    index/<first cursor>.ids        the first 8 bytes of each entity id in that file of events
    unreadable/                     bytes of damaged records
    store.lock                      held by the one process that may write

Invariants:

- Rows, the sequence numbers and the metrics' totals change together, in one manifest. Files that it does not
  name, and bytes past the length that it gives, mean nothing.
- Each table's cursors count from 1 without holes. Those up to `Table.expired` are gone, except for
  events of entities that outlived them, which are in the segment marked `kept`. A segment that is `rolled_up`
  has fewer rows than cursors.

Format 1 is the same without the tables `stacks`, `samples`, `usage` and `metrics`. It is read with those empty.
"""

import msgspec

from obsray.history.model import HistoryError
from obsray.history.store.files import Readable
from obsray.history.store.sequences import Sequences

FORMAT = 2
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


class Table(msgspec.Struct, frozen=True):
    segments: tuple[Segment, ...] = ()
    last: int = 0
    expired: int = 0

    @property
    def bytes(self) -> int:
        return sum(segment.bytes for segment in self.segments)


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

    def files(self) -> set[str]:
        segments = [segment for table in self.tables.values() for segment in table.segments]
        return {name for segment in segments for name in (segment.file, segment.index) if name}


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
        raise HistoryError(
            f"{NAME} in {files} is damaged ({error}). The Parquet files beside it can still be opened."
        ) from None
