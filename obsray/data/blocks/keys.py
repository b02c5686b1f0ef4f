"""Key columns. Nulls sort last, NaN before them; all nulls are one key, and so are all NaNs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.data.blocks import casting, columns, tables, types
from obsray.data.exceptions import SchemaError

Order = Sequence[tuple[str, str]]
"""Column names, each with `ascending` or `descending`."""


def ascending(names: Sequence[str]) -> Order:
    return [(name, "ascending") for name in names]


def describe(order: Order) -> str:
    return ", ".join(name if direction == "ascending" else f"{name} descending" for name, direction in order)


def of(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The key columns, in a form in which equal keys have equal bits."""
    tables.require(table.schema, names)
    keys = table.select(names)
    for name, kind in zip(names, keys.schema.types, strict=True):
        if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            raise SchemaError(f"the column {name!r} is {types.describe(kind)}, which cannot be a key")
        keys = tables.with_column(keys, name, with_equal_bits(casting.computable(keys[name])))
    return keys


def with_equal_bits(values: Any) -> Any:
    """Floats with one zero and one NaN. Other values stay as they are."""
    if not pa.types.is_floating(values.type):
        return values
    # Adding zero turns -0.0 into 0.0.
    values = pc.add(values, pa.scalar(0, values.type))
    return pc.if_else(pc.is_nan(values), pa.scalar(float("nan"), values.type), values)


def sort(table: pa.Table, order: Order) -> pa.Table:
    """Rows with equal keys keep their order."""
    if not len(table):
        return table
    table = table.combine_chunks()
    found = of(table, [name for name, _ in order])
    first = found.column(0)
    if len(order) == 1 and pa.types.is_integer(first.type) and not first.null_count:
        values = columns.to_numpy(first)[:: 1 if order[0][1] == "ascending" else -1]
        if (values[:-1] <= values[1:]).all():
            return table
    if len(order) == 1 and pa.types.is_floating(first.type) and not first.null_count and len(first) < 1 << 31:
        values = columns.to_numpy(first)
        if not np.isnan(values.min()):
            return tables.take(table, _ranking(values if order[0][1] == "ascending" else -values))
    return tables.take(table, pc.sort_indices(found, sort_keys=order))


def _ranking(values: NDArray[Any]) -> NDArray[Any]:
    """As a stable sort gives it. numpy's unstable one is quicker on floats, even if ties are then put right."""
    ranking = np.argsort(values)
    ordered = values[ranking]
    differs = ordered[1:] != ordered[:-1]
    if not differs.all():
        ranking[1:] |= np.cumsum(differs) << 32
        ranking.sort()
        ranking &= (1 << 32) - 1
    return ranking


def run_edges(table: pa.Table, names: Sequence[str]) -> list[int]:
    """Where each run of equal keys starts, and then the number of rows."""
    starts: NDArray[Any] = np.zeros(1, np.int64)
    for column in of(table, names).columns:
        if not pa.types.is_null(column.type):
            ends = pc.run_end_encode(columns.single(column), run_end_type=pa.int64()).run_ends
            starts = np.union1d(starts, columns.to_numpy(ends))
    return [int(edge) for edge in np.union1d(starts, [len(table)])]
