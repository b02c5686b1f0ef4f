"""Expressions whose values come from no column: random numbers, UUIDs and rising ids.

They are never computed as part of an expression. `work.drawing` makes a column of each beforehand.
"""

import uuid as uuids
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from obsray.data import seeds
from obsray.data.blocks import columns
from obsray.data.expressions.tree import Call, Column, Expr


@dataclass(frozen=True, eq=False, repr=False)
class Drawn(Expr):
    """A value for each row. Where one such object stands twice in a step, it is the same value."""

    function: str
    seed: seeds.RandomSeedConfig | None = None

    @property
    def key(self) -> str:
        """What `renamed` knows it by."""
        return f"{self.function}@{id(self)}"

    def renamed(self, names: Mapping[str, str]) -> Expr:
        return Column(names[self.key]) if self.key in names else self

    def compute(self, table: pa.Table) -> Any:
        raise TypeError(f"{self!r} can be used only in a dataset's filter, with_column and with_columns")

    def __repr__(self) -> str:
        return f"{self.function}()"


def within(expr: Expr) -> Iterator[Drawn]:
    if isinstance(expr, Drawn):
        yield expr
    for operand in expr.operands if isinstance(expr, Call) else ():
        yield from within(operand)


def random(*, seed: int | None = None, reseed_after_execution: bool = True) -> Expr:
    """A float from 0 up to 1. With a seed each execution draws other numbers, unless told not to reseed."""
    config = seeds.RandomSeedConfig(seed, reseed_after_execution)
    seeds.checked(config)
    return Drawn("random", config)


def uuid() -> Expr:
    """A random UUID of version 4, as text."""
    return Drawn("uuid")


def monotonically_increasing_id() -> Expr:
    """A whole number that is greater in each row than in the one before. The numbers have gaps."""
    return Drawn("monotonically_increasing_id")


def _floats(source: np.random.Generator, rows: int) -> pa.Array:
    return columns.from_numpy(source.random(rows))


def _uuids(source: np.random.Generator, rows: int) -> pa.Array:
    halves = source.bit_generator.random_raw((rows, 2)).tolist()
    return pa.array([str(uuids.UUID(int=a << 64 | b, version=4)) for a, b in halves], pa.string())


RANDOM: dict[str, Callable[[np.random.Generator, int], pa.Array]] = {"random": _floats, "uuid": _uuids}
"""Each takes as much from the source for one row, however the rows are cut into tables."""
