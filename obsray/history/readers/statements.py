"""SQL over history. DuckDB is given Arrow data, one SELECT, and no file, folder, extension or network."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import duckdb
import msgspec
import pyarrow as pa

from obsray.history import merge
from obsray.history.model import HistoryError, QueryError, Record
from obsray.history.readers import needed
from obsray.history.readers.filters import plural
from obsray.history.store import schema
from obsray.history.store.files import Folder, Readable
from obsray.history.store.manifest import TABLES, Segment
from obsray.history.store.snapshot import Snapshot

if TYPE_CHECKING:
    from obsray.history.readers.history import History

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_BATCH_ROWS = 20_000
_IDS = ("job_id", "node_id", "worker_id", "trace_id", "span_id")
_TIMESTAMP = pa.timestamp("us", "UTC")
"""Few of DuckDB's functions take nanoseconds."""
_TRANSITION = pa.struct([("state", pa.string()), ("time", _TIMESTAMP), ("reason", pa.string())])
RECORDS = pa.schema(
    [
        *((name, pa.string()) for name in ("entity", "entity_id", "label")),
        ("attempt", pa.int32()),
        *((name, pa.string()) for name in ("state", "reason", "message")),
        ("inferred", pa.bool_()),
        *((name, pa.string()) for name in _IDS),
        ("started", _TIMESTAMP),
        ("ended", _TIMESTAMP),
        ("transitions", pa.list_(_TRANSITION)),
        ("attributes", pa.string()),
    ]
)

_SECONDS = "(epoch_us(ended) - epoch_us(started)) / 1e6 as seconds"
_JOB_TERMS = """attributes ->> 'user' as "user", try_cast(attributes ->> 'priority' as bigint) as priority,
    attributes ->> 'max_resources' as max_resources"""
_NAMES = "events, tasks, actors, nodes, jobs, logs, spans, profiles, usage and metrics"
_VIEW_OF = {"samples": "profiles", "stacks": "profiles"}
_FORMS = {
    **{name: f"{name}::timestamptz as {name}" for name in schema.TIMES},
    "attributes": "coalesce(attributes, '{}') as attributes",
    "frames": """from_json(frames, '[{"function": "varchar", "file": "varchar", "line": "integer",
        "first_line": "integer", "origin": "varchar"}]') as frames""",
}
_PROFILES = """
    create view profiles as
    with distinct_stacks as (select stack_id, any_value(frames) as stack from stacks group by stack_id),
    placed as (
        select *, coalesce(
            list_filter(stack, lambda f: f.origin = 'user')[-1], list_filter(stack, lambda f: f.origin = 'package')[-1]
        ) as place
        from distinct_stacks
    )
    select samples.*, place.function as function, place.file as file, place.line as line, stack
    from samples left join placed using (stack_id)
"""


