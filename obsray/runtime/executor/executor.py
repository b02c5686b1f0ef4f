"""A worker's side of calls.

The main thread reads calls and runs them itself, with no hand-over between threads. Anything that must be
answered while a call runs, such as a cancellation, comes through the I/O thread.
"""

import inspect
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from types import FrameType, GeneratorType
from typing import Any

from obsray.base.tables import Recent
from obsray.runtime.executor.actor_host import ActorHost
from obsray.runtime.executor.ending import Ending
from obsray.runtime.executor.functions import Functions
from obsray.runtime.executor.meter import Meter, ProcessMeter
from obsray.runtime.executor.replies import Replies
from obsray.runtime.executor.running import (
    CANCELLED,
    NONE,
    Running,
    describe_error,
    pack_results,
    record_start,
    running_for,
)
from obsray.runtime.executor.time_limits import TimeLimits, may_interrupt
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import arguments, serialization
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.session import Session
from obsray.telemetry import context, tracing
from obsray.telemetry.profiling.sampler import Sampler
from obsray.wire.call_progress import CallProgress
from obsray.wire.connection import Connection
from obsray.wire.endpoint import CALLS, node_of
from obsray.wire.loop import Loop
from obsray.wire.messages import calls, leases
from obsray.wire.messages.base import Done, Message, Refused
from obsray.wire.messages.calls import Call, Raised, Value
from obsray.wire.messages.control import Flag
from obsray.wire.requests import Respond

_CANCELS_KEPT = 100_000
_SIGNAL_AGAIN_SECONDS = 0.02
_PATIENCE_SECONDS = 0.05
"""How long an actor that runs one call at a time waits for a caller that is not reading."""


