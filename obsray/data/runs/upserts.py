"""Writes rows to an Iceberg table in place of those that have the same keys."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import columns, keys, storing, tables
from obsray.data.datasource import SaveMode, WriteResult
from obsray.data.datasource.datasink import TaskContext
from obsray.data.exceptions import SchemaError
from obsray.data.exchange import matching
from obsray.data.expressions import analysis, col, lit
from obsray.data.io import iceberg


class UpsertDatasink(iceberg.IcebergDatasink):
    """Tasks write the new rows, and return their keys. The driver then writes each file that has one of those
    keys again without them, a file at a time, and commits all at once."""

    def __init__(self, table: Any, on: Sequence[str] | None, properties: Mapping[str, str]) -> None:
        super().__init__(table, SaveMode.UPSERT, None, properties)
        self._on = list(on or sorted(table.schema().identifier_field_names()))
        if not self._on:
            raise ValueError("the table has no identifier fields, so give upsert_kwargs={'join_cols': [...]}")
        _keys(tables.empty(self._schema), self._on)

    def get_name(self) -> str:
        return "Iceberg"

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> list[Any]:
        found: list[pa.Table] = []
        wanted = pa.schema([self._schema.field(name) for name in self._on])

        def watched() -> Iterator[pa.Table]:
            for block in blocks:
                tables.require(block.schema, self._on)
                found.append(_keys(storing.exactly(block, wanted), self._on))
                yield block

        written = super().write(watched(), ctx)
        return [tables.concat(found), written]

    def on_write_complete(self, write_result: WriteResult[list[Any]]) -> None:
        if not write_result.write_returns:
            return
        new = _checked(tables.concat([found for found, _ in write_result.write_returns]))
        added = list(itertools.chain.from_iterable(files for _, files in write_result.write_returns))
        nearby = iceberg.translated(_around(new), self._schema)
        scan = iceberg.library("table").DataScan(self._metadata, self._io)
        with self._transaction.update_snapshot(self._properties).overwrite() as commit:
            # A commit of others meanwhile, of rows within these bounds, then makes this one fail.
            commit.delete_by_predicate(nearby)
            for task in scan.filter(nearby).plan_files():
                if (kept := self._without(new, scan, task)) is not None:
                    commit.delete_data_file(task.file)
                    added += super().write([kept], TaskContext(0, "Upsert")) if len(kept) else ()
            for file in added:
                commit.append_data_file(file)
        self._transaction.commit_transaction()

    def _without(self, new: pa.Table, scan: Any, task: Any) -> pa.Table | None:
        """The rows of the task's file that stay. `None` if all do."""
        schema = iceberg.arrow_schema(scan.projection())
        old = tables.concat([chunk.table for chunk in iceberg.read(scan, schema, [task], [])])
        rows = matching.matches("left_anti", tables.conform(_keys(old, self._on), new.schema), new)
        return None if len(rows) == len(old) else tables.take(old, rows.column(0))


def _keys(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """UUIDs are compared by their bytes."""
    for field in table.schema:
        if field.name in names and field.type == pa.uuid():
            table = tables.with_column(table, field.name, columns.single(table[field.name]).storage)
    return keys.of(table, names)


def _checked(new: pa.Table) -> pa.Table:
    names = new.column_names
    for name in (name for name in names if new[name].null_count):
        raise SchemaError(f"an upsert's key {name!r} has nulls, which match no row. Nothing was written.")
    new = keys.sort(new, keys.ascending(names))
    for start, stop in itertools.pairwise(keys.run_edges(new, names)):
        if stop - start > 1:
            raise SchemaError(
                f"{stop - start} rows have the key {new.slice(start, 1).to_pylist()[0]}, and an upsert cannot "
                "tell which to keep. Nothing was written."
            )
    return new


def _around(new: pa.Table) -> Any:
    ends = {name: pc.min_max(new[name]) for name in new.column_names}
    return analysis.all_of(
        (col(name) >= lit(pair["min"])) & (col(name) <= lit(pair["max"])) for name, pair in ends.items()
    )
