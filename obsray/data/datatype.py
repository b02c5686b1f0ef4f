"""Names for the types of columns, for `Expr.cast` and `udf`."""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

__all__ = ["DataType"]

_OF_PYTHON = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_(), bytes: pa.binary()}


def arrow_type(kind: Any) -> pa.DataType:
    """From a `DataType`, an Arrow type or its name, a numpy dtype, or one of Python's plain types."""
    if isinstance(kind, DataType):
        return kind.to_arrow_dtype()
    if isinstance(kind, pa.DataType):
        return kind
    if isinstance(kind, str):
        return pa.type_for_alias(kind)
    return _OF_PYTHON[kind] if kind in _OF_PYTHON else pa.from_numpy_dtype(np.dtype(kind))


def _plain(name: str) -> Callable[[], "DataType"]:
    return staticmethod(lambda: DataType(pa.type_for_alias(name)))


@dataclass(frozen=True)
class DataType:
    """One column's type, such as `DataType.int64()` or `DataType.list(DataType.string())`."""

    kind: Any

    int8, int16, int32, int64 = map(_plain, ("int8", "int16", "int32", "int64"))
    uint8, uint16, uint32, uint64 = map(_plain, ("uint8", "uint16", "uint32", "uint64"))
    float32, float64, string, binary, bool = map(_plain, ("float32", "float64", "string", "binary", "bool"))

    def to_arrow_dtype(self) -> pa.DataType:
        return arrow_type(self.kind)

    def to_numpy_dtype(self) -> Any:
        return np.dtype(self.to_arrow_dtype().to_pandas_dtype())

    @staticmethod
    def from_arrow(arrow_type: pa.DataType) -> "DataType":
        return DataType(arrow_type)

    @staticmethod
    def from_numpy(numpy_dtype: Any) -> "DataType":
        return DataType(arrow_type(numpy_dtype))

    @staticmethod
    def struct(fields: Sequence[tuple[str, "DataType"]]) -> "DataType":
        return DataType(pa.struct([(name, arrow_type(kind)) for name, kind in fields]))

    @staticmethod
    def tensor(shape: Sequence[int], dtype: "DataType") -> "DataType":
        return DataType(pa.fixed_shape_tensor(arrow_type(dtype), builtins.list(shape)))

    @staticmethod
    def list(value_type: "DataType") -> "DataType":
        return DataType(pa.list_(arrow_type(value_type)))
