"""Iceberg tables. The `pyiceberg` library plans scans, reads and writes files in tasks, and commits."""

import contextlib
import functools
import itertools
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from obsray.data import extras
from obsray.data.blocks import columns, keys, storing, tables, types
from obsray.data.blocks.tables import Chunk
from obsray.data.datasource import Datasink, SaveMode, WriteResult
from obsray.data.datasource.datasink import TaskContext
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.expressions import Expr, analysis
from obsray.data.expressions.tree import Call, Column
from obsray.data.io import files
from obsray.data.io.source import ReadRequest, Source, no_rows
from obsray.data.work.pieces import Work

_COMPARISONS = {
    "<": "LessThan", "<=": "LessThanOrEqual", ">": "GreaterThan", ">=": "GreaterThanOrEqual", "==": "EqualTo",
}  # fmt: skip


def library(module: str) -> Any:
    return extras.load(f"pyiceberg.{module}", "iceberg")


def catalog_of(catalog_kwargs: Mapping[str, Any] | None) -> Any:
    settings = dict(catalog_kwargs or {})
    return library("catalog").load_catalog(settings.pop("name", "default"), **settings)


def _constant(value: pa.Scalar, kind: pa.DataType) -> Any:
    """As Iceberg takes it for a column of that type. `None` unless it is sure to compare as Arrow does."""
    if types.is_text(kind) and types.is_text(value.type):
        return value.as_py()
    alike = any(test(kind) and test(value.type) for test in (pa.types.is_integer, pa.types.is_date32))
    times = pa.types.is_timestamp(kind) and pa.types.is_timestamp(value.type) and kind.unit == "us"
    exact = pa.types.is_decimal(kind) and (pa.types.is_decimal(value.type) or pa.types.is_integer(value.type))
    if alike or exact or (times and bool(kind.tz) == bool(value.type.tz)):
        with contextlib.suppress(*analysis.FAILURES):
            found = value.cast(kind).as_py()
            return found.isoformat() if hasattr(found, "isoformat") else found
    return None


def translated(condition: Expr, schema: pa.Schema, exactly: bool = False) -> Any:
    """A filter of Iceberg's that keeps at least the condition's rows. With `exactly`, just those, or it raises."""
    words, name = library("expressions"), analysis.operator_of(condition)
    if isinstance(condition, Call) and name in ("&", "|"):
        return (words.And if name == "&" else words.Or)(
            *(translated(x, schema, exactly) for x in condition.operands)
        )
    if (
        isinstance(condition, Call)
        and isinstance(column := condition.operands[0], Column)
        and column.name in schema.names
    ):
        if name in ("is_null", "is_not_null"):
            return (words.IsNull if name == "is_null" else words.NotNull)(column.name)
        members = (
            [_constant(m, schema.field(column.name).type) for m in condition.arguments[0]]
            if name == "is_in"
            else []
        )
        if members and None not in members:
            return words.In(column.name, members)
    if (found := analysis.comparison(condition)) and found[0] in schema.names and found[1] in _COMPARISONS:
        value = _constant(found[2], schema.field(found[0]).type)
        if value is not None:
            return getattr(words, _COMPARISONS[found[1]])(found[0], value)
    if exactly:
        raise ValueError(
            f"Iceberg has no filter for {condition!r}; give the filter as text, or as one of pyiceberg's"
        )
    return words.AlwaysTrue()


def arrow_schema(schema: Any) -> pa.Schema:
    def plain(field: pa.Field) -> pa.DataType:
        odd = any(
            isinstance(t, pa.BaseExtensionType) or getattr(t, "unit", "") == "ns"
            for t in types.within(field.type)
        )
        return (
            field.type if odd or pa.types.is_fixed_size_binary(field.type) else storing.plain_type(field.type)
        )

    found = library("io.pyarrow").schema_to_pyarrow(schema, include_field_ids=False)
    return pa.schema([(field.name, plain(field)) for field in found])


def _holds_structs(kind: pa.DataType) -> bool:
    """Whether it is a list or a map of structs. pyiceberg makes a null one empty, in reading and in writing."""
    items = kind.item_type if pa.types.is_map(kind) else kind.value_type if types.is_list(kind) else pa.null()
    return bool(pa.types.is_struct(items))


def _loses_nulls(array: pa.Array) -> bool:
    if array.null_count and _holds_structs(array.type):
        return True
    if pa.types.is_struct(array.type):
        return any(map(_loses_nulls, array.drop_null().flatten()))
    return pa.types.is_nested(array.type) and _loses_nulls(columns.items_of(array.drop_null())[0])