def _as_row(record: Record) -> dict[str, Any]:
    steps = [
        {"state": step.state, "time": step.time // 1000, "reason": step.reason} for step in record.transitions
    ]
    attributes = msgspec.json.encode(record.attributes).decode()
    times = {"started": record.started // 1000, "ended": record.ended and record.ended // 1000}
    return {**msgspec.structs.asdict(record), **times, "transitions": steps, "attributes": attributes}


def _file(files: Readable, name: str) -> pa.Buffer:
    data = files.view(name)
    if isinstance(files, Folder) and isinstance(data, memoryview):
        with pa.memory_map(os.fsencode(files.path / name)) as mapped:
            return mapped.read_buffer()
    copy = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(copy).write(data)
    return copy


def _dataset(snapshot: Snapshot, table: str, segments: Sequence[Segment]) -> Any:
    """Made of memory that Arrow owns. Its threads read on after a query has stopped early, and one that lets go of
    Python's memory while Python is exiting aborts the process."""
    import pyarrow.dataset as ds

    columns, parquet = schema.dated(schema.SCHEMAS[table]), ds.ParquetFileFormat()
    files = [parquet.make_fragment(_file(snapshot.files, s.file)) for s in segments if not s.is_open]
    batches = (batch for s in segments if s.is_open for batch in snapshot.open_rows[s.file])
    newest = [batch.copy_to(pa.default_cpu_memory_manager()).cast(columns) for batch in batches]
    parts = [
        ds.FileSystemDataset(files, columns, parquet),
        ds.InMemoryDataset(newest or columns.empty_table(), schema=columns),
    ]
    return ds.UnionDataset(columns, parts)


def _define_tables(
    connection: duckdb.DuckDBPyConnection,
    history: "History",
    statement: str,
    config: dict[str, Any],
    failures: list[Exception],
) -> None:
    """Only those whose names the statement holds, unless it asks what tables there are."""
    words = set(re.findall(r"\w+", statement.lower()))
    everything = not words.isdisjoint({"show", "information_schema", "duckdb_views", "duckdb_columns"})
    entities = {plural(entity): entity for entity in merge.entities_with_states()}
    for table in TABLES:
        if everything or table in words or _VIEW_OF.get(table) in words:
            forms = [_FORMS[name] for name in schema.SCHEMAS[table].names if name in _FORMS]
            segments: Sequence[Segment] = history.snapshot.segments(table)
            if history.folder is None:
                segments = needed.segments(
                    connection, history.snapshot, table, statement, _VIEW_OF.get(table)
                )
            connection.register(f"stored_{table}", _dataset(history.snapshot, table, segments))
            connection.execute(
                f"create view {table} as select cursor, writer || ':' || seq as id, "
                f"* exclude (cursor) replace ({', '.join(forms)}) "
                f"from stored_{table}"
            )
    if everything or "profiles" in words:
        connection.execute(_PROFILES)
    for name, entity in entities.items():
        if name == "tasks" and (everything or name in words):
            from obsray.history.readers.task_table import TaskTable

            connection.register("tasks", TaskTable(history.snapshot, config, failures))
        elif everything or name in words:
            rows = pa.Table.from_pylist(list(map(_as_row, history.records(entity))), RECORDS)
            connection.register(f"stored_{name}", rows)
            more = f", {_JOB_TERMS}" if entity == "job" else ""
            connection.execute(f"create view {name} as select *, {_SECONDS}{more} from stored_{name}")


def _refusal(error: Exception) -> HistoryError:
    if isinstance(error, HistoryError):
        return error
    if isinstance(error, duckdb.PermissionException):
        return QueryError("SQL here reads this history alone: no file, address or extension can be reached.")
    text = " ".join(str(error).partition("\n\nLINE")[0].split())
    if isinstance(error, duckdb.CatalogException) and "Table with name" in text:
        text = f"{text.partition('!')[0]}. The tables are {_NAMES}."
    failed = isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException | duckdb.InternalException)
    return HistoryError(text) if failed else QueryError(text)


@contextlib.contextmanager
def running(
    history: "History", statement: str, parameters: Sequence[Any] | None = None, **limits: str | int
) -> Iterator[pa.RecordBatchReader]:
    """The rows of one query, as they come. `limits` are DuckDB's options, such as `memory_limit`."""
    config = {**limits, **_CONFIG}
    failures: list[Exception] = []
    try:
        with duckdb.connect(":memory:", config=config) as connection:
            connection.execute(
                "set enable_external_access = false; set TimeZone = 'UTC'; set enable_progress_bar = false"
            )
            parsed = connection.extract_statements(statement)
            if len(parsed) != 1 or parsed[0].type != duckdb.StatementType.SELECT:
                raise QueryError("history is read-only: give exactly one SELECT statement.")
            _define_tables(connection, history, statement, config, failures)
            connection.execute("set lock_configuration = true")
            yield connection.sql(statement, params=parameters).to_arrow_reader(_BATCH_ROWS)
    except duckdb.Error as error:
        raise _refusal(failures[0] if failures else error) from None
    except OSError as error:
        if error.errno is not None:
            raise
        if failures:
            raise _refusal(failures[0]) from None
        raise QueryError(" ".join(str(error).split())) from None  # Arrow's form of an error in a later batch.


def names_of(batches: pa.RecordBatchReader) -> list[str]:
    """Each is distinct, since an object cannot have one key twice."""
    names = batches.schema.names
    return [
        f"{name}_{seen}" if (seen := names[:index].count(name)) else name for index, name in enumerate(names)
    ]


def rows_of(batches: pa.RecordBatchReader) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(_values, batch.columns), strict=True)


def _values(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    try:
        values: list[Any] = column.to_pylist()
    except (OverflowError, ValueError) as error:
        raise QueryError(f"a value of type {kind} cannot be printed ({error}). Cast it to varchar.") from None
    if pa.types.is_decimal(kind):
        return [None if value is None else float(value) if kind.scale else int(value) for value in values]
    if pa.types.is_interval(kind):
        return [None if v is None else (v.months * 30 + v.days) * 86400 + v.nanoseconds / 1e9 for v in values]
    return values
