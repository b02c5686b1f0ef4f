"""BOHB's model (Falkner, Klein and Hutter, 2018), with Optuna's TPE as the density estimator."""

import random
from typing import Any

from obsray.train.storage import number
from obsray.tune.search import space as spaces
from obsray.tune.search.adapter import Adapter
from obsray.tune.search.optuna import suggest_coordinate
from obsray.tune.search.space import Point

_SETTINGS = {"min_points_in_model": None, "num_samples": 64, "random_fraction": 1 / 3}


class TuneBOHB(Adapter):
    """Models the scores of the largest budget that has enough of them. Use it with `HyperBandForBOHB`."""

    library = extra = "optuna"

    def __init__(
        self,
        space: dict[str, Any] | None = None,
        bohb_config: dict[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        seed: int | None = None,
        max_concurrent: int = 0,
    ) -> None:
        super().__init__(space, metric, mode, points_to_evaluate)
        if space is not None and not isinstance(space, dict):
            raise ValueError(
                "TuneBOHB does not read ConfigSpace objects: write `space` with tune.uniform and the like"
            )
        if unknown := set(bohb_config or {}) - set(_SETTINGS):
            raise ValueError(
                f"`bohb_config` does not support {sorted(unknown)}; it takes {sorted(_SETTINGS)}"
            )
        self.max_concurrent = max_concurrent
        self._settings: dict[str, Any] = _SETTINGS | (bohb_config or {})
        self._rng = random.Random(seed)
        self._scores: dict[float, dict[int, float]] = {}
        self._asked: list[Any] = []

    def _start(self) -> None:
        self._needed: int = (self._settings["min_points_in_model"] or len(self._dimensions) + 1) + 2

    @property
    def model_budget(self) -> float | None:
        """The budget whose scores the next suggestion is based on."""
        return max(
            (budget for budget, seen in self._scores.items() if len(seen) >= self._needed), default=None
        )

    def _study(self) -> Any:
        """Built for each suggestion, because the budget to model keeps changing."""
        import optuna

        seed, budget = self._rng.getrandbits(31), self.model_budget
        observed = (
            {}
            if budget is None or self._rng.random() < self._settings["random_fraction"]
            else self._scores[budget]
        )
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=1, n_ei_candidates=self._settings["num_samples"]
        )
        storage = optuna.storages.InMemoryStorage()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(storage=storage, sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)
        for handle, loss in observed.items():
            params, distributions = self._asked[handle]
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=loss))
        return study

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]]:
        study = self._study()
        if preset is not None:
            study.enqueue_trial(preset)
        trial = study.ask()
        config = spaces.choose(self._space, lambda name, domain: suggest_coordinate(trial, name, domain))
        self._asked.append((trial.params, trial.distributions))
        return len(self._asked) - 1, config

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        budget, loss = number(result, "hyperband_info/budget"), self._loss_in(result)
        if trial_id in self._open and budget is not None and loss is not None:
            self._scores.setdefault(budget, {})[self._open[trial_id]] = loss

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        if loss is not None and number(result, "hyperband_info/budget") is None:
            self._scores.setdefault(number(result, "training_iteration") or 0, {})[handle] = loss
