"""The decorator that RLlib's examples put on the methods they define."""

from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


def override(parent_cls: type) -> Callable[[Method], Method]:
    def check(method: Method) -> Method:
        if not hasattr(parent_cls, method.__name__):
            raise NameError(f"{parent_cls.__name__} has no method {method.__name__} to override")
        return method

    return check
