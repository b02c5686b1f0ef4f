"""Column expressions for `filter(expr=...)` and `with_column`, computed by Arrow."""

import ast
import contextlib
import decimal
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import building, casting, columns, tables, types

__all__ = ["Expr", "col", "lit"]


def _binary(function: Any, *, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        other = other if isinstance(other, Expr) else lit(other)
        left, right = (other, self) if swapped else (self, other)

        def compute(table: pa.Table) -> Any:
            return function(*_alike(left.compute(table), right.compute(table)))

        return Expr(compute, left.columns | right.columns)

    return method


def _alike(left: Any, right: Any) -> tuple[Any, Any]:
    """Arrow has no type for uint64 with a signed number."""
    left, right = (casting.computable(x) if isinstance(x, pa.ChunkedArray) else x for x in (left, right))
    if pa.uint64() in (left.type, right.type) and all(pa.types.is_integer(x.type) for x in (left, right)):
        for kind in (pa.int64(), pa.uint64(), pa.decimal128(20, 0)):
            with contextlib.suppress(pa.ArrowInvalid):
                return left.cast(kind), right.cast(kind)
    return left, right


def _kernel(name: str) -> Callable[..., Any]:
    return lambda *values: pc.call_function(name, list(values))


def _as_float(value: Any) -> Any:
    return value.cast(pa.float64(), safe=False)


def _arithmetic(name: str) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if pa.float64() in (left.type, right.type):
            # As in Python, a whole number beside a float is rounded to one.
            left, right = (_as_float(x) if pa.types.is_integer(x.type) else x for x in (left, right))
        return pc.call_function(name, [left, right])

    return apply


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
    left, right = (pa.repeat(side, size) if isinstance(side, pa.Scalar) else side for side in (left, right))
    if pa.types.is_floating(left.type) or pa.types.is_floating(right.type):
        with np.errstate(all="ignore"):
            floats = function(columns.to_numpy(_as_float(left)), columns.to_numpy(_as_float(right)))
        return pa.array(floats, mask=columns.to_numpy(pc.or_(left.is_null(), right.is_null())))
    with decimal.localcontext(prec=160):
        pairs = zip(left.to_pylist(), right.to_pylist(), strict=True)
        return pa.array([None if a is None or b is None else _floored(function, a, b) for a, b in pairs])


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


def _is_in(column: Any, members: pa.Array) -> Any:
    """Arrow would cast the members to the column's type, even text to numbers and floats to fewer bits."""
    column, members = _alike(column, members)
    kind = tables.common_type("is_in", column.type, members.type)
    return pc.is_in(column.cast(kind), value_set=members.cast(kind))


class Expr:
    """Built from `col`, `lit` and Python's operators. Use `&`, `|` and `~` for and, or and not."""

    def __init__(self, compute: Callable[[pa.Table], Any], columns: frozenset[str]) -> None:
        self.compute = compute
        self.columns = columns

    def evaluate(self, table: pa.Table) -> pa.Array | pa.ChunkedArray:
        tables.require(table.schema, sorted(self.columns))
        value = self.compute(table)
        return pa.repeat(value, len(table)) if isinstance(value, pa.Scalar) else value

    def _then(self, function: Callable[[Any], Any]) -> "Expr":
        return Expr(lambda table: function(self.compute(table)), self.columns)

    def is_null(self) -> "Expr":
        return self._then(_kernel("is_null"))

    def is_not_null(self) -> "Expr":
        return self._then(_kernel("is_valid"))

    def is_in(self, values: Iterable[Any]) -> "Expr":
        members = building.from_values("is_in", list(values))
        return self._then(lambda column: _is_in(column, members))

    def not_in(self, values: Iterable[Any]) -> "Expr":
        return ~self.is_in(values)

    def __invert__(self) -> "Expr":
        return self._then(_kernel("invert"))

    def __neg__(self) -> "Expr":
        return self._then(_kernel("negate_checked"))

    def __bool__(self) -> bool:
        raise TypeError("an expression is not true or false: use &, | and ~, with parentheses")

    __add__, __radd__ = _binary(_add), _binary(_add, swapped=True)
    __sub__ = _binary(_arithmetic("subtract_checked"))
    __rsub__ = _binary(_arithmetic("subtract_checked"), swapped=True)
    __mul__ = __rmul__ = _binary(_arithmetic("multiply_checked"))
    __truediv__, __rtruediv__ = _binary(_divide), _binary(_divide, swapped=True)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide), _binary(_floor_divide, swapped=True)
    __mod__, __rmod__ = _binary(_modulo), _binary(_modulo, swapped=True)
    __and__ = __rand__ = _binary(_kernel("and_kleene"))
    __or__ = __ror__ = _binary(_kernel("or_kleene"))
    __lt__, __le__ = _binary(_kernel("less")), _binary(_kernel("less_equal"))
    __gt__, __ge__ = _binary(_kernel("greater")), _binary(_kernel("greater_equal"))
    __eq__ = _binary(_kernel("equal"))  # type: ignore[assignment]
    __ne__ = _binary(_kernel("not_equal"))  # type: ignore[assignment]


def col(name: str) -> Expr:
    return Expr(lambda table: table[name], frozenset([name]))


def lit(value: Any) -> Expr:
    scalar = value if isinstance(value, pa.Scalar) else building.from_values("lit", [value])[0]
    return Expr(lambda _: scalar, frozenset())


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.And: operator.and_, ast.Or: operator.or_,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Not: operator.invert, ast.Invert: operator.invert,
    ast.USub: operator.neg, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt,
    ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


def parse(text: str) -> Expr:
    """An expression in Python's syntax whose names are columns. It is never executed as code."""
    try:
        parsed: Expr = _convert(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"cannot use the expression {text!r}: {error}") from None
    return parsed


def _convert(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return col(name)
        case ast.Constant(value):
            return lit(value)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_convert(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_convert(left), _convert(right))
        case ast.BoolOp(op, values):
            return functools.reduce(_OPERATORS[type(op)], map(_convert, values))
        case ast.Compare(left, ops, rights):
            return functools.reduce(operator.and_, map(_compare, [left, *rights], ops, rights))
    raise ValueError(f"{ast.unparse(node)} is not a column, a constant, arithmetic or a comparison")


def _compare(left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
    column = _convert(left)
    if isinstance(op, ast.In | ast.NotIn):
        found = column.is_in(ast.literal_eval(right))
        return found if isinstance(op, ast.In) else ~found
    if isinstance(right, ast.Constant) and right.value is None:
        if not isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
            raise ValueError("nothing is less or greater than None")
        return column.is_null() if isinstance(op, ast.Is | ast.Eq) else column.is_not_null()
    if type(op) not in _OPERATORS:
        raise ValueError("`is` compares only with None")
    return _OPERATORS[type(op)](column, _convert(right))
