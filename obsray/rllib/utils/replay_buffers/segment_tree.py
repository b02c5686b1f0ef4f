"""Sampling in proportion to weights that keep changing."""

import numpy as np
from numpy.typing import ArrayLike

from obsray.rllib.core.batches import Array


class SumSegmentTree:
    """Node `i` has children `2i` and `2i + 1`.

    A parent is always summed afresh, so rounding never builds up.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._depth = (capacity - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)

    def sum(self) -> float:
        return float(self._nodes[1])

    def __getitem__(self, indices: ArrayLike) -> Array:
        return np.asarray(self._nodes[self._first_leaf + np.asarray(indices)])

    def __setitem__(self, indices: ArrayLike, weights: ArrayLike) -> None:
        nodes, values = np.atleast_1d(indices), np.asarray(weights, dtype=np.float64)
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"Weights must be finite and at least 0; got {values}")
        if len(nodes) and not 0 <= nodes.min() <= nodes.max() < self.capacity:
            raise IndexError(f"The tree has leaves 0 to {self.capacity - 1}; got {nodes}")
        nodes = nodes + self._first_leaf
        self._nodes[nodes] = values
        left, right = self._nodes[0::2], self._nodes[1::2]
        for _ in range(self._depth):
            nodes >>= 1
            self._nodes[nodes] = left[nodes] + right[nodes]

    def find_prefixsum_idx(self, prefixsum: ArrayLike) -> Array:
        """For each value from 0 to `sum()`, the leaf whose share of that range holds it.

        Never one of weight 0.
        """
        if not self.sum() > 0:
            raise ValueError("Every weight is 0, so there is nothing to sample")
        rest = np.maximum(np.asarray(prefixsum, dtype=np.float64), 0)
        nodes = np.ones(rest.shape, dtype=np.int64)
        lefts, rights = self._nodes[0::2], self._nodes[1::2]
        for _ in range(self._depth):
            left = lefts[nodes]
            # Rounding can leave `rest` beyond the last weight, so an empty side is ruled out by itself.
            go_right = (rest >= left) & (rights[nodes] > 0)
            rest = rest - left * go_right
            nodes = 2 * nodes + go_right
        return nodes - self._first_leaf
