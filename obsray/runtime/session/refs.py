"""`ObjectRef`: the user's side of a `Ref`."""

import threading
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from obsray.base import current, ids
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session.identifiers import TaskID

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

    from obsray.runtime.session.session import Session

T_co = TypeVar("T_co", covariant=True)


class _Pickling(threading.local):
    """Each thread's own list of the references in the value that it is pickling."""

    found: list[Ref] | None = None
    """While obsray pickles a value on this thread: the references met in it."""


pickling = _Pickling()


class ObjectRef(Ref, Generic[T_co]):
    """A value that a task will return or has returned, or that was `put`."""

    __slots__ = ()
    _session: "Session"

    def hex(self) -> str:
        return self._id

    def binary(self) -> bytes:
        return bytes.fromhex(self._id)

    def task_id(self) -> TaskID:
        return TaskID(ids.maker_of(self._id))

    def is_nil(self) -> bool:
        return False

    def future(self) -> "concurrent.futures.Future[T_co]":
        return cast("concurrent.futures.Future[T_co]", self._session.awaiting.concurrent_future(self))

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
        self._session.check_alive(self)
        self._session.references.export(self, pickling.found)
        return _load, (self._id, self._owner)


def _load(object_id: str, owner: str) -> Ref:
    return current.require_session().references.adopt(object_id, owner)
