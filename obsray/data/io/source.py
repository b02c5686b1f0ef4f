"""What a read needs from a source of rows, and the sources that are not files."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from obsray.data.blocks import columns, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.expressions import Expr
from obsray.data.work.pieces import Sizing, Work
from obsray.data.work.stages import Needed


@dataclass(frozen=True)
class Hints:
    """What the optimiser allows a read to do. The steps after it give the same rows whether or not it does."""

    condition: Expr | None = None
    """Rows for which this is not true may be left out."""
    encoded: frozenset[str] = frozenset()
    """These columns of text may be given as dictionaries."""
    joined: bool = False
    """The rows go to a join, through no function of the user's, so it does not matter in how many blocks."""


@dataclass(frozen=True)
class ReadRequest:
    """What the plan needs of a read: which columns, how many rows, and in how many blocks."""

    columns: Needed
    """A source may give more than these."""
    limit: int | None
    """Only this many of the first rows will be used."""
    blocks: int
    exact: bool
    """The user asked for that many blocks; otherwise it is the fewest that keep the cluster busy."""
    sizing: Sizing
    seed: int
    hints: Hints | None = None

    def tasks_for(self, nbytes: int) -> int:
        if self.exact:
            return self.blocks
        step = min(self.blocks, self.sizing.parallelism) if self.hints else 1
        return max(self.blocks, step * math.ceil(nbytes / self.sizing.block_bytes / step))


class Source:
    """Where a read's rows come from. It divides itself into work for tasks."""

    name: str

    def works(self, request: ReadRequest) -> list[Work]:
        """At least one."""
        raise NotImplementedError

    def rows(self) -> int | None:
        return None

    def rows_at_least(self) -> int:
        """A cautious guess."""
        return self.rows() or 0

    def schema(self) -> pa.Schema | None:
        return None

    def exact_schema(self) -> pa.Schema | None:
        """The schema, if every block is sure to have just that one."""
        return self.schema()

    def files(self) -> list[str]:
        return []

    def divisible(self, request: ReadRequest) -> bool:
        """Whether cutting the tasks' blocks could give more of them than there are tasks."""
        return True

    def file_check(self) -> Callable[[str, pa.Schema], None] | None:
        """A function that is shown each file's schema during one execution, and raises at a conflict."""
        return None


def no_rows(schema: pa.Schema, _: list[Chunk]) -> Iterator[Chunk]:
    yield Chunk(tables.empty(schema))


def _range(
    start: int, stop: int, shape: tuple[int, ...] | None, step: int, _: list[Chunk]
) -> Iterator[Chunk]:
    for first in range(start, max(stop, start + 1), step):
        values = np.arange(first, min(stop, first + step))
        if shape is not None:
            values = np.repeat(values, math.prod(shape)).reshape(len(values), *shape)
        column = columns.from_numpy(values)
        yield Chunk(pa.Table.from_arrays([column], ["id" if shape is None else "data"]))


@dataclass
class Range(Source):
    """The whole numbers from zero, as rows or as tensors."""

    size: int
    shape: tuple[int, ...] | None = None
    name = "ReadRange"

    def works(self, request: ReadRequest) -> list[Work]:
        size = self.size if request.limit is None else min(self.size, request.limit)
        row_bytes = 8 * math.prod(self.shape or ())
        step = max(1, request.sizing.block_bytes // row_bytes)
        tasks = request.tasks_for(self.size * row_bytes)
        # A limit does not move the edges of blocks, so it changes no batch that a function sees.
        cuts = itertools.pairwise(tables.even_cuts(self.size, max(1, min(tasks, self.size))))
        wanted = itertools.takewhile(lambda cut: cut[0] < max(1, size), cuts)
        return [
            Work(functools.partial(_range, start, min(stop, size), self.shape, step))
            for start, stop in wanted
        ]

    def divisible(self, request: ReadRequest) -> bool:
        return False

    def rows(self) -> int:
        return self.size

    def schema(self) -> pa.Schema:
        return next(_range(0, 0, self.shape, 1, [])).table.schema
