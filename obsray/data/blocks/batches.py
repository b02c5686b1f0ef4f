"""Blocks as users see them: rows, or batches in numpy, pandas or pyarrow form.

On the way back, a column gets the type that it had, if that holds its values exactly.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.data.blocks import building, columns, frames, snapshots, types
from obsray.data.exceptions import SchemaError

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
Column = Any
T = TypeVar("T")

_FORMATS = {"default": "numpy", "numpy": "numpy", "pandas": "pandas", "pyarrow": "pyarrow", None: "pyarrow"}
_ROWS_AT_ONCE = 4096


def check_format(batch_format: str | None) -> str:
    if batch_format not in _FORMATS:
        raise ValueError(f"batch_format must be 'numpy', 'pandas' or 'pyarrow', not {batch_format!r}")
    return _FORMATS[batch_format]


def _converted(table: pa.Table, convert: Callable[[pa.ChunkedArray], T]) -> dict[str, T]:
    found = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            found[name] = convert(column)
        except columns.CONVERSION_ERRORS as error:
            raise SchemaError(
                f"the column {name!r} cannot leave Arrow unchanged: {error}. Use batch_format='pyarrow'."
            ) from error
    return found


def to_rows(table: pa.Table) -> Iterator[Row]:
    for start in range(0, len(table), _ROWS_AT_ONCE):
        values = _converted(table.slice(start, _ROWS_AT_ONCE), columns.to_values)
        for row in zip(*values.values(), strict=True):
            yield dict(zip(values, row, strict=False))


def from_rows(rows: Sequence[Mapping[str, Any]], source: pa.Table | None = None) -> pa.Table:
    """`source` is the block from whose rows they were made."""
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    if rows and not names:
        raise ValueError("a row needs at least one column")
    origins = Origins(source)
    return _table({name: to_column(name, [row.get(name) for row in rows], origins) for name in names})


def _table(arrays: Mapping[Any, Any]) -> pa.Table:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise ValueError(f"the columns differ in length: {lengths}")
    _refuse_repeats(list(map(str, arrays)))
    schema = pa.schema([(str(name), array.type) for name, array in arrays.items()])
    return pa.Table.from_arrays(list(arrays.values()), schema=schema)


def _refuse_repeats(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise SchemaError(f"two columns have one name: {names}")


def to_batch(table: pa.Table, batch_format: str, *, writable: bool = False) -> Any:
    if batch_format == "pyarrow":
        return table
    if batch_format == "pandas":
        return to_pandas(table)
    arrays = _converted(table, columns.to_numpy)
    return {name: _writable(array) for name, array in arrays.items()} if writable else arrays


def _writable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _writable(item) for key, item in value.items()} if type(value) is dict else value
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == object and value.ndim == 1:
        first = next((item for item in value if item is not None), None)
        if isinstance(first, np.ndarray | dict):
            return np.fromiter(map(_writable, value), object, len(value))
    return value if value.flags.writeable else value.copy()


def to_pandas(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(_converted(table, frames.to_series))


class Origins:
    """Finds the column of a block that a column of a function's result came from. For one thread."""

    def __init__(self, source: pa.Table | None = None, batch: Any = None) -> None:
        self._by_name = {} if source is None else dict(zip(source.column_names, source.columns, strict=True))
        given = batch.items() if isinstance(batch, dict) or _is_pandas(batch, "DataFrame") else ()
        # The objects are held, so that no other gets their ids.
        self._held = {name: _hallmark(values) for name, values in given}
        self._by_id = {id(mark): self._by_name[name] for name, mark in self._held.items()}

    def of(self, name: str, values: Any) -> pa.ChunkedArray | None:
        """The column that was given as these very values, or else the one of that name."""
        return self._by_id.get(id(_hallmark(values)), self._by_name.get(name))

    @functools.cached_property
    def addresses(self) -> set[int]:
        chunks = (chunk for column in self._by_name.values() for chunk in column.chunks)
        return {buffer.address for chunk in chunks for buffer in chunk.buffers() if buffer is not None}


def _hallmark(values: Any) -> Any:
    """An object that a column still has when it is given another name."""
    if getattr(values, "dtype", None) == np.dtype(object) and np.ndim(values) == 1:
        first = next((value for value in values if value is not None), None)
        if isinstance(first, np.ndarray | dict | list):
            return first
    return values


