"""An object as one process knows it.

A process has at most one `Ref` for each object, and the `Ref` holds the object's state. So Python's own
reference count says when the object is no longer needed here: a pending task holds its arguments, a value
holds the references inside it, and an owner holds what others have borrowed.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from obsray.wire.messages.calls import Value

if TYPE_CHECKING:
    from obsray.runtime.owner.effects import Effects
    from obsray.runtime.owner.task import Ancestor, Origin

T = TypeVar("T")


class Ref:
    """The state behind an `ObjectRef`. Once it is shared, only the owner's thread changes it."""

    __slots__ = (
        "__weakref__", "_ancestor", "_finalizer", "_id", "_inner", "_link", "_origin", "_owner", "_session",
        "_value", "_waiters",
    )  # fmt: skip

    def __init__(self, object_id: str, owner: str, session: Any) -> None:
        self._id = object_id
        self._owner = owner
        self._session = session
        self._value: Value | None = None
        self._waiters: list[Callable[[Ref], object]] | None = None
        self._inner: list[Ref] | None = None
        self._finalizer: Finalizer | None = None
        self._origin: Origin | None = None
        self._ancestor: Ancestor | None = None
        self._link: tuple[str, str] | None = None


class Finalizer:
    """Has the owner's thread call `action(argument)` once this has been dropped, wherever that happens."""

    # With `__del__` in a slot no Python code runs at the drop, so Ctrl-C can neither cut it short nor be lost in it.
    __slots__ = ("__del__", "argument")

    def __init__(self, effects: "Effects", action: Callable[[Any], object], argument: Any) -> None:
        self.argument = argument
        self.__del__ = effects.deferred(action, argument)


class WeakTable(Generic[T]):
    """Things by key, for as long as something else holds them. Any thread may use it, and it takes no lock.

    `WeakValueDictionary.setdefault` can give two threads two different values for one key.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, weakref.ref[T]] = {}

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return None if entry is None else entry()

    def add(self, key: Hashable, thing: T) -> T:
        """Returns the one that is in the table: this, unless another was there first."""
        while True:
            entry = self._entries.get(key)
            if entry is None:
                entry = self._entries.setdefault(
                    key, weakref.ref(thing, partial(_remove, self._entries, key))
                )
            if (found := entry()) is not None:
                return found
            _remove(self._entries, key, entry)

    def values(self) -> list[T]:
        return [thing for entry in self._entries.copy().values() if (thing := entry()) is not None]


def _remove(entries: dict[Hashable, Any], key: Hashable, entry: object) -> None:
    # No call is made between the test and the deletion, so no other thread runs between them.
    if key in entries and entries[key] is entry:
        del entries[key]
