"""Copies of rows, so that what a function does to a row after it gave it changes nothing."""

import datetime as dt
import decimal
import pickle
import sys
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from obsray.base import pickling
from obsray.data.blocks import columns, types

_PLAIN = frozenset(
    {type(None), bool, int, float, str, bytes, decimal.Decimal, dt.date, dt.datetime, dt.time, dt.timedelta}
)
_TEXT = frozenset({str})
_IMMUTABLE = (int, float, str, bytes, decimal.Decimal, dt.date, dt.time, dt.timedelta, uuid.UUID, np.generic)


class Pickled:
    """A value that Arrow has no type for, as it was when it was given. Unpickling gives the value."""

    def __init__(self, value: Any) -> None:
        self.kind = type(value)
        self.data: bytes = pickling.dumps(value)

    def __reduce__(self) -> Any:
        return pickle.loads, (self.data,)

    def __repr__(self) -> str:
        return f"a {self.kind.__name__}"


def of_row(row: Mapping[str, Any]) -> dict[str, Any]:
    if _PLAIN.issuperset(map(type, row.values())):
        return dict(row)
    return {name: value if type(value) in _PLAIN else _of(value) for name, value in row.items()}


def _of(value: Any) -> Any:
    if isinstance(value, list):
        return list(value) if _PLAIN.issuperset(map(type, value)) else list(map(_of, value))
    if isinstance(value, tuple):
        return value if _PLAIN.issuperset(map(type, value)) else tuple(map(_of, value))
    if isinstance(value, dict):
        named = _TEXT.issuperset(map(type, value)) or all(isinstance(key, str) for key in value)
        return of_row(value) if named else Pickled(value)
    if value is None or isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if isinstance(value, pa.Scalar):
        return value
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return [_of(item) for item in columns.to_values(value)]
    if (
        is_array(type(value))
        and not isinstance(getattr(value, "dtype", None), np.dtype)
        and hasattr(value, "isna")
    ):
        # As an array, one of pandas' columns with missing values would be floats.
        return [_of(item) for item in value]
    if is_array(type(value)):
        array = np.asanyarray(value)
        if array.dtype == object and array.ndim == 1:
            return np.fromiter(map(_of, array), object, len(array))
        return array if is_frozen(array) else array.copy()
    return Pickled(value)


def of_column(column: pa.Array | pa.ChunkedArray, given: Collection[int]) -> pa.Array | pa.ChunkedArray:
    """Arrow shares the memory of the numpy arrays that a column was made from, and does not say so.

    `given` has the addresses of the buffers that the function got, which need no copy.
    """
    if types.is_text(column.type) or types.is_bytes(column.type):
        return column
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([of_column(chunk, given) for chunk in column.chunks], column.type)
    changeable = any(b is not None and b.is_mutable and b.address not in given for b in column.buffers())
    return pa.concat_arrays([column]) if changeable and len(column) else column


def is_array(kind: type) -> bool:
    """Also a torch tensor or an image. A DataFrame is more than its array."""
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic) and not hasattr(kind, "columns")


def is_frozen(array: Any) -> bool:
    """Whether it is read-only, and no view of an array that is not."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    return True
