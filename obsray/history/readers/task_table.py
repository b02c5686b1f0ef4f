"""SQL's table `tasks`, made one segment of events at a time, so that a million tasks need little memory.

A task's events are nearly always in one segment. Those that are not are carried on to the next segment that has the
same task, which the segments' indexes tell. Only the columns that the statement uses are read, carried and merged.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from obsray.base import system
from obsray.history import merge
from obsray.history.model import HistoryError
from obsray.history.store import parquet, schema
from obsray.history.store.manifest import Segment
from obsray.history.store.selection import Selection
from obsray.history.store.snapshot import Snapshot

# `merge.merge` for tasks, so that a million of them need not pass through Python. A test holds the two equal.
_TASKS = """
    with placed as (
        select *, name in ({endings}) as ends,
            ((ends and not inferred)::bigint << 60) + ((case name {stages} end)::bigint << 48) + seq as place
        from events
        where entity_id is not null and state is not null
    ), grouped as (
        select entity_id, coalesce(attempt, 0) as attempt, arg_max(label, place) as label,
            arg_max(state, place) as state, arg_max_null(reason, place) as reason,
            arg_max_null(message, place) as message, arg_max(inferred, place) as inferred,
            arg_max(job_id, place) as job_id,
            arg_max(node_id, place) filter (worker_id is not null) as node_id,
            arg_max(worker_id, place) as worker_id, arg_max(trace_id, place) as trace_id,
            arg_max(span_id, place) as span_id, arg_min(time, place) as started,
            arg_max(time, place) filter (ends) as ended,
            list(struct_pack(place, ends, state, time, reason)) as steps,
            list(struct_pack(place, attributes)) filter (attributes is not null) as texts
        from placed group by entity_id, coalesce(attempt, 0)
    ), ordered as (
        select *, list_filter(list_sort(steps), lambda s, i: not s.ends or i = len(steps)) as life,
            list_transform(list_sort(texts), lambda t: t.attributes::json) as objects
        from grouped
    )
    select 'task' as entity, * exclude (steps, texts, life, objects),
        list_transform(
            list_filter(life, lambda s, i: i = 1 or (s.state, s.reason) is distinct from
                (life[i - 1].state, life[i - 1].reason)),
            lambda s: struct_pack(state := s.state, "time" := s.time, reason := s.reason)
        ) as transitions,
        coalesce(list_reduce(objects, lambda a, b: json_merge_patch(a, b))::varchar, '{{}}') as attributes
    from ordered
