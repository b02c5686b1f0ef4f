"""Every task attempt as one row with its times and what it consumed, for questions about a million at once.

An attempt whose worker died has no `started` in its final event, since that comes with the worker's reply. Here it
has the time of its `task.running`. An attempt that never began has no `started`, and an open one has no `ended`.
"""

import contextlib
import functools
import json
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from obsray.history import merge
from obsray.history.model import HistoryError
from obsray.history.open_tasks import attempt_keys
from obsray.history.readers import attempts
from obsray.history.readers.history import History
from obsray.history.store.manifest import Segment
from obsray.history.store.selection import Selection
from obsray.history.store.snapshot import Snapshot

MOST_KEPT = 3_000_000
"""Attempts of one history that stay in memory, at about 150 bytes each. Older ones are read for each question."""
_LATEST_START = 120 * 10**9
"""How long after an attempt's end its `task.running` may still arrive from another node."""

_WORD = pa.dictionary(pa.int32(), pa.string())
_WORDS = ("label", "state", "reason", "job_id", "node_id", "worker_id")
_ATTRIBUTES = {
    "submitted": "bigint", "started": "bigint", "ended": "bigint", "cpu_seconds": "double",
    "blocked_seconds": "double",
    "peak_memory_bytes": "bigint", "input_bytes": "bigint", "will_retry": "boolean", "parent": "varchar",
    "actor": "varchar", "arguments": "varchar[]",
}  # fmt: skip
SCHEMA = pa.schema(
    {
        "cursor": pa.int64(), "entity_id": pa.string(), "attempt": pa.int32(), **dict.fromkeys(_WORDS, _WORD),
        "message": pa.string(), "inferred": pa.bool_(),
        **dict.fromkeys(("submitted", "started", "ended", "peak_memory_bytes", "input_bytes"), pa.int64()),
        "cpu_seconds": pa.float64(), "blocked_seconds": pa.float64(),
        "will_retry": pa.bool_(), "parent": _WORD, "actor": _WORD,
        "arguments": pa.list_(pa.string()),
    }
)  # fmt: skip
_STORED = [name for name in SCHEMA.names if name not in _ATTRIBUTES]


class _Part(NamedTuple):
    """The attempts that ended in one segment, up to the cursor `last`."""

    last: int
    rows: pa.Table
    unsure: pa.Table
    """Those that have a worker and no start, or the reverse. Their `task.running` may yet arrive."""


_kept: weakref.WeakKeyDictionary[Any, dict[object, _Part]] = weakref.WeakKeyDictionary()
_reading = threading.Lock()


def keep_in_memory(history: History) -> None:
    """For a process that asks again and again: of this history and its later commits, read each row once."""
    _kept.setdefault(history.snapshot.files, {})


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without its dictionary, which makes Python's values slow to get."""
    return column.cast(pa.string()) if column.type == _WORD else column


def equal(column: pa.ChunkedArray, word: str) -> pa.ChunkedArray:
    """Which rows of a column with a dictionary have this value. It compares only the dictionary."""
    return pa.chunked_array(
        [pc.equal(part.dictionary, word).take(part.indices) for part in column.chunks], pa.bool_()
    )


class Stream:
    """Rows that DuckDB reads as they come, as often as it needs to."""

    def __init__(self, schema: pa.Schema, parts: Callable[[], Iterable[pa.Table]]) -> None:
        self._schema, self._parts = schema, parts

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = (batch for part in self._parts() for batch in part.to_batches())
        return pa.RecordBatchReader.from_batches(self._schema, batches).__arrow_c_stream__()


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    """It has no threads of its own, so a question costs one core at most."""
    options = ("enable_external_access", "autoload_known_extensions", "python_enable_replacements")
    return duckdb.connect(":memory:", config={"threads": 1, **dict.fromkeys(options, False)})


def ask(statement: str, parameters: Mapping[str, Any], **tables: Stream) -> pa.Table:
    with contextlib.closing(_database().cursor()) as connection:
        for name, rows in tables.items():
            connection.register(name, rows)
        try:
            return connection.sql(statement, params=dict(parameters)).to_arrow_table()
        except duckdb.InvalidInputException as error:  # A file of the history could not be read.
            raise HistoryError(str(error).partition("\n")[0]) from None


def _stream(rows: pa.Table) -> Stream:
    return Stream(rows.schema, lambda: [rows])


def _shaped(columns: Mapping[str, Any], length: int) -> pa.Table:
    def column(field: pa.Field) -> Any:
        values = columns.get(field.name)
        if values is None or values.null_count == length:
            return pa.nulls(length, field.type)
        return pc.dictionary_encode(values) if field.type == _WORD else values.cast(field.type)

    return pa.table([column(field) for field in SCHEMA], schema=SCHEMA)


def _from_final_events(events: pa.Table) -> pa.Table:
    events = attempts.as_recorded(events.filter(pc.is_valid(events["entity_id"]))).combine_chunks()
    statement = f"select unnest(from_json(attributes, '{json.dumps(_ATTRIBUTES)}')) from final"
    parsed = ask(statement, {}, final=_stream(events.select(["attributes"])))
    columns = {name: table[name] for table in (events, parsed) for name in table.column_names}
    columns["ended"] = pc.max_element_wise(pc.coalesce(parsed["ended"], events["time"]), parsed["started"])
    columns["submitted"] = pc.coalesce(parsed["submitted"], parsed["started"], columns["ended"])
    return _shaped(columns, len(events))


