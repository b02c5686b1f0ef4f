"""The results of a search, as `tune.run` gives them."""

import math
import os
from typing import TYPE_CHECKING, Any

from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.train.result import Result
from obsray.train.storage import flatten, number
from obsray.tune import persistence
from obsray.tune.result_grid import SCOPES
from obsray.tune.trial import Trial

if TYPE_CHECKING:
    import pandas
    from pyarrow.fs import FileSystem


class ExperimentAnalysis:
    """The trials of a search. Without `trials`, they are read from its folder, which holds pickles.

    Finding the best needs only a trial's `metric_analysis`, so FLAML's subclass can hold trials of its own kind.
    """

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str],
        *,
        storage_filesystem: "FileSystem | None" = None,
        trials: list[Trial] | None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        if default_mode not in (None, "min", "max"):
            raise ValueError(f"`default_mode` must be 'min' or 'max'; got {default_mode!r}")
        filesystem, self.experiment_path = files.locate(experiment_checkpoint_path, storage_filesystem)
        if trials is None:
            found, _ = persistence.load(filesystem, self.experiment_path)
            trials, default_metric, default_mode = (
                found.trials,
                default_metric or found.metric,
                default_mode or found.mode,
            )
        self.trials, self.default_metric, self.default_mode = trials, default_metric, default_mode

    def _objective(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        metric, mode = metric or self.default_metric, mode or self.default_mode
        if metric is None or mode not in ("min", "max"):
            raise ValueError("Give a `metric` and a `mode` ('min' or 'max'), here or to tune.run")
        return metric, mode

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """`None` if no trial has reported the metric. `scope` is as in `ResultGrid.get_best_result`."""
        if scope not in SCOPES:
            raise ValueError(f"`scope` must be one of {list(SCOPES)}; got {scope!r}")
        if len(self.trials) == 1:
            return self.trials[0]
        metric, mode = self._objective(metric, mode)
        ranked = []
        for trial in self.trials:
            if scope == "last" and metric in (last := flatten(trial.last_result or {})):
                score = number(last, metric)
            else:
                score = trial.metric_analysis.get(metric, {}).get(mode if scope == "all" else scope)
            if score is not None and (math.isfinite(score) or not filter_nan_and_inf):
                ranked.append((score, trial))
        return (max if mode == "max" else min)(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        return None if (trial := self.get_best_trial(metric, mode, scope)) is None else trial.config

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        metric, mode = (
            metric or self.default_metric or "training_iteration",
            mode or self.default_mode or "max",
        )
        result = Result.from_storage(trial.storage, trial.last_result)
        return result.checkpoint and result.get_best_checkpoint(metric, mode)

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> Checkpoint | None:
        """Of that trial, or else of the best one by the metric."""
        trial = trial or self.get_best_trial(metric, mode)
        return trial.checkpoint if trial else None

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        """By each trial's folder. With `prefix`, they are flat, and their keys begin with `config/`."""
        return {
            trial.path: flatten(trial.config, "config/") if prefix else trial.config for trial in self.trials
        }

    def _best(self) -> Trial:
        if (trial := self.get_best_trial()) is None:
            raise RuntimeError(f"No trial has a finite value of {self.default_metric!r}")
        return trial

    @property
    def best_trial(self) -> Trial | None:
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any] | None:
        return self.get_best_config()

    @property
    def best_result(self) -> dict[str, Any]:
        return self._best().last_result

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self._best())

    @property
    def best_dataframe(self) -> "pandas.DataFrame":
        return _frame(self._best().storage.read_results())

    @property
    def best_result_df(self) -> "pandas.DataFrame":
        return _frame([self.best_result]).set_index("trial_id")

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> "pandas.DataFrame":
        return _frame([{"trial_id": key} | (last or {}) for key, last in self.results.items()]).set_index(
            "trial_id"
        )

    @property
    def trial_dataframes(self) -> "dict[str, pandas.DataFrame]":
        return {trial.trial_id: _frame(trial.storage.read_results()) for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> "pandas.DataFrame":
        """A row for each trial: its last result, or its best by the metric and mode given."""
        rows = []
        for trial in self.trials:
            row = {"trial_id": trial.trial_id, "config": trial.config} | trial.last_result
            if metric or mode:
                name, direction = self._objective(metric, mode)
                scored = [each for each in trial.storage.read_results() if number(each, name) is not None]
                row = (max if direction == "max" else min)(
                    scored, key=lambda each: number(each, name) or 0, default=row
                )
            rows.append(row | {"logdir": trial.path})
        return _frame(rows)


def _frame(results: list[dict[str, Any]]) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame([flatten(result) for result in results])
