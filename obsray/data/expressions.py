"""Column expressions for `filter(expr=...)` and `with_column`, computed by Arrow."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import tables

__all__ = ["Expr", "col", "lit"]


def _binary(function: Any, *, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        other = other if isinstance(other, Expr) else lit(other)
        left, right = (other, self) if swapped else (self, other)
        return Expr(lambda t: function(left.compute(t), right.compute(t)), left.columns | right.columns)

    return method


def _kernel(name: str) -> Callable[..., Any]:
    return lambda *values: pc.call_function(name, list(values))


def _add(left: Any, right: Any) -> Any:
    if pa.types.is_string(left.type):
        return pc.binary_join_element_wise(left, right, "")
    return pc.add_checked(left, right)


def _divide(left: Any, right: Any) -> Any:
    return pc.divide(left.cast(pa.float64(), safe=False), right.cast(pa.float64(), safe=False))


def _floor_divide(left: Any, right: Any) -> Any:
    if not (pa.types.is_integer(left.type) and pa.types.is_integer(right.type)):
        return pc.floor(_divide(left, right))
    # Arrow rounds towards zero, and Python down.
    quotient = pc.divide_checked(left, right)
    inexact = pc.not_equal(pc.multiply(quotient, right), left)
    lower = pc.and_(inexact, pc.xor(pc.less(left, 0), pc.less(right, 0)))
    return pc.subtract(quotient, lower.cast(quotient.type))


def _modulo(left: Any, right: Any) -> Any:
    return pc.subtract(left, pc.multiply(_floor_divide(left, right), right))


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
        members = pa.array(list(values))
        return self._then(lambda column: pc.is_in(column, value_set=members))

    def not_in(self, values: Iterable[Any]) -> "Expr":
        return ~self.is_in(values)

    def __invert__(self) -> "Expr":
        return self._then(_kernel("invert"))

    def __neg__(self) -> "Expr":
        return self._then(_kernel("negate_checked"))

    def __bool__(self) -> bool:
        raise TypeError("an expression is not true or false: use &, | and ~, with parentheses")

    __add__, __radd__ = _binary(_add), _binary(_add, swapped=True)
    __sub__ = _binary(_kernel("subtract_checked"))
    __rsub__ = _binary(_kernel("subtract_checked"), swapped=True)
    __mul__ = __rmul__ = _binary(_kernel("multiply_checked"))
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
    scalar = pa.scalar(value)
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
        return column.is_null() if isinstance(op, ast.Is | ast.Eq) else column.is_not_null()
    if type(op) not in _OPERATORS:
        raise ValueError("`is` compares only with None")
    return _OPERATORS[type(op)](column, _convert(right))