"""
_SECONDS = "(epoch_us(ended) - epoch_us(started)) / 1e6 as seconds"
_FIGURE_TYPES = {"run_seconds": "double", "cpu_seconds": "double", "peak_memory_bytes": "bigint"}
_FIGURES = ", ".join(
    f"try_cast(attributes ->> '{key}' as {kind}) as {key}" for key, kind in _FIGURE_TYPES.items()
)
_COSTLY = frozenset({"transitions", "attributes", *_FIGURE_TYPES})
_ALWAYS_READ = ("entity_id", "attempt", "name", "state", "seq", "inferred")
_MADE_FROM = {
    **dict.fromkeys(("started", "ended", "seconds"), ("time",)),
    **dict.fromkeys(_FIGURE_TYPES, ("attributes",)),
    "node_id": ("node_id", "worker_id"),
    "transitions": ("time", "reason"),
    "entity": (),
}
"""The columns of events that a column of tasks needs. Any other needs the one of its own name."""
_EVENTS = schema.dated(schema.SCHEMAS["events"])
_FORMS = {"time": "time::timestamptz", "attributes": "coalesce(attributes, '{}')"}
_ABSENT = {"time": "null::timestamptz"}
_FRUGAL = {
    "threads": 1,
    "allocator_flush_threshold": "1MB",
    "allocator_bulk_deallocation_flush_threshold": "1MB",
}
_EVENTS_AT_ONCE = 48_000


def _tasks_query() -> str:
    names = (*merge.TASK_PROGRESS, *merge.TASK_ENDINGS)
    return _TASKS.format(
        stages=" ".join(f"when '{name}' then {merge.ranks()[name]}" for name in names),
        endings=", ".join(f"'{name}'" for name in merge.TASK_ENDINGS),
    )


def _merged(
    connection: duckdb.DuckDBPyConnection, events: pa.Table, columns: Sequence[str] | None
) -> pa.Table:
    connection.register("part", events)
    forms = ", ".join(
        f"{_FORMS.get(name, name) if name in events.column_names else _ABSENT.get(name, 'null::varchar')} as {name}"
        for name in _EVENTS.names
    )
    wanted = "*" if columns is None else ", ".join(f'"{name}"' for name in columns)
    try:
        return connection.sql(
            f"with events as (select {forms} from part) "
            f"select {wanted} from (select *, {_SECONDS}, {_FIGURES} from ({_tasks_query()}))"
        ).to_arrow_table()
    finally:
        connection.unregister("part")


def _onward(snapshot: Snapshot, segments: Sequence[Segment], selection: Selection) -> pa.Table:
    """Each key that is in a segment and in a later one, with the places of that segment and of the next."""
    indexes = [
        parquet.keys_in(_index_of(snapshot, segment, selection)) for segment in segments if len(segments) > 1
    ]
    keys = pa.concat_arrays([pa.array([], pa.uint64()), *indexes])
    places = pa.concat_arrays(
        [pa.array([], pa.int32())]
        + [pa.repeat(pa.scalar(place, pa.int32()), len(index)) for place, index in enumerate(indexes)]
    )
    del indexes
    order = pc.sort_indices(keys)  # It is stable, so one key's places stay in order.
    keys, places = keys.take(order), places.take(order)
    pairs = pa.table({"key": keys[1:], "here": places[:-1], "next": places[1:]})
    return pairs.filter(pc.equal(keys[1:], keys[:-1]))


def _index_of(snapshot: Snapshot, segment: Segment, selection: Selection) -> bytes:
    if segment.index is None:
        return parquet.index_of(snapshot.read("events", segment, selection, ["entity_id"]))
    try:
        return snapshot.files.read(segment.index)
    except FileNotFoundError:
        raise HistoryError(
            f"{segment.index} has expired while it was being read, or was deleted. Try again."
        ) from None


def _spread(keys: pa.ChunkedArray, parts: int) -> pa.ChunkedArray:
    """A number below `parts` for each key. Keys are text, so all of their bytes are first mixed into the top two."""
    mixed = pc.multiply(keys, pa.scalar(0x9E3779B97F4A7C15, pa.uint64()))
    top = pc.shift_right(mixed, pa.scalar(48, pa.uint64())).cast(pa.int64())
    return pc.shift_right(pc.multiply(top, parts), 16).cast(pa.int32())


def _whole_tasks(snapshot: Snapshot, columns: Sequence[str]) -> Iterator[pa.Table]:
    """The events of tasks, in parts. All those of one task are in one part."""
    selection = Selection([name for name in snapshot.names if name.startswith("task.")])
    segments = [segment for segment in snapshot.segments("events") if selection.may_match(segment)]
    onward = _onward(snapshot, segments, selection)
    system.give_back_freed_memory()
    carried: defaultdict[int, list[pa.Table]] = defaultdict(list)
    for place, segment in enumerate(segments):
        own = snapshot.read("events", segment, selection, columns)
        rows = pa.concat_tables([own.cast(schema.dated(own.schema)), *carried.pop(place, ())])
        del own
        batches = rows.to_batches(_EVENTS_AT_ONCE // 4)
        keys = pa.chunked_array([parquet.keys_of(batch["entity_id"]) for batch in batches], pa.uint64())
        leaving = onward.filter(pc.equal(onward["here"], place))
        goes_to = leaving["next"].take(pc.index_in(keys, leaving["key"].combine_chunks()))
        for later in pc.unique(leaving["next"]).to_pylist():
            carried[later].append(rows.filter(pc.equal(goes_to, later)))
        parts = 1 + goes_to.null_count // _EVENTS_AT_ONCE
        part_of = pc.if_else(pc.is_null(goes_to), _spread(keys, parts), None)
        del batches, keys, goes_to
        system.give_back_freed_memory()
        for part in range(parts):
            yield rows.filter(pc.equal(part_of, part))
        del rows, part_of
        system.give_back_freed_memory()


class _Scan:
    """One reading of the table, with what DuckDB uses of an Arrow scanner."""

    def __init__(self, columns: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self.to_reader = lambda: pa.RecordBatchReader.from_batches(columns, batches)


class TaskTable(ds.Dataset):  # type: ignore[misc]
    """DuckDB tells a dataset's `scanner` which columns and rows it wants. Any of its threads may read the rows."""

    def __init__(self, snapshot: Snapshot, config: Mapping[str, Any], failures: list[Exception]) -> None:
        """If a scan fails, the error is added to `failures`, since DuckDB passes on only its text."""
        self._failures = failures
        self._snapshot, self._config = snapshot, {**config, **_FRUGAL}
        with self._connect() as connection:
            self._schema = _merged(connection, _EVENTS.empty_table(), None).schema

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def count_rows(self) -> int:
        """Only for DuckDB's choice of a plan, so it need not be exact."""
        return self._snapshot.names.get("task.submitted", 0)

    def scanner(self, columns: Sequence[str] | None = None, filter: pc.Expression | None = None) -> _Scan:
        columns = list(columns or self._schema.names)
        wanted = pa.schema([self._schema.field(name) for name in columns])
        return _Scan(wanted, self._batches(columns, filter))

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(":memory:", config=self._config)
        return connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")

    def _batches(self, columns: list[str], condition: pc.Expression | None) -> Iterator[pa.RecordBatch]:
        words = re.findall(r"\w+", "" if condition is None else str(condition))
        deciding = [name for name in self._schema.names if name in words]
        needed = list(dict.fromkeys([*columns, *deciding]))

        def tasks_of(events: pa.Table) -> list[pa.RecordBatch]:
            if deciding == ["entity_id"]:
                events = events.filter(condition)
            elif deciding and _COSTLY.isdisjoint(deciding) and not _COSTLY.isdisjoint(columns):
                chosen = _merged(connection, events, list(dict.fromkeys(["entity_id", *deciding]))).filter(
                    condition
                )
                events = events.filter(pc.is_in(events["entity_id"], chosen["entity_id"].combine_chunks()))
            if not len(events):
                return []
            rows = _merged(connection, events, needed)
            found: list[pa.RecordBatch] = (
                (rows.filter(condition) if words else rows).select(columns).to_batches()
            )
            return found

        try:
            with self._connect() as connection:
                yield from itertools.chain.from_iterable(
                    map(tasks_of, _whole_tasks(self._snapshot, _sources(needed)))
                )
        except (HistoryError, duckdb.Error) as error:
            self._failures.append(error)
            raise


def _sources(columns: Collection[str]) -> list[str]:
    return list(
        dict.fromkeys([*_ALWAYS_READ, *(each for name in columns for each in _MADE_FROM.get(name, (name,)))])
    )
