"""Blocking a user's thread: a task that waits gives its CPU back, and one that waits long says for what."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from obsray.base import exceptions, ids, resources
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import owners_of
from obsray.telemetry import context, recorder
from obsray.wire.messages.leases import Blocked, Resume

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

REPORT_AFTER = 1.0
_MAX_TARGETS = 100
KEEP_CPU_SECONDS = 0.01

Describe = Callable[[], dict[str, Any]]


class Settable(Protocol):
    def set(self, result: object = None) -> None: ...


class Signal:
    """Set once, from any thread. A bare lock is the cheapest thing to wait on, and Ctrl-C interrupts it."""

    __slots__ = ("_lock", "is_set", "result")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()
        self.is_set = False
        self.result: Any = None

    def set(self, result: object = None) -> None:
        if not self.is_set:
            self.result, self.is_set = result, True
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass  # Another thread has set it too.

    def wait(self, seconds: float | None = None) -> bool:
        return self.is_set or self._lock.acquire(
            timeout=-1 if seconds is None else min(max(seconds, 0.0), 1e9)
        )


def lacking(refs: Sequence[Ref], needed: int, timeout: float | None, awaited: bool = False) -> dict[str, Any]:
    """`task.blocked`'s fields, for a wait that `needed` more of these would end."""
    missing = [ref for ref in refs if ref._value is None]
    targets = list(dict.fromkeys(ids.maker_of(ref._id) for ref in missing[:_MAX_TARGETS]))
    attributes: dict[str, Any] = {"targets": targets, "needed": needed, "total": len(missing)}
    if missing and (owners := owners_of(missing, missing[0]._session.address)):
        attributes["owners"] = owners
    if timeout is not None:
        attributes["timeout"] = timeout
    if not awaited and "asyncio" in sys.modules:
        with contextlib.suppress(RuntimeError):
            attributes["stops_loop"] = sys.modules["asyncio"].get_running_loop().is_running()
    return {
        "reason": "DEPENDENCY",
        "message": f"waits for {needed} of {len(missing)} results",
        "attributes": attributes,
    }


def report_blocked(task: context.TaskContext, fields: dict[str, Any]) -> None:
    recorder.record("task.blocked", task.task_id, label=task.label, attempt=task.attempt, **fields)


def report_unblocked(task: context.TaskContext) -> None:
    recorder.record("task.unblocked", task.task_id, label=task.label, attempt=task.attempt)


def count_lent(since: float) -> None:
    if (lender := context.on_main_thread) is not None:
        now = time.monotonic()  # Several of its threads may have waited at once.
        lender.blocked += now - max(since, lender.blocked_until)
        lender.blocked_until = now


