"""What each of the node's processes uses, read from the kernel about once a second."""

import collections
import queue
import threading
import time
from typing import NamedTuple

from msgspec.structs import replace

from obsray.base import consumption, procfs
from obsray.base.consumption import Totals
from obsray.runtime.raylet.gpus import Gpus, GpuUse
from obsray.runtime.raylet.silent_workers import SilentWorkers
from obsray.telemetry import logs, metrics, recorder
from obsray.telemetry.records import UsageRecord
from obsray.wire.call_progress import CallProgress

_QUIET_CPU_SECONDS = 0.005
_QUIET_LOOKS, _QUIET_LOOKS_OF_DAEMONS = 5, 30
"""A process that does nothing gets a row only at one look in so many, the same for all: each row costs a commit."""
_DAEMON_QUIET_CPU_SECONDS = 0.05
_MEMORY_STEP = 4 << 20


class Subject(NamedTuple):
    """A process to look at. `row` says who it is and what it holds, and has no figures yet."""

    row: UsageRecord
    gpus: tuple[str, ...] = ()
    progress: CallProgress | None = None
    stack_fd: int = -1


def note_running(row: UsageRecord, progress: CallProgress) -> None:
    row.running = progress.running[0]
    # Of calls that overlap, the one that began last may have ended.
    is_known = row.running == 1 and not progress.calls_overlap
    row.task_id, row.attempt = (progress.last_task if is_known else None) or (None, None)
    if row.running and row.actor_id is None:
        row.label = progress.last_label


class _Process:
    """One process, as of its last row."""

    def __init__(self, born: int) -> None:
        self.totals = Totals()
        self.row: UsageRecord | None = None
        self.since = self.looked_at = born
        self.clock = self.quiet_cpu = 0.0
        """Its own CPU time at the last look, and how much of that no row has yet."""
        self.calls = 0
        self.throttled: float | None = None


