"""Ways to divide rows among partitions."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.data.blocks import columns, keys, tables, types


class Partitioner(Protocol):
    def assign(self, table: pa.Table, cuts: Sequence[int], salt: Sequence[int]) -> NDArray[Any]:
        """For each row, the `i` such that its partition is in `cuts[i]:cuts[i + 1]`.

        Every row is known to be in `cuts[0]:cuts[-1]`. `salt` differs between any two calls.
        """


def _plain_numbers(column: pa.ChunkedArray) -> bool:
    """Whether numpy orders them as Arrow does."""
    return types.is_number(column.type) and not pc.any(pc.is_null(column, nan_is_null=True)).as_py()


class ByRange:
    """Partition `i + 1` starts at row `i` of `boundaries`, which is sorted."""

    def __init__(self, boundaries: pa.Table, order: keys.Order) -> None:
        self.boundaries = boundaries
        self.order = order

    def assign(self, table: pa.Table, cuts: Sequence[int], salt: Sequence[int]) -> NDArray[Any]:
        edges = tables.take(self.boundaries, np.array(cuts[1:-1], np.int64) - 1)
        found = tables.conform(keys.of(table, edges.column_names), edges.schema)
        first, edge = found.column(0), edges.column(0)
        if len(self.order) == 1 and _plain_numbers(first) and _plain_numbers(edge):
            values, limits = columns.to_numpy(first), columns.to_numpy(edge)
            if self.order[0][1] == "ascending":
                return np.searchsorted(limits, values, side="right")
            return len(limits) - np.searchsorted(limits[::-1], values, side="left")
        # Sorted together, each edge comes just before the rows that equal it.
        both = pa.concat_tables([edges, found]).combine_chunks()
        ranking = columns.to_numpy(pc.sort_indices(both, sort_keys=self.order))
        assigned = np.empty(len(both), np.int64)
        assigned[ranking] = np.cumsum(ranking < len(edges))
        return assigned[len(edges) :]


class AtRandom:
    """Gives each row a random partition."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def assign(self, table: pa.Table, cuts: Sequence[int], salt: Sequence[int]) -> NDArray[Any]:
        drawn = np.random.default_rng([self.seed, *salt]).integers(cuts[0], cuts[-1], len(table))
        return np.searchsorted(cuts[1:-1], drawn, side="right")


def divide(table: pa.Table, assigned: NDArray[Any], parts: int) -> list[pa.Table]:
    """The rows of each part, in their order."""
    # numpy sorts 16-bit integers by radix, in linear time.
    arranged = tables.take(table, np.argsort(assigned.astype(np.uint16), kind="stable"))
    edges = [0, *np.cumsum(np.bincount(assigned, minlength=parts)).tolist()]
    return [arranged.slice(start, stop - start) for start, stop in itertools.pairwise(edges)]
