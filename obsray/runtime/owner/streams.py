"""Tasks that yield: the owner's end of the stream."""

from collections import deque
from collections.abc import Callable
from functools import partial

from obsray.base import ids
from obsray.runtime.owner.effects import Effects
from obsray.runtime.owner.peers import Peers
from obsray.runtime.owner.references import References
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import Task
from obsray.wire.messages.calls import Consumed, Value

FIRST_ITEM = 2
"""Index 1 is the task's own result, which says that it has ended."""
EVERYTHING = 1 << 62
_READY = Value(b"")


class Stream:
    """The items that a task has yielded and its reader has not taken. Any thread may call `take` and `news`."""

    def __init__(
        self,
        effects: Effects,
        peers: Peers,
        references: References,
        task: Task,
        gather: Callable[[list[Ref]], Value] | None = None,
    ) -> None:
        """With `gather`, nobody reads the stream, and the task's result is what that makes of all its items."""
        self.completed = task.returns[0]
        self.items: deque[Ref] = deque()
        self.ended = False
        self.next_index = FIRST_ITEM
        self._effects, self._peers, self._references, self._gather = effects, peers, references, gather
        self._task: Task | None = task
        self._paced = task.recipe.callee.backpressure > 0
        self._abandoned = False
        self._news = self._blank()

    def take(self) -> Ref | None:
        try:
            return self.items.popleft()
        except IndexError:
            return None
        finally:
            if self._paced:
                self._effects.soon(self.acknowledge)

    def news(self) -> Ref:
        """A reference that is ready once `take` has something to say. It can be waited for like any other."""
        news = self._news
        if self.items or self.ended:
            news = self._blank()
            news._value = _READY
        return news

    def next_ref(self) -> Ref:
        self.next_index += 1
        object_id = ids.object_id(ids.maker_of(self.completed._id), self.next_index - 1)
        return self._effects.new_ref(object_id, self._peers.address)

    def add(self, ref: Ref) -> None:
        if self._abandoned:
            self.acknowledge()
        else:
            self.items.append(ref)
            self._announce()

    def final_value(self, returned: Value) -> Value:
        return returned if self._gather is None else self._gather(list(self.items))

    def keeps_items(self, error: Value) -> bool:
        """Whether the task's result is still to be made of its items, with this error as the last of them."""
        raised = error.failure is not None and error.failure.reason == "EXCEPTION"
        return raised and self._gather is not None and bool(self.items) and self.completed._value is None

    def end(self, error: Value | None, inner: list[Ref] | None = None) -> None:
        """A failure is the stream's last item. `inner` are the references inside it."""
        self._task = None
        if error is not None:
            ref = self.next_ref()
            ref._value, ref._inner = error, inner
            self.add(ref)
        self.ended = True
        self._announce()

    def abandon(self, _: object = None) -> None:
        """The task runs on to its end, and what it yields is dropped."""
        self._abandoned = True
        self.items.clear()
        self.acknowledge()

    def acknowledge(self) -> None:
        """Tell a generator with back-pressure how far its reader has come."""
        if self._paced and (task := self._task) is not None and task.link is not None:
            taken = EVERYTHING if self._abandoned else self.next_index - FIRST_ITEM - len(self.items)
            running = partial(task.link.is_running, task.task_id)
            self._peers.insist(task.link.address, Consumed(task.task_id, taken), running)

    def _blank(self) -> Ref:
        return self._effects.new_ref(self.completed._id, self._peers.address)

    def _announce(self) -> None:
        news, self._news = self._news, self._blank()
        self._references.resolve(news, _READY)
