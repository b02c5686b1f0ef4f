"""One column, between Arrow on one side and numpy or Python values on the other."""

import math
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obsray.data.blocks.types import ObjectType, RaggedTensorType, is_tensor

CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column as one array, copied only if it is in several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def from_numpy(array: NDArray[Any]) -> pa.Array:
    if array.dtype == object or array.dtype.kind in "cV":
        return from_values(list(array))
    if array.ndim == 1:
        return _flat(array)
    size = math.prod(array.shape[1:])
    if size == 0:
        return ragged(list(array))
    values = _flat(array.reshape(-1))
    kind = pa.fixed_shape_tensor(values.type, array.shape[1:])
    return pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(values, size))


def _flat(array: NDArray[Any]) -> pa.Array:
    if type(array) is np.ndarray and array.dtype.kind in "iuf" and array.dtype.isnative:
        # `pa.array` would do, but imports pandas, which costs a new worker a third of a second.
        buffer = pa.py_buffer(np.ascontiguousarray(array))
        return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, buffer])
    return pa.array(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def from_values(values: Sequence[Any]) -> pa.Array:
    """Infer the type. Arrays become tensors, and whatever Arrow cannot hold is pickled."""
    first = next((value for value in values if value is not None), None)
    try:
        if _is_array(first):
            return _tensors([None if value is None else np.asarray(value) for value in values])
        if not isinstance(first, set | frozenset):
            return pa.array(values)
    except CONVERSION_ERRORS:
        pass
    return objects(values)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic | type)


def _tensors(arrays: list[Any]) -> pa.Array:
    if any(array is not None and array.dtype.kind in "OcV" for array in arrays):
        return pa.array(arrays)
    shapes = {None if array is None else array.shape for array in arrays}
    if shapes <= {(), None}:
        return pa.array([None if array is None else array[()] for array in arrays])
    return from_numpy(np.stack(arrays)) if len(shapes) == 1 else ragged(arrays)


def ragged(arrays: Sequence[Any], value_type: pa.DataType | None = None) -> pa.Array:
    present = [array.reshape(-1) for array in arrays if array is not None]
    values = _flat(np.concatenate(present)) if present else pa.array([], value_type or pa.float64())
    if value_type is not None:
        values = values.cast(value_type)
    offsets = np.cumsum([0, *(0 if array is None else array.size for array in arrays)])
    kind = RaggedTensorType(values.type)
    storage = pa.StructArray.from_arrays(
        [
            pa.LargeListArray.from_arrays(offsets, values),
            pa.array([() if array is None else array.shape for array in arrays], pa.list_(pa.int64())),
        ],
        fields=list(kind.storage_type),
        mask=pa.array([array is None for array in arrays], pa.bool_()),
    )
    return pa.ExtensionArray.from_storage(kind, storage)


def objects(values: Sequence[Any]) -> pa.Array:
    pickled = [None if value is None else cloudpickle.dumps(value) for value in values]
    return pa.ExtensionArray.from_storage(ObjectType(), pa.array(pickled, pa.large_binary()))


def to_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Numbers and tensors without nulls are read-only views of the block; the rest are copies."""
    array = single(column)
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count:
        return to_numpy(array.storage.flatten()).reshape(len(array), *kind.shape)
    if is_tensor(kind) or isinstance(kind, ObjectType):
        return np.fromiter(to_values(array), object, len(array))
    if pa.types.is_dictionary(kind):
        return to_numpy(array.dictionary_decode())
    if len(array) and not array.null_count and (dtype := _DTYPES.get(kind.id)):
        view = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
        view.flags.writeable = False
        return view
    converted: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return converted


_DTYPES = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"))
}


def to_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    kind = column.type
    if isinstance(kind, ObjectType):
        return [None if data is None else pickle.loads(data) for data in single(column).storage.to_pylist()]
    if is_tensor(kind):
        array = single(column)
        present = iter(_present_tensors(array.drop_null() if array.null_count else array))
        return [next(present) if valid else None for valid in array.is_valid().to_pylist()]
    values: list[Any] = (to_numpy(column).tolist() if kind.id in _DTYPES and not column.null_count
                         else column.to_pylist())  # fmt: skip
    return values


def _present_tensors(array: pa.Array) -> list[NDArray[Any]]:
    if isinstance(array.type, pa.FixedShapeTensorType):
        return list(to_numpy(array))
    data = array.storage.field("data")
    flat, offsets = to_numpy(data.values), data.offsets.to_pylist()
    shapes = array.storage.field("shape").to_pylist()
    return [flat[offsets[i] : offsets[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]