def _with_starts(rows: pa.Table, snapshot: Snapshot) -> pa.Table:
    """With the time and place of its `task.running`, for each attempt that lacks them."""
    if not len(rows):
        return rows
    wanted = Selection(["task.running"], pc.unique(rows["entity_id"]))
    running = snapshot.collect("events", wanted, ["entity_id", "attempt", "time", "node_id", "worker_id"])
    running = running.take(pc.index_in(attempt_keys(rows), attempt_keys(running).combine_chunks()))
    began = pc.if_else(
        pc.is_valid(running["time"]), pc.min_element_wise(running["time"], rows["ended"]), None
    )
    for name, known in {
        "started": began,
        "node_id": running["node_id"],
        "worker_id": running["worker_id"],
    }.items():
        filled = pc.coalesce(plain(rows[name]), known).combine_chunks()
        filled = filled if name == "started" else pc.dictionary_encode(filled)
        rows = rows.set_column(SCHEMA.get_field_index(name), name, filled)
    return rows


def _joined(*tables: pa.Table) -> pa.Table:
    rows = pa.concat_tables([table for table in tables if len(table)] or tables)
    return rows.combine_chunks() if rows["cursor"].num_chunks > 32 else rows


class AttemptTable:
    """The attempts of one history at the time `now`, for one thread."""

    def __init__(self, history: History, now: int) -> None:
        self._history, self._snapshot, self._now = history, history.snapshot, now

    def query(self, statement: str, parameters: Mapping[str, Any], **more: pa.Table) -> list[dict[str, Any]]:
        """SQL of ours over `attempts`, which has the columns of `SCHEMA`, and `waited` and `ran` in nanoseconds."""
        view = (
            f"with attempts as not materialized (select *, "
            f"greatest(coalesce(started, ended, {self._now}) - submitted, 0) as waited, "
            f"case when started is not null then greatest(coalesce(ended, {self._now}) - started, 0) end as ran "
            f"from stored) {statement}"
        )
        tables = {name: _stream(rows) for name, rows in more.items()}
        rows: list[dict[str, Any]]
        rows = ask(view, parameters, stored=Stream(SCHEMA, self.parts), **tables).to_pylist()
        return rows

    def parts(self) -> Iterator[pa.Table]:
        """The open attempts, and then the ended ones, the newest segment first."""
        yield self._open
        yield from self.ended()

    def ended(self) -> Iterator[pa.Table]:
        corrected = self._history.attempts.corrected
        kept, room = _kept.get(self._snapshot.files, {}), MOST_KEPT if self._snapshot.files in _kept else 0
        segments = {s.file if s.kept else s.first: s for s in reversed(self._snapshot.segments("events"))}
        with _reading:
            for key in kept.keys() - segments.keys():
                del kept[key]
        for key, segment in segments.items():
            with _reading:
                part = self._up_to_date(kept.pop(key, None), segment)
                if (room := room - len(part.rows)) > 0:
                    kept[key] = part
            rows = _joined(part.rows, part.unsure)
            if part.last > segment.last:  # Another thread has a newer commit.
                rows = rows.filter(pc.less_equal(rows["cursor"], segment.last))
            if len(corrected):
                late = pc.is_in(attempt_keys(rows), attempt_keys(corrected).combine_chunks())
                rows = rows.filter(pc.invert(pc.and_(rows["inferred"], late)))
            yield rows

    def _up_to_date(self, part: _Part | None, segment: Segment) -> _Part:
        last, rows, unsure = part or _Part(0, SCHEMA.empty_table(), SCHEMA.empty_table())
        selection = Selection(merge.TASK_ENDINGS, after=last)
        if selection.may_match(segment):
            events = self._snapshot.read("events", segment, selection, [*_STORED, "time", "attributes"])
            fresh = _from_final_events(events)
            sent = pc.xor(pc.is_valid(fresh["started"]), pc.is_valid(fresh["worker_id"]))
            if pc.any(sent).as_py():
                fresh, unsure = fresh.filter(pc.invert(sent)), _joined(unsure, fresh.filter(sent))
            rows = _joined(rows, fresh)
        if len(unsure):
            unsure = _with_starts(unsure, self._snapshot)
            oldest = self._now - _LATEST_START if self._history.live else 2**62
            placed = pc.and_(pc.is_valid(unsure["started"]), pc.is_valid(unsure["worker_id"]))
            sure = pc.or_(placed, pc.less(unsure["ended"], oldest))
            rows, unsure = _joined(rows, unsure.filter(sure)), unsure.filter(pc.invert(sure))
        return _Part(max(last, segment.last), rows, unsure)

    @functools.cached_property
    def _open(self) -> pa.Table:
        found = [SCHEMA.empty_table()]
        for rows in self._history.attempts.scan([*attempts.FIELDS, "time"], states=("PENDING", "RUNNING")):
            rows = _shaped(
                {**dict(zip(rows.column_names, rows.columns, strict=True)), "submitted": rows["time"]},
                len(rows),
            )
            runs = pc.equal(rows["state"], "RUNNING")
            found += [_with_starts(rows.filter(runs), self._snapshot), rows.filter(pc.invert(runs))]
        return _joined(*found)
