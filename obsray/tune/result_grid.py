"""What a search ended with."""

import math
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from obsray.train.result import Result
from obsray.train.storage import flatten, number
from obsray.tune.experiment import Experiment
from obsray.tune.progress import AUTOMATIC
from obsray.tune.trial import Trial

if TYPE_CHECKING:
    import pandas

SCOPES = {"last": 1, "avg": 0, "last-5-avg": 5, "last-10-avg": 10, "all": 0}


def _scores(results: list[dict[str, Any]], metric: str) -> list[tuple[float, dict[str, Any]]]:
    return [(value, result) for result in results if (value := number(result, metric)) is not None]


class ResultGrid:
    """One `Result` for each trial, in the order in which they were made."""

    def __init__(self, experiment: Experiment) -> None:
        self._metric, self._mode, self._trials = experiment.metric, experiment.mode, list(experiment.trials)
        self.experiment_path, self.filesystem = experiment.path, experiment.filesystem
        self._results = [
            Result.from_storage(
                t.storage, {"trial_id": t.trial_id, "config": t.config} | t.last_result, t.error
            )
            for t in self._trials
        ]

    def _objective(self, metric: str | None, mode: str | None) -> tuple[str, Any]:
        metric, mode = metric or self._metric, mode or self._mode
        if metric is None or mode not in ("min", "max"):
            raise ValueError("Give a `metric` and a `mode` ('min' or 'max'), here or in TuneConfig")
        return metric, max if mode == "max" else min

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """`scope` says which of a trial's scores count: `last`, `avg`, `last-5-avg`, `last-10-avg`, or
        its best: `all`.
        """
        if scope not in SCOPES:
            raise ValueError(f"`scope` must be one of {list(SCOPES)}; got {scope!r}")
        if len(self) == 1 and not (metric or self._metric):
            return self[0]
        metric, best = self._objective(metric, mode)
        ranked = []
        for trial, result in zip(self._trials, self._results, strict=True):
            history = [trial.last_result]
            if scope != "last" or metric not in flatten(trial.last_result):
                history = trial.storage.read_results()
            values = [value for value, _ in _scores(history, metric)][-SCOPES[scope] :]
            if values:
                score = best(values) if scope == "all" else statistics.mean(values)
                if math.isfinite(score) or not filter_nan_and_inf:
                    ranked.append((score, result))
        if not ranked:
            known = sorted(
                {
                    key
                    for t in self._trials
                    for key in flatten(t.last_result)
                    if key.split("/")[0] not in AUTOMATIC
                }
            )
            failed = (
                f" {self.num_errors} of {len(self)} trials failed: see `errors`." if self.num_errors else ""
            )
            raise RuntimeError(f"No trial has a finite value of {metric!r}. They reported {known}.{failed}")
        chosen: Result = best(ranked, key=lambda pair: pair[0])[1]
        return chosen

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> "pandas.DataFrame":
        """A row for each trial: its last result, or its best by the metric and mode given."""
        import pandas

        rows = []
        for trial, result in zip(self._trials, self._results, strict=True):
            row = result.metrics or {}
            if filter_metric or filter_mode:
                metric, best = self._objective(filter_metric, filter_mode)
                if scored := _scores(trial.storage.read_results(), metric):
                    row = best(scored, key=lambda pair: pair[0])[1]
            rows.append(flatten(row) | {"logdir": trial.path})
        return pandas.DataFrame(rows)

    @property
    def errors(self) -> list[BaseException]:
        return [result.error for result in self._results if result.error is not None]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        return sum(trial.status == Trial.TERMINATED for trial in self._trials)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> Result:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __repr__(self) -> str:
        return f"ResultGrid({len(self)} trials, {self.num_errors} failed, in {self.experiment_path})"