class Caller:
    """A connection on which calls arrive. It belongs to the thread that reads it."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.functions = Functions()
        self.parked: deque[Running] = deque()
        """Calls that wait until the caller has read an earlier reply."""


class Executor:
    """This worker's callers, and the calls that it is running for them."""

    def __init__(self, session: Session, progress: CallProgress, gpu_ids: list[str]) -> None:
        self.session = session
        self.progress = progress
        self.gpu_ids = gpu_ids
        self.loop = Loop()
        self.actor: ActorHost | None = None
        self.running: dict[str, Running] = {}
        self.replies = Replies(session)
        self.sampler = Sampler(session.journal, progress, [leases.STACK_SIGNAL])
        self.meter: Meter = ProcessMeter(self.sampler)
        self.callers: set[Caller] = set()
        self.cut_at: float | None = None
        """When a caller's connection last broke."""
        self.ending = Ending(self)
        self.limits: TimeLimits | None = None
        """Made at the first call that has `timeout_s`."""
        self._cancelled: Recent[str, None] = Recent(_CANCELS_KEPT)
        self._callee = lru_cache(2000)(calls.decode_callee)
        self._runs: dict[str, int] = {}
        self._interruptible: Running | None = None
        session.executor = self
        session.blocking.lends_cpu = True
        self._making_limits = threading.Lock()
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(leases.LIMIT_SIGNAL, self._on_limit)

    def accept(self, connection: Connection, channel: int) -> None:
        self.callers.add(caller := Caller(connection))
        connection.on_message = partial(self._receive, caller)
        connection.on_close = partial(self._caller_gone, caller)
        if channel == CALLS:
            connection.move_to(self.loop)

    def told(self, message: Message) -> None:
        """On the I/O thread."""
        if isinstance(message, calls.Adopted):
            self.replies.handoffs.pop(message.handoff, None)
        elif isinstance(message, leases.BecomeActor):
            self.session.blocking.lends_cpu = False
            self.actor = ActorHost(self, message)
            self.replies.patience = _PATIENCE_SECONDS if self.actor.is_serial else 0.0
            self.loop.stop()
        elif isinstance(message, leases.LimitReached) and self.limits is not None:
            self.limits.on_message(sys._current_frames())
        elif isinstance(message, leases.Retire):
            self.ending.retire()
        elif isinstance(message, leases.ExitActor) and self.actor is not None:
            self.actor.exit_when_idle()
        elif isinstance(message, leases.ExitActor):
            self.ending.request(0)

    def asked(self, request: Message, answer: Respond) -> None:
        if isinstance(request, leases.IsDispensable):
            answer(Flag(self.ending.is_dispensable()))
        elif isinstance(request, calls.Consumed):
            if (running := self.running.get(request.task_id)) is not None:
                running.consumed = max(running.consumed, request.count)
                if running.on_consumed is not None:
                    running.on_consumed()
            answer(Done())
        elif isinstance(request, calls.Interrupt):
            answer(Flag(self._interrupt(request)))
        else:
            answer(Refused(f"a worker does not take {type(request).__name__}"))

    def shut_down(self) -> None:
        """The process has begun to end."""
        self.running.clear()
        context.on_main_thread = None
        if self.actor is not None:
            self.actor.shut_down()

    def let_go(self) -> None:
        """Drop the user's functions, so that files which they hold open are closed as Python exits."""
        for caller in list(self.callers):
            caller.functions.by_id.clear()
            caller.connection.wait_until_sent(1.0)

    def begin(self, running: Running) -> bool:
        """False if it was cancelled before it began. `_interrupt` does the same two steps in the other order."""
        self.running[running.task_id] = running
        if self._cancelled and running.task_id in self._cancelled:
            return False
        if running.callee.timeout or self.limits is not None:
            (self.limits or self._make_limits()).begin(running)
        self.progress.note(running.task_id, running.attempt, running.label)
        if self.sampler.dozing:
            self.sampler.wake()
        record_start(self.session, running)
        self.meter.start(running)
        return True

    def run(self, running: Running, find: Callable[[], Callable[..., Any]], retiring: bool = False) -> None:
        """Run a call on this thread, and reply."""
        values: list[Value] = []
        inner: list[Ref] = []
        raised: Raised | None = CANCELLED
        if self.ending.code is not None:
            return
        if self.begin(running):
            token, entered = context.running.set(running), tracing.enter(running)
            try:
                values, raised = self._call(running, find, inner), None
            except SystemExit as request:
                self.ending.exit_from_code(request)
            except BaseException as error:
                self.ending.end_if_forked(1, error)
                if running.clock is not None and running.clock.is_spent():
                    raised = running.clock.outcome()
                elif not running.cancelled:
                    raised = describe_error(self.session, running, error, inner)
            finally:
                if not running.ended:
                    self.meter.stop(running)
                self.progress.running[0] -= 1
                tracing.leave(entered)
                context.running.reset(token)
        self.replies.reply(running, values, raised, inner, retiring)
        self.running.pop(running.task_id, None)
        if self.limits is not None:
            self.limits.end(running)

    def _make_limits(self) -> TimeLimits:
        with self._making_limits:
            if self.limits is None:
                self.limits = TimeLimits(self)
                self.limits.adopt_running_calls()
            return self.limits

    def _receive(self, caller: Caller, message: Message) -> None:
        connection = caller.connection
        if type(message) is Call:
            callee = self._callee(message.callee)
            if (actor := self.actor) is not None:
                running = running_for(message, callee, connection, actor.actor_id)
                if (connection.backlog or caller.parked) and actor.is_serial and callee.group is None:
                    caller.parked.append(running)
                    if len(caller.parked) == 1:
                        self._resume(caller)
                else:
                    actor.dispatch(running)
            elif not self.ending.retiring and self.progress.begin(message.ticket):
                self._run_task(running_for(message, callee, connection, None), caller)
                self.progress.finish(message.ticket)
            else:
                connection.post(calls.Skipped(message.task_id, message.ticket))
        elif isinstance(message, calls.DefineFunction):
            caller.functions.define(message.function_id, message.code)
        elif isinstance(message, calls.ForgetFunction):
            caller.functions.forget(message.function_id)
        elif isinstance(message, calls.Introduce):
            connection.peer = message.address
            if node_of(message.address) in self.session.owner.peers.dead_nodes:
                connection.close("its node was declared dead")

    def _resume(self, caller: Caller) -> None:
        while caller.parked and not caller.connection.backlog and self.actor is not None:
            self.actor.dispatch(caller.parked.popleft())
        if caller.parked:
            caller.connection.when_sent(partial(self.loop.soon, self._resume, caller))

    def _run_task(self, running: Running, caller: Caller) -> None:
        target, retiring = running.callee.target, False
        if limit := running.callee.max_calls:
            runs = self._runs[target] = self._runs.get(target, 0) + 1
            retiring = runs >= limit
        context.on_main_thread = running
        self.run(running, caller.functions.by_id[target].load, retiring)
        context.on_main_thread = None
        if retiring:
            self.ending.retiring = True
            self.session.tell_raylet(leases.Retire())

    def _call(
        self, running: Running, find: Callable[[], Callable[..., Any]], inner: list[Ref]
    ) -> list[Value]:
        try:
            if self.actor is None:
                self._interruptible = running
            function = running.maker = find()
            args, kwargs = self.arguments_of(running)
            if (clock := running.clock) is None:
                result = function(*args, **kwargs)
            else:
                with clock:
                    result = function(*args, **kwargs)
                if type(result) is GeneratorType and running.callee.returns > 0:
                    result = clock.each(result)
            del args, kwargs
            if self.session.ended is not None:
                self.ending.end_if_forked(0)
            if running.callee.returns < 0:
                self._stream(running, result)
                self.ending.end_if_forked(0)
                return [NONE]
            self.meter.stop(running)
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
        count, running.maker = 0, items
        try:
            for item in items if running.clock is None else running.clock.each(items):
                if self.session.ended is not None:
                    continue  # in a forked child
                self.replies.send_item(running, count, item)
                del item
                count += 1
                while self.replies.must_pause(running, count, (room := Signal()).set):
                    self.session.blocking.wait(room, 1.0)
                    self._notice_hang_up(running.caller)
                if running.cancelled or running.caller.closed:
                    raise KeyboardInterrupt
        finally:
            running.maker = None
            if inspect.isgenerator(items):
                items.close()

    def _notice_hang_up(self, caller: Connection) -> None:
        """The thread that would read the end of this connection is the one that is paused."""
        if caller.hung_up():
            caller.close()

    def _caller_gone(self, gone: Caller) -> None:
        caller = gone.connection
        if caller.was_cut:
            self.cut_at = time.monotonic()
        self.callers.discard(gone)
        self.replies.caller_gone(caller)
        for running in list(self.running.values()):
            if running.caller is caller and running.on_consumed is not None:
                running.on_consumed()

    def _interrupt(self, request: calls.Interrupt) -> bool:
        self._cancelled.put(request.task_id, None)
        if (running := self.running.get(request.task_id)) is None:
            return False
        running.cancelled = True
        if request.recursive:
            self.session.owner.cancel_children(request.task_id, request.user)
        if (coroutine := running.coroutine) is not None:
            coroutine.get_loop().call_soon_threadsafe(coroutine.cancel)
        elif self.actor is None:
            self._signal(running, first=True)
        if running.on_consumed is not None:
            running.on_consumed()
        return True

    def _signal(self, running: Running, first: bool = False) -> None:
        """Again and again, since the signal may find the task just before its code, or inside ours."""
        if self.running.get(running.task_id) is running and (first or self._interruptible is running):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            self.session.later(_SIGNAL_AGAIN_SECONDS, partial(self._signal, running))

    def _on_limit(self, number: int, at: FrameType | None) -> None:
        if self.limits is not None:
            self.limits.on_signal(at)

    def _on_interrupt(self, number: int, at: FrameType | None) -> None:
        running = self._interruptible
        if running is not None and running.cancelled and may_interrupt(at):
            self._interruptible = None
            raise KeyboardInterrupt
