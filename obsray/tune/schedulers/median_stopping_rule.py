"""The median stopping rule (Golovin and others, 2017)."""

import bisect
import math
import statistics
from typing import Any

from obsray.tune.schedulers.base import Controller, Decision, ScoringScheduler, contrast, figure
from obsray.tune.trial import Trial


class MedianStoppingRule(ScoringScheduler):
    """Stops a trial whose best score is worse than the median of the others' running means at the same
    time.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        if min_time_slice or not hard_stop:
            raise ValueError(
                "`min_time_slice` and `hard_stop=False` are not supported: this rule never pauses"
            )
        self._grace, self._needed = grace_period, max(min_samples_required, 1)
        self._sums: dict[str, list[tuple[float, float]]] = {}
        self._best: dict[str, float] = {}

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        time, merit = self._time(result), self._merit(result)
        if time < self._grace or not self._has_score(result):
            return self.CONTINUE
        sums = self._sums.setdefault(trial.trial_id, [])
        del sums[bisect.bisect_left(sums, (time, -math.inf)) :]  # It was restarted, and repeats itself.
        sums.append((time, merit + (sums[-1][1] if sums else 0)))
        best = self._best[trial.trial_id] = max(merit, self._best.get(trial.trial_id, merit))
        means = [
            other[count - 1][1] / count
            for other in self._sums.values()
            if other is not sums
            and other[-1][0] >= time
            and (count := bisect.bisect(other, (time, math.inf)))
        ]
        if len(means) < self._needed or best >= (median := statistics.median(means)):
            return self.CONTINUE
        value, cutoff = self._sign * best, self._sign * median
        shown, bar = contrast(value, cutoff)
        return Decision(
            self.STOP,
            f"stopped at {self._time_attr} {figure(time)}: its best, {shown}, was {self._worse} "
            f"the median {bar}",
            metric=self._metric,
            value=value,
            cutoff=cutoff,
            rivals=len(means),
        )
