"""Whole blocks: agreeing on a schema, joining and cutting."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from obsray.data.blocks import casting, columns, types
from obsray.data.blocks.casting import cast as cast, common_type as common_type
from obsray.data.exceptions import SchemaError

MAX_FILES = 5
"""How many of the files that its rows came from a block remembers."""


class Chunk(NamedTuple):
    """A block inside a task."""

    table: pa.Table
    files: tuple[str, ...] = ()
    part: int = 0
    """In an exchange, the first partition that its rows may belong to."""


def nothing() -> pa.Table:
    """No rows, and no knowledge of the columns."""
    return pa.Table.from_arrays([], names=[])


def empty(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([], schema)


def require(schema: pa.Schema, names: Iterable[str]) -> None:
    for name in names:
        if name not in schema.names:
            raise SchemaError(f"there is no column {name!r}; the columns are {schema.names}")


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of any of them, each with a type that holds all its values."""
    kinds: dict[str, pa.DataType] = {}
    previous = None
    for schema in schemas:
        if previous is None or not schema.equals(previous):
            for name, kind in zip(schema.names, schema.types, strict=True):
                kinds[name] = common_type(name, kinds.get(name, kind), kind)
            previous = schema
    return pa.schema(kinds)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give the table this schema. Columns that it lacks are null."""
    if table.schema.equals(schema):
        return table
    present = set(table.column_names)
    arrays = [
        cast(field.name, table[field.name], field.type) if field.name in present
        else pa.nulls(len(table), field.type)
        for field in schema
    ]  # fmt: skip
    return pa.Table.from_arrays(arrays, schema=schema)


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Without a copy, where the schemas are equal. Empty tables count only if all are empty."""
    tables = [table for table in tables if len(table)] or tables
    if len(tables) <= 1:
        return tables[0] if tables else nothing()
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables([conform(table, schema) for table in tables])


def merge(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    files = tuple(dict.fromkeys(file for chunk in chunks for file in chunk.files))
    return Chunk(concat([chunk.table for chunk in chunks]), files[:MAX_FILES])


def rebatch(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Chunks of exactly `size` rows, but for the last."""
    held: list[Chunk] = []
    room = size
    for table, files, _ in chunks:
        start = 0
        while start < len(table):
            part = table.slice(start, room)
            held.append(Chunk(part, files))
            start, room = start + len(part), room - len(part)
            if not room:
                yield merge(held)
                held, room = [], size
    if held:
        yield merge(held)


def gathered(tables: Iterable[pa.Table], nbytes: int = 128 << 20) -> Iterator[pa.Table]:
    """Neighbours joined into tables of at least that size, but for the last."""
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        held.append(table)
        size += table.nbytes
        if size >= nbytes:
            yield concat(held)
            held, size = [], 0
    if held:
        yield concat(held)


def even_cuts(total: int, parts: int) -> list[int]:
    """The `parts + 1` edges of ranges whose lengths differ by at most one, the longer ones first."""
    base, extra = divmod(total, parts)
    return [i * base + min(i, extra) for i in range(parts + 1)]


def cut_to_size(table: pa.Table, limit: int) -> list[pa.Table]:
    """Slices of about `limit` bytes at most. A single row is never cut."""
    if len(table) <= 1 or (size := table.nbytes) <= limit * 1.25:
        return [table]
    cuts = even_cuts(len(table), min(len(table), -(-size // limit)))
    slices = [table.slice(start, stop - start) for start, stop in itertools.pairwise(cuts)]
    # Rows may differ in size. But a dictionary counts in full for each slice, and would never fit.
    if any(pa.types.is_dictionary(part) for kind in table.schema.types for part in types.within(kind)):
        return slices
    return [part for piece in slices for part in cut_to_size(piece, limit)]


def take(table: pa.Table, indices: NDArray[Any] | pa.Array | pa.ChunkedArray) -> pa.Table:
    rows = indices if isinstance(indices, pa.Array | pa.ChunkedArray) else columns.from_numpy(indices)
    return _selected(table, lambda some: some.take(rows))


def where(table: pa.Table, condition: Any) -> pa.Table:
    return _selected(table, lambda some: some.filter(condition))


def _selected(table: pa.Table, select: Callable[[pa.Table], pa.Table]) -> pa.Table:
    schema = table.schema
    for index, field in enumerate(schema):
        if field.type in (pa.string_view(), pa.binary_view()):
            # Arrow cannot select from these.
            table = table.set_column(index, field.name, casting.computable(table.column(index)))
        elif field.type.num_fields and columns.needs_copy_to_select(field.type):
            table = table.set_column(index, field, pa.concat_arrays([columns.single(table.column(index))]))
    return conform(select(table), schema)


def with_column(table: pa.Table, name: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Replace the column, or add it at the end."""
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)
