"""Makes a column from Python values, without changing any of them.

Arrow's own inference makes 1.0 of `True` beside a float, and a date of a datetime beside a date. So
values are sorted into families here, and only one family, or a mix that loses nothing, is a column.
`like` is the type that the column had before. It is kept if it holds the values exactly.
"""

import contextlib
import datetime as dt
import decimal
import functools
import itertools
import reprlib
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obsray.data.blocks import columns, snapshots, times, types
from obsray.data.exceptions import SchemaError

Values = Sequence[Any]

_UNKNOWN = pa.null()
_FAMILIES: tuple[tuple[Any, str], ...] = (
    (bool | np.bool_, "truth"), (dt.timedelta | np.timedelta64, "duration"), (int | np.integer, "whole"),
    (float | np.float32 | np.float16, "float"), (decimal.Decimal, "decimal"), (str, "text"),
    (bytes | bytearray | memoryview, "bytes"), (dt.date | np.datetime64, "moment"), (dt.time, "time"),
    (pa.MonthDayNano, "interval"), (list | tuple, "list"), (dict, "dict"), (uuid.UUID, "uuid"),
    (pa.Scalar, "scalar"),
)  # fmt: skip
_MIXES = {
    frozenset({"whole", "float"}): "float",
    frozenset({"whole", "decimal"}): "decimal",
    frozenset({"list", "array"}): "list",
}


class _NoOneTypeError(Exception):
    """No Arrow type holds all the values of a column."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""


def from_values(name: str, values: Values, like: pa.DataType = _UNKNOWN) -> pa.Array:
    """Arrays become tensors. A column of values that Arrow has no type for is pickled."""
    try:
        return _column(values, like)
    except _NoOneTypeError as error:
        raise SchemaError(
            f"the values of the column {name + error.path!r} have no one type: {error.problem}. "
            "Convert them to one type, and give None for a missing value."
        ) from None


def from_array(name: str, array: NDArray[Any], like: pa.DataType = _UNKNOWN) -> pa.Array:
    if not _is_odd(array):
        return columns.from_numpy(array)
    values = list(array)
    if pa.types.is_null(like) and array.dtype == object and _are_lists(values):
        like = pa.list_(_UNKNOWN)
    return from_values(name, values, like)


def from_stored_array(name: str, array: NDArray[Any]) -> pa.Array:
    """For what a .npy file holds."""
    if array.ndim == 1 and array.dtype.char in "efd" and array.dtype.isnative:
        return columns.from_stored_floats(array)
    return from_array(name, array)


def _are_lists(values: Values) -> bool:
    """numpy and pandas show a column of lists as arrays of one dimension and any length."""
    shapes = set()
    for value in values:
        if value is not None and not (isinstance(value, np.ndarray) and value.ndim == 1):
            return False
        shapes.add(None if value is None else value.shape)
    return len(shapes - {None}) > 1


def _is_odd(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "OcV" or array.dtype == np.longdouble


@functools.lru_cache(1024)
def _family(kind: Any) -> str:
    for classes, family in _FAMILIES:
        if issubclass(kind, classes):
            return family
    return "array" if snapshots.is_array(kind) else "object"


def _without_markers(values: Values, classes: set[type]) -> Values:
    """With None for the missing values of numpy and pandas."""
    pandas = sys.modules.get("pandas")
    markers = classes & {type(pandas.NA), type(pandas.NaT)} if pandas else set()
    if markers or classes & {np.datetime64, np.timedelta64}:
        numpy = np.datetime64 | np.timedelta64
        return [None if type(v) in markers or (isinstance(v, numpy) and np.isnat(v)) else v for v in values]
    return values


def _column(values: Values, like: pa.DataType) -> pa.Array:
    classes = set(map(type, values))
    if (cleaned := _without_markers(values, classes)) is not values:
        values, classes = cleaned, set(map(type, cleaned))
    classes.discard(type(None))
    if not classes:
        return pa.nulls(len(values), like)
    if pa.types.is_dictionary(like):
        array = _column(values, like.value_type)
        with contextlib.suppress(pa.ArrowException):
            return array.dictionary_encode().cast(like) if array.type == like.value_type else array
        return array
    if isinstance(like, pa.BaseExtensionType) and not (types.is_tensor(like) or types.holds_pickles(like)):
        array = _column(values, like.storage_type)
        wrapped = array.type == like.storage_type and like != pa.uuid()
        return pa.ExtensionArray.from_storage(like, array) if wrapped else array
    families = frozenset(map(_family, classes))
    family = next(iter(families)) if len(families) == 1 else _MIXES.get(families)
    if "scalar" in families:
        return _column([_unboxed(value) for value in values], like)
    if "array" in families and any(_is_boxed(value) for value in values):
        return _column([np.asarray(value)[()] if _is_boxed(value) else value for value in values], like)
    if family is None:
        hollow = not any(value for value in values if isinstance(value, list | tuple | dict))
        if hollow and "object" in families and families <= {"object", "list", "dict"}:
            return columns.objects(values)
        kinds = zip(map(_family, map(type, values)), values, strict=True)
        examples = {family: value for family, value in kinds if value is not None}
        raise _NoOneTypeError(f"there are {' and '.join(map(reprlib.repr, list(examples.values())[:2]))}")
    try:
        return _BUILDERS[family](values, classes, like)
    except columns.CONVERSION_ERRORS as error:
        raise _NoOneTypeError(str(error)) from None


def _unboxed(value: Any) -> Any:
    return columns.to_values(pa.repeat(value, 1))[0] if isinstance(value, pa.Scalar) else value


def _is_boxed(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 and snapshots.is_array(type(value))


def _in_first(values: Values, *kinds: pa.DataType | None) -> pa.Array:
    """In the first type that takes them. For types whose conversion raises rather than rounds."""
    *others, last = kinds
    for kind in others:
        with contextlib.suppress(*columns.CONVERSION_ERRORS):
            return pa.array(values, kind)
    return pa.array(values, last)


def _own_type(classes: set[type]) -> pa.DataType | None:
    """The type of numpy's numbers, if all are of one."""
    (kind, *others) = classes
    return pa.from_numpy_dtype(kind) if not others and issubclass(kind, np.generic) else None


