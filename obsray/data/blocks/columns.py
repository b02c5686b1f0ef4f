"""One column from Arrow to numpy or Python values, and from plain numpy arrays. No value changes."""

import decimal
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.base import pickling, stored
from obsray.data.blocks import times, types
from obsray.data.blocks.types import ObjectType, RaggedTensorType, is_tensor

CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
EXACT_IN_FLOAT = 2**53

_KEPT_NAN = {2: 0x7E2D, 4: 0x7FC0_5A2D, 8: 0x7FF8_0000_005A_2D00}
"""By size in bytes, the bits of a NaN that was NaN in Arrow too. Any other NaN may stand for a null."""
_STORED_NULL = {2: 0x7E4E, 4: 0x7FC0_4E4C, 8: 0x7FF8_0000_004E_4C00}
"""The bits of the NaN that stands for a null in a file, where any other NaN is one."""


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column as one array, copied only if it is in several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def needs_copy_to_select(kind: pa.DataType) -> bool:
    """From a slice of fixed-size lists of fixed-size lists, Arrow's `take` and `filter` give wrong rows."""
    fixed = [part for part in types.within(kind) if pa.types.is_fixed_size_list(part)]
    return len(fixed) > 1


def from_numpy(array: NDArray[Any]) -> pa.Array:
    """For a dtype that Arrow has. `building.from_array` takes any."""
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
    if array.dtype.kind in "SUT":
        # Given the array itself, Arrow ends each value at its first zero byte.
        return pa.array(array.tolist(), pa.binary() if array.dtype.kind == "S" else pa.string())
    if array.dtype.kind in "Mm":
        array = times.in_arrow_unit(array)
    return pa.array(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def from_floats(array: NDArray[Any]) -> pa.Array:
    """NaN becomes null, unless `to_floats` gave it for a NaN."""
    nan = np.isnan(array)
    if not nan.any():
        return _flat(array)
    kept = array.view(f"u{array.itemsize}") == _KEPT_NAN[array.itemsize]
    return pa.array(np.where(nan, array.dtype.type("nan"), array), mask=nan & ~kept)


def to_floats(array: pa.Array) -> NDArray[Any]:
    """Nulls become NaN. The column's own NaNs get other bits, which slicing and copying keep."""
    floats: NDArray[Any] = array.to_numpy(zero_copy_only=False, writable=True)
    nan = np.isnan(floats)
    if np.count_nonzero(nan) > array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        floats.view(f"u{floats.itemsize}")[nan & valid] = _KEPT_NAN[floats.itemsize]
    return floats


def to_stored_floats(array: pa.Array) -> NDArray[Any]:
    floats: NDArray[Any] = array.to_numpy(zero_copy_only=False, writable=True)
    nulls = array.is_null().to_numpy(zero_copy_only=False)
    floats.view(f"u{floats.itemsize}")[nulls] = _STORED_NULL[floats.itemsize]
    return floats


def from_stored_floats(array: NDArray[Any]) -> pa.Array:
    nulls = array.view(f"u{array.itemsize}") == _STORED_NULL[array.itemsize]
    return pa.array(array, mask=nulls) if nulls.any() else _flat(array)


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
    pickled = [None if value is None else pickling.dumps(value) for value in values]
    return pa.ExtensionArray.from_storage(ObjectType(), pa.array(pickled, pa.large_binary()))


def decoded(array: pa.Array) -> pa.Array:
    """The values of a column that is encoded by a dictionary or by runs."""
    if isinstance(array, pa.RunEndEncodedArray):
        return decoded(pc.run_end_decode(array))
    return decoded(array.dictionary_decode()) if isinstance(array, pa.DictionaryArray) else array


def to_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Numbers and tensors without nulls are read-only views of the block; the rest are copies."""
    array = decoded(single(column))
    kind = array.type
    if len(array) and not array.null_count and (dtype := _DTYPES.get(kind.id)):
        view = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
        view.flags.writeable = False
        return view
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count:
        stacked = to_numpy(array.storage.flatten()).reshape(len(array), *kind.shape)
        return stacked.transpose(0, *(axis + 1 for axis in kind.permutation)) if kind.permutation else stacked
    if pa.types.is_floating(kind) and array.null_count:
        return to_floats(array)
    if not _numpy_holds(array):
        return cells(array)
    converted: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return converted


def _numpy_holds(array: pa.Array) -> bool:
    """Whether Arrow's own conversion keeps every value."""
    kind = array.type
    if pa.types.is_integer(kind):
        return not array.null_count or magnitude(array) < EXACT_IN_FLOAT
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        times.refuse_not_a_time(array)
        return True
    plain = types.is_text(kind) or types.is_bytes(kind) or pa.types.is_date(kind)
    return bool(plain or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def unscaled(column: pa.Array | pa.ChunkedArray) -> NDArray[Any] | None:
    """The digits of 128-bit decimals as `int64`. `None` if there are none, or one is null or does not fit."""
    if not len(column) or column.null_count or not pa.types.is_decimal128(column.type):
        return None
    array = single(column)
    words = np.frombuffer(array.buffers()[1], "<i8", 2 * len(array), 16 * array.offset)
    low = np.ascontiguousarray(words[::2])
    if low.min() >= 0:
        return None if np.bitwise_or.reduce(words[1::2]) else low
    return low if np.array_equal(words[1::2], low >> 63) else None


def from_unscaled(digits: NDArray[Any], scale: int) -> pa.Array:
    words = np.empty((len(digits), 2), "<i8")
    words[:, 0], words[:, 1] = digits, digits >> 63
    return pa.Array.from_buffers(pa.decimal128(38, scale), len(digits), [None, pa.py_buffer(words)])


def magnitude(column: pa.Array | pa.ChunkedArray) -> Any:
    """The greatest absolute value, or 0."""
    if (digits := unscaled(column)) is not None:
        return decimal.Decimal(f"{max(-int(digits.min()), int(digits.max()))}e{-column.type.scale}")
    ends = [end or 0 for end in pc.min_max(column).as_py().values()]
    # `abs` would round a decimal to the precision of the thread's context.
    return max(end.copy_abs() if isinstance(end, decimal.Decimal) else abs(end) for end in ends)


_DTYPES = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}


def cells(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """An array of Python values, in which lists are arrays too."""
    return np.fromiter(to_values(column, lists_as_arrays=True), object, len(column))


def to_values(column: pa.Array | pa.ChunkedArray, *, lists_as_arrays: bool = False) -> list[Any]:
    if isinstance(column, pa.ChunkedArray) and column.num_chunks != 1:
        parts = (to_values(chunk, lists_as_arrays=lists_as_arrays) for chunk in column.chunks)
        return list(itertools.chain.from_iterable(parts))
    array = decoded(single(column))
    kind = array.type
    values: list[Any]
    if kind.id in _DTYPES and not array.null_count:
        values = to_numpy(array).tolist()
    elif isinstance(kind, ObjectType):
        values = [None if data is None else stored.loads(data) for data in array.storage.to_pylist()]
    elif is_tensor(kind):
        values = _around_nulls(array, _present_tensors(array.drop_null() if array.null_count else array))
    elif pa.types.is_struct(kind):
        names = [field.name for field in kind]
        if len(set(names)) < len(names):
            raise ValueError(f"a dict cannot hold the fields {names}")
        fields = [to_values(field, lists_as_arrays=lists_as_arrays) for field in array.flatten()]
        rows = zip(*fields, strict=True) if fields else [()] * len(array)
        values = _without_nulls(array, list(map(dict, map(zip, itertools.repeat(names), rows))))
    elif pa.types.is_map(kind) or types.is_list(kind):
        values = _lists(array, lists_as_arrays)
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        values = times.to_values(array)
    else:
        values = array.to_pylist()
    return values


def items_of(array: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
    """The items of all lists or maps, and where each row's begin and the last one's end."""
    if pa.types.is_map(array.type):
        edges = to_numpy(array.offsets) if len(array) else np.zeros(1, np.int32)
        return array.values[edges[0] : edges[-1]], edges - edges[0]
    lengths = to_numpy(pc.list_value_length(array).fill_null(0))
    return array.flatten(), np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _lists(array: pa.Array, as_arrays: bool) -> list[Any]:
    items, edges = items_of(array)
    flat: Any
    if pa.types.is_map(array.type):
        flat = list(zip(*(to_values(side) for side in items.flatten()), strict=True))
    elif not as_arrays:
        flat = to_values(items)
    else:
        items = decoded(items)
        plain = types.is_number(items.type) or pa.types.is_boolean(items.type)
        flat = to_numpy(items) if plain and not items.null_count else cells(items)
    return _without_nulls(array, [flat[start:stop] for start, stop in itertools.pairwise(edges.tolist())])


def _without_nulls(array: pa.Array, values: list[Any]) -> list[Any]:
    """With None in place of whatever is stored under a null."""
    for index in pc.indices_nonzero(array.is_null()).to_pylist() if array.null_count else ():
        values[index] = None
    return values


def _around_nulls(array: pa.Array, present: list[Any]) -> list[Any]:
    values = iter(present)
    return [next(values) if valid else None for valid in array.is_valid().to_pylist()]


def _present_tensors(array: pa.Array) -> list[NDArray[Any]]:
    if isinstance(array.type, pa.FixedShapeTensorType):
        return list(to_numpy(array))
    data = array.storage.field("data")
    flat, offsets = to_numpy(data.values), data.offsets.to_pylist()
    shapes = array.storage.field("shape").to_pylist()
    return [flat[offsets[i] : offsets[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]
