"""Aggregations that collect or count a column's values. As in the others, NaN counts as null."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data import arguments
from obsray.data.aggregate.arrow import Aggregation, Column, Kernel, Mean
from obsray.data.aggregate.custom import InPython
from obsray.data.blocks import columns, tables, types


def hashable(value: Any) -> Any:
    """Lists and arrays become tuples, and NaN becomes `None`."""
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(hashable, value.tolist() if isinstance(value, np.ndarray) else value))
    return None if value != value else value


def in_order(values: Any) -> list[Any]:
    """Nulls come last."""

    def key(value: Any) -> Any:
        return value is None, tuple(map(key, value)) if isinstance(
            value, tuple
        ) else 0 if value is None else value

    return sorted(values, key=key)


class _OfColumn(InPython):
    """Reads one column, and keeps a Python value for each group."""

    _label: str

    def __init__(self, on: str | None, ignore_nulls: bool, alias_name: str | None) -> None:
        super().__init__(on, ignore_nulls, alias_name or f"{self._label}({on})")

    def needs(self) -> frozenset[str] | None:
        return Aggregation.needs(self)

    def started(self, results: list[Column], table: pa.Table) -> list[Column]:
        return super().started(results, pa.table([columns.single(self._values(table))], [self.on]))


class AsList(_OfColumn):
    """All values, in the order of the rows."""

    _label = "list"

    def __init__(self, on: str, alias_name: str | None = None, ignore_nulls: bool = False) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def _values(self, table: pa.Table) -> Column:
        return super()._values(table) if self.ignore_nulls else table[self.on]

    def _of_block(self, block: pa.Table) -> list[Any]:
        return [
            value
            for value in columns.to_values(block.column(0))
            if value is not None or not self.ignore_nulls
        ]

    def _of_states(self, states: Sequence[Any]) -> list[Any]:
        return list(itertools.chain.from_iterable(states))

    def _result(self, state: Any) -> Any:
        return state


class _Counting(_OfColumn):
    """The state is how often each distinct value occurs."""

    _of_items: Any = False

    def _of_block(self, block: pa.Table) -> Counter[Any]:
        column = columns.single(block.column(0))
        if self._of_items and isinstance(column.type, pa.FixedShapeTensorType):
            column = column.storage
        if self._of_items and types.is_list(column.type):
            column = pa.concat_arrays([column.flatten(), pa.nulls(column.null_count, column.type.value_type)])
        counts: Counter[Any] = Counter()
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            values = columns.to_values(column)
            if self._of_items and types.is_tensor(column.type):
                values = [item for value in values for item in ([None] if value is None else value)]
            counts.update(map(hashable, values))
        else:
            values, numbers = pc.value_counts(column).flatten()
            for value, number in zip(columns.to_values(values), numbers.to_pylist(), strict=True):
                counts[hashable(value)] += number
        if self.ignore_nulls:
            del counts[None]
        return counts

    def _of_states(self, states: Sequence[Any]) -> Counter[Any]:
        total: Counter[Any] = Counter()
        for state in states:
            total.update(state)
        return total

    def _commonest(self, state: Counter[Any], count: int) -> list[Any]:
        return sorted(in_order(state), key=lambda value: -state[value])[:count]


class Unique(_Counting):
    """The distinct values, in order. With `encode_lists`, those of the items of a column of lists."""

    _label = "unique"

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = False,
        alias_name: str | None = None,
        encode_lists: Any = None,
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)
        self._of_items = encode_lists

    def _result(self, state: Any) -> Any:
        return in_order(state)


class CountDistinct(_Counting):
    _label = "count_distinct"

    def __init__(self, on: str, ignore_nulls: bool = True, alias_name: str | None = None) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def _result(self, state: Any) -> Any:
        return len(state)


class ValueCounter(_Counting):
    """`{"values": [...], "counts": [...]}`, in the order of the values. Nulls are left out."""

    _label = "value_counter"

    def __init__(self, on: str, alias_name: str | None = None) -> None:
        super().__init__(on, True, alias_name)

    def _result(self, state: Any) -> Any:
        values = in_order(state)
        return {"values": values, "counts": [state[value] for value in values]}


class TopKUnique(_Counting):
    """The `k` commonest values. Of equally common ones, the least comes first."""

    _label = "topk_unique"

    def __init__(
        self,
        on: str,
        k: int,
        ignore_nulls: bool = False,
        alias_name: str | None = None,
        encode_lists: bool = False,
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)
        self._k, self._of_items = arguments.whole("k", k), encode_lists

    def _result(self, state: Any) -> Any:
        return self._commonest(state, self._k)


class ApproximateTopK(_Counting):
    """The `k` commonest values and their counts, each too low by at most the rows over `2**log_capacity`."""

    _label = "approx_topk"

    def __init__(
        self,
        on: str,
        k: int,
        log_capacity: int = 15,
        alias_name: str | None = None,
        encode_lists: bool = False,
    ) -> None:
        super().__init__(on, True, alias_name)
        self._k, self._of_items = arguments.whole("k", k), encode_lists
        self._capacity = 2 ** arguments.whole("log_capacity", log_capacity)

    def _of_block(self, block: pa.Table) -> Counter[Any]:
        return self._of_states([super()._of_block(block)])

    def _of_states(self, states: Sequence[Any]) -> Counter[Any]:
        # The summary of Misra and Gries.
        total = super()._of_states(states)
        cut = sorted(total.values(), reverse=True)[self._capacity] if len(total) > self._capacity else 0
        return Counter({value: count - cut for value, count in total.items() if count > cut})

    def _result(self, state: Any) -> Any:
        name = "value" if self.on == "count" else self.on
        return [{name: value, "count": state[value]} for value in self._commonest(state, self._k)]


def _share(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}")
    return value


class Quantile(_OfColumn):
    """The exact quantile. Between two values it is a float on the line between them. A group must fit in memory."""

    _label = "quantile"

    def __init__(
        self, on: str | None = None, q: float = 0.5, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        super().__init__(on, ignore_nulls, alias_name)
        self._q = _share("q", q)

    def _of_block(self, block: pa.Table) -> list[pa.Array]:
        return [columns.single(self._numbers(block))]

    def _of_states(self, states: Sequence[Any]) -> list[pa.Array]:
        return list(itertools.chain.from_iterable(states))

    def _result(self, state: Any) -> Any:
        column = tables.concat([pa.table([array], [self.on]) for array in state]).column(0)
        if column.null_count == len(column) or (column.null_count and not self.ignore_nulls):
            return None
        values = columns.single(column).drop_null().sort()
        place = (len(values) - 1) * Fraction(str(self._q))
        low, high = (values[index].as_py() for index in (math.floor(place), math.ceil(place)))
        if low == high or not (math.isfinite(low) and math.isfinite(high)):
            return float(low) if low == high else float(low) + float(high)
        return float(Fraction(low) + (Fraction(high) - Fraction(low)) * (place % 1))


class ApproximateQuantile(_OfColumn):
    """For each quantile a value of the column, as a float, whose rank is off by about `1 / quantile_precision`."""

    _label = "approx_quantile"

    def __init__(
        self,
        on: str,
        quantiles: Sequence[float],
        quantile_precision: int = 800,
        alias_name: str | None = None,
    ) -> None:
        super().__init__(on, True, alias_name)
        self._quantiles = [_share("a quantile", one) for one in quantiles]
        self._points = 4 * arguments.whole("quantile_precision", quantile_precision)

    def _of_block(self, block: pa.Table) -> Any:
        values = columns.to_numpy(self._numbers(block).cast(pa.float64(), safe=False).drop_null())
        return self._of_states([(values, np.ones(len(values), np.int64))])

    def _of_states(self, states: Sequence[Any]) -> Any:
        """Sorted values, each of which stands for some rows up to it. The least and the greatest always stay."""
        values, weights = (np.concatenate([state[i] for state in states]) for i in (0, 1))
        order = np.argsort(values, kind="stable")
        values, ranks = values[order], np.cumsum(weights[order])
        if len(values) > self._points:
            kept = np.unique(np.searchsorted(ranks, np.linspace(0, ranks[-1], self._points)))
            values, ranks = values[kept], ranks[kept]
        return values, np.diff(ranks, prepend=0)

    def _result(self, state: Any) -> Any:
        values, ranks = state[0], np.cumsum(state[1])
        return (
            [float(values[np.searchsorted(ranks, q * ranks[-1])]) for q in self._quantiles]
            if len(values)
            else None
        )


class _Percentage(Mean):
    """The mean of a test of each row, times 100."""

    def finish(self, state: list[Column]) -> Column:
        return pc.multiply(super().finish(state), 100.0)

    def _test(self, table: pa.Table) -> Column:
        raise NotImplementedError

    def start(self, table: pa.Table) -> list[Kernel]:
        return Mean("test").start(pa.table({"test": self._test(table).cast(pa.int64())}))


class MissingValuePercentage(_Percentage):
    def __init__(self, on: str, alias_name: str | None = None) -> None:
        super().__init__(on, True, alias_name or f"missing_pct({on})")

    def _test(self, table: pa.Table) -> Column:
        return self._values(table).is_null()


class ZeroPercentage(_Percentage):
    """Of the values, or without `ignore_nulls` of all rows."""

    def __init__(self, on: str, ignore_nulls: bool = True, alias_name: str | None = None) -> None:
        super().__init__(on, True, alias_name or f"zero_pct({on})")
        self._of_all_rows = not ignore_nulls

    def _test(self, table: pa.Table) -> Column:
        zero = pc.equal(self._numbers(table).cast(pa.float64(), safe=False), 0.0)
        return zero.fill_null(False) if self._of_all_rows else zero
