"""Blocks as users see them: rows, or batches in numpy, pandas or pyarrow form."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from obsray.data.blocks import columns, types

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]

_FORMATS = {"default": "numpy", "numpy": "numpy", "pandas": "pandas", "pyarrow": "pyarrow", None: "pyarrow"}
_ROWS_AT_ONCE = 4096


def check_format(batch_format: str | None) -> str:
    if batch_format not in _FORMATS:
        raise ValueError(f"batch_format must be 'numpy', 'pandas' or 'pyarrow', not {batch_format!r}")
    return _FORMATS[batch_format]


def to_rows(table: pa.Table) -> Iterator[Row]:
    names = table.column_names
    for start in range(0, len(table), _ROWS_AT_ONCE):
        values = [columns.to_values(column) for column in table.slice(start, _ROWS_AT_ONCE).columns]
        for row in zip(*values, strict=True):
            yield dict(zip(names, row, strict=False))


def from_rows(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    if rows and not names:
        raise ValueError("a row needs at least one column")
    return _table({name: columns.from_values([row.get(name) for row in rows]) for name in names})


def _table(arrays: Mapping[Any, Any]) -> pa.Table:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise ValueError(f"the columns differ in length: {lengths}")
    schema = pa.schema([(str(name), array.type) for name, array in arrays.items()])
    return pa.Table.from_arrays(list(arrays.values()), schema=schema)


def to_batch(table: pa.Table, batch_format: str, *, writable: bool = False) -> Any:
    if batch_format == "pyarrow":
        return table
    if batch_format == "pandas":
        return to_pandas(table)
    arrays = zip(table.column_names, map(columns.to_numpy, table.columns), strict=True)
    return {name: _writable(array) if writable else array for name, array in arrays}


def _writable(array: Any) -> Any:
    if array.dtype == object and len(array) and isinstance(array[0], np.ndarray):
        return np.fromiter((None if item is None else item.copy() for item in array), object, len(array))
    return array if array.flags.writeable else array.copy()


def to_pandas(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd

    def series(column: pa.ChunkedArray) -> Any:
        kind = column.type
        if types.is_tensor(kind) or isinstance(kind, types.ObjectType):
            return pd.Series(np.fromiter(columns.to_values(column), object, len(column)), dtype=object)
        if column.null_count and pa.types.is_integer(kind):
            # As floats, which is Arrow's default, large integers would change.
            dtype = pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
            return column.to_pandas(types_mapper=lambda _: dtype)
        return column.to_pandas()

    return pd.DataFrame(dict(zip(table.column_names, map(series, table.columns), strict=True)))


def from_pandas(frame: "pd.DataFrame") -> pa.Table:
    """The index is dropped."""
    if not frame.columns.is_unique:
        raise ValueError(f"the DataFrame has two columns of one name: {list(frame.columns)}")
    return _table({name: _from_series(series) for name, series in frame.items()})


def _from_series(series: "pd.Series[Any]") -> pa.Array:
    if series.dtype == object or series.dtype.kind == "c":
        missing = series.isna().to_numpy()
        return columns.from_values([None if gone else v for v, gone in zip(series, missing, strict=True)])
    array = pa.array(series, from_pandas=True)
    # pandas stores text as large_string; every other source gives string.
    if array.type == pa.large_string() and array.nbytes < 1 << 30:
        return array.cast(pa.string())
    return array


def from_batch(batch: Any, source: pa.Table | None = None) -> pa.Table:
    """A function's result as a table. `source` is the block that it was given."""
    if isinstance(batch, pa.Table):
        return batch
    if isinstance(batch, pa.RecordBatch):
        return pa.Table.from_batches([batch])
    if _is_pandas(batch, "DataFrame"):
        return from_pandas(batch)
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"it returned {type(batch).__name__}, where a batch is a dict of arrays, a pandas DataFrame or "
            "a pyarrow Table. To return one array, name it: {'result': array}"
        )
    before = dict(zip(source.column_names, source.columns, strict=True)) if source is not None else {}
    return _table({name: to_column(name, values, before.get(name)) for name, values in batch.items()})


def _is_pandas(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), kind, ()))


def to_column(name: str, values: Any, before: pa.ChunkedArray | None = None) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if _is_pandas(values, "Series"):
        return _from_series(values)
    if isinstance(values, list | tuple | range):
        return columns.from_values(values)
    if not hasattr(values, "__array__") or np.ndim(values) == 0:
        raise TypeError(f"the column {name!r} must be an array or a list, not {type(values).__name__}")
    array = np.asanyarray(values)
    restored = _restore(array, before) if before is not None and array.ndim == 1 else None
    return columns.from_numpy(array) if restored is None else restored


def _restore(array: Any, before: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray | None:
    """Undo what a column loses in numpy, which has no nulls, time zones or lists."""
    kind = before.type
    if before.null_count and types.is_number(kind) and array.dtype.kind == "f":
        if np.array_equal(array, columns.to_numpy(before), equal_nan=True):
            return before
        return pa.array(array, from_pandas=True)
    if pa.types.is_timestamp(kind) and kind.tz and array.dtype == np.dtype(f"datetime64[{kind.unit}]"):
        return pa.array(array).cast(kind)
    if array.dtype == object and (pa.types.is_nested(kind) or before.null_count == len(before)):
        try:
            if pa.types.is_map(kind) or all(value is None for value in array):
                return pa.array(array, kind)
            return pa.array(array, from_pandas=True) if pa.types.is_nested(kind) else None
        except columns.CONVERSION_ERRORS:
            return None
    return None
