"""Conditions that end a trial, or the whole search."""

import collections
import datetime
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from obsray.train.storage import number


class Stopper:
    """Subclass this to decide when a trial, or the whole search, ends."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether this trial ends with this result."""
        return False

    def stop_all(self) -> bool:
        """Whether the whole search ends now."""
        return False

    def explain(self, trial_id: str, result: dict[str, Any]) -> str:
        """Why the trial ended, for its event."""
        return f"{type(self).__name__} ended it"


class NoopStopper(Stopper):
    """Never stops anything."""


class Thresholds(Stopper):
    """`stop={"accuracy": 0.9}`: any one metric has reached its value."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        for name, limit in limits.items():
            if not hasattr(limit, "__float__"):
                raise ValueError(
                    f"`stop` needs a number for {name!r}, and names nested metrics as 'a/b'; got {limit!r}"
                )
        self.limits = dict(limits)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(self.explain(trial_id, result))

    def explain(self, trial_id: str, result: dict[str, Any]) -> str:
        for name, limit in self.limits.items():
            if (value := number(result, name)) is not None and value >= limit:
                return f"{name} {value:g} reached the stop condition {limit:g}"
        return ""


class FunctionStopper(Stopper):
    """Stops a trial when a function of its id and result returns true."""

    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        self._function = function

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._function(trial_id, result)

    def explain(self, trial_id: str, result: dict[str, Any]) -> str:
        return "the stop function returned True"


class MaximumIterationStopper(Thresholds):
    def __init__(self, max_iter: int) -> None:
        super().__init__({"training_iteration": max_iter})


class TimeoutStopper(Stopper):
    """Ends the search after so long. A restored search has only what was left."""

    def __init__(self, timeout: float | datetime.timedelta) -> None:
        self._left = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else float(timeout)
        self._checked: float | None = None

    def stop_all(self) -> bool:
        now = time.monotonic()
        self._left -= now - (self._checked or now)
        self._checked = now
        return self._left <= 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": None}


class TrialPlateauStopper(Stopper):
    """Ends a trial once its last `num_results` scores deviate by less than `std`."""

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        if metric_threshold is not None and mode not in ("min", "max"):
            raise ValueError("With `metric_threshold`, `mode` must be 'min' or 'max'")
        self._metric, self._std, self._count, self._grace = metric, std, num_results, grace_period
        self._threshold, self._sign = metric_threshold, -1 if mode == "min" else 1
        self._recent: dict[str, list[float]] = {}
        self._seen: collections.Counter[str] = collections.Counter()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := number(result, self._metric)) is None:
            return False
        recent = self._recent[trial_id] = [*self._recent.get(trial_id, []), value][-self._count :]
        self._seen[trial_id] += 1
        if self._seen[trial_id] < max(self._grace, self._count):
            return False
        good_enough = self._threshold is None or self._sign * value >= self._sign * self._threshold
        return good_enough and _deviation(recent) < self._std

    def explain(self, trial_id: str, result: dict[str, Any]) -> str:
        deviation = _deviation(self._recent[trial_id])
        return (
            f"its last {self._count} values of {self._metric} deviated by {deviation:.4g}, "
            f"under {self._std:g}"
        )


class ExperimentPlateauStopper(Stopper):
    """Ends the search once the `top` scores have deviated by at most `std` for `patience` results."""

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0
    ) -> None:
        if mode not in ("min", "max") or top < 2:
            raise ValueError(f"`mode` must be 'min' or 'max', and `top` at least 2; got {mode!r} and {top}")
        self._metric, self._std, self._top, self._mode, self._patience = metric, std, top, mode, patience
        self._best: list[float] = []
        self._flat_for = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := number(result, self._metric)) is not None:
            self._best = sorted([*self._best, value], reverse=self._mode == "max")[: self._top]
            self._flat_for = self._flat_for + 1 if self.has_plateaued() else 0
        return self.stop_all()

    def has_plateaued(self) -> bool:
        return len(self._best) == self._top and _deviation(self._best) <= self._std

    def stop_all(self) -> bool:
        return self.has_plateaued() and self._flat_for >= self._patience


class CombinedStopper(Stopper):
    """Stops when any of several stoppers does."""

    def __init__(self, *stoppers: Stopper) -> None:
        self._stoppers = stoppers
        self._fired: list[Stopper] = []

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._fired = [stopper for stopper in self._stoppers if stopper(trial_id, result)]
        return bool(self._fired)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._stoppers)

    def explain(self, trial_id: str, result: dict[str, Any]) -> str:
        return "; ".join(stopper.explain(trial_id, result) for stopper in self._fired)


def _deviation(values: list[float]) -> float:
    mean = statistics.fmean(values)
    return float(statistics.fmean((value - mean) * (value - mean) for value in values) ** 0.5)


def as_stopper(stop: Any) -> Stopper:
    if stop is None or isinstance(stop, Stopper):
        return stop or Stopper()
    if isinstance(stop, Mapping):
        return Thresholds(stop)
    if isinstance(stop, list | tuple):
        return CombinedStopper(*map(as_stopper, stop))
    if callable(stop):
        return FunctionStopper(stop)
    raise ValueError(
        f"`stop` must be a dictionary, a function of trial id and result, or a Stopper; got {stop!r}"
    )
