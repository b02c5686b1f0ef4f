"""One worker process as its raylet knows it, and the account that is given of its death."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from obsray.base import ids, resources, system
from obsray.runtime.raylet.leases import Lease
from obsray.runtime.raylet.output import WorkerOutput
from obsray.runtime.raylet.timekeeper import Timekeeper
from obsray.runtime.raylet.usage import Subject, note_running
from obsray.telemetry import recorder
from obsray.telemetry.records import LogRecord, UsageRecord
from obsray.wire.call_progress import CallProgress
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop, Timer
from obsray.wire.messages.base import Failure, JobConfig, Message
from obsray.wire.messages.leases import SETUP_FAILED, STACK_SIGNAL, Exited, Output

_SIGKILL = -9
_STACK_SECONDS = 0.5
_ALARMING = ("WORKER_DIED", "OUT_OF_MEMORY", "RUNTIME_ENV", "TIMEOUT")


class WorkerProcess:
    """One worker's process, connection, lease and output. Only the raylet's loop touches it."""

    def __init__(
        self,
        loop: Loop,
        key: Hashable,
        lease: Lease,
        progress: CallProgress,
        show: Callable[[JobConfig, Output], None],
    ) -> None:
        request = lease.request
        self.worker_id = ids.random_id()
        self.key = key
        self.stack_fd = -1
        self._loop = loop
        self.job = request.job
        self.env = request.env
        self.actor_id = request.actor_id
        self.label = request.label
        self.progress = progress
        self.output = WorkerOutput(loop, self._describe, lambda output: show(self.job, output))
        self.address = ""
        self.pid = 0
        self.connection: Connection | None = None
        self.lease: Lease | None = None
        self.idle_since = 0.0
        self.retiring = False
        self.memory = 0
        self.timer: Timer | None = None
        self.ending: Failure | None = None
        """Why it was asked to exit, or killed."""
        self.killed = False
        self.evidence: dict[str, Any] = {}
        self.timekeeper: Timekeeper | None = None

    def send(self, message: Message) -> None:
        if self.connection is not None:
            self.connection.send(message)

    def kill(self, failure: Failure) -> None:
        if not self.killed:
            self.ending, self.killed = failure, True
            if self.pid:
                system.kill_group(self.pid)

    def watch_deadlines(self, fd: int) -> None:
        try:
            self.timekeeper = self.timekeeper or Timekeeper(self._loop, self, fd)
        except (FileNotFoundError, ProcessLookupError):
            return  # It has died already.
        except OSError as error:
            self.kill(
                Failure("WORKER_DIED", f"worker {self.pid} was killed, as timeout_s cannot be kept: {error}")
            )
        else:
            self.timekeeper.watch()

    def dump_stack(self, done: Callable[[str], None]) -> None:
        """By a signal that `faulthandler` answers, which works even while a task holds the GIL."""
        path = Path(system.path_of_descriptor(self.stack_fd, self.pid))

        def read() -> None:
            with contextlib.suppress(OSError):
                done(
                    path.read_text(errors="replace")[start:] or "the worker did not answer: it may be stopped"
                )

        with contextlib.suppress(OSError):
            start = path.stat().st_size
            os.kill(self.pid, STACK_SIGNAL)
            self._loop.later(_STACK_SECONDS, read)

    def usage_subject(self) -> Subject:
        """Who this is, what it holds and what it is running."""
        progress, held = self.progress, self.lease.allocation if self.lease else None
        row = UsageRecord(
            0, self.pid, "actor" if self.actor_id else "worker", self.job.job_id, self.worker_id
        )
        row.actor_id = self.actor_id
        row.label = self.label if self.actor_id else progress.last_label if held else None
        note_running(row, progress)
        if held is not None:
            row.cpus_reserved = 0.0 if held.lent else held.amounts.get("CPU", 0) / resources.UNIT
            row.gpus_reserved = held.amounts.get("GPU", 0) / resources.UNIT
        return Subject(row, tuple(held.gpus) if held else (), progress, self.stack_fd)

    def record(self, name: str, **fields: Any) -> str | None:
        return recorder.record(
            name,
            self.worker_id,
            label=f"worker {self.pid}",
            job_id=self.job.job_id,
            worker_id=self.worker_id,
            **fields,
        )

    def record_death(self, exited: Exited, killed_by_kernel: bool) -> Failure:
        """Returns the failure of whatever it was running."""
        how, attributes = system.describe_exit(exited.code)
        deadline = self.progress.exit_deadline
        overdue = deadline is not None and exited.code != 0 and time.monotonic() >= deadline
        cut_off = overdue or (deadline is not None and self.killed and exited.code == _SIGKILL)
        expected = cut_off or exited.code == 0 or (self.killed and exited.code == _SIGKILL)
        failure = self.ending if expected else None
        if exited.code == SETUP_FAILED and not self.address:
            failure = Failure(
                "RUNTIME_ENV", "the worker's setup hook failed:\n" + "\n".join(self.output.last_stderr)
            )
        if failure is None and killed_by_kernel:
            failure = Failure("OUT_OF_MEMORY", f"worker {self.pid} {how} as the kernel ran out of memory")
        overrun = self.timekeeper.worker_died() if self.timekeeper else None
        if failure is None and overrun is not None:
            failure = Failure("TIMEOUT", f"worker {self.pid} {how} after a call had run past its timeout_s")
        failure = failure or Failure("WORKER_DIED", f"worker {self.pid} {how}")
        alarming = failure.reason in _ALARMING
        attributes |= {"pid": self.pid, "memory": self.memory or exited.peak_memory, **self.evidence}
        if exited.cpu_seconds is not None:
            attributes["cpu_seconds"] = exited.cpu_seconds
        message = failure.message
        if cut_off and failure.reason != "OUT_OF_MEMORY":
            attributes["cut_off"] = True
            when = "at OBSRAY_EXIT_DEADLINE" if overdue else "before its deadline"
            message += f"; it was cut off {when}, while its threads or atexit functions still ran"
        if self.actor_id is not None:
            attributes["actor"] = self.actor_id
        elif self.progress.busy and (task := self.progress.last_task) is not None:
            attributes["task"] = task[0]
        if last_words := [line for line in self.output.last_stderr if line.strip()]:
            attributes["stderr"] = "\n".join(last_words)
            # A crash ends with Python's own account of it, which is in the attribute.
            own = list(
                itertools.takewhile(lambda line: not line.startswith("Fatal Python error"), last_words)
            )
            if failure.reason == "WORKER_DIED" and own:
                message += f"; last stderr: {own[-1]}"
        event_id = self.record(
            "worker.dead", reason=failure.reason, message=message, caused_by=failure.caused_by,
            severity="error" if alarming else "warning" if cut_off else None, attributes=attributes,
        )  # fmt: skip
        return Failure(failure.reason, message, event_id, overrun if failure.reason == "TIMEOUT" else None)

    def _describe(self) -> tuple[str, LogRecord]:
        task_id, attempt = self.progress.last_task or (None, None)
        model = LogRecord(0, "", "", "info", self.job.job_id, self.worker_id, task_id, attempt, self.actor_id)
        return self.label if self.actor_id else "", model
