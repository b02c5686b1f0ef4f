"""Aggregations whose state is a Python value, such as users' own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from obsray.data.aggregate.arrow import Aggregation, Column, Kernel
from obsray.data.blocks import batches, building, columns, tables, types

State = TypeVar("State")
Result = TypeVar("Result")


class InPython(Aggregation):
    """The state is one pickled value for each group."""

    def needs(self) -> frozenset[str] | None:
        return None

    def _of_block(self, block: pa.Table) -> Any:
        raise NotImplementedError

    def _of_states(self, states: Sequence[Any]) -> Any:
        raise NotImplementedError

    def _result(self, state: Any) -> Any:
        raise NotImplementedError

    def start(self, table: pa.Table) -> list[Kernel]:
        return [(columns.from_numpy(np.arange(len(table))), "list", None)]

    def started(self, results: list[Column], table: pa.Table) -> list[Column]:
        blocks = (tables.take(table, rows.values) for rows in results[0])
        return [columns.objects(list(map(self._of_block, blocks)))]

    def combine_states(self, state: list[Column]) -> list[Kernel]:
        return [(columns.single(state[0]).storage, "list", None)]

    def combined(self, results: list[Column]) -> list[Column]:
        groups = (pa.ExtensionArray.from_storage(types.ObjectType(), group.values) for group in results[0])
        return [columns.objects([self._of_states(columns.to_values(group)) for group in groups])]

    def finish(self, state: list[Column]) -> Column:
        return building.from_values(self.name, [self._result(value) for value in columns.to_values(state[0])])


class AggregateFn(InPython):
    """`init(None)` makes a state, `accumulate_row` or `accumulate_block` adds to it, `merge` joins two."""

    def __init__(
        self,
        init: Callable[[Any], Any],
        merge: Callable[[Any, Any], Any],
        name: str,
        accumulate_row: Callable[[Any, batches.Row], Any] | None = None,
        accumulate_block: Callable[[Any, pa.Table], Any] | None = None,
        finalize: Callable[[Any], Any] | None = None,
    ) -> None:
        if (accumulate_row is None) == (accumulate_block is None):
            raise ValueError("give exactly one of accumulate_row and accumulate_block")
        super().__init__(alias_name=name)
        self._init, self._merge, self._finalize = init, merge, finalize
        self._add_row, self._add_block = accumulate_row, accumulate_block

    def _of_block(self, block: pa.Table) -> Any:
        if self._add_block is not None:
            return self._add_block(self._init(None), block)
        assert self._add_row is not None
        return functools.reduce(self._add_row, batches.to_rows(block), self._init(None))

    def _of_states(self, states: Sequence[Any]) -> Any:
        return functools.reduce(self._merge, states)

    def _result(self, state: Any) -> Any:
        return self._finalize(state) if self._finalize else state


class AggregateFnV2(InPython, Generic[State, Result]):
    """Subclass it with `aggregate_block`, `combine` and, if needed, `finalize`. Blocks are Arrow tables."""

    def __init__(
        self, name: str, zero_factory: Callable[[], State], *, on: str | None, ignore_nulls: bool
    ) -> None:
        super().__init__(on, ignore_nulls, name)
        self._target_col_name, self._ignore_nulls, self._zero = on, ignore_nulls, zero_factory

    def get_target_column(self) -> str | None:
        return self.on

    def get_agg_name(self) -> str:
        return self.name.partition("(")[0]

    def aggregate_block(self, block: pa.Table) -> State | None:
        raise NotImplementedError

    def combine(self, current_accumulator: State, new: State) -> State:
        raise NotImplementedError

    def finalize(self, accumulator: State) -> Any:
        return accumulator

    def _of_block(self, block: pa.Table) -> Any:
        return self.aggregate_block(block)

    def _of_states(self, states: Sequence[Any]) -> Any:
        present = [state for state in states if state is not None]
        if not present or (len(present) < len(states) and not self.ignore_nulls):
            return None
        return functools.reduce(self.combine, present, self._zero())

    def _result(self, state: Any) -> Any:
        return None if state is None else self.finalize(state)