class Blocking:
    """The waits of this process's threads."""

    def __init__(self, session: "Session") -> None:
        self.signals: set[Settable] = set()
        """Everything that is waited on, for the end of the session to set."""
        self.lends_cpu = False
        self._session, self._loop = session, session.loop
        self._lending: set[Signal] = set()
        """For the I/O thread: the waits that have given the CPU back."""
        self._long_waits: dict[int, Signal] = {}

    def wake_all(self) -> None:
        for signal in self.signals.copy():
            signal.set()

    def wake_thread(self, thread: int) -> None:
        """Only for a thread that has an exception on its way: its wait ends though nothing has come."""
        if (signal := self._long_waits.get(thread)) is not None:
            signal.set()

    def wait_even_if_ended(self, signal: Signal, timeout: float | None) -> None:
        if threading.get_ident() != self._loop.thread_id:
            signal.wait(timeout)
        elif self._loop.in_step:
            raise exceptions.RaySystemError(
                "this code was run by obsray's I/O thread, as a weak reference's callback, and cannot wait there"
            )
        else:
            self._loop.run_until(lambda: signal.is_set, timeout)

    def wait(
        self, signal: Signal, timeout: float | None, describe: Describe | None = None, lend_cpu: bool = True
    ) -> bool:
        """Raises if the session ends meanwhile."""
        session = self._session
        try:
            self.signals.add(signal)
            if session.ended is None:
                task = context.running.get()
                if task is None and threading.get_ident() in context.awaited_threads:
                    task = context.on_main_thread
                if threading.get_ident() == self._loop.thread_id:
                    self.wait_even_if_ended(signal, timeout)
                elif not lend_cpu or (task is None and context.on_main_thread is None):
                    signal.wait(timeout)
                else:
                    self._wait_in_task(
                        signal, timeout, task if describe and task and task.recorded else None, describe
                    )
        finally:
            self.signals.discard(signal)
        if session.ended is not None:
            session.check_alive()
        return signal.is_set

    def _wait_in_task(
        self,
        signal: Signal,
        timeout: float | None,
        task: context.TaskContext | None,
        describe: Describe | None,
    ) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

        def wait_up_to(seconds: float) -> bool:
            return signal.wait(min(seconds, deadline - time.monotonic())) or time.monotonic() >= deadline

        reported, lent_at = False, 0.0
        try:
            # Lending the CPU ends the lease, so a wait that needs no CPU is first given a moment.
            if (
                self.lends_cpu
            ):  # Only the I/O thread knows whether tasks that were just submitted lack a worker.
                self._loop.post(self.lend, signal, True)
            if not wait_up_to(KEEP_CPU_SECONDS):
                self._long_waits[threading.get_ident()] = signal
                if self.lends_cpu:
                    lent_at = time.monotonic()
                    self._loop.post(self.lend, signal, False)
                if not wait_up_to(REPORT_AFTER):
                    if task is not None and describe is not None:
                        reported = True
                        report_blocked(task, describe())
                    wait_up_to(float("inf"))
            if signal in self._lending and signal.is_set and "CPU" in self._session.job.terms.limits:
                if reported and task is not None:
                    reported = False
                    report_unblocked(task)
                self._wait_for_cpu(signal, deadline, task)
        finally:
            if self._long_waits:
                self._long_waits.pop(threading.get_ident(), None)
            if lent_at:
                count_lent(lent_at)
            if self.lends_cpu and (not signal.is_set or signal in self._lending):
                self._loop.post(self.stop_lending, signal)
            if reported and task is not None:
                report_unblocked(task)

    def _wait_for_cpu(self, signal: Signal, deadline: float, task: context.TaskContext | None) -> None:
        """The job's other work may have taken the CPU that this wait gave back. A timeout still holds."""
        resumed, reported = Signal(), None
        try:
            self.signals.add(resumed)
            self._long_waits[threading.get_ident()] = resumed
            self._loop.post(self.ask_for_cpu, signal, resumed)
            if self._session.ended is not None or resumed.wait(
                min(REPORT_AFTER, deadline - time.monotonic())
            ):
                return
            if task is not None and time.monotonic() < deadline:
                reported = task
                self.report_limit(task)
            resumed.wait(deadline - time.monotonic())
        finally:
            self.signals.discard(resumed)
            if resumed.result is None:
                self._loop.post(self.take_cpu)
            if reported is not None:
                report_unblocked(reported)

    def report_limit(self, task: context.TaskContext) -> None:
        attributes = {"max_resources": resources.to_floats({"CPU": self._session.job.terms.limits["CPU"]})}
        message = "has its result, and waits until its job may hold its CPU again"
        report_blocked(task, {"reason": "JOB_LIMIT", "message": message, "attributes": attributes})

    # The I/O thread runs the rest.

    def ask_for_cpu(self, signal: Signal, resumed: Settable) -> None:
        self._lending.discard(signal)
        if self._lending:
            resumed.set()
        else:
            self._session.raylet.ask(Resume(), resumed.set)

    def take_cpu(self) -> None:
        if not self._lending:
            self._session.raylet.send(Blocked(False))

    def lend(self, signal: Signal, only_if_tasks_wait: bool) -> None:
        wanted = not only_if_tasks_wait or self._session.owner.leasing.has_waiting_tasks
        if wanted and not signal.is_set and signal not in self._lending:
            self._lending.add(signal)
            self._session.raylet.send(Blocked(True))

    def stop_lending(self, signal: Signal) -> None:
        if signal in self._lending:
            self._lending.remove(signal)
            if not self._lending:
                self._session.raylet.send(Blocked(False))
