"""The aggregations that Arrow's kernels compute."""

import contextlib
import decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import casting, columns, types
from obsray.data.exceptions import SchemaError

Column = Any
Kernel = tuple[Column | None, str, Any]
"""A column, the Arrow aggregate function to apply to each group of it, and the function's options."""

_HIGH = 2**32


class Aggregation:
    """A summary of one column, computed as a state for each block, and then by combining states."""

    name: str
    on: str | None
    ignore_nulls: bool

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        self.on = on
        self.ignore_nulls = ignore_nulls
        self.name = alias_name or f"{type(self).__name__.lower()}({on or ''})"

    def needs(self) -> frozenset[str] | None:
        if self.on is None:
            raise ValueError(f"{type(self).__name__} needs a column: {type(self).__name__}(on='name')")
        return frozenset([self.on])

    def start(self, table: pa.Table) -> list[Kernel]:
        """How to get the state of each group from rows."""
        raise NotImplementedError

    def started(self, results: list[Column], table: pa.Table) -> list[Column]:
        return results

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        """How to get one state from several of the same group."""
        raise NotImplementedError

    def combined(self, results: list[Column]) -> list[Column]:
        return results

    def finish(self, state: list[Column]) -> Column:
        return state[0]

    def _values(self, table: pa.Table) -> Column:
        """The column, with NaN as null: numpy and pandas batches turn one into the other."""
        column = casting.computable(table[self.on])
        if pa.types.is_floating(column.type) and any(map(_has_nan, column.chunks)):
            return pc.if_else(pc.is_nan(column), pa.scalar(None, column.type), column)
        return column

    def _numbers(self, table: pa.Table) -> Column:
        column = self._values(table)
        kind = column.type
        if not (types.is_number(kind) or pa.types.is_decimal(kind) or kind in (pa.bool_(), pa.null())):
            raise SchemaError(f"{self.name} needs numbers, and {self.on!r} is {types.describe(kind)}")
        return column

    def _options(self) -> Any:
        return pc.ScalarAggregateOptions(skip_nulls=self.ignore_nulls)


class Count(Aggregation):
    """Rows; with `on` and `ignore_nulls`, those that have a value there."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = False, alias_name: str | None = None
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def needs(self) -> frozenset[str]:
        return frozenset([self.on] if self.on else [])

    def start(self, table: pa.Table) -> list[Kernel]:
        return [
            (self._values(table), "count", None)
            if self.on and self.ignore_nulls
            else (None, "count_all", None)
        ]

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        return [(state[0], "sum", None)]


class Sum(Aggregation):
    """Exact for whole numbers and decimals. A sum of whole numbers beyond 64 bits is a decimal.

    Arrow's sums wrap around, so the state is two numbers, which stand for `low + high * 2**32`.
    """

    def start(self, table: pa.Table) -> list[Kernel]:
        values = self._numbers(table)
        if pa.types.is_integer(values.type):
            if columns.magnitude(values) * len(values) >= 2**63:
                return [(part, "sum", self._options()) for part in _carried(values)]
            values = values.cast(pa.int64())
        return [(self._with_room(values), "sum", self._options())]

    def started(self, results: list[Column], table: pa.Table) -> list[Column]:
        zeros = columns.from_numpy(np.zeros(len(results[0]), np.int64))
        return Sum.combined(self, [*results, zeros][:2])

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        return [(self._with_room(state[0]), "sum", self._options()), (state[1], "sum", None)]

    def combined(self, results: list[Column]) -> list[Column]:
        low, high = results
        if not pa.types.is_integer(low.type) or columns.magnitude(low) < _HIGH:
            return results
        low, carry = _carried(low)
        return [low, pc.add_checked(high, carry)]

    def finish(self, state: list[Column]) -> Column:
        low, high = state[:2]
        if pa.types.is_decimal(low.type):
            with contextlib.suppress(pa.ArrowInvalid):
                low = low.cast(pa.decimal128(38, low.type.scale))
        if not columns.magnitude(high):
            return low
        if not pa.types.is_integer(low.type):
            with decimal.localcontext(prec=100):
                pairs = zip(low.to_pylist(), high.to_pylist(), strict=True)
                return pa.array([None if a is None else a + b * _HIGH for a, b in pairs])
        whole = pa.decimal128(19, 0)
        scaled = pc.multiply(high.cast(whole), pa.scalar(decimal.Decimal(_HIGH)))
        total = pc.add(scaled, low.cast(whole)).cast(pa.decimal128(38, 0))
        return total.cast(pa.int64()) if columns.magnitude(total) < 2**63 else total

    def _with_room(self, values: Column) -> Column:
        kind = values.type
        if not pa.types.is_decimal(kind) or kind.precision + len(str(len(values))) <= 38:
            return values
        digits = (decimal.Decimal(columns.magnitude(values)) * len(values)).adjusted() + 1 + kind.scale
        if digits > 76:
            raise OverflowError(f"{self.name} would overflow a decimal of 76 digits")
        return values.cast(pa.decimal256(76, kind.scale)) if digits > 38 else values


def _has_nan(array: pa.Array) -> bool:
    if array.null_count or not len(array):
        return bool(pc.is_nan(array).true_count)
    # Quicker: numpy's minimum is NaN if any value is.
    return bool(np.isnan(columns.to_numpy(array).min()))


def _carried(values: Column) -> tuple[Column, Column]:
    """Whole numbers as `low` and `high`, each with the number's sign."""
    unit = pa.scalar(_HIGH, pa.uint64() if values.type == pa.uint64() else pa.int64())
    high = pc.divide(values, unit)
    return pc.subtract(values, pc.multiply(high, unit)).cast(pa.int64()), high.cast(pa.int64())


