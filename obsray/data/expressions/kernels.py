"""What the operators of expressions compute, where one call of Arrow would be wrong or would fail."""

import contextlib
import decimal
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import casting, columns, keys, tables, types

_DIGITS = 38


def plain(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value
    return casting.computable(value if isinstance(value, pa.ChunkedArray) else pa.chunked_array([value]))


def _alike(left: Any, right: Any) -> tuple[Any, Any]:
    """Arrow has no type for uint64 with a signed number."""
    left, right = plain(left), plain(right)
    if pa.uint64() in (left.type, right.type) and all(pa.types.is_integer(x.type) for x in (left, right)):
        for kind in (pa.int64(), pa.uint64(), pa.decimal128(20, 0)):
            with contextlib.suppress(pa.ArrowInvalid):
                return left.cast(kind), right.cast(kind)
    return left, right


def binary(name: str, left: Any, right: Any) -> Any:
    return _BINARY[name](*_alike(left, right))


def _kernel(name: str) -> Callable[..., Any]:
    return lambda *values: pc.call_function(name, list(values))


def _comparison(name: str, function: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    """Arrow refuses a whole number that the float beside it could not hold. Python compares the two exactly."""

    def apply(left: Any, right: Any) -> Any:
        try:
            return pc.call_function(name, [left, right])
        except pa.ArrowInvalid:
            if not (types.is_number(left.type) and types.is_number(right.type)):
                raise
        return _row_by_row(function, left, right, pa.bool_())

    return apply


def _as_float(value: Any) -> Any:
    return value.cast(pa.float64(), safe=False)


def _arithmetic(name: str) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if pa.float64() in (left.type, right.type):
            # As in Python, a whole number beside a float is rounded to one.
            left, right = (_as_float(x) if pa.types.is_integer(x.type) else x for x in (left, right))
        try:
            return pc.call_function(name, [left, right])
        except pa.ArrowInvalid:
            kinds = [x.type for x in (left, right)]
            exact = all(pa.types.is_decimal128(kind) or pa.types.is_integer(kind) for kind in kinds)
            if not exact or all(map(pa.types.is_integer, kinds)):
                raise
        return _of_long_decimals(name, left, right)

    return apply


def _of_long_decimals(name: str, left: Any, right: Any) -> Any:
    """Arrow refuses operands whose types could give more than 38 digits. This fails only if a value has more."""
    scales = [getattr(x.type, "scale", 0) for x in (left, right)]
    scale = sum(scales) if name == "multiply_checked" else max(scales)
    if scale > _DIGITS:
        raise OverflowError(f"the result would have {scale} digits after the point, and {_DIGITS} fit")
    sides = [x if pa.types.is_decimal(x.type) else x.cast(pa.decimal128(20, 0)) for x in (left, right)]
    with contextlib.suppress(pa.ArrowInvalid):
        short = [x.cast(pa.decimal128(18, x.type.scale)) for x in sides]
        return pc.call_function(name, short).cast(pa.decimal128(_DIGITS, scale))
    with decimal.localcontext(prec=160):
        function = {"add_checked": operator.add, "subtract_checked": operator.sub}.get(name, operator.mul)
        return _row_by_row(function, sides[0], sides[1], pa.decimal128(_DIGITS, scale))


def _row_by_row(function: Callable[[Any, Any], Any], left: Any, right: Any, kind: Any = None) -> Any:
    size = max((len(side) for side in (left, right) if not isinstance(side, pa.Scalar)), default=None)
    if size is None:
        return _row_by_row(function, pa.repeat(left, 1), right, kind)[0]
    lists = ([x.as_py()] * size if isinstance(x, pa.Scalar) else x.to_pylist() for x in (left, right))
    pairs = zip(*lists, strict=True)
    return pa.array([None if a is None or b is None else function(a, b) for a, b in pairs], kind)


def _add(left: Any, right: Any) -> Any:
    if types.is_text(left.type) and types.is_text(right.type):
        kind = tables.common_type("", left.type, right.type)
        return pc.binary_join_element_wise(left.cast(kind), right.cast(kind), pa.scalar("", kind))
    return _arithmetic("add_checked")(left, right)


def _divide(left: Any, right: Any) -> Any:
    return pc.divide(_as_float(left), _as_float(right))


def _by_python(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """For floats and decimals, where a quotient that is computed first would already be rounded."""
    size = max((len(side) for side in (left, right) if not isinstance(side, pa.Scalar)), default=None)
    if size is None:
        return _by_python(function, pa.repeat(left, 1), right)[0]
    if pa.types.is_floating(left.type) or pa.types.is_floating(right.type):
        left, right = (pa.repeat(x, size) if isinstance(x, pa.Scalar) else x for x in (left, right))
        with np.errstate(all="ignore"):
            floats = function(columns.to_numpy(_as_float(left)), columns.to_numpy(_as_float(right)))
        return pa.array(floats, mask=columns.to_numpy(pc.or_(left.is_null(), right.is_null())))
    with decimal.localcontext(prec=160):
        return _row_by_row(lambda a, b: _floored(function, a, b), left, right)


def _floored(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`Decimal` rounds a quotient towards zero, where Python's other numbers round it down."""
    if not right:
        raise ZeroDivisionError("division by zero")
    rest = left % right
    if rest and (rest < 0) != (right < 0):
        rest += right
    return rest if function is operator.mod else (left - rest) // right


def _floor_divide(left: Any, right: Any) -> Any:
    if not (pa.types.is_integer(left.type) and pa.types.is_integer(right.type)):
        return _by_python(operator.floordiv, left, right)
    # Arrow rounds towards zero, and Python down.
    quotient = pc.divide_checked(left, right)
    if pa.types.is_unsigned_integer(quotient.type):
        return quotient
    inexact = pc.not_equal(pc.multiply(quotient, right), left)
    lower = pc.and_(inexact, pc.xor(pc.less(left, 0), pc.less(right, 0)))
    return pc.subtract(quotient, lower.cast(quotient.type))


def _modulo(left: Any, right: Any) -> Any:
    if not (pa.types.is_integer(left.type) and pa.types.is_integer(right.type)):
        return _by_python(operator.mod, left, right)
    return pc.subtract(left, pc.multiply(_floor_divide(left, right), right))


def is_in(column: Any, members: pa.Array) -> Any:
    """Arrow would cast the members to the column's type, even text to numbers and floats to fewer bits."""
    column, members = _alike(column, members)
    kind = tables.common_type("is_in", column.type, members.type)
    return pc.is_in(keys.with_equal_bits(column.cast(kind)), keys.with_equal_bits(members.cast(kind)))


def rounded(name: str, value: Any) -> Any:
    """Arrow would make floats of whole numbers."""
    return value if pa.types.is_integer(value.type) else pc.call_function(name, [plain(value)])


def of_floats(name: str, value: Any) -> Any:
    return pc.call_function(name, [value if pa.types.is_floating(value.type) else _as_float(plain(value))])


def cast(value: Any, kind: pa.DataType, safe: bool) -> Any:
    return value.cast(kind, safe=safe)


def is_encoded_text(value: Any) -> bool:
    kind = value.type
    return (
        isinstance(value, pa.ChunkedArray) and pa.types.is_dictionary(kind) and types.is_text(kind.value_type)
    )


def on_dictionary(function: Callable[[Any], Any], column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Applies a test that cannot fail to each distinct value, in place of each row."""
    results = []
    for chunk in column.chunks:
        values, indices = chunk.dictionary, chunk.indices
        if len(values) >= len(chunk):
            results.append(columns.single(function(columns.decoded(chunk))))
            continue
        if indices.null_count:
            indices = indices.cast(pa.int64()).fill_null(len(values))
            values = pa.concat_arrays([values, pa.nulls(1, values.type)])
        results.append(columns.single(function(values)).take(indices))
    return pa.chunked_array(results, pa.bool_())


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": _add, "-": _arithmetic("subtract_checked"), "*": _arithmetic("multiply_checked"), "/": _divide,
    "//": _floor_divide, "%": _modulo, "**": _arithmetic("power_checked"),
    "&": _kernel("and_kleene"), "|": _kernel("or_kleene"),
    "<": _comparison("less", operator.lt), "<=": _comparison("less_equal", operator.le),
    ">": _comparison("greater", operator.gt), ">=": _comparison("greater_equal", operator.ge),
    "==": _comparison("equal", operator.eq), "!=": _comparison("not_equal", operator.ne),
}  # fmt: skip
OPERATORS = frozenset(_BINARY)
