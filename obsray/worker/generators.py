"""Tasks that yield: the owner's end of the stream."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from obsray.common import ids
from obsray.transport.messages.calls import DYNAMIC, Consumed, Value
from obsray.worker import serialization
from obsray.worker.refs import Finalizer, ObjectRef

if TYPE_CHECKING:
    from obsray.worker.session import Session
    from obsray.worker.task import Task

T = TypeVar("T")
Ref = ObjectRef[Any]

FIRST_ITEM = 2
"""Index 1 is the task's own result, which says that it has ended."""
_EVERYTHING = 1 << 62
_READY = Value(b"")


class Stream:
    def __init__(self, session: "Session", task: "Task") -> None:
        self.session = session
        self.completed = task.returns[0]
        self.items: deque[Ref] = deque()
        self.ended = False
        self.consumed = 0
        self._task: Task | None = task
        self._next_index = FIRST_ITEM
        self._news: Ref | None = None

    def news(self) -> Ref:
        """A reference that is ready once `take` has something to say. It can be waited for like any other."""
        with self.session.lock:
            news = self._news or ObjectRef(self.completed._id, self.session.address, self.session)
            if self.items or self.ended:
                news._value = _READY
            else:
                self._news = news
            return news

    def take(self) -> Ref | None:
        with self.session.lock:
            if not self.items:
                return None
            self._consume(self.consumed + 1)
            return self.items.popleft()

    def next_ref(self, index: int) -> Ref | None:
        """`None` for an item that an earlier attempt has already given."""
        if index < self._next_index:
            self._consume(self.consumed)
            return None
        self._next_index = index + 1
        return ObjectRef(
            ids.object_id(ids.maker_of(self.completed._id), index), self.session.address, self.session
        )

    def add(self, ref: Ref) -> None:
        if self.consumed < _EVERYTHING:
            self.items.append(ref)
            self._announce()
        else:
            self._consume(_EVERYTHING)

    def final_value(self, values: list[Value]) -> Value:
        if self._task is None or self._task.recipe.returns != DYNAMIC:
            return values[0]
        packed = serialization.pack(DynamicObjectRefGenerator(list(self.items)))
        return Value(packed.joined(), [(ref._id, ref._owner) for ref in packed.refs])

    def end(self, error: Value | None) -> None:
        """A failure is the stream's last item."""
        self._task = None
        if error is not None and (ref := self.next_ref(self._next_index)) is not None:
            ref._value = error
            self.add(ref)
        self.ended = True
        self._announce()

    def abandon(self, _: object = None) -> None:
        """The task runs on to its end, and what it yields is dropped."""
        self.items.clear()
        self._consume(_EVERYTHING)

    def _consume(self, count: int) -> None:
        self.consumed, task = count, self._task
        if task is not None and task.recipe.callee.backpressure and task.link is not None:
            self.session.peer(task.link.address).send(Consumed(task.task_id, count))

    def _announce(self) -> None:
        news, self._news = self._news, None
        if news is not None:
            self.session.references.resolve(news, _READY)


class ObjectRefGenerator(Generic[T]):
    """References to what a task yields, as it yields them. Iterate with `for` or `async for`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._finalizer = Finalizer(stream.session, Stream.abandon, stream)

    def completed(self) -> ObjectRef[None]:
        """Ready when the task has ended; `get` raises what it raised."""
        return self._stream.completed

    def task_id(self) -> Any:
        return self._stream.completed.task_id()

    def next_ready(self) -> bool:
        return bool(self._stream.items)

    def is_finished(self) -> bool:
        return self._stream.ended and not self._stream.items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef[T]:
        stream = self._stream
        stream.session.check_alive(self)
        while (ref := stream.take()) is None:
            if self.is_finished():
                raise StopIteration
            stream.session.objects.wait([stream.news()], 1, None)
        return ref

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef[T]:
        stream = self._stream
        while (ref := stream.take()) is None:
            if self.is_finished():
                raise StopAsyncIteration
            await stream.session.awaiting.ready(stream.news())
        return ref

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
