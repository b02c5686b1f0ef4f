"""The task attempts that have not ended. No I/O.

Most attempts begin and end within one batch, and are never looked at one by one. The rest cost a key
and a slot in a dictionary each, since attempts that are alike share their entry.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.history.merge import TASK_ENDINGS, TASK_PROGRESS
from obsray.telemetry.records import Writer

COLUMNS = (
    "cursor", "name", "entity_id", "attempt", "state", "writer", "source", "node_id", "job_id", "inferred",
)  # fmt: skip
_RECENT = 30_000
_ENDINGS, _PROGRESS = pa.array(TASK_ENDINGS), pa.array(TASK_PROGRESS)


class Entry(NamedTuple):
    since: int
    """A cursor at or before its first event."""
    state: str
    keeper: str
    """Its owner; or, if nothing from that has arrived, its worker."""
    owned: bool


def attempt_keys(rows: pa.Table) -> pa.ChunkedArray:
    """The task's id for a first attempt, `<id>:<attempt>` for a later one."""
    ids, attempts = rows["entity_id"], rows["attempt"]
    if not pc.max(attempts).as_py():
        return ids
    numbered = pc.binary_join_element_wise(ids, attempts.cast(pa.string()), ":")
    return pc.if_else(pc.greater(attempts, 0).fill_null(False), numbered, ids)


def key_for(task_id: str, attempt: int | None) -> str:
    return f"{task_id}:{attempt}" if attempt else task_id


def task_of(key: str) -> str:
    return key.partition(":")[0]


class OpenTasks:
    """Follows which task attempts are open, and who keeps each, from batches of events."""

    def __init__(self) -> None:
        self.keepers: dict[str, Writer] = {}
        """Whoever keeps an open attempt."""
        self.inferred: set[str] = set()
        """Attempts whose ending was inferred, and may yet be observed."""
        self._open: dict[str, Entry] = {}
        self._counts: Counter[Entry] = Counter()
        # A worker's `task.running` can be read after the owner's ending.
        self._ended: set[str] = set()
        self._ended_before: set[str] = set()

    def __len__(self) -> int:
        return len(self._open)

    def open_from(self) -> int | None:
        return min((entry.since for entry in self._counts), default=None)

    def by_state(self) -> Counter[str]:
        states: Counter[str] = Counter()
        for entry, count in self._counts.items():
            states[entry.state] += count
        return states

    def keys(self, keepers: Collection[str] | None = None) -> list[str]:
        return [key for key, entry in self._open.items() if keepers is None or entry.keeper in keepers]

    def is_owned(self, key: str) -> bool:
        """Whether an event of the attempt's owner has been seen, and not only its worker's."""
        return self._open[key].owned

    def ownerless(self, before: int) -> list[str]:
        if all(entry.owned or entry.since >= before for entry in self._counts):
            return []
        return [key for key, entry in self._open.items() if not entry.owned and entry.since < before]

    def discard(self, keys: Iterable[str]) -> None:
        self._counts.subtract(Counter(filter(None, [self._open.pop(key, None) for key in keys])))
        self._tidy()

    def observe(self, events: pa.Table) -> pa.ChunkedArray | None:
        """Take in a batch. Returns which rows, if any, are observed endings that follow inferred ones."""
        keys = attempt_keys(events)
        ends = pc.and_(pc.is_in(events["name"], _ENDINGS), pc.is_valid(keys))
        ending_keys = keys.filter(ends).combine_chunks()
        ended: list[str] = ending_keys.to_pylist()
        corrected = self._note_inferences(events, keys, ends, ended)
        if self._open:
            self.discard(self._open.keys() & ended)
        if len(self._ended) > _RECENT:
            self._ended_before, self._ended = self._ended, set()
        self._ended.update(ended)
        progress = pc.and_(pc.is_in(events["name"], _PROGRESS), pc.is_valid(keys))
        unfinished = pc.and_not(progress, pc.is_in(keys, ending_keys))
        if pc.any(unfinished).as_py():
            self._advance(events.select(COLUMNS).filter(unfinished), keys.filter(unfinished).to_pylist())
        return corrected

    def _note_inferences(
        self, events: pa.Table, keys: pa.ChunkedArray, ends: pa.ChunkedArray, ended: list[str]
    ) -> pa.ChunkedArray | None:
        if pc.any(events["inferred"]).as_py():
            self.inferred.update(keys.filter(pc.and_(ends, events["inferred"])).to_pylist())
        if self.inferred.isdisjoint(ended):
            return None
        observed = pc.and_not(ends, events["inferred"])
        late = self.inferred.intersection(keys.filter(observed).to_pylist())
        self.inferred -= late
        return pc.and_(observed, pc.is_in(keys, pa.array(list(late), pa.string())))

    def _advance(self, rows: pa.Table, keys: list[str]) -> None:
        since = pc.min(rows["cursor"]).as_py()
        writers = rows["writer"].dictionary_encode().combine_chunks()
        ids: list[str] = writers.dictionary.to_pylist()
        self._meet(rows, ids)
        fresh = [(Entry(since, "RUNNING", w, False), Entry(since, "PENDING", w, True)) for w in ids]
        pending = pc.equal(rows["state"], "PENDING").to_pylist()
        current, ended, ended_before = self._open, self._ended, self._ended_before
        joined: dict[tuple[Entry, Entry], Entry] = {}
        added, removed = [], []
        for key, writer, by_owner in zip(keys, writers.indices.to_pylist(), pending, strict=True):
            new = fresh[writer][by_owner]
            if (old := current.get(key)) is not None:
                removed.append(old)
                new = joined.get((old, new)) or joined.setdefault((old, new), _join(old, new))
            elif key in ended or key in ended_before or key in self.inferred:
                continue
            current[key] = new
            added.append(new)
        self._counts.update(added)
        self._counts.subtract(Counter(removed))
        self._tidy()

    def _meet(self, rows: pa.Table, ids: list[str]) -> None:
        for writer_id in ids:
            if writer_id not in self.keepers:
                row = rows.slice(pc.index(rows["writer"], writer_id).as_py(), 1).to_pylist()[0]
                self.keepers[writer_id] = Writer(
                    writer_id, row["source"], row["node_id"] or "", 0, row["job_id"]
                )

    def _tidy(self) -> None:
        self._counts = +self._counts
        keeping = {entry.keeper for entry in self._counts}
        self.keepers = {key: writer for key, writer in self.keepers.items() if key in keeping}
        if not self._open:
            self._open = {}  # A dictionary never shrinks.


def _join(old: Entry, new: Entry) -> Entry:
    state = "RUNNING" if "RUNNING" in (old.state, new.state) else "PENDING"
    keeper = old if old.owned else new
    return Entry(old.since, state, keeper.keeper, keeper.owned)
