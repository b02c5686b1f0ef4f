"""Population-based training (Jaderberg and others, 2017)."""

import math
import random
from collections.abc import Callable
from typing import Any

from obsray.train.storage import flatten
from obsray.tune.schedulers.base import Controller, Decision, ScoringScheduler, contrast, figure
from obsray.tune.search.sample import Categorical, Domain, Function, Range, seed_from
from obsray.tune.trial import Trial


def _check(mutations: dict[str, Any]) -> None:
    for name, source in flatten(mutations).items():
        usable = (
            isinstance(source, Domain) or callable(source) or (isinstance(source, list | tuple) and source)
        )
        if not usable or isinstance(source, Function):
            raise TypeError(
                f"The mutation of {name!r} must be a list, a distribution or a function; got {source!r}"
            )


def _shown(value: Any) -> str:
    return figure(value) if isinstance(value, float) else repr(value)


class PopulationBasedTraining(ScoringScheduler):
    """At each interval, a trial of the worst quantile takes over the checkpoint of one of the best, and a
    perturbed copy of its configuration. A population larger than the cluster takes turns.

    With `synch`, all wait for each other at each interval. `log_config` keeps a file of changes for a replay.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: dict[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._mutations = hyperparam_mutations or {}
        _check(self._mutations)
        if not self._mutations and custom_explore_fn is None:
            raise ValueError("PopulationBasedTraining needs `hyperparam_mutations` or `custom_explore_fn`")
        if not 0 <= quantile_fraction <= 0.5:
            raise ValueError(f"`quantile_fraction` must be from 0 to 0.5; got {quantile_fraction}")
        if not perturbation_interval > 0:
            raise ValueError(f"`perturbation_interval` must be above 0; got {perturbation_interval}")
        self._interval, self._burn_in, self._fraction = (
            perturbation_interval,
            burn_in_period,
            quantile_fraction,
        )
        self._resample, self._factors, self._custom = (
            resample_probability,
            perturbation_factors,
            custom_explore_fn,
        )
        self.log_config = log_config
        self._require_attrs, self._synch = require_attrs, synch
        self._rng = random.Random(seed_from(seed))
        self._merits: dict[str, float] = {}
        self._judged_at: dict[str, float] = {}
        self._barrier = max(perturbation_interval, burn_in_period)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        trial.config = self._filled(trial.config, self._mutations)

    def _filled(self, config: dict[str, Any], mutations: dict[str, Any]) -> dict[str, Any]:
        filled = dict(config)
        for key, source in mutations.items():
            if isinstance(source, dict):
                filled[key] = self._filled(config.get(key) or {}, source)
            elif key not in config:
                filled[key] = self._fresh(source)
        return filled

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        if not self._has_score(result):
            if self._require_attrs:
                raise ValueError(
                    f"{trial} did not report {self._metric!r}; allow that with `require_attrs=False`"
                )
            return self.CONTINUE
        time = self._time(result)
        due = (
            self._barrier
            if self._synch
            else max(self._judged_at.get(trial.trial_id, 0) + self._interval, self._burn_in)
        )
        if time + 1e-9 < due:
            return self.CONTINUE
        self._merits[trial.trial_id], self._judged_at[trial.trial_id] = self._merit(result), time
        if self._synch:
            return Decision(
                self.PAUSE, f"paused at {self._time_attr} {figure(time)} until the whole population is there"
            )
        worst, best = self._quantiles(tune_controller)
        if trial in worst and self._exploit(tune_controller, trial, best):
            return self.NOOP
        if tune_controller.has_waiting_trials and tune_controller.can_resume(trial):
            return Decision(
                self.PAUSE, f"paused at {self._time_attr} {figure(time)} to give another trial its turn"
            )
        return Decision(self.CONTINUE, save=True)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        live = tune_controller.get_live_trials()
        if pending := next((trial for trial in live if trial.status == Trial.PENDING), None):
            return pending
        if tune_controller.expects_more_trials:
            return None
        paused = [trial for trial in live if trial.status == Trial.PAUSED]
        if self._synch:
            if (
                paused
                and len(paused) == len(live)
                and min(map(self._progress, paused)) + 1e-9 >= self._barrier
            ):
                self._barrier = min(map(self._progress, paused)) + self._interval
                worst, best = self._quantiles(tune_controller)
                for trial in worst:
                    self._exploit(tune_controller, trial, best)
            paused = [trial for trial in paused if self._progress(trial) + 1e-9 < self._barrier]
        return min(paused, key=self._progress, default=None)

    def _progress(self, trial: Trial) -> float:
        return self._judged_at.get(trial.trial_id, 0)

    def _quantiles(self, controller: Controller) -> tuple[list[Trial], list[Trial]]:
        scored = [trial for trial in controller.get_live_trials() if trial.trial_id in self._merits]
        scored.sort(key=lambda trial: self._merits[trial.trial_id])
        count = min(math.ceil(len(scored) * self._fraction), len(scored) // 2)
        return scored[:count], scored[len(scored) - count :]

    def _exploit(self, controller: Controller, trial: Trial, best: list[Trial]) -> bool:
        own = self._merits[trial.trial_id]
        better = [other for other in best if self._merits[other.trial_id] > own]
        donors = [other for other in better if other.checkpoint is not None]
        if not donors:
            if better:
                text = f"would have copied {better[-1]}, but that has reported no checkpoint"
                controller.explain(trial, Decision(self.CONTINUE, text, donor=better[-1].entity_id))
            return False
        donor = self._rng.choice(donors)
        config = self.explore(donor.config)
        before, after = flatten(donor.config), flatten(config)
        changes = {
            key: [before.get(key), value]
            for key, value in after.items()
            if repr(before.get(key)) != repr(value)
        }
        value, donor_value = self._sign * own, self._sign * self._merits[donor.trial_id]
        shown, theirs = contrast(value, donor_value)
        text = (
            f"copied the checkpoint of {donor}: its own {self._metric} {shown} was {self._worse} that "
            f"trial's {theirs}"
        )
        text += "".join(f"; {key} {_shown(old)} -> {_shown(new)}" for key, (old, new) in changes.items())
        # It now stands where the donor does, and has no score of its own until it has run an interval.
        self._judged_at[trial.trial_id] = self._judged_at[donor.trial_id]
        del self._merits[trial.trial_id]
        figures: dict[str, Any] = {
            "metric": self._metric,
            "value": value,
            "donor_value": donor_value,
            "changes": changes,
        }
        controller.clone_trial(trial, donor, config, Decision(self.PAUSE, text, **figures))
        return True

    def explore(self, config: dict[str, Any]) -> dict[str, Any]:
        mutated = self._mutated(config, self._mutations)
        if self._custom is not None and (mutated := self._custom(mutated)) is None:
            raise ValueError("`custom_explore_fn` must return the new configuration")
        return mutated

    def _mutated(self, config: dict[str, Any], mutations: dict[str, Any]) -> dict[str, Any]:
        mutated = {
            key: self._mutated(value, {}) if type(value) is dict else value for key, value in config.items()
        }
        for key, source in mutations.items():
            if isinstance(source, dict):
                mutated[key] = self._mutated(config[key], source)
            elif self._rng.random() < self._resample:
                mutated[key] = self._fresh(source)
            else:
                mutated[key] = self._nudged(config[key], source)
        return mutated

    def _fresh(self, source: Any) -> Any:
        if isinstance(source, Domain):
            return source.value(source.draw(self._rng))
        return source() if callable(source) else self._rng.choice(source)

    def _nudged(self, value: Any, source: Any) -> Any:
        options = source.categories if isinstance(source, Categorical) else source
        if isinstance(options, list | tuple):
            if value not in options:
                return self._fresh(source)
            return options[min(max(options.index(value) + self._rng.choice((-1, 1)), 0), len(options) - 1)]
        if isinstance(value, bool | str) or not hasattr(value, "__float__"):
            return self._fresh(source)
        scaled = value * self._rng.choice(self._factors)
        if isinstance(source, Range):
            return source.value(scaled)
        return round(scaled) if hasattr(value, "__index__") else scaled
