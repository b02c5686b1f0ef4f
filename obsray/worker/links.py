"""An owner's connection to one worker, on which calls go out and replies come back."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from obsray.transport.endpoint import name_of, node_of
from obsray.transport.messages.base import Message
from obsray.transport.messages.calls import DefineFunction, Introduce, Reply, Skipped, Yielded
from obsray.worker.task import Function, Task

if TYPE_CHECKING:
    from obsray.worker.session import Session

_FUNCTIONS_KEPT = 1000


class Link:
    def __init__(
        self, session: "Session", address: str, channel: int, on_answer: Callable[[Task, Reply | None], None]
    ) -> None:
        """`on_answer` gets `None` for a call that the worker skipped."""
        self.address = address
        self.worker_id = name_of(address)
        self.node_id = node_of(address)
        self.calls: dict[str, Task] = {}
        """Sent and not answered, the oldest first."""
        self.connection = session.endpoint.connect(address, channel)
        self.connection.on_message = self._receive
        self.connection.send(Introduce(session.address))
        self._tasks = session.tasks
        self._on_answer = on_answer
        self._defined: set[str] = set()

    def define(self, function: Function) -> None:
        if function.function_id not in self._defined:
            forget = len(self._defined) >= _FUNCTIONS_KEPT
            if forget:
                self._defined.clear()
            self.connection.post(DefineFunction(function.function_id, function.code, forget))
            self._defined.add(function.function_id)

    def _receive(self, message: Message) -> None:
        if type(message) is Reply:
            if (task := self.calls.pop(message.task_id, None)) is not None:
                self._on_answer(task, message)
        elif type(message) is Yielded:
            self._tasks.yielded(self.calls.get(message.task_id), message, self)
        elif type(message) is Skipped:
            task = self.calls.get(message.task_id)
            if task is not None and task.ticket == message.ticket:
                self._on_answer(self.calls.pop(message.task_id), None)
