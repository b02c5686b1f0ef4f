"""Decorators with which libraries that are built on Ray mark their own API. Each adds a line to the docstring."""

import functools
import inspect
import warnings
from typing import Any


class RayDeprecationWarning(DeprecationWarning):
    pass


def _noted(target: Any, note: str | None) -> Any:
    if note:
        target.__doc__ = f"{inspect.getdoc(target) or ''}\n\n{note}".lstrip()
    return target


def PublicAPI(target: Any = None, /, *, stability: str = "stable", api_group: str | None = None) -> Any:
    if stability not in ("stable", "beta", "alpha"):
        raise ValueError(f"stability must be 'stable', 'beta' or 'alpha', not {stability!r}")
    mark = functools.partial(
        _noted, note=None if stability == "stable" else f"This is {stability}, and may change."
    )
    return mark if target is None else mark(target)


def DeveloperAPI(target: Any = None, /) -> Any:
    mark = functools.partial(_noted, note="This is for those who extend the library, and may change.")
    return mark if target is None else mark(target)


def Deprecated(target: Any = None, /, *, message: str = "", warning: bool = False) -> Any:
    """With `warning`, each use also gives a `RayDeprecationWarning`."""
    note = f"This is deprecated. {message}".rstrip()

    def warns(function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            warnings.warn(note, RayDeprecationWarning, stacklevel=2)
            return function(*args, **kwargs)

        return call

    def mark(target: Any) -> Any:
        if warning and inspect.isclass(target):
            target.__init__ = warns(target.__init__)  # type: ignore[method-assign]
        elif warning:
            target = warns(target)
        return _noted(target, note)

    return mark if target is None else mark(target)
