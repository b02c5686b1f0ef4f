"""An owner's connection to one worker, on which calls go out and replies come back."""

from collections.abc import Callable

from obsray.runtime.owner.effects import Channel
from obsray.runtime.owner.task import Function, Task
from obsray.wire.endpoint import name_of, node_of
from obsray.wire.messages.base import Message
from obsray.wire.messages.calls import DefineFunction, ForgetFunction, Reply, Skipped, Yielded

_FUNCTIONS_KEPT = 1000
_FUNCTION_BYTES_KEPT = 128 << 20


class Link:
    """The calls that one worker has not answered, and the functions that it has been sent."""

    def __init__(
        self,
        channel: Channel,
        on_answer: Callable[[Task, Reply | None], None],
        on_item: Callable[[Task | None, Yielded, "Link"], None],
    ) -> None:
        """`on_answer` gets `None` for a call that the worker skipped."""
        self.channel = channel
        self.address = channel.peer
        self.worker_id = name_of(self.address)
        self.node_id = node_of(self.address)
        self.calls: dict[str, Task] = {}
        """Sent and not answered, the oldest first."""
        self.defined: dict[str, int] = {}
        """The size of each function that the worker has, the oldest first."""
        self.early_ticket = 0
        """That of the last task which finished early, and so never came into `calls`."""
        self._defined_bytes = 0
        self._on_answer, self._on_item = on_answer, on_item
        channel.on_message = self._receive

    def is_running(self, task_id: str) -> bool:
        return task_id in self.calls and not self.channel.closed

    def define(self, function: Function) -> None:
        size = len(function.code)
        while self.defined and (
            len(self.defined) >= _FUNCTIONS_KEPT or self._defined_bytes + size > _FUNCTION_BYTES_KEPT
        ):
            self.forget(next(iter(self.defined)))
        self.channel.post(DefineFunction(function.function_id, function.code))
        self.defined[function.function_id] = size
        self._defined_bytes += size

    def forget(self, function_id: str) -> None:
        if function_id in self.defined:
            self._defined_bytes -= self.defined.pop(function_id)
            self.channel.post(ForgetFunction(function_id))

    def _receive(self, message: Message) -> None:
        if type(message) is Reply:
            if (task := self.calls.pop(message.task_id, None)) is not None:
                self._on_answer(task, message)
        elif type(message) is Yielded:
            self._on_item(self.calls.get(message.task_id), message, self)
        elif type(message) is Skipped:
            task = self.calls.get(message.task_id)
            if task is not None and task.ticket == message.ticket:
                self._on_answer(self.calls.pop(message.task_id), None)
