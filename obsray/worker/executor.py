"""A worker's side of calls.

The main thread reads calls and runs them itself, with no hand-over between threads. Anything that must be
answered while a call runs, such as a cancellation, comes through the session's thread.
"""

import inspect
import itertools
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from obsray.telemetry import context, tracing
from obsray.transport.connection import Connection
from obsray.transport.endpoint import CALLS
from obsray.transport.loop import Loop
from obsray.transport.messages import calls, leases
from obsray.transport.messages.base import Message
from obsray.transport.messages.calls import Call, Callee, Raised, Reply, Value
from obsray.transport.messages.control import Flag
from obsray.transport.slate import Slate
from obsray.worker import arguments, output, serialization
from obsray.worker.blocking import Signal
from obsray.worker.ending import Ending
from obsray.worker.generators import FIRST_ITEM
from obsray.worker.refs import ObjectRef
from obsray.worker.running import (
    CANCELLED,
    NONE,
    Running,
    describe_error,
    pack_result,
    pack_results,
    record_start,
    running_for,
)

if TYPE_CHECKING:
    from obsray.worker.actor_host import ActorHost
    from obsray.worker.session import Session

_CACHED = 2000
_SIGNAL_AGAIN_SECONDS = 0.02


class Executor:
    def __init__(self, session: "Session", slate: Slate, gpu_ids: list[str]) -> None:
        self.session = session
        self.slate = slate
        self.gpu_ids = gpu_ids
        self.loop = Loop()
        self.actor: ActorHost | None = None
        self.running: dict[str, Running] = {}
        self.handoffs: dict[int, tuple[Connection, list[ObjectRef[Any]]]] = {}
        self.ending = Ending(self)
        self._cancelled: dict[str, None] = {}
        self._callees: dict[bytes, Callee] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._runs: dict[str, int] = {}
        self._handoff_numbers = itertools.count(1)
        self._interruptible: Running | None = None
        session.executor, session.raylet.on_ask = self, self.asked
        session.blocking.lends_cpu = True
        signal.signal(signal.SIGINT, self._on_interrupt)

    def accept(self, connection: Connection, channel: int) -> None:
        connection.on_message = partial(self._receive, connection, {})
        connection.on_close = partial(self._caller_gone, connection)
        if channel == CALLS:
            connection.move_to(self.loop)

    def told(self, message: Message) -> None:
        """On the session's thread."""
        if isinstance(message, calls.Adopted):
            self.handoffs.pop(message.handoff, None)
        elif isinstance(message, calls.Consumed):
            if (running := self.running.get(message.task_id)) is not None:
                running.consumed = max(running.consumed, message.count)
                if running.on_consumed is not None:
                    running.on_consumed()
        elif isinstance(message, leases.BecomeActor):
            from obsray.worker.actor_host import ActorHost

            self.session.blocking.lends_cpu = False
            self.actor = ActorHost(self, message)
            self.loop.stop()
        elif isinstance(message, leases.Retire):
            self.ending.retire()
        elif isinstance(message, leases.ExitActor) and self.actor is not None:
            self.actor.exit_when_idle()

    def asked(self, request: Message, answer: Callable[[Message], None]) -> None:
        if isinstance(request, leases.IsDispensable):
            answer(Flag(self.ending.is_dispensable()))
        elif isinstance(request, calls.Interrupt):
            answer(Flag(self._interrupt(request)))

    def begin(self, running: Running) -> bool:
        """False if it was cancelled before it began. `_interrupt` does the same two steps in the other order."""
        self.running[running.task_id] = running
        if self._cancelled and running.task_id in self._cancelled:
            return False
        self.slate.note(running.task_id, running.attempt)
        record_start(self.session, running)
        return True

    def run(self, running: Running, find: Callable[[], Callable[..., Any]], retiring: bool = False) -> None:
        """Run a call on this thread, and reply."""
        values: list[Value] = []
        inner: list[ObjectRef[Any]] = []
        raised: Raised | None = CANCELLED
        if self.begin(running):
            token, entered = context.running.set(running), tracing.enter(running)
            try:
                values, raised = self._call(running, find, inner), None
            except SystemExit as request:
                self.ending.exit_from_code(request)
            except BaseException as error:
                if not running.cancelled:
                    raised = describe_error(self.session, running, error)
            finally:
                tracing.leave(entered)
                context.running.reset(token)
        if self.session.references.unacknowledged:
            self.await_borrows()
        self.reply(running, values, raised, inner, retiring)

    def reply(
        self,
        running: Running,
        values: list[Value],
        raised: Raised | None,
        inner: list[ObjectRef[Any]],
        retiring: bool,
    ) -> None:
        """The kernel has the reply before the next call begins, so a crash cannot take it back."""
        if output.unfinished:
            output.flush_lines()
        handoff = self.hand_off(running, inner) if inner else 0
        ended = running.ended or time.time_ns()
        running.caller.send_through(
            Reply(running.task_id, running.started, ended, values, raised, handoff, retiring)
        )
        self.running.pop(running.task_id, None)

    def hand_off(self, running: Running, inner: list[ObjectRef[Any]]) -> int:
        """Hold references that are on their way to the caller, until their owners know that it has them."""
        number = next(self._handoff_numbers)
        if not running.caller.closed:
            self.handoffs[number] = (running.caller, inner)
        return number

    def send_item(self, running: Running, count: int, item: object) -> None:
        inner: list[ObjectRef[Any]] = []
        value = pack_result(self.session, running, FIRST_ITEM + count, item, inner)
        handoff = self.hand_off(running, inner) if inner else 0
        running.caller.send_through(calls.Yielded(running.task_id, FIRST_ITEM + count, value, handoff))

    def must_pause(self, running: Running, produced: int, wake: Callable[[], object]) -> bool:
        """Whether a generator is too far ahead of its owner. If so, `wake` is called when that may have changed."""
        limit = running.callee.backpressure
        with self.session.lock:
            running.on_consumed = wake
            gone = running.caller.closed or running.cancelled
            return bool(limit) and produced - running.consumed >= limit and not gone

    def _receive(self, caller: Connection, code: dict[str, bytes], message: Message) -> None:
        if type(message) is Call:
            callee = self._callees.get(message.callee) or self._decode(message.callee)
            if self.actor is not None:
                self.actor.dispatch(running_for(message, callee, caller, self.actor.actor_id))
            elif not self.ending.retiring and self.slate.begin(message.ticket):
                self._run_task(running_for(message, callee, caller, None), code)
                self.slate.finish(message.ticket)
            else:
                caller.post(calls.Skipped(message.task_id, message.ticket))
        elif isinstance(message, calls.DefineFunction):
            if message.forget_others:
                code.clear()
            code[message.function_id] = message.code
        elif isinstance(message, calls.Introduce):
            caller.peer = message.address

    def _decode(self, encoded: bytes) -> Callee:
        if len(self._callees) > _CACHED:
            self._callees.clear()
        callee = self._callees[encoded] = calls.decode_callee(encoded)
        return callee

    def _run_task(self, running: Running, code: dict[str, bytes]) -> None:
        target, retiring = running.callee.target, False
        if limit := running.callee.max_calls:
            runs = self._runs[target] = self._runs.get(target, 0) + 1
            retiring = runs >= limit
        context.on_main_thread = running
        self.run(running, partial(self._function, target, code), retiring)
        context.on_main_thread = None
        if retiring:
            self.ending.retiring = True
            self.session.raylet.send(leases.Retire())

    def _function(self, function_id: str, code: dict[str, bytes]) -> Callable[..., Any]:
        if (function := self._functions.get(function_id)) is None:
            if len(self._functions) > _CACHED:
                self._functions.clear()
            function = self._functions[function_id] = serialization.loads(code[function_id])
        return function

    def _call(
        self, running: Running, find: Callable[[], Callable[..., Any]], inner: list[ObjectRef[Any]]
    ) -> list[Value]:
        try:
            if self.actor is None:
                self._interruptible = running
            function = find()
            args, kwargs = self.arguments_of(running)
            result = function(*args, **kwargs)
            del args, kwargs
            if running.callee.returns < 0:
                self._stream(running, result)
                return [NONE]
            running.ended = time.time_ns()
            return pack_results(self.session, running, result, inner)
        finally:
            self._interruptible = None

    def arguments_of(self, running: Running) -> tuple[arguments.Args, arguments.Kwargs]:
        call, fetched = running.call, None
        if call.inputs is None:
            return serialization.loads(call.data) if call.data else ((), {})
        if refs := arguments.references_among(self.session, call.inputs):
            running.inputs = refs
            fetched = self.session.objects.get(refs, None)
            running.inputs = None
        return arguments.unpack(call.data, call.inputs, fetched)

    def _stream(self, running: Running, items: Any) -> None:
        if not hasattr(items, "__iter__"):
            raise ValueError(
                f"a task that streams its results must yield them, and this one returned {type(items)}"
            )
        count = 0
        try:
            for item in items:
                self.send_item(running, count, item)
                del item
                count += 1
                while self.must_pause(running, count, (room := Signal()).set):
                    self.session.blocking.wait(room, 1.0)
                    self._notice_hang_up(running.caller)
                if running.cancelled or running.caller.closed:
                    raise KeyboardInterrupt
        finally:
            if inspect.isgenerator(items):
                items.close()

    def _notice_hang_up(self, caller: Connection) -> None:
        """The thread that would read the end of this connection is the one that is paused."""
        if caller.hung_up():
            caller.close()

    def await_borrows(self) -> None:
        known = Signal()
        with self.session.lock:
            self.session.references.after_borrows(known.set)
        known.wait()

    def _caller_gone(self, caller: Connection) -> None:
        for number, (connection, _) in list(self.handoffs.items()):
            if connection is caller:
                self.handoffs.pop(number, None)
        for running in list(self.running.values()):
            if running.caller is caller and running.on_consumed is not None:
                running.on_consumed()

    def _interrupt(self, request: calls.Interrupt) -> bool:
        self._cancelled[request.task_id] = None
        if len(self._cancelled) > 50 * _CACHED:
            del self._cancelled[next(iter(self._cancelled))]
        if (running := self.running.get(request.task_id)) is None:
            return False
        running.cancelled = True
        if request.recursive:
            self.session.tasks.cancel_children(request.task_id)
        if running.coroutine is not None:
            running.coroutine.get_loop().call_soon_threadsafe(running.coroutine.cancel)
        elif self.actor is None:
            self._signal(running, first=True)
        if running.on_consumed is not None:
            running.on_consumed()
        return True

    def _signal(self, running: Running, first: bool = False) -> None:
        """Again and again, since the signal may find the task just before its code, or inside ours."""
        if self.running.get(running.task_id) is running and (first or self._interruptible is running):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            self.session.loop.later(_SIGNAL_AGAIN_SECONDS, partial(self._signal, running))

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        running = self._interruptible
        if running is None or not running.cancelled:
            return
        in_transport = frame is not None and frame.f_globals.get("__name__", "").startswith(
            "obsray.transport"
        )
        # An interrupted import leaves its submodules behind, and the worker's next task could not repeat it.
        while frame is not None and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        if frame is None and not in_transport and not self.session.lock._is_owned():  # type: ignore[attr-defined]
            self._interruptible = None
            raise KeyboardInterrupt
