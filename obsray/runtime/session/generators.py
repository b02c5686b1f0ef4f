"""What a task that yields returns to its caller."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, cast

from obsray.runtime.owner.refs import Finalizer
from obsray.runtime.owner.streams import Stream
from obsray.runtime.session.refs import ObjectRef

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

T = TypeVar("T")
Ref = ObjectRef[Any]


class ObjectRefGenerator(Generic[T]):
    """References to what a task yields, as it yields them. Iterate with `for` or `async for`."""

    def __init__(self, session: "Session", stream: Stream) -> None:
        self._session, self._stream = session, stream
        self._finalizer = Finalizer(session, type(stream).abandon, stream)

    def completed(self) -> ObjectRef[None]:
        """Ready when the task has ended; `get` raises what it raised."""
        return cast("ObjectRef[None]", self._stream.completed)

    def task_id(self) -> Any:
        return self.completed().task_id()

    def next_ready(self) -> bool:
        return bool(self._stream.items)

    def is_finished(self) -> bool:
        return self._stream.ended and not self._stream.items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef[T]:
        self._session.check_alive(self)
        while (ref := self._stream.take()) is None:
            if self.is_finished():
                raise StopIteration
            self._session.objects.wait([self._stream.news()], 1, None)
        return cast("ObjectRef[T]", ref)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef[T]:
        while (ref := self._stream.take()) is None:
            if self.is_finished():
                raise StopAsyncIteration
            await self._session.awaiting.ready(self._stream.news())
        return cast("ObjectRef[T]", ref)

    def _news(self) -> Ref:
        return cast("Ref", self._stream.news())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an ObjectRefGenerator cannot be passed to another process; pass the references that it yields"
        )


class DynamicObjectRefGenerator:
    """The result of a task with `num_returns="dynamic"`."""

    def __init__(self, refs: list[Ref]) -> None:
        self._refs = refs

    def __iter__(self) -> Iterator[Ref]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)
