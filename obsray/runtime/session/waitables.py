"""Checking the list given to `wait`, and making the list of what is left."""

import itertools
from collections.abc import Callable
from typing import Any

from obsray.runtime.session.generators import ObjectRefGenerator
from obsray.runtime.session.refs import ObjectRef

_REMEMBERED_FROM = 256
_FEW = 16


def _unchecking(name: str) -> Callable[..., Any]:
    def method(self: "_Rest", *args: Any) -> Any:
        self.checked = False
        return getattr(list, name)(self, *args)

    return method


class _Rest(list[Any]):
    """A long list of distinct references. A loop hands it straight back, and need not pay to check it again."""

    checked = True

    append, extend, insert = _unchecking("append"), _unchecking("extend"), _unchecking("insert")
    __setitem__, __iadd__, __imul__ = (
        _unchecking("__setitem__"),
        _unchecking("__iadd__"),
        _unchecking("__imul__"),
    )

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return list, (list(self),)


def references_of(waitables: list[Any]) -> list[ObjectRef[Any]]:
    """For each, the reference that is ready when it is. The same list, if it holds no generator."""
    if isinstance(waitables, _Rest) and waitables.checked:
        return waitables
    if not isinstance(waitables, list):
        raise TypeError(f"wait takes a list of ObjectRefs or generators, not a {type(waitables).__name__}")
    kinds = set(map(type, waitables))
    if strangers := kinds - {ObjectRef, ObjectRefGenerator}:
        raise TypeError(
            f"wait takes ObjectRefs or generators, and the list holds a {strangers.pop().__name__}"
        )
    if len(set(waitables)) != len(waitables):
        raise ValueError("wait takes a list of unique references, and this list has one twice")
    if ObjectRefGenerator not in kinds:
        return waitables
    return [each._news() if isinstance(each, ObjectRefGenerator) else each for each in waitables]


def first_ready(refs: list[ObjectRef[Any]], count: int) -> list[int]:
    return list(itertools.islice((index for index, ref in enumerate(refs) if ref._value is not None), count))


def without(waitables: list[Any], indexes: list[int], only_references: bool) -> list[Any]:
    """A new list, less the items at these ascending indexes."""
    rest: list[Any] = []
    if only_references and len(waitables) >= _REMEMBERED_FROM and len(indexes) <= _FEW:
        rest = _Rest(waitables)
        for index in reversed(indexes):
            del rest[index]
    else:
        for before, after in itertools.pairwise([-1, *indexes, len(waitables)]):
            rest += waitables[before + 1 : after]
    return rest