def _wholes(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    kind = _own_type(classes) or (like if pa.types.is_integer(like) else pa.int64())
    if classes != {int}:
        values = [None if value is None else int(value) for value in values]
    with contextlib.suppress(*columns.CONVERSION_ERRORS):
        return _in_first(values, kind, pa.int64(), pa.uint64())
    present = [value for value in values if value is not None]
    if not any(-(2**63) <= value < 2**64 for value in present):
        return columns.objects(values)
    raise ValueError(f"no integer of 64 bits holds both {min(present)} and {max(present)}")


def _floats(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    kind = _own_type(classes) or like
    if classes != {float}:
        for value in values:
            if isinstance(value, int | np.integer) and float(value) != int(value):
                raise ValueError(f"some are floats, and a float would round {value}")
        values = [None if value is None else float(value) for value in values]
    array = pa.array(values, pa.float64())
    if kind in (pa.float32(), pa.float16()):
        wide = array.to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = wide.astype(f"f{kind.byte_width}")
        if np.array_equal(narrow, wide, equal_nan=True):
            return pa.array(narrow, mask=array.is_null().to_numpy(zero_copy_only=False))
    return array


def _decimals(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    values = [decimal.Decimal(int(v)) if isinstance(v, int | np.integer) else v for v in values]
    if odd := [value for value in values if value is not None and not value.is_finite()]:
        raise ValueError(f"a column of decimals cannot hold {odd[0]!r}")
    if pa.types.is_decimal(like):
        with contextlib.suppress(*columns.CONVERSION_ERRORS):
            if (array := pa.array(values, like)).to_pylist() == values:
                return array
    return pa.array(values)


def _texts(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    array = pa.array(values, like if types.is_text(like) else pa.string())
    return pa.array(values, pa.large_string()) if isinstance(array, pa.ChunkedArray) else array


def _bytes(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    array = _in_first(values, like if types.is_bytes(like) else pa.binary(), pa.binary())
    return pa.array(values, pa.large_binary()) if isinstance(array, pa.ChunkedArray) else array


def _uuids(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    storage = pa.array([None if value is None else value.bytes for value in values], pa.binary(16))
    return pa.ExtensionArray.from_storage(pa.uuid(), storage)


def _times(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    zoned = {value.tzinfo is not None for value in values if value is not None}
    if len(zoned) > 1:
        raise ValueError("some have a time zone and some have none")
    return columns.objects(values) if True in zoned else times.times_of_day(values, classes, like)


def _mask(values: Values) -> pa.Array | None:
    missing = [value is None for value in values]
    return pa.array(missing, pa.bool_()) if True in missing else None


def _offsets(values: Values) -> NDArray[Any]:
    return np.cumsum([0, *(0 if value is None else len(value) for value in values)])


def _lists(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    present = [value for value in values if value is not None]
    if pa.types.is_map(like) and (maps := _maps(values, like)) is not None:
        return maps
    item_like = like.value_type if types.is_list(like) else _UNKNOWN
    if classes == {np.ndarray} and _are_alike(present) and {value.ndim for value in present} == {1}:
        flat = np.concatenate(present)
        items = columns.from_numpy(flat)
        if pa.types.is_dictionary(item_like):
            items = _column(flat.tolist(), item_like)
    else:
        try:
            items = _inner(list(itertools.chain.from_iterable(present)), item_like)
        except _NoOneTypeError:
            # Such as pairs of a name and a score: no row has a type of Arrow's, so none loses one.
            if any(len(value) and _has_a_type(list(value)) for value in present):
                raise
            return columns.objects(values)
    offsets = _offsets(values)
    large = offsets[-1] >= 2**31 or pa.types.is_large_list(like)
    array = (pa.LargeListArray if large else pa.ListArray).from_arrays(offsets, items, mask=_mask(values))
    if pa.types.is_fixed_size_list(like) and {len(value) for value in present} == {like.list_size}:
        starts = np.repeat(offsets[:-1], like.list_size) + np.tile(np.arange(like.list_size), len(values))
        gaps = np.repeat([value is None for value in values], like.list_size)
        spread = items.take(pa.array(starts, mask=gaps)) if gaps.any() else items
        return pa.FixedSizeListArray.from_arrays(spread, like.list_size, mask=_mask(values))
    return array


def _inner(values: Values, like: pa.DataType) -> pa.Array:
    """The items of lists, or a field of dicts. There, new flat arrays are lists, which every tool reads."""
    first = next((value for value in values if value is not None), None)
    flat = pa.types.is_null(like) and isinstance(first, np.ndarray) and first.ndim == 1
    return _column(values, pa.list_(_UNKNOWN) if flat else like)


def _has_a_type(values: Values) -> bool:
    try:
        _column(values, _UNKNOWN)
    except _NoOneTypeError:
        return False
    return True


def _maps(values: Values, like: pa.DataType) -> pa.Array | None:
    """`None` unless each value is a dict or a list of pairs."""
    entries = [value.items() if isinstance(value, dict) else value for value in values if value is not None]
    pairs = list(itertools.chain.from_iterable(entries))
    if not all(isinstance(pair, tuple) and len(pair) == 2 and pair[0] is not None for pair in pairs):
        return None
    keys = _column([key for key, _ in pairs], like.key_type)
    items = _column([item for _, item in pairs], like.item_type)
    return pa.MapArray.from_arrays(pa.array(_offsets(values), pa.int32()), keys, items, mask=_mask(values))


def _dicts(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    if pa.types.is_map(like) and (maps := _maps(values, like)) is not None:
        return maps
    names = dict.fromkeys(itertools.chain.from_iterable(value for value in values if value is not None))
    if not all(isinstance(name, str) for name in names):
        return columns.objects(values)
    if not names:
        return pa.array(values, pa.struct([]))
    known = {field.name: field.type for field in like} if pa.types.is_struct(like) else {}
    fields = []
    for name in names:
        try:
            members = [None if value is None else value.get(name) for value in values]
            fields.append(_inner(members, known.get(name, _UNKNOWN)))
        except _NoOneTypeError as error:
            error.path = f".{name}{error.path}"
            raise
    return pa.StructArray.from_arrays(fields, list(names), mask=_mask(values))


def _are_alike(arrays: Sequence[NDArray[Any]]) -> bool:
    return len({array.dtype for array in arrays}) == 1 and not _is_odd(arrays[0])


def _tensors(values: Values, classes: set[type], like: pa.DataType) -> pa.Array:
    arrays = [None if value is None else np.asanyarray(value) for value in values]
    present = [array for array in arrays if array is not None]
    flat = all(array.ndim == 1 for array in present)
    if any(np.ma.is_masked(array) for array in present if type(array) is not np.ndarray):
        return _column([None if array is None else array.tolist() for array in arrays], like)
    if flat and (types.is_list(like) or any(array.dtype == object for array in present)):
        return _lists(arrays, {np.ndarray}, like)
    if any(map(_is_odd, present)):
        if not all(map(_is_odd, present)):
            raise ValueError(f"there are arrays of {sorted({str(array.dtype) for array in present})}")
        return columns.objects(arrays)
    if not _are_alike(present):
        arrays = _in_one_dtype(arrays)
    shapes = {None if array is None else array.shape for array in arrays}
    if isinstance(like, pa.FixedShapeTensorType) and shapes == {None, tuple(like.shape)}:
        dense = columns.from_numpy(np.stack([array for array in arrays if array is not None]))
        missing = np.array([array is None for array in arrays])
        return dense.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    if len(shapes) > 1 or isinstance(like, types.RaggedTensorType):
        return columns.ragged(arrays)
    return columns.from_numpy(np.stack(arrays))  # type: ignore[arg-type]


def _in_one_dtype(arrays: list[Any]) -> list[Any]:
    # The dtype of an empty array, such as `np.array([])`, is an accident.
    filled = [a for a in arrays if a is not None and a.size] or [a for a in arrays if a is not None]
    dtypes = {array.dtype for array in filled}
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("iuf"):
        raise ValueError(f"there are arrays of {sorted(map(str, dtypes))}")
    common = np.result_type(*dtypes)
    for array in filled:
        whole = array.dtype.kind in "iu" and common.kind == "f"
        if whole and max(int(array.max(initial=0)), -int(array.min(initial=0))) > columns.EXACT_IN_FLOAT:
            raise ValueError(f"some are arrays of {common}, which would round those of {array.dtype}")
    return [None if array is None else array.astype(common) for array in arrays]


_BUILDERS: dict[str, Callable[[Values, set[type], pa.DataType], pa.Array]] = {
    "truth": lambda values, *_: pa.array(values, pa.bool_()),
    "interval": lambda values, *_: pa.array(values, pa.month_day_nano_interval()),
    "object": lambda values, *_: columns.objects(values),
    "whole": _wholes, "float": _floats, "decimal": _decimals, "text": _texts, "bytes": _bytes, "uuid": _uuids,
    "moment": times.moments, "duration": times.durations, "time": _times,
    "list": _lists, "dict": _dicts, "array": _tensors,
}  # fmt: skip
