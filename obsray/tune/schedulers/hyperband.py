"""HyperBand (Li and others, 2018): trials pause at each rung until their whole bracket has reached it."""

import math
from dataclasses import dataclass, field
from typing import Any

from obsray.tune.schedulers.async_hyperband import check_budgets, top_rung
from obsray.tune.schedulers.base import Controller, Decision, ScoringScheduler, contrast, figure
from obsray.tune.trial import Trial


def plan(max_t: float, eta: float) -> list[list[tuple[int, float]]]:
    """For each bracket, the number of trials and the budget at each rung: the paper's Algorithm 1."""
    s_max = top_rung(max_t, eta)
    brackets = []
    for s in range(s_max, -1, -1):
        n = math.ceil((s_max + 1) * eta**s / (s + 1) - 1e-9)
        brackets.append([(math.floor(n / eta**i + 1e-9), max_t / eta ** (s - i)) for i in range(s + 1)])
    return brackets


@dataclass
class Bracket:
    """A group of trials that compete, and the round that they are in."""

    number: int
    rungs: list[tuple[int, float]]
    members: list[str] = field(default_factory=list)
    """Those that are in the current round."""
    round: int = 0
    closed: bool = False

    @property
    def budget(self) -> float:
        return self.rungs[self.round][1]

    @property
    def in_last_round(self) -> bool:
        return self.round == len(self.rungs) - 1


class HyperBandScheduler(ScoringScheduler):
    """Every decision follows from the trials' present state, so a restored experiment just carries on.

    If the search ends before a bracket is full, the same fraction of the trials that it has goes on.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_budgets(1, max_t, reduction_factor)
        self._max_t, self._eta, self._stop_last = max_t, reduction_factor, stop_last_trials
        self._plan = plan(max_t, reduction_factor)
        self._made = 0
        self._active: list[Bracket] = []
        self._bracket_of: dict[str, Bracket] = {}

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        if not self._active or self._active[-1].closed:
            self._active.append(Bracket(self._made, self._plan[self._made % len(self._plan)]))
            self._made += 1
        bracket = self._bracket_of[trial.trial_id] = self._active[-1]
        bracket.members.append(trial.trial_id)
        bracket.closed = len(bracket.members) == bracket.rungs[0][0]

    def _has_reached(self, result: dict[str, Any], budget: float) -> bool:
        return bool(result) and self._has_score(result) and self._time(result) + 1e-9 >= budget

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        bracket, time = self._bracket_of[trial.trial_id], self._time(result)
        if time >= self._max_t and self._stop_last:
            return Decision(self.STOP, f"reached max_t: {self._time_attr} {figure(time)}", complete=True)
        if bracket.in_last_round or not self._has_reached(result, bracket.budget):
            return self.CONTINUE
        return Decision(
            self.PAUSE,
            f"paused at rung {figure(bracket.budget)} until the rest of bracket {bracket.number} gets there",
            rung=bracket.budget, bracket=bracket.number, metric=self._metric, value=self._value(result),
        )  # fmt: skip

    def _waits(self, trial: Trial, bracket: Bracket) -> bool:
        paused = trial.status == Trial.PAUSED
        return paused and not bracket.in_last_round and self._has_reached(trial.last_result, bracket.budget)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        for bracket in list(self._active):
            while True:
                live = [t for t in map(tune_controller.get_trial, bracket.members) if not t.is_finished()]
                behind = [trial for trial in live if not self._waits(trial, bracket)]
                if behind or not (bracket.closed or not tune_controller.expects_more_trials):
                    break
                bracket.closed = True
                if not live:
                    self._active.remove(bracket)
                    break
                self._halve(tune_controller, bracket, live)
            if ready := next((trial for trial in behind if trial.status != Trial.RUNNING), None):
                return ready
        return None

    def _halve(self, controller: Controller, bracket: Bracket, live: list[Trial]) -> None:
        ranked = sorted(live, key=lambda trial: -self._merit(trial.last_result))
        places = max(1, math.floor(len(bracket.members) / self._eta + 1e-9))
        winners = ranked[:places]
        cutoff, where = self._value(winners[-1].last_result), f"rung {figure(bracket.budget)}"
        shared = {"rung": bracket.budget, "bracket": bracket.number, "metric": self._metric, "cutoff": cutoff}
        bracket.members, bracket.round = [trial.trial_id for trial in winners], bracket.round + 1
        for rank, trial in enumerate(ranked, 1):
            value = self._value(trial.last_result)
            shown, bar = contrast(value, cutoff)
            figures: dict[str, Any] = shared | {"value": value, "rank": rank, "rivals": len(ranked) - 1}
            standing = f"{rank} of {len(ranked)}, and the best {len(winners)} went on"
            if rank <= places:
                controller.explain(
                    trial, Decision(self.CONTINUE, f"passed {where}: {shown} ranked {standing}", **figures)
                )
            else:
                verdict = "tied with" if value == cutoff else f"was {self._worse}"
                text = f"stopped at {where}: {shown} {verdict} the cut-off {bar}; it ranked {standing}"
                controller.stop_trial(trial, Decision(self.STOP, text, **figures))


class HyperBandForBOHB(HyperBandScheduler):
    """HyperBand that tells the searcher at which budget each score was taken. Use it with `TuneBOHB`."""

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        bracket = self._bracket_of[trial.trial_id]
        if self._has_reached(result, bracket.budget):
            # Brackets work the same budget out in different ways, so the last digits may differ.
            result["hyperband_info"] = {"budget": round(bracket.budget, 6)}
        return super().on_trial_result(tune_controller, trial, result)
