"""Thinning out old rows of `usage` and `metrics`, to one a minute for each process or series."""

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from obsray.history.store.manifest import Manifest, Segment
from obsray.history.store.schema import SCHEMAS
from obsray.history.store.snapshot import in_cursor_order
from obsray.history.store.writer import Store

AFTER = 3600 * 10**9
_MINUTE = 60 * 10**9

_KEYS = {
    "usage": "writer node_id pid role job_id worker_id actor_id label cpus_reserved gpus_reserved",
    "metrics": "writer name labels le",
}
_COMBINED = {
    "usage": {
        "sum": "seconds cpu_seconds runnable_seconds throttled_seconds read_bytes write_bytes calls",
        "max": "memory_bytes child_memory_bytes shared_bytes gpu_memory_bytes threads children running",
        "mean": "gpu_utilization",
    },
    "metrics": {"sum": "amount count"},
}
"""Any other column keeps its last value."""
TABLES = tuple(_KEYS)


def due(manifest: Manifest, now: int) -> tuple[str, Segment] | None:
    old = (
        (table, segment)
        for table in TABLES
        for segment in manifest.tables[table].segments
        if not (segment.is_open or segment.rolled_up) and segment.latest < now - AFTER
    )
    return next(old, None)


def roll_up(store: Store, table: str, segment: Segment) -> None:
    """Stage the change. The segment keeps its range of cursors, so the audit's counts stay as they were."""
    rows = by_minute(table, in_cursor_order(store.snapshot.read(table, segment)))
    written = store.write_parquet(table, rows, f"{segment.first:012d}-by-minute")
    written = replace(written, first=segment.first, last=segment.last, stored=segment.stored, rolled_up=True)
    before = store.next.tables[table]
    segments = tuple(written if each == segment else each for each in before.segments)
    store.next.tables[table] = replace(before, segments=segments)


def by_minute(table: str, rows: pa.Table) -> pa.Table:
    keys, names = _KEYS[table].split(), SCHEMAS[table].names
    how = {name: function for function, columns in _COMBINED[table].items() for name in columns.split()}
    last = pc.ScalarAggregateOptions(skip_nulls=False)
    wanted = [
        (name, how[name]) if name in how else (name, "last", last) for name in names if name not in keys
    ]
    rows = rows.append_column("minute", pc.divide(rows["time"], _MINUTE))
    grouped = rows.group_by([*keys, "minute"], use_threads=False).aggregate(wanted)
    columns = [grouped[name if name in keys else f"{name}_{how.get(name, 'last')}"] for name in names]
    return in_cursor_order(pa.table(columns, names).cast(SCHEMAS[table]))
