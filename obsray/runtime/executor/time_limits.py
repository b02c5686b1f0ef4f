"""`timeout_s` on a worker: each call's clock, and the exception that stops a call whose time is up.

The raylet says when that is, with a message and, for a call on the main thread, a signal. It kills the worker if
the call goes on all the same.
"""

import ctypes
import os
import threading
import time
import traceback
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from obsray.base import consumption, procfs, system
from obsray.runtime.executor.running import Running
from obsray.telemetry import context, recorder
from obsray.wire import deadlines
from obsray.wire.connection import Connection
from obsray.wire.deadlines import Deadlines
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Raised, Value
from obsray.wire.messages.leases import StackAtLimit, WatchDeadlines

if TYPE_CHECKING:
    from obsray.runtime.executor.executor import Executor

_OWN_CODE = os.path.dirname(__file__)
_LONGEST_SECONDS = 1e9
_CLOCK_TICKS_NS = 20_000_000
"""How much too early the kernel may date the start of a process."""
_END: Any = object()


class TimeIsUp(KeyboardInterrupt):
    """Raised in a call that has run for its `timeout_s`. As with Ctrl-C, `except Exception` lets it pass."""


def may_interrupt(at: FrameType | None) -> bool:
    """Whether an exception may be raised in this frame from outside."""
    if at is not None and at.f_globals.get("__name__", "").startswith("obsray.wire"):
        return False
    # An interrupted import leaves its submodules behind, and the worker's next task could not repeat it.
    while at is not None and at.f_code.co_name != "_find_and_load":
        at = at.f_back
    return at is None


class Clock:
    """One call's time. It runs inside `with`, on the call's thread, and raises `TimeIsUp` there once it is spent."""

    def __init__(self, limits: "TimeLimits", running: Running, row: int) -> None:
        self.running = running
        self.thread = threading.get_ident()
        self.ticking = self.interrupted = self._spent = False
        self.awaited: Any = None
        """The call's coroutine or generator."""
        self.stack = ""
        self.lock = threading.Lock()
        """Held while another thread finds the clock ticking and acts on that."""
        self._limits, self._table, self._row = limits, limits.table, row
        self._limit = self._left = max(1, int(min(running.callee.timeout, _LONGEST_SECONDS) * 1e6))
        self._deadline = 0
        self._earlier_children = procfs.children() if running.actor_id is None and _has_children() else []

    def __enter__(self) -> None:
        self._deadline = deadlines.now() + self._left
        on_main_thread = self.thread == threading.main_thread().ident
        if self._table.start_clock(self._row, self._deadline, self._limit, self.thread, on_main_thread):
            self._limits.wake_raylet()
        self.ticking = True

    def __exit__(self, *_: object) -> None:
        if self.is_spent():
            self.keep_stack(_awaiting(self.awaited))  # It may have come back before anyone looked.
            raise TimeIsUp

    @property
    def is_due(self) -> bool:
        return self.ticking and not self.interrupted and deadlines.now() >= self._deadline

    def is_spent(self) -> bool:
        """Stops the clock. A call that comes back late has run out of time too, whatever it returns."""
        with self.lock:
            self.ticking = False
        if self._deadline and self._limits.session.ended is None:  # A forked child shares the table.
            self._left = self._deadline - deadlines.now()
            self._spent |= self._left <= 0
            if not self._table.stop_clock(self._row):
                threading.Event().wait()
            self._deadline = 0
        return self._spent

    def each(self, items: Iterable[Any]) -> Generator[Any, None, None]:
        """The clock stands still while an item is sent, or waits for its caller."""
        with self:
            iterator = self.awaited = iter(items)
        while True:
            with self:
                item = next(iterator, _END)
            if item is _END:
                return
            yield item
            del item

    async def each_awaited(self, items: Any) -> AsyncIterator[Any]:
        iterator = self.awaited = aiter(items)
        while True:
            with self:
                item = await anext(iterator, _END)
            if item is _END:
                return
            yield item
            del item

    def keep_stack(self, frames: Iterable[tuple[FrameType, int]]) -> None:
        """Outermost first. The raylet gets it too, in case it has to kill this process."""
        if not self.stack:
            own: list[tuple[FrameType, int]] = []
            for frame, line in frames:
                own = [] if frame.f_code.co_filename.startswith(_OWN_CODE) else [*own, (frame, line)]
            text = "".join(traceback.StackSummary.extract(iter(own)).format())
            self.stack = recorder.clip(text.encode(errors="backslashreplace").decode())
            session = self._limits.session
            session.post(session.raylet.send, StackAtLimit(self.running.task_id, self.stack))

    def note_interrupted(self) -> None:
        self.interrupted = True
        self._table.note_interrupted(self._row)

    def outcome(self) -> Raised:
        """Nobody is left to use the results of the tasks that the call has submitted, or of a task's processes."""
        session = self._limits.session
        if self.running.actor_id is None:
            since = self.running.started - _CLOCK_TICKS_NS
            started = procfs.offspring(
                os.getpid(), procfs.mark_of(session.worker_id), (time.time_ns() - since) / 1e9
            )
            started.difference_update(self._earlier_children)
            system.kill_all(pid for pid in started if consumption.started_at(pid) >= since)
        session.post(session.owner.cancel_children, self.running.task_id)
        return Raised(Value(None, failure=Failure("TIMEOUT", "")), traceback=self.stack)


