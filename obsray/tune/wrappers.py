"""`with_parameters`, `with_resources`, and the one form in which the controller takes any trainable."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from obsray.base import signatures
from obsray.train import tuning
from obsray.tune import registry
from obsray.tune.resources import PlacementGroupFactory, as_request
from obsray.tune.trainable import Trainable, can_save


def _name_of(trainable: Any) -> str:
    while isinstance(trainable, functools.partial):
        trainable = trainable.func
    return getattr(trainable, "__name__", type(trainable).__name__)


def _wrapped(trainable: Any, parameters: dict[str, Any], resources: Any) -> Any:
    if isinstance(trainable, str):
        trainable = registry.get_trainable_cls(trainable)
    if isinstance(trainable, tuning.TunableTrainer):
        raise ValueError("A trainer takes its resources from its ScalingConfig, and its data from `datasets`")
    _check(trainable, parameters=None)
    wrapper: Any
    if isinstance(trainable, type):
        base: Any = trainable

        def setup(self: Trainable, config: Any) -> None:
            base.setup(self, config, **parameters)

        wrapper = type(trainable.__name__, (trainable,), {"setup": setup} if parameters else {})
    else:
        wrapper = functools.partial(trainable, **parameters)
    wrapper._tune_resources = getattr(trainable, "_tune_resources", None) if resources is None else resources
    return wrapper


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Pass large objects to a function, or to a class's `setup`. They go into the object store once."""
    return _wrapped(trainable, kwargs, None)


def with_resources(trainable: Any, resources: Any) -> Any:
    """`resources` is like `{"cpu": 2, "gpu": 1}`, a PlacementGroupFactory, or a function from a config to
    one.
    """
    return _wrapped(trainable, {}, resources if callable(resources) else as_request(resources))


def _check(trainable: Any, parameters: tuple[Any, ...] | None) -> None:
    if not callable(trainable) or (isinstance(trainable, type) and not issubclass(trainable, Trainable)):
        raise TypeError(
            f"A trainable is a function, a subclass of tune.Trainable or a trainer; got {trainable!r}"
        )
    if inspect.iscoroutinefunction(trainable):
        raise TypeError(f"{_name_of(trainable)} is async: wrap it in a function that calls asyncio.run")
    if parameters is not None and not isinstance(trainable, type):
        try:
            signatures.signature(trainable).bind(*parameters)
        except TypeError as error:
            raise ValueError(
                f"{_name_of(trainable)} must take one argument, its config ({error}). "
                "Pass others with `tune.with_parameters`"
            ) from None


def _run_trainer(trainer: tuning.TunableTrainer, config: dict[str, Any]) -> None:
    assert tuning.trial is not None
    trainer.run_trial(config, tuning.trial)


@dataclass
class Workload:
    """A trainable's code and the resources of each of its trials."""

    name: str
    code: Any
    request: Callable[[dict[str, Any]], PlacementGroupFactory]
    """What Tune reserves for a trial."""
    demand: Callable[[dict[str, Any]], dict[str, float]]
    """What the trial holds in all, which for a trainer it reserves itself."""

    @property
    def is_class(self) -> bool:
        return isinstance(self.code, type)

    @property
    def saves_on_request(self) -> bool:
        return self.is_class and can_save(self.code)


def workload(trainable: Any) -> Workload:
    name = re.sub(r"[^\w.-]", "", trainable if isinstance(trainable, str) else _name_of(trainable)) or "trial"
    if isinstance(trainable, str):
        trainable = registry.get_trainable_cls(trainable)
    if isinstance(trainable, tuning.TunableTrainer):
        nothing = PlacementGroupFactory([{}])
        return Workload(
            name, functools.partial(_run_trainer, trainable), lambda _: nothing, trainable.trial_resources
        )
    _check(trainable, parameters=({},))
    source = getattr(trainable, "_tune_resources", None) or getattr(
        trainable, "default_resource_request", None
    )

    def request(config: dict[str, Any]) -> PlacementGroupFactory:
        return as_request(source(config) if callable(source) else source)

    return Workload(name, trainable, request, lambda config: request(config).required_resources)
