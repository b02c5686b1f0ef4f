"""Blocking a user's thread: a task that waits gives its CPU back, and one that waits long says for what."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from obsray.common import ids
from obsray.telemetry import context, recorder
from obsray.transport.messages.leases import Blocked
from obsray.worker.refs import ObjectRef

if TYPE_CHECKING:
    from obsray.worker.session import Session

REPORT_AFTER = 1.0
_MAX_TARGETS = 100
_KEEP_CPU_SECONDS = 0.01

Describe = Callable[[], dict[str, Any]]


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
            self._lock.release()

    def wait(self, seconds: float | None = None) -> bool:
        return self.is_set or self._lock.acquire(
            timeout=-1 if seconds is None else min(max(seconds, 0.0), 1e9)
        )


def lacking(
    refs: Sequence[ObjectRef[Any]], needed: int, timeout: float | None, awaited: bool = False
) -> dict[str, Any]:
    """`task.blocked`'s fields, for a wait that `needed` more of these would end."""
    missing = [ref for ref in refs if ref._value is None]
    targets = list(dict.fromkeys(ids.maker_of(ref._id) for ref in missing[:_MAX_TARGETS]))
    attributes: dict[str, Any] = {"targets": targets, "needed": needed, "total": len(missing)}
    if timeout is not None:
        attributes["timeout"] = timeout
    if not awaited and "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop():
        attributes["stops_loop"] = True
    return {
        "reason": "DEPENDENCY",
        "message": f"waits for {needed} of {len(missing)} results",
        "attributes": attributes,
    }


def report_blocked(task: context.TaskContext, fields: dict[str, Any]) -> None:
    recorder.record("task.blocked", task.task_id, label=task.label, attempt=task.attempt, **fields)


def report_unblocked(task: context.TaskContext) -> None:
    recorder.record("task.unblocked", task.task_id, label=task.label, attempt=task.attempt)


class Blocking:
    def __init__(self, session: "Session") -> None:
        self.signals: set[Signal] = set()
        """Everything that is waited on, for the end of the session to set."""
        self.lends_cpu = False
        self._session = session
        self._lending = 0

    def wait(
        self, signal: Signal, timeout: float | None, describe: Describe | None = None, lend_cpu: bool = True
    ) -> bool:
        """Raises if the session ends meanwhile."""
        session = self._session
        self.signals.add(signal)
        try:
            if session.ended is None:
                task = context.running.get()
                if not lend_cpu or (task is None and context.on_main_thread is None):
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

        # Lending the CPU ends the lease, so a wait that needs no CPU is first given a moment.
        if wait_up_to(0.0 if self._session.leases.has_waiting_tasks else _KEEP_CPU_SECONDS):
            return
        reported = False
        self._lend(1)
        try:
            if not wait_up_to(REPORT_AFTER):
                if task is not None and describe is not None:
                    reported = True
                    report_blocked(task, describe())
                wait_up_to(float("inf"))
        finally:
            self._lend(-1)
            if reported and task is not None:
                report_unblocked(task)

    def _lend(self, change: int) -> None:
        if self.lends_cpu:
            with self._session.lock:
                self._lending += change
                if change > 0 or not self._lending:
                    self._session.raylet.send(Blocked(change > 0))
