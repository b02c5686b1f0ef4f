"""What a call consumes. Its figures go to the owner with the reply, and from there into its final event."""

import threading
import time
from collections.abc import Coroutine, Generator
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from typing import Any

from obsray.base import procfs
from obsray.runtime.executor.running import Running
from obsray.telemetry import context
from obsray.telemetry.profiling.sampler import Sampler

# All in nanoseconds.
_UNBROKEN = 50_000
"""In less time than this a thread cannot have slept or lost its CPU, nor taken more than a few pages of memory."""
_READ_AGAIN_AFTER = 1_000_000
_RESET_PEAK_AFTER = 50_000_000
_MAY_HAVE_CHILDREN = 200_000
"""A call that takes less has waited for no child process."""
_WORTH_CORRECTING = 50_000_000
"""The sampler's own CPU time is known only as of its last sample, which is too coarse for a shorter call."""


class ProcessMeter:
    """For a worker that runs one call at a time, on its main thread. All that the process uses is that call's.

    Asking the kernel twice would add a fifth to the cost of an empty call. So while the thread goes from one brief
    step to the next, its CPU time is carried forward from the last reading by the clock.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._read_at = self._reset_at = self._ended = 0
        self._cpu = self._children = self._sampling = 0.0
        self._peak_kib = self._peak = self._shared = 0
        self._can_reset = False

    def start(self, running: Running) -> None:
        started = running.started
        if not 0 <= started - self._ended < _UNBROKEN or started - self._read_at > _READ_AGAIN_AFTER:
            self._read_at_start(started)

    def stop(self, running: Running) -> None:
        ended, started = time.time_ns(), running.started
        ran = ended - started
        cpu = ran / 1e9 if 0 <= ran < _UNBROKEN else self._read_at_end(started, ended)
        # Together, since a cancellation may strike at any call.
        running.cpu, running.peak_memory = cpu, self._peak
        running.ended = self._ended = ended

    def _read_at_start(self, now: int) -> None:
        usage = getrusage(RUSAGE_SELF)
        if usage.ru_maxrss != self._peak_kib or not 0 <= now - self._reset_at < _RESET_PEAK_AFTER:
            # The kernel keeps the peak, so even a spike inside C code is seen. It must forget earlier calls' spikes.
            self._can_reset, self._shared = procfs.reset_peak_memory(), procfs.shared_bytes()
            self._children, self._reset_at = _children_seconds(), now
            self._peak_kib = (usage := getrusage(RUSAGE_SELF)).ru_maxrss
        self._cpu, self._read_at = usage.ru_utime + usage.ru_stime, now
        self._sampling = self._sampler.cpu_seconds
        self._peak = (self._peak_kib << 10) - self._shared if self._can_reset else 0

    def _read_at_end(self, started: int, ended: int) -> float:
        usage = getrusage(RUSAGE_SELF)
        cpu = usage.ru_utime + usage.ru_stime - self._cpu - (started - self._read_at) / 1e9
        self._read_at = 0  # The next call starts from a reading of its own.
        context.left_threads = {thread.native_id for thread in threading.enumerate()}
        if ended - started > _MAY_HAVE_CHILDREN:
            before, self._children = self._children, _children_seconds()
            cpu += self._children - before
        if ended - started > _WORTH_CORRECTING:
            cpu -= self._sampler.cpu_seconds_now() - self._sampling
        if usage.ru_maxrss > self._peak_kib:
            self._peak = (usage.ru_maxrss << 10) - self._shared
        return max(cpu, 0.0)


class ThreadMeter:
    """For an actor whose calls overlap, each on a thread. They share the process's memory, so no peak is theirs."""

    def start(self, running: Running) -> None:
        context.on_threads[threading.get_ident()] = running
        running.cpu = -time.thread_time()

    def stop(self, running: Running) -> None:
        running.cpu += time.thread_time()
        running.ended = time.time_ns()
        del context.on_threads[threading.get_ident()]


class StepMeter:
    """For an async actor, whose calls are timed by `Steps`."""

    def start(self, running: Running) -> None:
        pass

    def stop(self, running: Running) -> None:
        running.ended = time.time_ns()


class Steps(context.Stepped):
    """Awaits a call's coroutine, and adds the CPU time of each of its steps to the call's."""

    __slots__ = ()
    task: Running

    def __init__(self, task: Running, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.task, self.coroutine = task, coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        return self  # type: ignore[return-value]

    def send(self, value: Any = None, error: BaseException | None = None) -> Any:
        thread, task = threading.get_ident(), self.task
        context.on_threads[thread] = task
        began = time.thread_time()
        try:
            return self.coroutine.send(value) if error is None else self.coroutine.throw(error)
        finally:
            task.cpu += time.thread_time() - began
            context.on_threads.pop(thread, None)
            del error  # Its traceback holds this frame.

    __next__ = send

    def throw(self, error: BaseException, *_: object) -> Any:
        try:
            return self.send(None, error)
        finally:
            del error

    def close(self) -> None:
        self.coroutine.close()


Meter = ProcessMeter | ThreadMeter | StepMeter


def _children_seconds() -> float:
    usage = getrusage(RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
