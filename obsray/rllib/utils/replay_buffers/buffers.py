"""Rings of transitions, sampled evenly or by priority (Schaul and others, 2016)."""

from typing import Any

import numpy as np

from obsray.rllib.core.batches import Array, Batch, size
from obsray.rllib.core.columns import Columns
from obsray.rllib.utils.replay_buffers.segment_tree import SumSegmentTree

_LEAST_PRIORITY = 1e-6


class NStep:
    """Turns steps into transitions that span up to `n` of them.

    An episode may arrive in any number of batches.
    """

    def __init__(self, n: int, gamma: float) -> None:
        self._n, self._gamma = n, gamma
        self._open: dict[int, list[dict[str, Any]]] = {}

    def __call__(self, batch: Batch) -> Batch | None:
        complete = []
        for row in range(size(batch)):
            episode = int(batch[Columns.EPS_ID][row])
            waiting = self._open.pop(episode, [])
            start = {key: batch[key][row] for key in (Columns.OBS, Columns.ACTIONS)}
            waiting.append(start | {Columns.REWARDS: np.float32(0), Columns.N_STEP: 0})
            for transition in waiting:
                transition[Columns.REWARDS] += (
                    self._gamma ** transition[Columns.N_STEP] * batch[Columns.REWARDS][row]
                )
                transition[Columns.N_STEP] += 1
            ended = batch[Columns.TERMINATEDS][row] or batch[Columns.TRUNCATEDS][row]
            count = len(waiting) if ended else int(len(waiting) == self._n)
            end = {key: batch[key][row] for key in (Columns.NEXT_OBS, Columns.TERMINATEDS)}
            complete += [transition | end for transition in waiting[:count]]
            if waiting[count:]:
                self._open[episode] = waiting[count:]
        return {key: np.array([each[key] for each in complete]) for key in complete[0]} if complete else None


class EpisodeReplayBuffer:
    """Keeps the latest transitions, and samples them evenly."""

    def __init__(self, capacity: int = 10_000, *, seed: int | None = None) -> None:
        if capacity < 1:
            raise ValueError(f"A replay buffer's `capacity` must be at least 1; got {capacity}")
        self.capacity = int(capacity)
        self.added = 0
        self._columns: Batch = {}
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Batch) -> Array:
        """Returns the places that they took, which the oldest have lost."""
        count = size(transitions)
        places = np.arange(self.added, self.added + count)[-self.capacity :] % self.capacity
        for key, column in transitions.items():
            if key not in self._columns:
                self._columns[key] = np.zeros((self.capacity, *column.shape[1:]), column.dtype)
            self._columns[key][places] = column[-self.capacity :]
        self.added += count
        return places

    def _draw(self, count: int, beta: float) -> tuple[Array, Array]:
        return self._rng.integers(len(self), size=count), np.ones(count)

    def sample(self, count: int, beta: float = 0.0) -> tuple[Array, Batch]:
        """The places that were drawn, and their transitions with the weights that undo any bias."""
        if not len(self):
            raise ValueError("The replay buffer is empty")
        places, weights = self._draw(count, beta)
        batch = {key: column[places] for key, column in self._columns.items()}
        return places, batch | {Columns.WEIGHTS: weights.astype(np.float32)}

    def update_priorities(self, places: Array, errors: Array) -> None:
        """Sampling here is even, whatever the errors."""


class PrioritizedEpisodeReplayBuffer(EpisodeReplayBuffer):
    """A transition is drawn in proportion to `abs(its last error) ** alpha`.

    New ones have the highest priority.
    """

    def __init__(self, capacity: int = 10_000, *, alpha: float = 1.0, seed: int | None = None) -> None:
        super().__init__(capacity, seed=seed)
        if not alpha >= 0:
            raise ValueError(f"`alpha` must be at least 0; got {alpha}")
        self._alpha = alpha
        self._tree = SumSegmentTree(self.capacity)
        self._highest = 1.0

    def add(self, transitions: Batch) -> Array:
        places = super().add(transitions)
        self._tree[places] = self._highest
        return places

    def _draw(self, count: int, beta: float) -> tuple[Array, Array]:
        strata = (np.arange(count) + self._rng.random(count)) / count
        places = self._tree.find_prefixsum_idx(strata * self._tree.sum())
        priorities = self._tree[places]
        return places, (priorities.min() / priorities) ** beta

    def update_priorities(self, places: Array, errors: Array) -> None:
        priorities = (np.abs(errors).astype(np.float64) + _LEAST_PRIORITY) ** self._alpha
        self._tree[places] = priorities
        self._highest = max(self._highest, float(priorities.max()))
