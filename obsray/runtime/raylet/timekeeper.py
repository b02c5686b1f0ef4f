"""`timeout_s` on a raylet: telling a worker that a call's time is up, and killing it if the call goes on."""

import re
import time
from typing import TYPE_CHECKING

from obsray.base import consumption, formatting, ids, procfs, settings, system
from obsray.telemetry import recorder
from obsray.wire.deadlines import Deadlines, Overdue, now
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Failure, Overrun
from obsray.wire.messages.leases import LIMIT_SIGNAL, LimitReached

if TYPE_CHECKING:
    from obsray.runtime.raylet.worker_process import WorkerProcess

_LOOK_SECONDS, _SHORTEST_PAUSE = 0.05, 0.001
_SILENCE_SECONDS = 0.25
"""A worker that has sent no stack by then is in C code that holds the GIL, so its stack is still the same."""
_STACK_SECONDS = 2.0
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class _Late:
    """A call that is past its deadline."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.stack: str | None = None
        self.asked_for_stack = False


class Timekeeper:
    """Watches one worker's deadlines, for as long as it has any. Only the raylet's loop touches it."""

    def __init__(self, loop: Loop, worker: "WorkerProcess", fd: int) -> None:
        self._loop, self._worker = loop, worker
        self._table = Deadlines(system.path_of_descriptor(fd, worker.pid))
        self._late: dict[tuple[str, int], _Late] = {}
        self._stacks: dict[str, str] = {}
        self._stopped = False

    def watch(self, within: float = 0.0) -> None:
        self._loop.once(max(_SHORTEST_PAUSE, min(within, _LOOK_SECONDS)), self._look)

    def stack_came(self, task_id: str, stack: str) -> None:
        for (late_task, _), late in self._late.items():
            if late_task == task_id:
                late.stack = stack

    def worker_died(self) -> Overrun | None:
        """Which calls were stopped with it, if it was killed for one of them or exited at one's interrupt."""
        self._stopped, worker = True, self._worker
        if self._stacks:
            return Overrun(worker.worker_id, self._stacks, self._table.begun())
        interrupted = [] if worker.killed else [call for call in self._table.look()[1] if call.interrupted]
        known = {task_id: late.stack for (task_id, _), late in self._late.items()}
        stacks = {call.task_id: known.get(call.task_id) or "" for call in interrupted}
        return Overrun(worker.worker_id, stacks, self._table.begun(), exited=True) if stacks else None

    def _look(self) -> None:
        if self._stopped or self._worker.killed:
            return
        was_dozing = self._table.dozing
        left, overdue = self._table.look()
        keys = [(call.task_id, call.deadline) for call in overdue]
        self._late = {key: self._late.get(key) or _Late() for key in keys}
        if culprit := next((call for call in overdue if call.condemned), None):
            self._kill(culprit)
            return
        if not all(call.interrupted for call in overdue):
            self._worker.send(LimitReached())
        if any(call.on_main_thread and not call.interrupted for call in overdue):
            consumption.signal_thread(self._worker.pid, self._worker.pid, LIMIT_SIGNAL)
        for call, key in zip(overdue, keys, strict=True):
            self._follow(call, self._late[key])
        if left or overdue or not was_dozing:
            self._table.dozing = not (left or overdue)
            self.watch(left or _LOOK_SECONDS)

    def _follow(self, call: Overdue, late: _Late) -> None:
        def dumped(text: str) -> None:
            late.stack = late.stack or _stack_of(call.thread, text)

        waited, grace = time.monotonic() - late.since, settings.TIMEOUT_GRACE.get()
        if late.stack is None and not late.asked_for_stack and waited > _SILENCE_SECONDS:
            late.asked_for_stack = True
            self._worker.dump_stack(dumped)
        if waited > grace and (late.stack is not None or waited > grace + _STACK_SECONDS):
            self._table.condemn(call)

    def _kill(self, culprit: Overdue) -> None:
        self._stacks = {task_id: late.stack or "" for (task_id, _), late in self._late.items()}
        worker = self._worker
        worker.evidence["task"] = culprit.task_id
        message = (
            f"worker {worker.pid} was killed, as task {ids.short(culprit.task_id)} ran past its timeout_s of "
            f"{formatting.seconds(culprit.seconds)} and did not stop"
        )
        ran = culprit.seconds + (now() - culprit.deadline) / 1e6
        started = procfs.offspring(worker.pid, procfs.mark_of(worker.worker_id), ran)  # Not only its group.
        worker.kill(Failure("TIMEOUT", message))
        system.kill_all(started)


def _stack_of(thread: int, dump: str) -> str:
    """One thread's part of what `faulthandler` wrote, in the order and the form of a traceback."""
    own = next((part for part in dump.split("\n\n") if f"0x{thread:016x}" in part), "")
    lines = []
    for path, line, name in _FRAME.findall(own):
        if "/obsray/runtime/executor/" in path:
            break
        lines.append(f'  File "{path}", line {line}, in {name}\n')
    return recorder.clip("".join(reversed(lines)))
