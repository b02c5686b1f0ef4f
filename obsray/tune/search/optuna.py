"""Search with Optuna."""

from typing import Any

from obsray.tune.search import space as spaces
from obsray.tune.search.adapter import Adapter, is_fixed
from obsray.tune.search.sample import Categorical, Domain, Range
from obsray.tune.search.space import Point


def suggest_coordinate(trial: Any, name: str, domain: Domain) -> Any:
    """Asking one dimension at a time lets Optuna see only the branches that are taken."""
    if isinstance(domain, Categorical):
        return 0 if is_fixed(domain) else trial.suggest_categorical(name, range(len(domain.categories)))
    assert isinstance(domain, Range)
    # Optuna has no steps on a logarithmic scale. The domain rounds afterwards.
    if domain.integer:
        step = 1 if domain.log else int(domain.q or 1)
        return trial.suggest_int(name, domain.lower, domain.last, step=step, log=domain.log)
    return trial.suggest_float(
        name, domain.lower, domain.last, log=domain.log, step=None if domain.log else domain.q
    )


def _domain(distribution: Any) -> Any:
    if not type(distribution).__module__.startswith("optuna"):
        return distribution
    if hasattr(distribution, "choices"):
        return Categorical(distribution.choices)
    integer = isinstance(distribution.low, int)
    # Optuna counts steps from the lower bound, and a Range from zero.
    if distribution.step and abs((ratio := distribution.low / distribution.step) - round(ratio)) > 1e-9:
        count = round((distribution.high - distribution.low) / distribution.step) + 1
        return Categorical(distribution.low + index * distribution.step for index in range(count))
    return Range(
        distribution.low, distribution.high, integer=integer, log=distribution.log, q=distribution.step
    )


class OptunaSearch(Adapter):
    """Optuna's samplers; by default TPE.

    `space` may hold Optuna's own distributions, or be a define-by-run function of an Optuna trial.
    """

    library = extra = "optuna"

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        sampler: Any = None,
        study_name: str | None = None,
        storage: Any = None,
        seed: int | None = None,
        evaluated_rewards: list[float] | None = None,
    ) -> None:
        super().__init__(space, metric, mode, points_to_evaluate)
        if isinstance(space, dict):
            self._space = {name: _domain(value) for name, value in space.items()}
        if evaluated_rewards is not None and len(evaluated_rewards) != len(self._presets):
            raise ValueError("`evaluated_rewards` needs one value for each of `points_to_evaluate`")
        self._rewards = evaluated_rewards
        self._sampler, self._seed = sampler, seed
        self._study_options = {"study_name": study_name or "optuna", "storage": storage}

    def _has_native_space(self) -> bool:
        return callable(self._space)

    def _start(self) -> None:
        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self.study = optuna.create_study(
                sampler=self._sampler or optuna.samplers.TPESampler(seed=self._seed),
                direction="maximize" if self.mode == "max" else "minimize",
                load_if_exists=True,
                **self._study_options,
            )
        finally:
            optuna.logging.set_verbosity(verbosity)
        for reward in self._rewards or []:
            self._tell(self._ask(self._point(self._presets.pop(0)))[0], self._loss(reward), {})

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]]:
        if preset is not None:
            self.study.enqueue_trial(preset)
        trial = self.study.ask()
        if self._has_native_space():
            constants = self._space(trial)
            return trial.number, trial.params | (constants or {})
        return trial.number, spaces.choose(
            self._space, lambda name, domain: suggest_coordinate(trial, name, domain)
        )

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        from optuna.trial import TrialState

        # The study may be the user's own, so it holds the metric as reported. Turning the sign twice
        # gives that.
        state = TrialState.FAIL if loss is None else TrialState.COMPLETE
        self.study.tell(handle, self._loss(loss), state=state, skip_if_finished=True)
