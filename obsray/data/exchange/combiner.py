"""Applies aggregations to blocks: rows to states, states to fewer states, states to results."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.aggregate.arrow import Aggregation, Column, Kernel
from obsray.data.blocks import casting, columns, keys, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.exchange import dense
from obsray.data.work.stages import Needed, Stage

_HELD_BYTES = 8 << 20


class Combiner:
    """A table of states has the columns `key:<i>`, then `<aggregation>:<i>`, so no name can clash."""

    def __init__(self, by: Sequence[str], aggregations: Sequence[Aggregation]) -> None:
        for aggregation in aggregations:
            if not isinstance(aggregation, Aggregation):
                raise TypeError(f"expected an aggregation such as Sum('x'), not {aggregation!r}")
        self.by = list(by)
        self.key_names = [f"key:{i}" for i in range(len(by))]
        self.aggregations = list(aggregations)
        self.names: list[str] = []
        for aggregation in aggregations:
            name, copy = aggregation.name, 1
            while name in self.names or name in by:
                copy += 1
                name = f"{aggregation.name}_{copy}"
            self.names.append(name)
        needs = [aggregation.needs() for aggregation in aggregations]
        self.needed: Needed = None if None in needs else frozenset(by).union(*filter(None, needs))

    def start(self, table: pa.Table) -> pa.Table:
        tables.require(table.schema, [a.on for a in self.aggregations if a.on])
        kernels = [aggregation.start(table) for aggregation in self.aggregations]
        tables.require(table.schema, self.by)
        by, dictionaries = zip(*(_key(table, name) for name in self.by), strict=True) if self.by else ((), ())
        groups, results = self._group(list(by), kernels, len(table))
        groups = [
            group if values is None else casting.computable(pa.chunked_array([values]).take(group))
            for group, values in zip(groups, dictionaries, strict=True)
        ]
        return self._states(
            groups, [a.started(r, table) for a, r in zip(self.aggregations, results, strict=True)]
        )

    def combine(self, states: pa.Table) -> pa.Table:
        kernels = [a.combine_states(self._state(states, i)) for i, a in enumerate(self.aggregations)]
        groups, results = self._group(states.select(self.key_names).columns, kernels, len(states))
        return self._states(groups, [a.combined(r) for a, r in zip(self.aggregations, results, strict=True)])

    def finish(self, states: pa.Table) -> pa.Table:
        """One row for each group, in the order of the keys."""
        if not len(states) and not (self.by and states.num_columns):
            return tables.nothing()
        states = self.combine(states)
        if self.by:
            states = keys.sort(states, keys.ascending(self.key_names))
        results = [a.finish(self._state(states, i)) for i, a in enumerate(self.aggregations)]
        return _table([*states.select(self.key_names).columns, *results], [*self.by, *self.names])

    def _state(self, states: pa.Table, index: int) -> list[Column]:
        return [states[name] for name in states.column_names if name.startswith(f"{index}:")]

    def _states(self, groups: list[Column], states: list[list[Column]]) -> pa.Table:
        named = {f"{i}:{j}": column for i, state in enumerate(states) for j, column in enumerate(state)}
        return _table([*groups, *named.values()], [*self.key_names, *named])

    def _group(
        self, by: list[Column], kernels: list[list[Kernel]], rows: int
    ) -> tuple[list[Column], list[list[Column]]]:
        # Such as the sum that a mean of the same column needs too.
        named = [[(_identity(kernel), kernel) for kernel in some] for some in kernels]
        distinct = dict(itertools.chain.from_iterable(named))
        # Arrow finds no least or greatest duration, so their numbers stand in.
        durations = {
            name: column.type
            for name, (column, function, _) in distinct.items()
            if column is not None and function in ("min", "max") and pa.types.is_duration(column.type)
        }
        flat = [
            (pc.cast(column, pa.int64()) if name in durations else column, function, options)
            for name, (column, function, options) in distinct.items()
        ]
        if quick := dense.grouped(by, flat):
            grouped = quick
        elif by:
            inputs = {str(i): column for i, (column, _, _) in enumerate(flat) if column is not None}
            table = _table([*by, *inputs.values()], [*self.key_names, *inputs])
            requests = [
                ([] if c is None else str(i), name, options) for i, (c, name, options) in enumerate(flat)
            ]
            grouped = table.group_by(self.key_names, use_threads=False).aggregate(requests).columns
        else:
            grouped = [_whole(kernel, rows) for kernel in flat]
        results = dict(zip(distinct, grouped[len(by) :], strict=True))
        results |= {name: results[name].cast(kind) for name, kind in durations.items()}
        return grouped[: len(by)], [[results[name] for name, _ in some] for some in named]


def _identity(kernel: Kernel) -> tuple[Any, ...]:
    column, function, options = kernel
    chunks = [] if column is None else getattr(column, "chunks", [column])
    if any(pa.types.is_nested(c.type) or pa.types.is_dictionary(c.type) for c in chunks):
        return id(column), function, id(options)
    memory = tuple(
        (c.offset, len(c), *(None if b is None else b.address for b in c.buffers())) for c in chunks
    )
    return memory, column is None or column.type, function, str(options)


def _key(table: pa.Table, name: str) -> tuple[Column, pa.Array | None]:
    """Text in a dictionary is grouped by its numbers, which are then looked up in the second result."""
    column = table[name]
    if pa.types.is_dictionary(column.type) and types.is_text(column.type.value_type) and len(column):
        # Arrow cannot join dictionaries that have nulls, or more values together than their numbers can count.
        with contextlib.suppress(pa.ArrowException):
            encoded = columns.single(column)
            return encoded.indices, columns.single(casting.computable(pa.chunked_array([encoded.dictionary])))
    return keys.of(table, [name]).column(0), None


def _table(arrays: list[Column], names: list[str]) -> pa.Table:
    return pa.Table.from_arrays(arrays, schema=pa.schema(zip(names, (a.type for a in arrays), strict=True)))


def _whole(kernel: Kernel, rows: int) -> Any:
    column, function, options = kernel
    if function == "count_all":
        return columns.from_numpy(np.array([rows]))
    if function == "list":
        return pa.ListArray.from_arrays([0, rows], columns.single(column))
    return pa.repeat(pc.call_function(function, [column], options), 1)


class Combine(Stage):
    """Reduces a task's rows to states, before anything is sent."""

    name = "Combine"
    has_schema = False

    def __init__(self, combiner: Combiner) -> None:
        self.combiner = combiner

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        held: list[pa.Table] = []
        size = 0
        for table in _not_tiny(blocks):
            if not len(table):
                yield from self._of_no_rows(table)
                continue
            held.append(self.combiner.start(table))
            size += held[-1].nbytes
            if size > _HELD_BYTES:
                yield self._merged(held)
                held, size = [], 0
        if held:
            yield self._merged(held)

    def _of_no_rows(self, table: pa.Table) -> Iterator[pa.Table]:
        """Groups without rows still have columns, which an outer join gives as nulls."""
        if self.combiner.by:
            with contextlib.suppress(SchemaError, pa.ArrowException):
                yield self.combiner.start(table)

    def _merged(self, held: list[pa.Table]) -> pa.Table:
        return held[0] if len(held) == 1 else self.combiner.combine(tables.concat(held))

    def needs(self, needed: Needed) -> Needed:
        return self.combiner.needed


def _not_tiny(blocks: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Join small batches: each call of Arrow's group-by has a fixed cost. If all are empty, give one."""
    held: list[pa.Table] = []
    size, table, empty = 0, tables.nothing(), True
    for table in blocks:
        if len(table):
            empty = False
            held.append(table)
            size += table.nbytes
        if size >= 1 << 20 or len(held) >= 256:
            yield tables.concat(held)
            held, size = [], 0
    if held or empty:
        yield tables.concat(held or [table])