def from_batch(batch: Any, origins: Origins | None = None) -> pa.Table:
    """A function's result as a table. With `origins`, arrays that the function could change are copied."""
    if isinstance(batch, pa.Table | pa.RecordBatch):
        _refuse_repeats(batch.column_names)
        table = batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])
        if origins is None or not table.num_columns:
            return table
        copies = [snapshots.of_column(column, origins.addresses) for column in table.columns]
        return pa.Table.from_arrays(copies, schema=table.schema)
    if _is_pandas(batch, "DataFrame"):
        batch = frames.all_series(batch)
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"it returned {type(batch).__name__}, where a batch is a dict of arrays, a pandas DataFrame or "
            "a pyarrow Table. To return one array, name it: {'result': array}"
        )
    return _table({name: to_column(name, values, origins) for name, values in batch.items()})


def _is_pandas(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), kind, ()))


def to_column(name: str, values: Any, origins: Origins | None = None) -> Column:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return snapshots.of_column(values, origins.addresses) if origins else values
    before = origins.of(name, values) if origins else None
    encoded = before is not None and pa.types.is_dictionary(before.type)
    like = pa.null() if before is None else before.type.value_type if encoded else before.type
    if hasattr(values, "isna") and not hasattr(values, "index"):
        # An index, or one of pandas' own arrays.
        values = sys.modules["pandas"].Series(values)
    if _is_pandas(values, "Series"):
        column = frames.from_series(str(name), values, like)
    elif isinstance(values, list | tuple | range):
        column = building.from_values(str(name), values, like)
    elif not hasattr(values, "__array__") or np.ndim(values) == 0:
        raise TypeError(f"the column {name!r} must be an array or a list, not {type(values).__name__}")
    else:
        array = np.asanyarray(values)
        if origins and array.dtype != object and not snapshots.is_frozen(array):
            array = _copy(array)
        column = _from_numpy(str(name), array, before, like)
    return _encoded_as(column, columns.single(before)) if encoded else column


def _copy(array: NDArray[Any]) -> NDArray[Any]:
    if type(array) is not np.ndarray or array.dtype.kind not in "iuf" or array.nbytes < 1 << 16:
        return array.copy()
    # Arrow's pool uses its pages again, where numpy would ask the kernel for new ones.
    copy = np.frombuffer(pa.allocate_buffer(array.nbytes), array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _from_numpy(name: str, array: NDArray[Any], before: pa.ChunkedArray | None, like: pa.DataType) -> Column:
    """Undoes what a column loses in numpy, which has no nulls and no time zones."""
    if before is None or array.ndim > 1 or type(array) is not np.ndarray:
        return building.from_array(name, array, like)
    if array.dtype.char in "efd" and array.dtype.isnative and _has_nulls(before) and types.is_number(like):
        floats = columns.from_floats(array)
        if pa.types.is_integer(like) and array.dtype == np.float64:
            # The cast refuses fractions, and whatever is out of the type's range.
            with contextlib.suppress(pa.ArrowInvalid):
                return floats.cast(like) if columns.magnitude(floats) < columns.EXACT_IN_FLOAT else floats
        return floats
    column = building.from_array(name, array, like)
    if array.dtype.kind != "M":
        return column
    if pa.types.is_timestamp(like) and like.tz and pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp(column.type.unit, like.tz))
    if like == pa.date64() and array.dtype == np.dtype("M8[ms]"):
        days = array.astype("M8[D]")
        return pa.array(days).cast(like) if np.array_equal(days, array, equal_nan=True) else column
    return column


def _has_nulls(column: pa.ChunkedArray) -> bool:
    return any(columns.decoded(chunk).null_count for chunk in column.chunks)


def _encoded_as(column: Column, before: pa.Array) -> Column:
    """With the dictionary that it had, and so the order of its categories, if that has all its values."""
    with contextlib.suppress(pa.ArrowException):
        if pa.types.is_dictionary(column.type):
            same = column.type.value_type == before.type.value_type
            return column.cast(before.type) if same and column.type.ordered == before.type.ordered else column
        if column.type == before.type.value_type:
            indices = pc.index_in(columns.single(column), before.dictionary, skip_nulls=True)
            if indices.null_count == column.null_count:
                indices = indices.cast(before.type.index_type)
                return pa.DictionaryArray.from_arrays(indices, before.dictionary, ordered=before.type.ordered)
    return column
