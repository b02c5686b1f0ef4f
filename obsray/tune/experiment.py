"""One search: its settings, its trials, and the state of what decides about them. No actors here."""

import dataclasses
import os
import posixpath
import random
from typing import TYPE_CHECKING, Any

from obsray.base import ids
from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.train.config import RunConfig
from obsray.train.storage import RunStorage, flatten, lookup, number
from obsray.tune.schedulers.base import FIFOScheduler
from obsray.tune.search import space as spaces
from obsray.tune.search.basic_variant import BasicVariantGenerator
from obsray.tune.search.sample import seed_from
from obsray.tune.search.searcher import Searcher
from obsray.tune.session import DEFAULT_METRIC
from obsray.tune.stopper import TimeoutStopper, as_stopper
from obsray.tune.trial import Trial
from obsray.tune.tune_config import TuneConfig

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def _agreed(name: str, config: TuneConfig) -> str | None:
    """The metric or mode to rank trials by.

    A searcher and a scheduler may differ, if TuneConfig names none.
    """
    chosen: str | None = getattr(config, name)
    parts = [part for part in (config.search_alg, config.scheduler) if getattr(part, name, None)]
    for part in parts:
        if chosen and getattr(part, name) != chosen:
            raise ValueError(
                f"TuneConfig has {name}={chosen!r}, but {type(part).__name__} has {getattr(part, name)!r}"
            )
    return chosen or next((getattr(part, name) for part in parts), None)


class Experiment:
    """All of a search that is saved, and from which it can be restored."""

    filesystem: "FileSystem"
    path: str
    first_checkpoint: Checkpoint | None = None
    """What every new trial starts from."""

    def __init__(self, trainable_name: str, space: dict[str, Any], tune: TuneConfig, run: RunConfig) -> None:
        self.id = ids.random_id(6)
        self.trainable_name = trainable_name
        self.space = space
        self.space_replaced = False
        """A restore gave the space again, and the searcher still has the old one."""
        self.tune = dataclasses.replace(tune, search_alg=None, scheduler=None)
        self.checkpoints, self.failures = run.checkpoint_config, run.failure_config
        self.verbose, self.runtime_env = getattr(run.verbose, "value", run.verbose), run.worker_runtime_env
        self.callbacks, self.reporter = list(run.callbacks or []), run.progress_reporter
        self.stopper = as_stopper(run.stop)
        self.budget = None if tune.time_budget_s is None else TimeoutStopper(tune.time_budget_s)
        self.mode = _agreed("mode", tune)
        self.metric = _agreed("metric", tune) or (DEFAULT_METRIC if self.mode else None)
        self.searcher = tune.search_alg or BasicVariantGenerator()
        self.scheduler = tune.scheduler or FIFOScheduler()
        self.searcher.set_search_properties(
            self.metric,
            self.mode,
            space,
            num_samples=tune.num_samples,
            time_budget_s=tune.time_budget_s,
            stop=run.stop,
        )
        self.scheduler.set_search_properties(self.metric, self.mode)
        self.total: int | None = None if tune.num_samples < 0 else tune.num_samples
        if isinstance(inner := getattr(self.searcher, "searcher", self.searcher), BasicVariantGenerator):
            self.total = inner.total_samples
        elif spaces.has_grid(space):
            raise ValueError(
                f"{type(inner).__name__} cannot search a grid_search: use tune.choice in its place"
            )
        limits = (tune.max_concurrent_trials, getattr(inner, "max_concurrent", None))
        self.max_concurrent: int | None = min(filter(None, limits), default=None)
        self.exhausted = self.total == 0
        self.trials: list[Trial] = []
        self._rng = random.Random(seed_from(None))
        self._metric_seen = False

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        """The next configuration, or `None` if the searcher has none now."""
        suggestion = self.searcher.suggest(trial_id)
        if suggestion is None or suggestion == Searcher.FINISHED:
            self.exhausted = suggestion is not None
            return None
        if not isinstance(suggestion, dict):
            raise TypeError(
                f"{type(self.searcher).__name__}.suggest must return a dictionary; got {suggestion!r}"
            )
        config = spaces.resolve(
            spaces.merge(self.space, suggestion), lambda _, domain: domain.draw(self._rng)
        )
        return spaces.refreshed(config, spaces.constants(self.space)) if self.space_replaced else config

    def new_trial(self) -> Trial | None:
        trial_id = ids.random_id(6)
        if self.exhausted or (config := self.suggest(trial_id)) is None:
            return None
        trial = Trial(trial_id, len(self.trials), self.trainable_name, config)
        folder = f"{trial.name}_{trial_id}"
        if self.tune.trial_name_creator:
            trial.name = str(self.tune.trial_name_creator(trial))
        if self.tune.trial_dirname_creator:
            folder = str(self.tune.trial_dirname_creator(trial))
            if "/" in folder or folder.startswith(".") or not folder:
                raise ValueError(f"`trial_dirname_creator` must give a plain folder name; got {folder!r}")
            if files.is_folder(self.filesystem, posixpath.join(self.path, folder)):
                folder = f"{folder}_{trial_id}"
        trial.storage = RunStorage(self.filesystem, posixpath.join(self.path, folder), self.checkpoints)
        self.add(trial)
        return trial

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.exhausted = self.exhausted or len(self.trials) == self.total

    def conclude(self, trial: Trial) -> None:
        """Tell the searcher how a trial ended."""
        failed = trial.status == Trial.ERROR
        if not trial.adopted:
            result = flatten(trial.last_result) if trial.last_result else None
            self.searcher.on_trial_complete(trial.trial_id, result=result, error=failed)
        elif not failed and (value := number(trial.last_result, self.searcher.metric or "")) is not None:
            self.searcher.add_evaluated_point(trial.config, value)

    def check_metric(self, trial: Trial, result: dict[str, Any]) -> None:
        """A misspelt metric ends the search at its first result, and not after every trial has run."""
        if (
            self._metric_seen
            or self.metric is None
            or os.environ.get("TUNE_DISABLE_STRICT_METRIC_CHECKING") == "1"
        ):
            return
        if lookup(result, self.metric) is None:
            reported = [name for name in flatten(result) if not name.startswith("config/")]
            raise ValueError(
                f"The search's metric is {self.metric!r}, but {trial} reported only {reported}. "
                "If that metric comes later, set TUNE_DISABLE_STRICT_METRIC_CHECKING=1"
            )
        self._metric_seen = True

    def varied(self, trial: Trial) -> dict[str, Any]:
        """The values that tell this trial from the others, flat."""
        fixed = flatten(spaces.constants(self.space))
        flat = flatten(trial.config)
        return {
            key: value
            for key, value in flat.items()
            if key not in fixed or not spaces.same(fixed[key], value)
        }

    def best(self, metric: str | None = None, mode: str | None = None) -> Trial | None:
        metric, mode = metric or self.metric or "", mode or self.mode
        scored = [(value, t) for t in self.trials if (value := number(t.last_result, metric)) is not None]
        return (
            (max if mode == "max" else min)(scored, key=lambda pair: pair[0])[1] if scored and mode else None
        )
