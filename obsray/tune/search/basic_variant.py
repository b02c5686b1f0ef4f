"""Grid and random search."""

import random
from typing import Any

from obsray.tune.search import space as spaces
from obsray.tune.search.sample import seed_from
from obsray.tune.search.searcher import Searcher


class BasicVariantGenerator(Searcher):
    """Goes through the whole grid `num_samples` times, and samples everything else afresh for each trial.

    A trial's configuration follows from the seed and its number alone, so a grid of any size costs no memory.
    Each of `points_to_evaluate` counts as one sample, and what it leaves out is filled in as usual.
    With `constant_grid_search`, all trials of one pass through the grid share their random values.
    """

    def __init__(
        self,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        self.max_concurrent = max_concurrent
        self.total_samples: int | None = None
        self._presets = list(points_to_evaluate or [])
        self._constant = constant_grid_search
        self._random_state = random_state
        self._sample = self._cell = 0

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        self._seed = seed_from(self._random_state)
        self._sample = self._cell = 0
        self._samples: int = spec.get("num_samples", -1)
        self._spaces = [*(spaces.merge(config, preset) for preset in self._presets), config]
        self._sizes = [spaces.grid_size(space) for space in self._spaces]
        if self._samples >= 0:
            presets = self._sizes[:-1][: self._samples]
            self.total_samples = sum(presets) + (self._samples - len(presets)) * self._sizes[-1]
        return super().set_search_properties(metric, mode, config)

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        if 0 <= self._samples <= self._sample:
            return self.FINISHED
        which = min(self._sample, len(self._presets))
        stream = f"{self._seed}:{self._sample}:{0 if self._constant else self._cell}"
        cell = spaces.grid_cell(self._spaces[which], self._cell)
        self._cell += 1
        if self._cell == self._sizes[which]:
            self._sample, self._cell = self._sample + 1, 0
        rng = random.Random(stream)
        return spaces.resolve(cell, lambda _, domain: domain.draw(rng))