class Usage:
    """Writes the table `usage`. It has a thread of its own, since `/proc` and NVML may be slow to answer."""

    def __init__(self, node_id: str, gpu_ids: list[str]) -> None:
        self._node_id = node_id
        self._gpus = Gpus(gpu_ids)
        self._silent = SilentWorkers()
        self._processes: dict[tuple[int, str | None], _Process] = {}
        self._memory: dict[tuple[str, str], int] = {}
        self._looks = 0
        self._wanted: queue.SimpleQueue[list[Subject]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="usage", daemon=True).start()

    def look(self, subjects: list[Subject]) -> None:
        """From the raylet's thread."""
        if self._wanted.empty():
            self._wanted.put(subjects)

    def _run(self) -> None:
        while True:
            subjects = self._wanted.get()
            try:
                self._look(subjects)
            except Exception:
                logs.get_logger(__name__).exception("The usage of this node's processes could not be read.")

    def _look(self, subjects: list[Subject]) -> None:
        known, self._processes = self._processes, {}
        pids, beat = {subject.row.pid for subject in subjects}, self._looks
        self._looks += 1
        wants_gpus = beat % _QUIET_LOOKS == 0 or any(subject.gpus for subject in subjects)
        gpus = self._gpus.read() if wants_gpus else {}
        for subject in subjects:
            key = (subject.row.pid, subject.row.worker_id)
            if (clock := consumption.process_cpu_seconds(key[0])) is not None:
                process = self._processes[key] = known.get(key) or _Process(consumption.started_at(key[0]))
                if subject.progress is not None:
                    self._silent.look(subject.row, subject.progress, subject.stack_fd, clock - process.clock)
                self._measure(subject, process, clock, beat, pids, gpus)
        self._silent.keep_only(pids)
        if beat % _QUIET_LOOKS == 0:
            self._set_gauges(gpus)
        metrics.flush()  # With the rows, so that they share a commit.

    def _measure(
        self,
        subject: Subject,
        process: _Process,
        clock: float,
        beat: int,
        pids: set[int],
        gpus: dict[str, GpuUse],
    ) -> None:
        row, last, now = subject.row, process.row, time.time_ns()
        calls = subject.progress.calls_begun if subject.progress else 0
        cpu, process.clock = clock - process.clock, clock
        is_daemon = row.worker_id is None
        threshold = _DAEMON_QUIET_CPU_SECONDS if is_daemon else _QUIET_CPU_SECONDS
        if (
            last is not None
            and cpu < threshold
            and calls == process.calls
            and _goes_on_quietly(last, row, threshold)
        ):
            if beat % (_QUIET_LOOKS_OF_DAEMONS if is_daemon else _QUIET_LOOKS):
                process.looked_at, process.quiet_cpu = now, process.quiet_cpu + cpu
                return
        elif last is not None and process.looked_at > process.since:
            self._close_quiet_spell(process, last)
        # A driver may have started the cluster, and a daemon has started the others.
        if (totals := consumption.totals(row.pid, not is_daemon, pids)) is None:
            return
        if subject.progress is not None:
            # A call may have begun since the raylet asked, and its CPU time is in these totals.
            calls = subject.progress.calls_begun
            note_running(row, subject.progress)
        before, throttled, now = process.totals, procfs.throttled_seconds(row.pid), time.time_ns()
        row = replace(
            row, time=now, seconds=round(max(now - process.since, 10**6) / 1e9, 3),
            cpu_seconds=round(max(totals.cpu - before.cpu, 0.0), 4),
            runnable_seconds=totals.runnable_since(before),
            throttled_seconds=None if throttled is None or process.throttled is None
            else round(max(throttled - process.throttled, 0.0), 4),
            memory_bytes=totals.memory, child_memory_bytes=totals.child_memory, shared_bytes=totals.shared,
            read_bytes=_gain(totals.read, before.read), write_bytes=_gain(totals.written, before.written),
            threads=totals.threads, children=len(totals.children),
            calls=calls - process.calls if subject.progress else None,
        )  # fmt: skip
        _add_gpus(row, subject.gpus, {row.pid, *totals.children}, gpus)
        process.totals, process.calls, process.throttled, process.quiet_cpu = totals, calls, throttled, 0.0
        self._write(process, row)

    def _close_quiet_spell(self, process: _Process, last: UsageRecord) -> None:
        """So that the next row, which is of a busy second, is not thinned out by the idle ones before it."""
        row = replace(
            last, time=process.looked_at, seconds=round((process.looked_at - process.since) / 1e9, 3),
            cpu_seconds=round(process.quiet_cpu, 4), calls=last.calls and 0,
            runnable_seconds=None, throttled_seconds=None, read_bytes=None, write_bytes=None,
        )  # fmt: skip
        process.totals.cpu += process.quiet_cpu
        self._write(process, row)

    def _write(self, process: _Process, row: UsageRecord) -> None:
        process.row, process.since, process.looked_at = row, row.time, row.time
        recorder.append(row)
        role, label = _series_of(row)
        who = {"node_id": self._node_id, "role": role, "label": label}
        for name, amount, more in (
            ("cpu_seconds", row.cpu_seconds, {}), ("runnable_seconds", row.runnable_seconds, {}),
            ("io_bytes", row.read_bytes, {"direction": "read"}), ("io_bytes", row.write_bytes, {"direction": "write"}),
        ):  # fmt: skip
            if amount:
                metrics.instrument(f"obsray_process_{name}_total").add(amount, who | more)

    def _set_gauges(self, gpus: dict[str, GpuUse]) -> None:
        memory = collections.Counter[tuple[str, str]]()
        for process in self._processes.values():
            if process.row is not None:
                memory[_series_of(process.row)] += process.row.memory_bytes or 0
        gauge = metrics.instrument("obsray_process_memory_bytes")
        for role, label in {*memory, *self._memory}:
            who = {"node_id": self._node_id, "role": role, "label": label}
            if (role, label) not in memory:
                gauge.remove(who)
                del self._memory[role, label]
            elif abs(memory[role, label] - self._memory.get((role, label), -_MEMORY_STEP)) >= _MEMORY_STEP:
                self._memory[role, label] = memory[role, label]
                gauge.set(memory[role, label], who)
        for name, use in gpus.items():
            which = {"node_id": self._node_id, "gpu": name}
            if use.utilization is not None:
                metrics.instrument("obsray_gpu_utilization_ratio").set(use.utilization, which)
            for state, size in (("used", use.used), ("total", use.total)):
                if size is not None:
                    metrics.instrument("obsray_gpu_memory_bytes").set(size, which | {"state": state})


def _goes_on_quietly(last: UsageRecord, row: UsageRecord, threshold: float) -> bool:
    same = (last.task_id, last.running, last.cpus_reserved) == (row.task_id, row.running, row.cpus_reserved)
    return (
        same and last.cpu_seconds < threshold * last.seconds and not (last.children or last.gpu_utilization)
    )


def _series_of(row: UsageRecord) -> tuple[str, str]:
    return row.role, row.label or ""


def _gain(now: int | None, before: int | None) -> int | None:
    return None if now is None else max(now - (before or 0), 0)


def _add_gpus(row: UsageRecord, held: tuple[str, ...], pids: set[int], gpus: dict[str, GpuUse]) -> None:
    """Use is known only for a whole device. Memory is known by process, unless a container hides the ids."""
    busy = [gpus[name].utilization if name in gpus else None for name in held]
    if busy and None not in busy:
        row.gpu_utilization = sum(filter(None, busy)) / len(busy)
    sizes = [size for use in gpus.values() for pid, size in use.by_pid.items() if pid in pids]
    row.gpu_memory_bytes = sum(sizes) if sizes else None
