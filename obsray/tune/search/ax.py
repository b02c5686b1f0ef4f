"""Bayesian optimization with Ax."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

from obsray.train.storage import number
from obsray.tune.search.adapter import Adapter
from obsray.tune.search.sample import Categorical, Domain, Range
from obsray.tune.search.space import Point

_LOSS = "obsray_loss"


def _domain(parameter: dict[str, Any]) -> Any:
    if parameter["type"] == "fixed":
        return parameter["value"]
    if parameter["type"] == "choice":
        return Categorical(parameter["values"])
    lower, upper = parameter["bounds"]
    kind = parameter.get("value_type") or type(lower + upper).__name__
    return Range(lower, upper, integer=kind == "int", log=parameter.get("log_scale", False))


def _parameter(name: str, domain: Domain) -> Any:
    from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig

    if isinstance(domain, Categorical):
        count = len(domain.categories)
        return ChoiceParameterConfig(name, list(range(count)), "int", is_ordered=count == 2)
    assert isinstance(domain, Range)
    kind, scaling = "int" if domain.integer else "float", "log" if domain.log else "linear"
    return RangeParameterConfig(name, (domain.lower, domain.last), kind, scaling=scaling)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Ax logs several lines for each trial, and its models warn about numerics that they then handle."""
    logger = logging.getLogger("ax.api.client")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


class AxSearch(Adapter):
    """`space` may be a list of Ax's parameter dictionaries.

    Other keywords go to `Client.configure_generation_strategy`, such as `method` or `initialization_budget`.
    """

    library = "ax.api.client"
    extra = "ax"

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        parameter_constraints: list[str] | None = None,
        outcome_constraints: list[str] | None = None,
        ax_client: Any = None,
        random_seed: int | None = None,
        **ax_kwargs: Any,
    ) -> None:
        super().__init__(space, metric, mode, points_to_evaluate)
        if ax_client is not None:
            raise ValueError("`ax_client` is not supported, since Ax has deprecated it: give `space` instead")
        if isinstance(space, list):
            self._space = {parameter["name"]: _domain(parameter) for parameter in space}
        self._parameter_constraints = parameter_constraints
        self._outcome_constraints = outcome_constraints or []
        self._seed = random_seed
        self._strategy = {"initialization_random_seed": random_seed, **ax_kwargs}

    def _start(self) -> None:
        from ax.api.client import Client

        # Ax parses names as parts of expressions.
        self._names = {
            name: name if name.isidentifier() else f"p{index}_{re.sub(r'[^A-Za-z0-9]', '_', name)}"
            for index, name in enumerate(self._dimensions)
        }
        with _quietly():
            self.client = Client(random_seed=self._seed)
            self.client.configure_experiment(
                [_parameter(self._names[name], domain) for name, domain in self._dimensions.items()],
                self._parameter_constraints,
            )
            self.client.configure_optimization(f"-{_LOSS}", self._outcome_constraints)
            self.client.configure_generation_strategy(**self._strategy)

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]] | None:
        from ax.exceptions.core import DataRequiredError
        from ax.exceptions.generation_strategy import MaxParallelismReachedException

        with _quietly():
            if preset is not None:
                values = {self._names[name]: value for name, value in preset.items()}
                return self.client.attach_trial(values), self._config(preset)
            try:
                trials = self.client.get_next_trials(max_trials=1)
            except (DataRequiredError, MaxParallelismReachedException):
                return None
        for index, values in trials.items():
            return index, self._config({name: values[alias] for name, alias in self._names.items()})
        return None

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        constrained = re.findall(r"[A-Za-z_][\w/.]*", " ".join(self._outcome_constraints))
        outcomes = {name: value for name in constrained if (value := number(result, name)) is not None}
        with _quietly():
            if loss is None:
                self.client.mark_trial_failed(handle)
            else:
                self.client.complete_trial(handle, {_LOSS: loss, **outcomes})
