"""Stages that give `random()`, `uuid()` and ids their values.

The values follow from the execution's seed, the task's index and the row's place in the task, so a task that
runs again repeats them. The optimiser moves no filter and no limit past such a stage.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from obsray.data import seeds
from obsray.data.blocks import columns, tables
from obsray.data.expressions import Expr, drawn
from obsray.data.work.pieces import INDEX_BITS, UNIT_BITS
from obsray.data.work.stages import Drop, Needed, Stage

_ID_BITS = {"inputs of a resumable write": 4, "tasks": 20, "tasks for one input": 9, "rows in one task": 30}


class Draw(Stage):
    """Adds a column of drawn values."""

    name = "Draw"
    seeded = True

    def __init__(self, column: str, function: str, seed: seeds.Seed) -> None:
        self.column = column
        self.function = function
        self.seed = seed

    def with_seed(self, seed: int) -> Stage:
        return Draw(self.column, self.function, seeds.for_execution(self.seed, seed))

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        # The 1 keeps it apart from a `random_sample` with the same seed.
        source = np.random.default_rng([self.seed if isinstance(self.seed, int) else 0, task, 1])
        done = 0
        for table in blocks:
            make = drawn.RANDOM.get(self.function)
            values = make(source, len(table)) if make else _ids(task, done, len(table))
            done += len(table)
            yield tables.with_column(table, self.column, values) if table.num_columns else table

    def apply(self, table: pa.Table) -> pa.Table:
        return next(self.run(iter([table]), 0))

    def details(self) -> str:
        return f"{self.column} = {self.function}()"

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else needed - {self.column}


def _ids(task: int, done: int, rows: int) -> pa.Array:
    number, unit = divmod(task, 1 << UNIT_BITS)
    end = 0
    for (what, bits), part in zip(
        _ID_BITS.items(), (*divmod(unit, 1 << INDEX_BITS), number, done + rows), strict=True
    ):
        if part >> bits:
            raise OverflowError(f"monotonically_increasing_id() has no room for {1 << bits:,} {what}")
        end = end << bits | part
    return columns.from_numpy(np.arange(end - rows, end))


class Forget(Drop):
    """Drops the columns of `Draw` again."""

    follows = hidden = True


def lowered(exprs: Sequence[Expr]) -> tuple[list[Draw], list[Expr]]:
    """The stages that must run first, and the expressions as they then read those stages' columns."""
    found = {one.key: one for expr in exprs for one in drawn.within(expr)}
    names = {key: f"<{one.function} {place}>" for place, (key, one) in enumerate(found.items())}
    # Ids count as seeded, since they too depend on how the input is cut.
    stages = [
        Draw(names[key], one.function, seeds.checked(one.seed) if one.function in drawn.RANDOM else 0)
        for key, one in found.items()
    ]
    return stages, [expr.renamed(names) if names else expr for expr in exprs]
