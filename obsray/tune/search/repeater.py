"""Trying each configuration several times, where the score is noisy."""

import copy
import statistics
from dataclasses import dataclass, field
from typing import Any

from obsray.train.storage import number
from obsray.tune.search.searcher import Searcher
from obsray.tune.session import DEFAULT_METRIC

TRIAL_INDEX = "__trial_index__"
"""The key of a configuration that says which repetition it is."""


@dataclass
class _Repetitions:
    """The trials of one suggestion."""

    first_id: str
    config: dict[str, Any]
    started: int = 0
    scores: list[float | None] = field(default_factory=list)


class Repeater(Searcher):
    """Runs each of a searcher's suggestions `repeat` times, and tells it their mean. Each run counts as a sample."""

    def __init__(self, searcher: Searcher, repeat: int = 1, set_index: bool = True) -> None:
        if repeat < 1:
            raise ValueError(f"`repeat` must be at least 1; got {repeat}")
        super().__init__(searcher.metric, searcher.mode)
        self._searcher, self.repeat, self._set_index = searcher, repeat, set_index
        self._newest: _Repetitions | None = None
        self._by_trial: dict[str, _Repetitions] = {}

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        return self._searcher.set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._newest is None or self._newest.started == self.repeat:
            if not isinstance(suggestion := self._searcher.suggest(trial_id), dict):
                return suggestion
            self._newest = _Repetitions(trial_id, suggestion)
        group = self._by_trial[trial_id] = self._newest
        group.started += 1
        return copy.copy(group.config) | ({TRIAL_INDEX: group.started - 1} if self._set_index else {})

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if (group := self._by_trial.pop(trial_id, None)) is None:
            return
        metric = self.metric or DEFAULT_METRIC
        group.scores.append(None if error else number(result or {}, metric))
        if len(group.scores) == self.repeat:
            scores = [score for score in group.scores if score is not None]
            mean = (result or {}) | {metric: statistics.mean(scores)} if scores else None
            self._searcher.on_trial_complete(group.first_id, result=mean, error=not scores)