def _at_risk(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if any(map(_holds_structs, types.within(field.type)))]


def _with_nulls_to_lose(scan: Any, path: str, names: Sequence[str]) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Those of these columns that pyiceberg would change, straight from the file."""
    with scan.io.new_input(path).open() as stream:
        file = pq.ParquetFile(stream)
        by_id = {int((f.metadata or {}).get(b"PARQUET:field_id", -1)): f.name for f in file.schema_arrow}
        for name in names:
            stored = name if -1 in by_id else by_id.get(scan.projection().find_field(name).field_id)
            if stored in file.schema_arrow.names:
                column = file.read([stored])[stored]
                if any(map(_loses_nulls, column.chunks)):
                    yield name, column


def _with_lost_nulls(scan: Any, path: str, table: pa.Table, names: Sequence[str]) -> pa.Table:
    for name, column in _with_nulls_to_lose(scan, path, names):
        kind = table[name].type
        if len(column) != len(table) or storing.plain_type(column.type) != kind:
            raise ReadError(
                f"{path}: the column {name!r} has a null list or map of structs, which pyiceberg would "
                "make empty. Leave the column out, or use filter(expr=...) in place of row_filter."
            )
        table = tables.with_column(table, name, column.cast(kind))
    return table


def _refuse_lossy_rewrites(scan: Any, names: Sequence[str]) -> None:
    """To delete the scan's rows, pyiceberg rewrites each file that also has other rows."""

    def count(task: Any, condition: Any) -> int:
        reader = library("io.pyarrow").ArrowScan(scan.table_metadata, scan.io, scan.projection(), condition)
        return sum(map(len, reader.to_record_batches([task])))

    for task in scan.plan_files():
        path = task.file.file_path
        found = [name for name, _ in _with_nulls_to_lose(scan, path, names)]
        if found and 0 < count(task, scan.row_filter) < count(task, library("expressions").AlwaysTrue()):
            raise SchemaError(
                f"overwrite_filter matches only some rows of {path}, whose column {found[0]!r} has a null list "
                "or map of structs. pyiceberg would rewrite the file and make that null empty, so nothing was "
                "written. Use a filter that matches all of the file's rows, or none."
            )


def read(scan: Any, schema: pa.Schema, tasks: Sequence[Any], _: list[Chunk]) -> Iterator[Chunk]:
    yield Chunk(tables.empty(schema))
    reader = library("io.pyarrow").ArrowScan(
        scan.table_metadata, scan.io, scan.projection(), scan.row_filter, scan.case_sensitive
    )
    nested = _at_risk(schema)
    for task in tasks:
        path = task.file.file_path
        parts = [tables.conform(pa.Table.from_batches([b]), schema) for b in reader.to_record_batches([task])]
        if nested and parts:
            parts = [_with_lost_nulls(scan, path, pa.concat_tables(parts), nested)]
        yield from (Chunk(part, (path,)) for part in parts)


class IcebergSource(Source):
    """One snapshot of a table. Its manifests rule out files before any is opened."""

    name = "ReadIceberg"

    def __init__(self, table: Any, options: Mapping[str, Any]) -> None:
        self._metadata, self._io, self._options = table.metadata, table.io, dict(options)
        self._schema = arrow_schema(self._scan().projection())

    def _scan(self, **changes: Any) -> Any:
        return library("table").DataScan(self._metadata, self._io, **(self._options | changes))

    def schema(self) -> pa.Schema:
        return self._schema

    def rows_at_least(self) -> int:
        snapshot = self._scan().snapshot()
        return int(snapshot.summary["total-records"] or 0) if snapshot and snapshot.summary else 0

    def works(self, request: ReadRequest) -> list[Work]:
        names = files.pruned(self._schema.names, request.columns)
        whole = len(names) == len(self._schema) or any(
            "." in name for name in [*names, *self._options["selected_fields"]]
        )
        scan = self._scan() if whole else self._scan(selected_fields=tuple(names))
        schema, narrower = arrow_schema(scan.projection()), scan
        if request.hints is not None and request.hints.condition is not None:
            # The filter binds to the table's present columns, which an old snapshot's may not be.
            present = (
                self._metadata.schema().as_struct()
                == self._scan(selected_fields=("*",)).projection().as_struct()
            )
            narrower = scan.filter(translated(request.hints.condition, self._schema)) if present else scan
        tasks = sorted(narrower.plan_files(), key=lambda task: task.file.file_path)
        if not tasks:
            return [Work(functools.partial(no_rows, schema))]
        # A compressed file takes several times its size in memory.
        count = min(len(tasks), request.tasks_for(4 * sum(task.file.file_size_in_bytes for task in tasks)))
        cuts = itertools.pairwise(tables.even_cuts(len(tasks), count))
        return [Work(functools.partial(read, scan, schema, tasks[start:stop])) for start, stop in cuts]


