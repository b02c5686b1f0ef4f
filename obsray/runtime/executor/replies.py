"""What a worker sends back to its callers: replies, and the items of generators."""

import itertools
import time
from collections.abc import Callable

from msgspec.structs import replace

from obsray.runtime.executor import output
from obsray.runtime.executor.running import Running, describe_error, pack_result
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.streams import FIRST_ITEM
from obsray.runtime.session.session import Session
from obsray.wire.connection import Connection
from obsray.wire.frames import frame, too_large
from obsray.wire.messages.calls import Raised, Reply, Value, Yielded

_ITEM_BACKLOG = 64 << 20


class Replies:
    """Sends results, and holds the references inside them until their owners know that the caller has them.

    The thread that ran a call sends its results. The I/O thread takes entries out of `handoffs`.
    """

    def __init__(self, session: Session) -> None:
        self.handoffs: dict[int, tuple[Connection, list[Ref]]] = {}
        self.patience: float | None = None
        """How long to wait for a caller that is not reading, before the rest is left to the I/O thread.

        The kernel has a reply before the same caller's next call begins, so a crash cannot take it back. A task's
        worker has one caller at a time, and waits without limit. An actor has the other callers to think of.
        """
        self._session = session
        self._borrowing = session.owner.references.borrowing
        self._numbers = itertools.count(1)

    def reply(
        self, running: Running, values: list[Value], raised: Raised | None, inner: list[Ref], retiring: bool
    ) -> None:
        if output.unfinished:
            output.flush_lines()
        if raised is not None and running.yielded is not None:
            (values, held), running.yielded = running.yielded, None
            inner = [*inner, *held]
        elif raised is not None:
            raised = replace(raised, left_results=running.storing)
        handoff = self._hand_off(running, inner) if inner else 0
        ended, borrowing = running.ended or time.time_ns(), self._borrowing()
        data = frame(
            Reply(
                running.task_id, running.started, ended, values, raised, handoff, retiring, borrowing,
                running.cpu * 1e6 // 1 / 1e6, running.peak_memory, running.blocked,
            )
        )  # fmt: skip
        if len(data) > running.caller.limit and (
            why := too_large(data, running.caller.limit, "the list of this call's results")
        ):
            self.handoffs.pop(handoff, None)
            self.reply(
                running, [], describe_error(self._session, running, ValueError(why), None), [], retiring
            )
        else:
            self._send(running.caller, data)

    def send_item(self, running: Running, count: int, item: object) -> None:
        inner: list[Ref] = []
        value = pack_result(self._session, running, FIRST_ITEM + count, item, inner)
        handoff = self._hand_off(running, inner) if inner else 0
        data = frame(Yielded(running.task_id, FIRST_ITEM + count, value, handoff))
        if why := too_large(data, running.caller.limit, "the list of references in this item"):
            self.handoffs.pop(handoff, None)
            raise ValueError(why)
        self._send(running.caller, data)

    def must_pause(self, running: Running, produced: int, wake: Callable[[], object]) -> bool:
        """Whether a generator is too far ahead of its owner. If so, `wake` is called when that may have changed."""
        running.on_consumed = wake
        if running.caller.closed or running.cancelled:
            return False
        if running.caller.backlog > _ITEM_BACKLOG:
            running.caller.when_sent(wake)
            return True
        return 0 < running.callee.backpressure <= produced - running.consumed

    def caller_gone(self, caller: Connection) -> None:
        for number, (connection, _) in list(self.handoffs.items()):
            if connection is caller:
                self.handoffs.pop(number, None)

    def _hand_off(self, running: Running, inner: list[Ref]) -> int:
        number = next(self._numbers)
        self.handoffs[number] = (running.caller, inner)
        if running.caller.closed:
            self.handoffs.pop(number, None)
        return number

    def _send(self, caller: Connection, data: bytes) -> None:
        was_stalled = caller.backlog
        caller.send_frame(data)
        if caller.backlog and (self.patience is None or (self.patience and not was_stalled)):
            caller.wait_until_sent(self.patience)
