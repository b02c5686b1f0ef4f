"""From journal records to rows of the store, a batch and a column at a time."""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.history.store.schema import SCHEMAS
from obsray.telemetry import catalogue
from obsray.telemetry.records import (
    EventRecord,
    LogRecord,
    MetricRow,
    Record,
    SampleRecord,
    SpanRecord,
    StackRecord,
    UsageRecord,
    Writer,
)

_decode_one = msgspec.msgpack.Decoder(Record).decode
_decode_many = msgspec.msgpack.Decoder(list[Record]).decode
_json = msgspec.json.Encoder()
_UNREADABLE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)
TABLE_OF: dict[type[msgspec.Struct], str] = {
    EventRecord: "events", LogRecord: "logs", SpanRecord: "spans", StackRecord: "stacks", SampleRecord: "samples",
    UsageRecord: "usage", MetricRow: "metrics",
}  # fmt: skip
_FIELDS = {table: kind.__struct_fields__ for kind, table in TABLE_OF.items()}
_JSON_FIELDS = ("attributes", "events", "links", "frames")
_BY_EXECUTOR = ("task.running", "task.blocked", "task.unblocked")
_NO_TEXT = pa.scalar(None, pa.string())


class Run(NamedTuple):
    """Records of one kind, from one writer."""

    writer: Writer
    numbers: Sequence[int]
    records: Sequence[Any]
    inferred: bool = False

    def only(self, wanted: Sequence[bool]) -> "Run":
        if all(wanted):
            return self
        numbers, records = (list(compress(part, wanted)) for part in (self.numbers, self.records))
        return self._replace(numbers=numbers, records=records)


def decode(payloads: Sequence[bytes]) -> Sequence[Record | None]:
    """`None` for each payload that is not a record."""
    try:
        return _decode_many(b"".join([b"\xdd", len(payloads).to_bytes(4), *payloads]))
    except _UNREADABLE:
        return list(map(_decode_or_none, payloads))


def _decode_or_none(payload: bytes) -> Record | None:
    try:
        record: Record = _decode_one(payload)
    except _UNREADABLE:
        return None
    return record


def fits(record: Any) -> bool:
    """Whether the record's numbers fit their columns."""
    wide = (value for value in msgspec.structs.astuple(record) if type(value) is int)
    narrow = (getattr(record, name, None) or 0 for name in ("attempt", "kind", "status"))
    return all(abs(number) < 2**63 for number in wide) and all(abs(number) < 2**31 for number in narrow)


def _json_column(values: Sequence[Any]) -> pa.Array:
    try:
        texts = _json.encode_lines(values).split(b"\n")[:-1]
    except (TypeError, ValueError, RecursionError):
        texts = list(map(_json_or_text, values))
    column = pa.array(texts, pa.binary()).view(pa.string())
    return pc.if_else(pc.equal(column, "null"), _NO_TEXT, column)


def _json_or_text(value: Any) -> bytes:
    """MessagePack has keys and types that JSON lacks."""
    try:
        return _json.encode(value)
    except (TypeError, ValueError, RecursionError):
        return _json.encode({"unreadable": repr(value)} if isinstance(value, dict) else [])


def _record_columns(table: str, runs: Sequence[Run]) -> dict[str, pa.Array]:
    cells: list[Any] = []
    for run in runs:
        deque(map(cells.extend, map(msgspec.structs.astuple, run.records)), maxlen=0)
    columns = {}
    for index, name in enumerate(_FIELDS[table]):
        values, kind = cells[index :: len(_FIELDS[table])], SCHEMAS[table].field(name).type
        if values[0] is None and values.count(None) == len(values):
            columns[name] = pa.nulls(len(values), kind)
        else:
            columns[name] = _json_column(values) if name in _JSON_FIELDS else pa.array(values, kind)
    return columns


def _counting(first: int, count: int) -> pa.Array:
    return pa.arange(first, first + count)


def _time_order(times: pa.Array, runs: Sequence[Run]) -> pa.Array:
    """Interleave writers by time, but never against one writer's own order."""
    parts, start, floor = [], 0, dict[str, pa.Scalar]()
    for run in runs:
        part = pc.cumulative_max(times.slice(start, len(run.records)))
        if run.writer.id in floor:
            part = pc.max_element_wise(part, floor[run.writer.id])
        parts.append(part)
        floor[run.writer.id] = part[-1]
        start += len(run.records)
    return pc.sort_indices(pa.concat_arrays(parts))


def rows_of(table: str, runs: Sequence[Run], first_cursor: int) -> pa.Table:
    """Raises `OverflowError` or `pa.ArrowInvalid` unless every record `fits`."""
    columns = _record_columns(table, runs)
    columns["seq"] = pa.concat_arrays([_numbers(run.numbers) for run in runs])
    of_run = pa.concat_arrays([pa.repeat(index, len(run.records)) for index, run in enumerate(runs)])
    if len(runs) > 1:
        order = _time_order(columns["time"], runs)
        columns, of_run = {name: column.take(order) for name, column in columns.items()}, of_run.take(order)

    def by_run(values: list[str | None]) -> pa.Array:
        return pa.array(values, pa.string()).take(of_run)

    writers = [run.writer for run in runs]
    columns["cursor"] = _counting(first_cursor, len(of_run))
    columns["writer"] = by_run([writer.id for writer in writers])
    columns["source"] = by_run([writer.source for writer in writers])
    columns["job_id"] = pc.coalesce(
        columns.get("job_id", _NO_TEXT), by_run([writer.job_id for writer in writers])
    )
    workers = by_run([writer.worker_id for writer in writers])
    if table == "events":
        on_head = catalogue.listed("HEAD_SOURCES")  # Their own node says nothing about their events.
        nodes = by_run([None if writer.source in on_head else writer.node_id or None for writer in writers])
        columns["node_id"] = pc.coalesce(columns["node_id"], nodes)
        columns["inferred"] = pa.array([run.inferred for run in runs]).take(of_run)
        _add_event_columns(columns, workers)
    else:
        columns["node_id"] = by_run([writer.node_id for writer in writers])
        if "worker_id" in columns:
            columns["worker_id"] = pc.coalesce(columns["worker_id"], workers)
    return pa.Table.from_arrays([columns[name] for name in SCHEMAS[table].names], schema=SCHEMAS[table])


def _numbers(numbers: Sequence[int]) -> pa.Array:
    if isinstance(numbers, range):
        return _counting(numbers.start, len(numbers))
    return pa.array(numbers, pa.int64())


def _add_event_columns(columns: dict[str, pa.Array], workers: pa.Array) -> None:
    """What the catalogue says of each name."""
    encoded = columns["name"].dictionary_encode()
    names: list[str] = encoded.dictionary.to_pylist()
    specs = [catalogue.events().get(name) for name in names]

    def by_name(values: list[str | None]) -> pa.Array:
        return pa.array(values, pa.string()).take(encoded.indices)

    columns["entity"] = by_name([name.partition(".")[0] for name in names])
    columns["state"] = by_name([spec.state if spec else None for spec in specs])
    usual = by_name([spec.severity if spec else "info" for spec in specs])
    columns["severity"] = pc.coalesce(columns["severity"], usual)
    # An owner is not its task's worker.
    own = pa.array([not name.startswith("task.") or name in _BY_EXECUTOR for name in names])
    workers = pc.if_else(own.take(encoded.indices), workers, _NO_TEXT)
    columns["worker_id"] = pc.coalesce(columns["worker_id"], workers)
    columns["corrects"] = pa.repeat(False, len(workers))