class IcebergDatasink(Datasink[list[Any]]):
    """Tasks write files that no reader sees until one commit adds them all, with any new columns."""

    def __init__(self, table: Any, mode: SaveMode, replaced: Any, properties: Mapping[str, str]) -> None:
        self._transaction = table.transaction()
        self._metadata, self._io = table.metadata, table.io
        self._schema = arrow_schema(table.schema())
        self._mode, self._properties = mode, dict(properties)
        self._replaced = (
            translated(replaced, self._schema, exactly=True) if isinstance(replaced, Expr) else replaced
        )
        self._id = f"{time.time_ns() // 1000:016x}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transaction": None, "_replaced": None}

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        for field in (field for field in schema or () if field.name not in self._schema.names):
            try:
                with self._transaction.update_schema() as update:
                    update.union_by_name(pa.schema([storing.plain_field("Iceberg", field)]))
            except SchemaError:
                raise
            except Exception as error:
                raise storing.cannot_hold("Iceberg", field, error) from None
        self._metadata = self._transaction.table_metadata
        stored = self._metadata.schema()
        self._schema = pa.schema(
            [f.with_nullable(not stored.find_field(f.name).required) for f in arrow_schema(stored)]
        )
        if self._replaced is not None and (nested := _at_risk(self._schema)):
            scan = library("table").DataScan(self._metadata, self._io, row_filter=self._replaced)
            _refuse_lossy_rewrites(scan, nested)

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> list[Any]:
        # Names sort in the order of the rows. The random part keeps attempts apart.
        name = uuid.UUID(f"{self._id[-13:]}{ctx.task_idx:07x}{uuid.uuid4().hex[-12:]}")
        exact = tables.gathered(storing.exactly(block, self._schema) for block in blocks)
        parts, written = (part for table in exact for part in self._partitions(table)), []
        for number, (key, rows) in enumerate(parts):
            for field in (f for f in rows.schema if any(map(_loses_nulls, rows[f.name].chunks))):
                raise storing.cannot_hold(
                    "Iceberg", field, "pyiceberg would write a null list or map of structs as an empty one"
                )
            task = library("table").WriteTask(
                name, number, self._metadata.schema(), rows.to_batches(), None, key
            )
            written += library("io.pyarrow").write_file(self._io, self._metadata, iter([task]))
        return written

    def _partitions(self, table: pa.Table) -> Iterator[tuple[Any, pa.Table]]:
        spec, schema, words = self._metadata.spec(), self._metadata.schema(), library("partitioning")
        if spec.is_unpartitioned():
            yield None, table
            return
        values = {}
        for index, field in enumerate(spec.fields):
            name = schema.find_column_name(field.source_id)
            top, *path = [name] if name in table.column_names else name.split(".")
            column = pc.struct_field(table[top], path) if path else table[top]
            if pa.types.is_decimal(column.type):
                # The library's Rust code needs a stricter alignment than a block has, and a copy has it.
                column = column.take(np.arange(len(column)))
            values[str(index)] = field.transform.pyarrow_transform(schema.find_type(field.source_id))(column)
        found = keys.sort(pa.table(values | {"row": np.arange(len(table))}), keys.ascending(list(values)))
        for start, stop in itertools.pairwise(keys.run_edges(found, list(values))):
            pairs = [words.PartitionFieldValue(f, found[i][start].as_py()) for i, f in enumerate(spec.fields)]
            yield words.PartitionKey(pairs, spec, schema), tables.take(table, found["row"][start:stop])

    def on_write_complete(self, write_result: WriteResult[list[Any]]) -> None:
        if self._mode == SaveMode.OVERWRITE:
            everything = library("expressions").AlwaysTrue()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Delete operation did not match")
                self._transaction.delete(
                    everything if self._replaced is None else self._replaced, self._properties
                )
        with self._transaction.update_snapshot(self._properties).fast_append() as append:
            for file in itertools.chain.from_iterable(write_result.write_returns):
                append.append_data_file(file)
        self._transaction.commit_transaction()
