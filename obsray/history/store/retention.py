"""Keeping one cluster's store within its size and age limits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from obsray.history.store import parquet, rollup
from obsray.history.store.manifest import TABLES, Manifest, Segment, Table
from obsray.history.store.selection import strings
from obsray.history.store.writer import SEGMENT_BYTES, Store
from obsray.telemetry.catalogue import history
from obsray.telemetry.profiling.samples import REPEAT_STACKS_AFTER

_SMALLEST_SEGMENT = 64 << 10
_SMALL_SEGMENT = 4 << 20
_KEPT_ROWS = 100_000
_KEPT_ROW_BYTES = 400
"""A share of the limit for each kept row. One takes about a tenth of this."""


@dataclass(frozen=True)
class Limits:
    history_bytes: int
    log_bytes: int
    age: int
    """In nanoseconds."""

    @classmethod
    def from_settings(cls) -> "Limits":
        return cls(history.HISTORY_SIZE.get(), history.LOG_SIZE.get(), int(history.HISTORY_AGE.get() * 1e9))

    def segment_bytes(self) -> dict[str, int]:
        """Open segments cannot expire, so they stay small beside the limit."""
        limits = dict.fromkeys(TABLES, self.history_bytes // 16)
        limits |= {"events": self.history_bytes, "spans": self.history_bytes, "logs": self.log_bytes}
        sizes = {
            name: min(max(limit // 4, _SMALLEST_SEGMENT), SEGMENT_BYTES) for name, limit in limits.items()
        }
        return sizes | {name: min(sizes[name], _SMALL_SEGMENT) for name in ("stacks", *rollup.TABLES)}


@dataclass(frozen=True)
class Expiry:
    table: str
    first: int
    last: int
    limit: str
    """The setting that was reached."""


def has_stale_open_segment(manifest: Manifest, limits: Limits, now: int) -> bool:
    """Whether a quiet cluster's open segment should be finished, so that it can expire in its time."""
    newest = [segment for table in manifest.tables.values() for segment in table.segments[-1:]]
    return any(segment.is_open and segment.stored < now - limits.age // 4 for segment in newest)


def choose(manifest: Manifest, limits: Limits, now: int) -> list[Expiry]:
    """What must go, oldest first, for the rest to be within the limits."""
    chosen: dict[str, Expiry] = {}
    for names, room, setting in (
        ([name for name in TABLES if name != "logs"], limits.history_bytes, history.HISTORY_SIZE),
        (("logs",), limits.log_bytes, history.LOG_SIZE),
    ):
        excess = sum(manifest.tables[name].bytes for name in names) - room
        segments = [(name, s) for name in names for s in manifest.tables[name].segments]
        for name, segment in sorted(segments, key=lambda pair: _last_needed(*pair)):
            if segment.is_open or segment.kept:
                continue
            if excess <= 0 and _last_needed(name, segment) >= now - limits.age:
                break
            reached = setting if excess > 0 else history.HISTORY_AGE
            last = max(segment.last, chosen[name].last if name in chosen else 0)
            chosen[name] = Expiry(name, manifest.tables[name].expired + 1, last, reached.variable)
            excess -= segment.bytes
    return list(chosen.values())


def _last_needed(table: str, segment: Segment) -> int:
    """Samples go on naming a stack for a while after it was written."""
    return segment.stored + 2 * REPEAT_STACKS_AFTER * (table == "stacks")


def expire(store: Store, expiry: Expiry, limits: Limits, open_ids: Callable[[], Iterable[str]]) -> None:
    """Stage the removal. Events of entities that are open, or have later events, are kept."""
    table = store.next.tables[expiry.table]
    going = [segment for segment in table.segments if segment.last <= expiry.last]
    staying = table.segments[len(going) :]
    if expiry.table == "events":
        most = min(_KEPT_ROWS, limits.history_bytes // _KEPT_ROW_BYTES)
        rows = _still_needed(store, going, staying, strings(list(open_ids())), most)
        if len(rows):
            kept = store.write_parquet("events", rows, f"{0:012d}-kept-{expiry.last}")
            staying = (replace(kept, kept=True), *staying)
    store.next.tables[expiry.table] = Table(staying, table.last, expiry.last, table.holes)


def _still_needed(
    store: Store, going: list[Segment], staying: tuple[Segment, ...], open_ids: pa.Array, most: int
) -> pa.Table:
    snapshot, parts = store.snapshot, []
    for segment in going:
        rows = snapshot.read("events", segment)
        rows = rows.filter(pc.is_valid(rows["state"]))
        keys = parquet.keys_of(rows["entity_id"])
        distinct, needed = pc.unique(keys), [parquet.keys_of(open_ids)]
        for later in staying:
            if later.index:
                found = parquet.keys_in(snapshot.files.read(later.index))
            else:
                found = parquet.keys_of(snapshot.read("events", later, columns=["entity_id"])["entity_id"])
            needed.append(found.filter(pc.is_in(found, distinct)))
        parts.append(rows.filter(pc.is_in(keys, pa.concat_arrays(needed))))
        parts = [_most_useful(pa.concat_tables(parts), most)]
    return parts[0]


def _most_useful(rows: pa.Table, most: int) -> pa.Table:
    """Nodes, jobs and actors before tasks, and of each the oldest."""
    if len(rows) <= most:
        return rows
    order = pa.table({"task": pc.equal(rows["entity"], "task"), "cursor": rows["cursor"]})
    return rows.take(pc.sort_indices(order, [("task", "ascending"), ("cursor", "ascending")])[:most])
