"""What can be known of a condition without its rows."""

import contextlib
import functools
import operator
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import tables, types
from obsray.data.expressions.tree import COMPARISONS, TESTS, Call, Column, Expr, Literal, col, lit

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_UNITS = ("s", "ms", "us", "ns")
_MOST_MEMBERS = 32
FAILURES = (pa.ArrowException, ValueError, TypeError, ArithmeticError)
"""What computing an expression may raise."""


def operator_of(expr: Expr) -> str | None:
    return expr.operator if isinstance(expr, Call) and not expr.is_users else None


def parts(expr: Expr, joiner: str = "&") -> list[Expr]:
    """The conditions that `&`, or else `|`, joins."""
    if isinstance(expr, Call) and operator_of(expr) == joiner:
        return [part for operand in expr.operands for part in parts(operand, joiner)]
    return [expr]


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, conditions)


def _is_exact(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def _widens(kind: pa.DataType, other: pa.DataType) -> bool:
    """Whether every value of a column survives the cast that comparing it with the other type needs."""
    if pa.types.is_timestamp(kind) and pa.types.is_timestamp(other):
        return _UNITS.index(kind.unit) >= _UNITS.index(other.unit)
    if pa.types.is_floating(kind):
        return types.is_number(other)
    if _is_exact(kind):
        # A long decimal gains digits beside a finer one.
        return (
            _is_exact(other) and getattr(kind, "precision", 20) + max(0, _scale(other) - _scale(kind)) <= 38
        )
    return kind == other or (types.is_text(kind) and types.is_text(other))


def _scale(kind: pa.DataType) -> int:
    return int(getattr(kind, "scale", 0))


def _has_no_bad_value(expr: Expr, schema: pa.Schema) -> bool:
    name = operator_of(expr)
    if not isinstance(expr, Call):
        return True
    if name in ("&", "|", "~", "is_null", "is_not_null"):
        return all(_has_no_bad_value(operand, schema) for operand in expr.operands)
    if name not in TESTS or not all(isinstance(x, Column | Literal) for x in expr.operands):
        return False
    kinds = [x.evaluate(tables.empty(schema)).type for x in expr.operands]
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    kinds.append(expr.arguments[0].type if name == "is_in" else kinds[0])
    pairs = zip(expr.operands, kinds, (kinds[1], kinds[0]), strict=False)
    return all(_widens(kind, other) for x, kind, other in pairs if isinstance(x, Column))


def cannot_fail(condition: Expr, schema: pa.Schema) -> bool:
    """Whether it is true, false or null for any row of these types. Only then may it see rows that it would not."""
    if not condition.columns <= {field.name for field in schema if not pa.types.is_null(field.type)}:
        return False
    with contextlib.suppress(*FAILURES):
        nulls = pa.table({name: pa.nulls(1, schema.field(name).type) for name in condition.columns})
        return _has_no_bad_value(condition, schema) and condition.evaluate(nulls).type == pa.bool_()
    return False


def implied(condition: Expr, names: frozenset[str]) -> Expr | None:
    """For alternatives that each say something of these columns, what follows for those columns alone."""
    alternatives = [
        [p for p in parts(one) if p.columns and p.columns <= names] for one in parts(condition, "|")
    ]
    return any_of(map(all_of, alternatives)) if all(alternatives) else None


def share_kept(condition: Expr) -> float:
    """A guess at the share of rows for which it is true. Only speed depends on it."""
    name = operator_of(condition)
    if isinstance(condition, Call) and name in ("&", "|", "~"):
        first, *rest = map(share_kept, condition.operands)
        return 1 - first if not rest else first * rest[0] if name == "&" else min(1.0, first + rest[0])
    return {"==": 0.1, "!=": 0.9, "is_not_null": 0.9}.get(name or "", 0.4 if name in COMPARISONS else 0.2)


def comparison(condition: Expr) -> tuple[str, str, pa.Scalar] | None:
    """The column, operator and constant, if it compares a column with a constant."""
    if isinstance(condition, Call) and operator_of(condition) in COMPARISONS:
        left, right = condition.operands
        if isinstance(left, Column) and isinstance(right, Literal):
            return left.column, condition.operator, right.value
        if isinstance(left, Literal) and isinstance(right, Column):
            return right.column, _MIRRORED[condition.operator], left.value
    return None


def _possible(condition: Expr, known: frozenset[str]) -> Expr:
    """A condition on the columns `min:NAME` and `max:NAME` that is false only if no row between them can pass."""
    name = operator_of(condition)
    if isinstance(condition, Call) and name in ("&", "|"):
        return (all_of if name == "&" else any_of)(_possible(x, known) for x in condition.operands)
    if isinstance(condition, Call) and name == "is_in" and isinstance(condition.operands[0], Column):
        members = condition.arguments[0]
        # Unlike `==`, it finds nulls and NaN, of which the bounds say nothing.
        if 0 < len(members) <= _MOST_MEMBERS and not pc.any(pc.is_null(members, nan_is_null=True)).as_py():
            return any_of(_possible(condition.operands[0] == member, known) for member in members)
    if (found := comparison(condition)) and found[0] in known and found[1] != "!=":
        low, high, value = col(f"min:{found[0]}"), col(f"max:{found[0]}"), lit(found[2])
        tests = {"<": low < value, "<=": low <= value, ">": high > value, ">=": high >= value}
        return tests.get(found[1], (low <= value) & (high >= value))
    return lit(True)


def may_match(condition: Expr, bounds: pa.Table) -> list[bool]:
    """For each row of `min:NAME` and `max:NAME`, whether rows within them may pass. A null bound is unknown."""
    known = frozenset(name.partition(":")[2] for name in bounds.column_names)
    answers = [True] * len(bounds)
    for part in parts(condition):
        # A condition that fails is left to the filter, which says so.
        with contextlib.suppress(*FAILURES):
            found = _possible(part, known).evaluate(bounds).to_pylist()
            answers = [before and now is not False for before, now in zip(answers, found, strict=True)]
    return answers
