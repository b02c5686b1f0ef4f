"""Hooks that run in the algorithm's own process. They are called with keyword arguments."""

import functools
from collections.abc import Callable, Mapping
from typing import Any


class RLlibCallback:
    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        """It is built."""

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
        """An iteration has ended. The result may be changed."""

    def on_evaluate_start(self, *, algorithm: Any, **kwargs: Any) -> None:
        """Before an evaluation."""

    def on_evaluate_end(self, *, algorithm: Any, evaluation_metrics: dict[str, Any], **kwargs: Any) -> None:
        """After it."""

    def on_checkpoint_loaded(self, *, algorithm: Any, **kwargs: Any) -> None:
        """It has been restored."""


HOOKS = frozenset(name for name in vars(RLlibCallback) if name.startswith("on_"))


def check_hooks(names: Any) -> None:
    if unknown := sorted(name for name in names if name.startswith("on_") and name not in HOOKS):
        raise ValueError(f"These callbacks are not supported: {unknown}. There are {sorted(HOOKS)}")


class Callbacks:
    """Calls all the hooks that a configuration names."""

    def __init__(self, classes: Any, functions: Mapping[str, Any]) -> None:
        self._hooks: dict[str, list[Callable[..., None]]] = {name: [] for name in HOOKS}
        for callback in (kind() for kind in _listed(classes)):
            check_hooks(dir(callback))
            for name in HOOKS:
                self._hooks[name].append(
                    getattr(callback, name, functools.partial(getattr(RLlibCallback, name), None))
                )
        for name, given in functions.items():
            self._hooks[name] += _listed(given)

    def __call__(self, name: str, **arguments: Any) -> None:
        for hook in self._hooks[name]:
            hook(metrics_logger=None, **arguments)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
