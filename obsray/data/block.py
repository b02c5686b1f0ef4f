"""Blocks as users' own sources, sinks and aggregations see them. A block is an Arrow table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import batches, casting, columns, tables

__all__ = ["Block", "BlockAccessor", "BlockMetadata", "DataBatch"]

Block = pa.Table
DataBatch = Any


@dataclass
class BlockMetadata:
    """What a source knows of a task's rows before it has read them. Any of it may be `None`."""

    num_rows: int | None = None
    size_bytes: int | None = None
    exec_stats: Any = None
    input_files: Sequence[str] | None = None
    schema: Any = None


class BlockAccessor:
    """Reads one block. `for_block` also takes a DataFrame or a dict of arrays."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    @staticmethod
    def for_block(block: Any) -> "BlockAccessor":
        return BlockAccessor(batches.from_batch(block))

    @staticmethod
    def batch_to_block(batch: Any) -> pa.Table:
        return batches.from_batch(batch)

    def num_rows(self) -> int:
        return len(self._table)

    def size_bytes(self) -> int:
        return int(self._table.nbytes)

    def schema(self) -> pa.Schema:
        return self._table.schema

    def get_metadata(self, input_files: Sequence[str] | None = None) -> BlockMetadata:
        return BlockMetadata(self.num_rows(), self.size_bytes(), None, input_files)

    def iter_rows(self, public_row_format: bool = True) -> Iterator[batches.Row]:
        return batches.to_rows(self._table)

    def slice(self, start: int, end: int, copy: bool = False) -> pa.Table:
        return self._table.slice(start, end - start)

    def select(self, columns: Sequence[str]) -> pa.Table:
        tables.require(self._table.schema, columns)
        return self._table.select(columns)

    def to_arrow(self) -> pa.Table:
        return self._table

    to_block = to_arrow

    def to_pandas(self) -> Any:
        return batches.to_pandas(self._table)

    def to_numpy(self, columns: str | Sequence[str] | None = None) -> Any:
        """A dict of arrays, or for one column's name its array."""
        if isinstance(columns, str):
            return self.to_numpy([columns])[columns]
        return batches.to_batch(self._table if columns is None else self.select(columns), "numpy")

    def to_batch_format(self, batch_format: str | None) -> Any:
        return batches.to_batch(self._table, batches.check_format(batch_format))

    def count(self, on: str, ignore_nulls: bool = False) -> int:
        return len(self._table) - ignore_nulls * int(self._table[on].null_count)

    def sum(self, on: str, ignore_nulls: bool = True) -> Any:
        column = casting.computable(self._table[on])
        if pa.types.is_integer(column.type) and columns.magnitude(column) * len(column) >= 2**63:
            # Arrow's sum would wrap around.
            return sum(column.drop_null().to_pylist()) if ignore_nulls or not column.null_count else None
        return pc.sum(column, skip_nulls=ignore_nulls).as_py()

    def min(self, on: str, ignore_nulls: bool = True) -> Any:
        return pc.min(casting.computable(self._table[on]), skip_nulls=ignore_nulls).as_py()

    def max(self, on: str, ignore_nulls: bool = True) -> Any:
        return pc.max(casting.computable(self._table[on]), skip_nulls=ignore_nulls).as_py()

    def mean(self, on: str, ignore_nulls: bool = True) -> Any:
        total = self.sum(on, ignore_nulls)
        return None if total is None else total / self.count(on, ignore_nulls=True)