class Min(Aggregation):
    _function = "min"

    def start(self, table: pa.Table) -> list[Kernel]:
        column = self._values(table)
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            raise SchemaError(f"{self.name} cannot order {self.on!r}, which is {types.describe(column.type)}")
        return self.combine_states([column])

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        return [(state[0], self._function, self._options())]


class Max(Min):
    _function = "max"


class AbsMax(Max):
    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name or f"abs_max({on or ''})")

    def start(self, table: pa.Table) -> list[Kernel]:
        values = self._numbers(table)
        if pa.types.is_signed_integer(values.type):
            values = values.cast(pa.int64())
            if columns.magnitude(values) == 2**63:
                # The least number is its own negative, whose bits are right for an unsigned one.
                return self.combine_states([pc.abs(values).cast(pa.uint64(), safe=False)])
        return self.combine_states([values if values.type == pa.bool_() else pc.abs_checked(values)])


class Mean(Sum):
    """A float, from the exact sum."""

    def start(self, table: pa.Table) -> list[Kernel]:
        return [*super().start(table), (self._values(table), "count", None)]

    def started(self, results: list[Column], table: pa.Table) -> list[Column]:
        return [*super().started(results[:-1], table), results[-1]]

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        return [*super().combine_states(state), (state[2], "sum", None)]

    def combined(self, results: list[Column]) -> list[Column]:
        return [*super().combined(results[:2]), results[2]]

    def finish(self, state: list[Column]) -> Column:
        return pc.divide(super().finish(state).cast(pa.float64(), safe=False), state[2].cast(pa.float64()))


class Std(Aggregation):
    """The state is a count, a mean and a variance, which merge without the cancellation of squares."""

    def __init__(
        self, on: str | None = None, ddof: int = 1, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)
        self.ddof = ddof

    def start(self, table: pa.Table) -> list[Kernel]:
        values = self._numbers(table).cast(pa.float64(), safe=False)
        nulls = (values, "count", pc.CountOptions("only_null"))
        return [(values, "count", None), (values, "mean", None), (values, "variance", None), nulls]

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        return [*((column, "list", None) for column in state[:3]), (state[3], "sum", None)]

    def combined(self, results: list[Column]) -> list[Column]:
        lists = [columns.single(column) for column in results[:3]]
        group = columns.to_numpy(lists[0].value_parent_indices())
        count, mean, variance = (columns.to_numpy(pc.fill_null(column.flatten(), 0)) for column in lists)
        with np.errstate(all="ignore"):
            total = np.bincount(group, count)
            centre = np.bincount(group, count * mean) / np.maximum(total, 1)
            spread = np.bincount(group, count * (variance + (mean - centre[group]) ** 2)) / np.maximum(
                total, 1
            )
        return [*map(columns.from_numpy, (total.astype(np.int64), centre, spread)), results[3]]

    def finish(self, state: list[Column]) -> Column:
        count, variance, nulls = (columns.to_numpy(state[i]) for i in (0, 2, 3))
        with np.errstate(all="ignore"):
            deviation = np.where(count > self.ddof, np.sqrt(variance * count / (count - self.ddof)), np.nan)
        return pa.array(deviation, mask=(count == 0) | ((nulls > 0) & (not self.ignore_nulls)))
