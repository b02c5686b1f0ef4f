"""`remote` and `method`."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from obsray.api import options as opts
from obsray.api.actor import METHOD_OPTIONS, ActorClass
from obsray.api.remote_function import RemoteFunction

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[R], /) -> ActorClass[..., R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, R], /) -> RemoteFunction[P, R]: ...


@overload
def remote(target: type[R], /) -> ActorClass[..., R]: ...  # type: ignore[overload-overlap]
@overload
def remote(target: Callable[P, R], /) -> RemoteFunction[P, R]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(target: Any = None, /, **options: Any) -> Any:
    """Make a function a task, or a class an actor. Use it bare, or with options such as `num_cpus`."""

    def decorate(target: Any) -> Any:
        if inspect.isclass(target):
            return ActorClass(target, options)
        if not callable(target) or isinstance(target, RemoteFunction | ActorClass):
            raise TypeError(f"obsray.remote takes a plain function or class, not {target!r}")
        return RemoteFunction(target, options)

    return decorate if target is None else decorate(target)


@overload
def method(function: F, /) -> F: ...
@overload
def method(**options: Any) -> Callable[[F], F]: ...
def method(function: Any = None, /, **options: Any) -> Any:
    """Give an actor's method options: `num_returns`, `concurrency_group`, `max_task_retries`..."""
    checked = opts.checked(options, opts.METHOD, "an actor's method")

    def decorate(function: F) -> F:
        setattr(getattr(function, "__func__", function), METHOD_OPTIONS, checked)
        return function

    return decorate if function is None else decorate(function)
