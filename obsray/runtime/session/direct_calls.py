"""A call that is made alone, which its caller's thread both sends and ends while the I/O thread sleeps.

Such a call is only a command in the inbox, and the owner's state knows nothing of it. If its caller waits for it at
once, and the reply is a plain value, then there is nothing that the state needs to learn. So the caller reads the
reply, writes `task.finished`, and takes the command back.

The I/O thread runs that command before anything else, whatever wakes it, and then takes the call over at whichever
point it has reached. Each thing that the caller does is one step, which runs no Python code and notes that it has
happened, and which the I/O thread can call off until then. The event is the step that ends the call.
"""

import select
from typing import TYPE_CHECKING

from obsray.runtime.owner.links import Link
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import Task
from obsray.telemetry.journal import framed
from obsray.wire.connection import Connection, DirectExchange
from obsray.wire.frames import frame, only_message
from obsray.wire.loop import READ, Command
from obsray.wire.messages.calls import Call, Reply

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

_PATIENCE_MS = 10
"""A longer call loses nothing by the I/O thread's help, and its wait may have to be reported."""


class DirectCall(DirectExchange):
    """The first argument of the command that admits a task which may have been sent already."""

    __slots__ = ("ended", "ending", "link", "reply", "task", "ticket")

    reply: Reply

    def __init__(self, task: Task, link: Link, call: Call) -> None:
        connection: Connection = link.channel  # type: ignore[assignment]
        DirectExchange.__init__(self, connection, frame(call))
        self.task, self.link, self.ticket = task, link, call.ticket
        self.ending: list[bytes] = []
        """Its final event. The I/O thread calls that off by emptying the list."""
        self.ended: list[int] = []


class DirectCalls:
    """Any thread may call `await_reply`. `take_over` is for the I/O thread."""

    def __init__(self, session: "Session") -> None:
        self._loop, self._tasks, self._journal = session.loop, session.owner.tasks, session.journal
        self._blocking = session.blocking

    def await_reply(self, ref: Ref) -> None:
        """Give `ref` its value, if it is that of a direct call which ends soon and plainly."""
        try:
            call = (command := self._loop.inbox[0])[1][0]
        except IndexError:
            return
        # Only the I/O thread knows whether a task that waits has to lend its CPU at once.
        if (
            type(call) is DirectCall
            and call.task.recipe.returns == 1
            and call.task.returns[0] is ref
            and not self._blocking.lends_cpu
        ):
            self._loop.stand_in(self._finish, call, command)

    def take_over(self, call: DirectCall) -> bool:
        """False if it has not been sent."""
        sent = call.stop()
        call.ending.clear()
        if self._loop.reader:
            self._loop.relieved.wake()
        if not sent:
            return False
        if call.ended:
            self._tasks.finished_early(call.task, call.reply, call.link, call.ticket)
        else:
            self._tasks.admit_sent(call.task)
            call.hand_back()
        return True

    def _finish(self, call: DirectCall, command: Command) -> bool:
        loop, tasks, task = self._loop, self._tasks, call.task
        if not call.begin_reading(loop.spare_buffer):
            return False
        # Only a call that was sent is sure to be taken over before the loop next watches its sockets again.
        if call.connection not in loop.muted:
            loop.mute(call)
        reply = only_message(self._receive(call))
        if type(reply) is not Reply or not tasks.may_finish_early(task, reply):
            return False
        call.reply, event = reply, tasks.early_event(task, reply, call.link)
        call.ending.append(b"" if event is None else framed(event))
        if call.stopped:  # It may have emptied the list before the event was in it.
            return False
        if event is None:
            call.ended.extend(map(len, call.ending))
        else:
            self._journal.append_at_once(call.ending, call.ended)
        if not call.ended:
            return False
        tasks.finished_early(task, reply, call.link, call.ticket)
        loop.take_back(command)
        return True

    def _receive(self, call: DirectCall) -> bytes:
        """Nothing if the time is up, or the I/O thread has taken over."""
        relieved = self._loop.relieved
        poll = select.poll()
        poll.register(call.connection.fd, READ)
        poll.register(relieved.fd, READ)
        for _ in (1, 2):  # `relieved` may have been meant for an earlier call.
            if call.stopped or not poll.poll(_PATIENCE_MS):
                break
            if data := call.read():
                return data
            relieved.clear()
        return b""
