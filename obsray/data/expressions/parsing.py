"""Expressions from text."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from obsray.data.expressions.tree import Expr, col, lit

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
