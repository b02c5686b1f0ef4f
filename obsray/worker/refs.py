"""`ObjectRef`.

A process has at most one for each object, and it holds the object's state. So Python's own reference count
says when the object is no longer needed here: a pending task holds its arguments, a value holds the
references inside it, and an owner holds what others have borrowed.
"""

import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from obsray.common import ids
from obsray.transport.messages.calls import Value
from obsray.worker.identifiers import TaskID

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

    from obsray.worker.session import Session
    from obsray.worker.task import Task

T_co = TypeVar("T_co", covariant=True)


class _Pickling(threading.local):
    found: "list[ObjectRef[Any]] | None" = None
    """While obsray pickles a value on this thread: the references met in it."""


pickling = _Pickling()


class Finalizer:
    """Has the session's loop call `action(argument)` once this has been dropped. It only enqueues."""

    __slots__ = ("action", "argument", "session")

    def __init__(self, session: "Session", action: Callable[[Any], object], argument: Any) -> None:
        self.session, self.action, self.argument = session, action, argument

    def __del__(self) -> None:
        if self.session.ended is None:
            self.session.finalize(self.action, self.argument)


class ObjectRef(Generic[T_co]):
    """A value that a task will return or has returned, or that was `put`."""

    __slots__ = (
        "__weakref__", "_finalizer", "_id", "_inner", "_link", "_maker", "_owner", "_session", "_value", "_waiters",
    )  # fmt: skip

    def __init__(self, object_id: str, owner: str, session: "Session") -> None:
        self._id = object_id
        self._owner = owner
        self._session = session
        self._value: Value | None = None
        self._waiters: list[Callable[[ObjectRef[Any]], object]] | None = None
        self._inner: list[ObjectRef[Any]] | None = None
        self._finalizer: Finalizer | None = None
        self._maker: Task | None = None
        self._link: tuple[str, str] | None = None

    def hex(self) -> str:
        return self._id

    def binary(self) -> bytes:
        return bytes.fromhex(self._id)

    def task_id(self) -> TaskID:
        return TaskID(ids.maker_of(self._id))

    def is_nil(self) -> bool:
        return False

    def future(self) -> "concurrent.futures.Future[T_co]":
        from obsray.worker import awaiting

        return awaiting.concurrent_future(self)

    def as_future(self) -> "asyncio.Future[T_co]":
        import asyncio

        return asyncio.ensure_future(self)

    def __await__(self) -> Generator[Any, None, T_co]:
        value: Generator[Any, None, T_co] = self._session.awaiting.value_of(self).__await__()
        return value

    def __repr__(self) -> str:
        return f"ObjectRef({self._id})"

    def __copy__(self) -> "ObjectRef[T_co]":
        return self

    def __deepcopy__(self, memo: object) -> "ObjectRef[T_co]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._session.references.export(self, pickling.found)
        return _load, (self._id, self._owner)


def _load(object_id: str, owner: str) -> ObjectRef[Any]:
    from obsray.worker import session

    return session.require().references.adopt(object_id, owner)
