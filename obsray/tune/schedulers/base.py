"""What decides whether a trial goes on.

Schedulers do no I/O: they act through the controller that they are handed.
"""

import math
from typing import Any, Protocol, Self

from obsray.train.storage import flatten, lookup, number
from obsray.tune.trial import Trial


class Decision(str):
    """One of Ray's decision strings, which also says why, and with what figures."""

    message: str
    figures: dict[str, Any]
    complete: bool
    """With STOP: the trial has had all that it was to have, rather than being cut short."""
    save: bool
    """With CONTINUE: take a checkpoint first."""

    def __new__(
        cls, action: str, message: str = "", *, complete: bool = False, save: bool = False, **figures: Any
    ) -> Self:
        decision = super().__new__(cls, action)
        decision.message, decision.figures, decision.complete, decision.save = (
            message,
            figures,
            complete,
            save,
        )
        return decision


class Controller(Protocol):
    """What a scheduler may ask of the experiment."""

    @property
    def expects_more_trials(self) -> bool:
        """Whether waiting could bring a new trial."""

    @property
    def has_waiting_trials(self) -> bool:
        """Whether some trial would run if a running one made room."""

    def get_trials(self) -> list[Trial]: ...

    def get_live_trials(self) -> list[Trial]: ...

    def get_trial(self, trial_id: str) -> Trial: ...

    def can_resume(self, trial: Trial) -> bool:
        """Whether a pause now would lose none of its work."""

    def stop_trial(self, trial: Trial, decision: Decision | None = None) -> None: ...

    def pause_trial(self, trial: Trial, decision: Decision | None = None) -> None: ...

    def clone_trial(self, trial: Trial, donor: Trial, config: dict[str, Any], decision: Decision) -> None:
        """Pause the trial, and have it resume from the donor's latest checkpoint with another
        configuration.
        """

    def explain(self, trial: Trial, decision: Decision) -> None:
        """Put on record a decision that lets the trial go on."""


def figure(value: float) -> str:
    return f"{value:.4g}"


def contrast(left: float, right: float) -> tuple[str, str]:
    """Two figures, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(4, 17) if f"{left:.{n}g}" != f"{right:.{n}g}"), 4)
    return f"{left:.{digits}g}", f"{right:.{digits}g}"


class TrialScheduler:
    """Subclass this to add a scheduler. Its state is pickled with the experiment's."""

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"
    NOOP = "NOOP"
    """The scheduler has dealt with the trial itself, through the controller."""

    _metric: str | None = None
    _mode: str | None = None

    @property
    def metric(self) -> str | None:
        return self._metric

    @property
    def mode(self) -> str | None:
        return self._mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._metric = self._metric or metric
        self._mode = self._mode or mode
        return True

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        """A trial was made."""

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> None:
        """A running trial ended."""

    def on_trial_remove(self, tune_controller: Controller, trial: Trial) -> None:
        """A trial that was not running ended."""

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        """A trial failed, and is not tried again."""

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        """Asked whenever there is room. After `None`, a new trial is made if there can be one."""
        live = tune_controller.get_live_trials()
        if pending := next((trial for trial in live if trial.status == Trial.PENDING), None):
            return pending
        if tune_controller.expects_more_trials:
            return None
        return next((trial for trial in live if trial.status == Trial.PAUSED), None)


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end, in order."""


class ScoringScheduler(TrialScheduler):
    """A scheduler that compares trials by one metric, at equal values of `time_attr`."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max'; got {mode!r}")
        self._time_attr, self._metric, self._mode = time_attr, metric, mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        super().set_search_properties(metric, mode)
        if self._metric is None or self._mode is None:
            raise ValueError(
                f"{type(self).__name__} needs `metric` and `mode`: give them to it, or to TuneConfig"
            )
        return True

    @property
    def _sign(self) -> int:
        return 1 if self._mode == "max" else -1

    @property
    def _worse(self) -> str:
        return "under" if self._mode == "max" else "over"

    def _time(self, result: dict[str, Any]) -> float:
        time = number(result, self._time_attr)
        if time is None:
            raise ValueError(
                f"{type(self).__name__} measures progress by {self._time_attr!r}, "
                f"but a trial reported only {sorted(key for key in flatten(result) if '/' not in key)}"
            )
        return time

    def _has_score(self, result: dict[str, Any]) -> bool:
        return lookup(result, self._metric or "") is not None

    def _merit(self, result: dict[str, Any]) -> float:
        """Higher is better, whatever the mode. A diverged trial's NaN is the worst of all."""
        value = number(result, self._metric or "")
        return -math.inf if value is None else self._sign * value

    def _value(self, result: dict[str, Any]) -> float:
        value = number(result, self._metric or "")
        return math.nan if value is None else value
