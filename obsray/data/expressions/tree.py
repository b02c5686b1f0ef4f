"""An expression is a tree of columns, constants and calls, which the optimiser can read."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import building, tables
from obsray.data.datatype import arrow_type
from obsray.data.expressions import kernels, namespaces

COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
TESTS = COMPARISONS | {
    "is_in",
    "str.starts_with",
    "str.ends_with",
    "str.contains",
    "str.match",
    "str.match_regex",
}
"""Given text and constants, these fail for every value or for none."""


def _binary(name: str, *, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        other = other if isinstance(other, Expr) else lit(other)
        return Call(
            name, functools.partial(kernels.binary, name), (other, self) if swapped else (self, other)
        )

    return method


def _unary(name: str, function: Callable[[str, Any], Any], kernel: str = "") -> Callable[["Expr"], "Expr"]:
    return lambda self: self._call(name, functools.partial(function, kernel or name))


def _arrow(kernel: str, value: Any) -> Any:
    return pc.call_function(kernel, [kernels.plain(value)])


class Expr:
    """Built from `col`, `lit` and Python's operators. Use `&`, `|` and `~` for and, or and not."""

    @property
    def columns(self) -> frozenset[str]:
        """The names of the columns that it reads."""
        return frozenset()

    @property
    def calls_user(self) -> bool:
        return False

    @property
    def name(self) -> str | None:
        """The name of its result, if it is a column or has an alias."""
        return None

    def compute(self, table: pa.Table) -> Any:
        raise NotImplementedError

    def renamed(self, names: Mapping[str, str]) -> "Expr":
        """The same expression of columns with other names."""
        return self

    def evaluate(self, table: pa.Table) -> pa.Array | pa.ChunkedArray:
        tables.require(table.schema, sorted(self.columns))
        value = self.compute(table)
        return pa.repeat(value, len(table)) if isinstance(value, pa.Scalar) else value

    def _call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Expr":
        return Call(name, functools.partial(function, **kwargs) if kwargs else function, (self,), args)

    def alias(self, name: str) -> "Expr":
        return Alias(self, name)

    def is_null(self) -> "Expr":
        return self._call("is_null", pc.is_null)

    def is_not_null(self) -> "Expr":
        return self._call("is_not_null", pc.is_valid)

    def is_in(self, values: Iterable[Any]) -> "Expr":
        return self._call("is_in", kernels.is_in, building.from_values("is_in", list(values)))

    def not_in(self, values: Iterable[Any]) -> "Expr":
        return ~self.is_in(values)

    def cast(self, target_type: Any, *, safe: bool = True) -> "Expr":
        """To a `DataType`, or an Arrow type or its name. If `safe`, a value that would change is an error."""
        return self._call("cast", kernels.cast, arrow_type(target_type), safe)

    def __bool__(self) -> bool:
        raise TypeError("an expression is not true or false: use &, | and ~, with parentheses")

    __invert__ = _unary("~", _arrow, "invert")
    __neg__ = negate = _unary("negate", _arrow, "negate_checked")
    __abs__ = abs = _unary("abs", _arrow, "abs_checked")
    sign, is_nan, is_finite, is_inf = (_unary(n, _arrow) for n in ("sign", "is_nan", "is_finite", "is_inf"))
    ceil, floor, round, trunc = (_unary(n, kernels.rounded) for n in ("ceil", "floor", "round", "trunc"))
    ln, log10, log2, exp = (_unary(n, kernels.of_floats) for n in ("ln", "log10", "log2", "exp"))
    sin, cos, tan = (_unary(n, kernels.of_floats) for n in ("sin", "cos", "tan"))
    asin, acos, atan = (_unary(n, kernels.of_floats) for n in ("asin", "acos", "atan"))
    __add__, __radd__ = _binary("+"), _binary("+", swapped=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", swapped=True)
    __mul__ = __rmul__ = _binary("*")
    __pow__ = power = _binary("**")
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("//"), _binary("//", swapped=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", swapped=True)
    __and__ = __rand__ = _binary("&")
    __or__ = __ror__ = _binary("|")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__ = _binary("==")  # type: ignore[assignment]
    __ne__ = _binary("!=")  # type: ignore[assignment]

    @property
    def dt(self) -> "namespaces.Times[Expr]":
        return namespaces.Times(self._call)

    @property
    def list(self) -> "namespaces.Lists[Expr]":
        return namespaces.Lists(self._call)

    arr = list

    @property
    def struct(self) -> "namespaces.Structs[Expr]":
        return namespaces.Structs(self._call)

    @property
    def map(self) -> "namespaces.Maps[Expr]":
        return namespaces.Maps(self._call)

    @property
    def str(self) -> "namespaces.Texts[Expr]":
        return namespaces.Texts(self._call)


@dataclass(frozen=True, eq=False, repr=False)
class Column(Expr):
    """The values of one column."""

    column: str

    @property
    def columns(self) -> frozenset[str]:
        return frozenset([self.column])

    @property
    def name(self) -> str:
        return self.column

    def compute(self, table: pa.Table) -> Any:
        return table[self.column]

    def renamed(self, names: Mapping[str, str]) -> Expr:
        return Column(names.get(self.column, self.column))

    def __repr__(self) -> str:
        return self.column


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expr):
    """One value for all rows."""

    value: pa.Scalar

    def compute(self, table: pa.Table) -> Any:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value.as_py()) if pa.types.is_string(self.value.type) else str(self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expr):
    """A function of the values of its operands, and then of its constant arguments."""

    operator: str
    function: Callable[..., Any]
    operands: tuple[Expr, ...]
    arguments: tuple[Any, ...] = ()
    is_users: bool = False

    @functools.cached_property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(operand.columns for operand in self.operands))

    @functools.cached_property
    def calls_user(self) -> bool:
        return self.is_users or any(operand.calls_user for operand in self.operands)

    def compute(self, table: pa.Table) -> Any:
        values = [operand.compute(table) for operand in self.operands]
        if self.operator in TESTS and not self.is_users:
            first, *rest = values
            if kernels.is_encoded_text(first) and all(isinstance(x, pa.Scalar) for x in rest):
                return kernels.on_dictionary(lambda some: self.function(some, *rest, *self.arguments), first)
        return self.function(*values, *self.arguments)

    def renamed(self, names: Mapping[str, str]) -> Expr:
        return replace(self, operands=tuple(operand.renamed(names) for operand in self.operands))

    def __repr__(self) -> str:
        if self.operator in kernels.OPERATORS:
            return f"({self.operands[0]!r} {self.operator} {self.operands[1]!r})"
        shown = [
            x[:8].to_pylist() + ["..."] * (len(x) > 8) if isinstance(x, pa.Array) else x
            for x in self.arguments
        ]
        return f"{self.operator}({', '.join(map(repr, [*self.operands, *shown]))})"


class Alias(Call):
    """An expression with a name for its result."""

    def __init__(self, operand: Expr, name: str) -> None:
        super().__init__("alias", _itself, (operand,), (name,))

    @property
    def name(self) -> str:
        return str(self.arguments[0])

    def renamed(self, names: Mapping[str, str]) -> Expr:
        return Alias(self.operands[0].renamed(names), self.name)


def _itself(value: Any, name: str) -> Any:
    return value


@dataclass(frozen=True)
class Unnest:
    """Stands for a column for each field of a struct, in `with_columns`."""

    expr: Expr


def col(name: str) -> Expr:
    return Column(name)


def lit(value: Any) -> Expr:
    return Literal(value if isinstance(value, pa.Scalar) else building.from_values("lit", [value])[0])


def unnest(expr: Expr) -> Unnest:
    return Unnest(expr)
