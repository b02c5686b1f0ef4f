"""Asynchronous successive halving (Li and others, 2020), in the form that stops trials and never pauses
them.
"""

import bisect
import math
from typing import Any

from obsray.tune.schedulers.base import Controller, Decision, ScoringScheduler, contrast, figure
from obsray.tune.trial import Trial


def top_rung(ratio: float, eta: float) -> int:
    """floor(log_eta(ratio)), safe from the rounding that makes log_3(243) come out under 5."""
    return math.floor(math.log(ratio) / math.log(eta) + 1e-9)


def check_budgets(least: float, most: float, eta: float) -> None:
    if not 0 < least <= most < math.inf:
        raise ValueError(
            f"`max_t` must be finite and at least the first budget, which must be above 0: {most}, {least}"
        )
    if not eta > 1:
        raise ValueError(f"`reduction_factor` must be above 1; got {eta}")


class Rung:
    """The merits of the trials that have reached one budget."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.merits: list[float] = []
        self.seen: set[str] = set()

    def cutoff(self, eta: float) -> float | None:
        """The merit that the best 1/eta so far have reached, interpolated between neighbours."""
        if not self.merits:
            return None
        position = (len(self.merits) - 1) * (1 - 1 / eta)
        below, above = self.merits[math.floor(position + 1e-9)], self.merits[math.ceil(position - 1e-9)]
        if below == above or math.isinf(below) or math.isinf(above):
            return below
        return below + (above - below) * (position - math.floor(position))


class AsyncHyperBandScheduler(ScoringScheduler):
    """Bracket `s` has rungs at `grace_period * reduction_factor ** (s + k)`, up to `max_t`.

    A trial passes a rung if it is among the best `1 / reduction_factor` of those that reached it earlier.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_budgets(grace_period, max_t, reduction_factor)
        if brackets < 1:
            raise ValueError(f"`brackets` must be at least 1; got {brackets}")
        self._max_t, self._eta, self._stop_last = max_t, reduction_factor, stop_last_trials
        top = top_rung(max_t / grace_period, reduction_factor)
        self.brackets = [
            [Rung(grace_period * reduction_factor**k) for k in range(s, top + 1)]
            for s in range(min(brackets, top + 1))
        ]
        # Trials in inverse proportion to their mean cost give each bracket the same share of the work.
        self._shares = [reduction_factor ** (len(rungs) - 1) / len(rungs) for rungs in self.brackets]
        self._sizes = [0] * len(self.brackets)
        self.bracket_of: dict[str, int] = {}

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        bracket = min(range(len(self.brackets)), key=lambda s: (self._sizes[s] + 0.5) / self._shares[s])
        self._sizes[bracket] += 1
        self.bracket_of[trial.trial_id] = bracket

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        time = self._time(result)
        if time >= self._max_t and self._stop_last:
            return Decision(self.STOP, f"reached max_t: {self._time_attr} {figure(time)}", complete=True)
        bracket = self.bracket_of[trial.trial_id]
        reached = [rung for rung in self.brackets[bracket] if rung.budget <= time + 1e-9]
        if not reached or trial.trial_id in reached[-1].seen or not self._has_score(result):
            return self.CONTINUE
        return self._judge(reached[-1], trial, result, bracket)

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> None:
        self.bracket_of.pop(trial.trial_id, None)

    def _judge(self, rung: Rung, trial: Trial, result: dict[str, Any], bracket: int) -> Decision:
        merit, value, cutoff, rivals = (
            self._merit(result),
            self._value(result),
            rung.cutoff(self._eta),
            len(rung.merits),
        )
        rung.seen.add(trial.trial_id)
        bisect.insort(rung.merits, merit)
        where = f"rung {figure(rung.budget)}"
        figures: dict[str, Any] = {
            "rung": rung.budget,
            "bracket": bracket,
            "metric": self._metric,
            "value": value,
            "rivals": rivals,
        }
        if math.isnan(value):
            return Decision(self.STOP, f"stopped at {where}: {self._metric} was not a number", **figures)
        if cutoff is None:
            return Decision(
                self.CONTINUE, f"passed {where}: {figure(value)}, the first to get there", **figures
            )
        figures["cutoff"] = self._sign * cutoff
        shown, bar = contrast(value, self._sign * cutoff)
        if merit < cutoff:
            return Decision(
                self.STOP, f"stopped at {where}: {shown} was {self._worse} the cut-off {bar}", **figures
            )
        return Decision(self.CONTINUE, f"passed {where}: {shown} met the cut-off {bar}", **figures)


ASHAScheduler = AsyncHyperBandScheduler