class TimeLimits:
    """The rows and clocks of the calls that this worker runs. Any thread may use it."""

    def __init__(self, executor: "Executor") -> None:
        self.session = executor.session
        spec = executor.actor.spec if executor.actor else None
        at_once = spec.max_concurrency + sum(spec.concurrency_groups.values()) if spec else 1
        self._fd = deadlines.create_table(at_once + 1, procfs.mark_of(self.session.worker_id))
        self.table = Deadlines(system.path_of_descriptor(self._fd))
        self.table.dozing = True
        self._executor = executor
        self._is_async = bool(spec and spec.is_async)
        self._lock = threading.Lock()
        self._rows: dict[int, int] = {}
        self._clocks: dict[int, Clock] = {}
        self._lagging: set[Connection] = set()

    def adopt_running_calls(self) -> None:
        """Once the executor has this: those that began before that need rows too."""
        with self._lock:
            for running in list(self._executor.running.values()):
                self._row_of(running)
        for caller in list(self._executor.callers):
            self._watch_replies(caller.connection)

    def begin(self, running: Running) -> None:
        with self._lock:
            row = self._row_of(running)
        if running.callee.timeout:
            running.clock = self._clocks[row] = Clock(self, running, row)

    def end(self, running: Running) -> None:
        """The call has been answered, and has left `Executor.running`."""
        self._watch_replies(running.caller)
        running.clock = None
        with self._lock:
            if row := self._rows.pop(id(running), 0):
                self._clocks.pop(row, None)
                self.table.free_row(row)

    def wake_raylet(self) -> None:
        self.session.tell_raylet(WatchDeadlines(self._fd))

    def on_signal(self, at: FrameType | None) -> None:
        """On the main thread. The signal also ends sleeps, and reaches C code that looks for Ctrl-C."""
        if _outside_handler(at) is not at:
            return  # The last signal is still being handled, and only that handler knows where the call is.
        thread = threading.get_ident()
        for clock in list(self._clocks.values()):
            executing = not self._is_async or context.on_threads.get(thread) is clock.running
            if clock.thread == thread and executing and clock.is_due and self._stops_at(clock, at):
                raise TimeIsUp

    def on_message(self, frames: dict[int, FrameType]) -> None:
        """On the I/O thread, for the calls that no signal reaches. `frames` has each thread's innermost."""
        for clock in list(self._clocks.values()):
            if not clock.is_due:
                continue
            if (task := clock.running.coroutine) is not None:
                executing = context.on_threads.get(clock.thread) is clock.running
                clock.keep_stack(
                    _calling(frames.get(clock.thread)) if executing else _awaiting(clock.awaited)
                )
                task.get_loop().call_soon_threadsafe(_cancel, clock, task)
            elif clock.thread == threading.main_thread().ident:
                clock.keep_stack(_calling(frames.get(clock.thread)))
            else:
                with clock.lock:
                    if clock.ticking and self._stops_at(clock, frames.get(clock.thread)):
                        ctypes.pythonapi.PyThreadState_SetAsyncExc(
                            ctypes.c_ulong(clock.thread), ctypes.py_object(TimeIsUp)
                        )
                        self.session.blocking.wake_thread(clock.thread)

    def _stops_at(self, clock: Clock, at: FrameType | None) -> bool:
        if at is not None and at.f_code in _STOPPING:
            return False
        clock.keep_stack(_calling(at))
        if may_interrupt(at):
            clock.note_interrupted()
        return clock.interrupted

    def _row_of(self, running: Running) -> int:
        if id(running) not in self._rows:
            self._rows[id(running)] = self.table.take_row(running.task_id)
        return self._rows[id(running)]

    def _watch_replies(self, caller: Connection) -> None:
        if caller.backlog and caller not in self._lagging:
            self._note_lag(caller, True)
            caller.when_sent(partial(self._note_lag, caller, False))

    def _note_lag(self, caller: Connection, lags: bool) -> None:
        with self._lock:
            (self._lagging.add if lags else self._lagging.discard)(caller)
            self.table.note_unsent(bool(self._lagging))


_STOPPING = (Clock.__exit__.__code__, Clock.is_spent.__code__)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _cancel(clock: Clock, task: Any) -> None:
    if clock.is_due:
        clock.note_interrupted()
        task.cancel()


def _outside_handler(innermost: FrameType | None) -> FrameType | None:
    """Where the thread was when the raylet's signal came, if it is handling that. Otherwise where it is."""
    found = at = innermost
    while at is not None:
        if at.f_code.co_name == "_on_limit" and at.f_code.co_filename.startswith(_OWN_CODE):
            found = at.f_back
        at = at.f_back
    return found


def _calling(innermost: FrameType | None) -> list[tuple[FrameType, int]]:
    innermost = _outside_handler(innermost)
    return list(traceback.walk_stack(innermost))[::-1] if innermost else []


def _awaiting(awaitable: Any) -> Iterator[tuple[FrameType, int]]:
    """The frames of a suspended coroutine or generator, and of what it awaits."""
    while awaitable is not None:
        for kind, inner in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if (frame := getattr(awaitable, f"{kind}_frame", None)) is not None:
                yield frame, frame.f_lineno
                awaitable = getattr(awaitable, inner)
                break
        else:
            return
