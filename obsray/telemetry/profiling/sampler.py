"""The thread that samples a driver's or a worker's stacks."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from obsray.base import consumption
from obsray.telemetry import logs, recorder
from obsray.telemetry.catalogue.profiles import PROFILING
from obsray.telemetry.journal import Journal
from obsray.telemetry.profiling.capture import Capture, Capturer
from obsray.telemetry.profiling.observer import Observer
from obsray.telemetry.profiling.pace import Pace
from obsray.telemetry.profiling.samples import Samples

_LATE_SECONDS = 0.05
_CROWDED_SECONDS = 0.004
_PAUSE_SECONDS = 0.5
_CLOSE_SECONDS = 1.0
_ALL_SIGNALS = set(map(int, signal.valid_signals()))


class Overseer(Protocol):
    """Memory that a worker shares with its raylet, which samples in its place while C code keeps the GIL."""

    sampled_until: float

    @property
    def calls_begun(self) -> int: ...

    def expect_sample(self, thread: int, at: float) -> None: ...


class Sampler:
    """Runs on a thread of its own from `start` until `close`. Any thread may call `wake`."""

    def __init__(
        self, journal: Journal, overseer: Overseer | None = None, signals: Iterable[int] = ()
    ) -> None:
        self.dozing = False
        """It has slowed down for want of work, so a call that begins should `wake` it."""
        self.cpu_seconds = 0.0
        """What the thread had used when it last went to sleep."""
        self._samples = Samples(journal.append, time.time_ns)
        self.observer = Observer(self._samples, journal.writer.source == "driver")
        self._overseer, self._signals = overseer, set(signals)
        """The only signals that the thread takes."""
        self._capturer, self._pace = Capturer(), Pace()
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._sleep: Callable[[float], bool] = partial(self._alarm.acquire, True)
        self._closed = self._prompt = False
        self._calls = 0
        self._woken_at = self._due = 0.0
        self._thread = threading.Thread(target=self._run, name="obsray-sampler", daemon=True)

    def start(self) -> None:
        """Unless sampling is turned off."""
        if PROFILING.get():
            self._thread.start()
            _running.append(self)

    def wake(self) -> None:
        self.dozing, self._woken_at = False, time.monotonic()
        self._expect_sample(0)
        with contextlib.suppress(RuntimeError):
            self._alarm.release()

    def cpu_seconds_now(self) -> float:
        return consumption.cpu_seconds(self._thread.native_id or 0) or self.cpu_seconds

    def close(self) -> None:
        """Write what is left."""
        self._closed = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def abandon(self) -> None:
        """In a forked child, which has no sampler."""
        self.dozing = False
        self._capturer.restore()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS - self._signals)
        consumption.keep_time_exactly()
        try:
            self.observer.start_afresh()
            while not self._closed:
                self._sample()
            self._samples.flush()
        except Exception:
            # A program must not die of being watched. An audit hook, for one, may refuse to show frames.
            logs.write(
                "structlog", "error", "This process is no longer sampled.", logs.exception_attributes(True)
            )
        finally:
            self.dozing = False
            self._expect_sample(None)

    def _sample(self) -> None:
        pace, observer = self._pace, self.observer
        if _is_being_profiled():
            return self._stand_aside()
        self.dozing, self._woken_at = pace.is_slow, 0.0
        seen, interval = self._capture(pace.interval * (0.5 + _chance())), None
        self.dozing = False
        if self._woken_at:
            pace.interval = pace.working_interval
            if seen.at - self._woken_at < _LATE_SECONDS:  # It shows only that a call begins.
                del seen  # It holds the call's arguments.
                seen = self._capture(pace.interval * _chance())
            elif seen.gil_wait is not None:  # The sleep was cut short, so the wait for the GIL began then.
                seen = seen._replace(gil_wait=max(seen.gil_wait, seen.at - self._woken_at))
            interval = max(pace.interval, seen.at - self._woken_at)
        elif pace.is_still and observer.go_on_if_still():
            self.cpu_seconds = time.thread_time()
            pace.found_still()
            return self._write_if_due()
        observer.take(seen, interval, self._sampled_by_raylet())
        calls, self._calls = self._calls, self._overseer.calls_begun if self._overseer else 0
        gil_wait = seen.gil_wait or 0.0
        # On a busy machine even a GIL that was let go comes late, so where the program was found counts too.
        let_go_early = not self._prompt and (
            0 < gil_wait < self._capturer.switch_interval or observer.between_steps
        )
        before, self.cpu_seconds = self.cpu_seconds, time.thread_time()
        pace.sampled(
            observer.places,
            self._calls - calls,
            observer.used_cpu,
            gil_wait,
            let_go_early,
            self.cpu_seconds - before,
        )
        self._write_if_due()

    def _write_if_due(self) -> None:
        if self._pace.take_turn_to_write():
            self._samples.flush()

    def _sampled_by_raylet(self) -> float:
        """How many seconds of the time since the last sample."""
        if self._overseer is None or not (until := self._overseer.sampled_until):
            return 0.0
        self._overseer.sampled_until = 0.0
        return max(until - self._due, 0.0)

    def _capture(self, seconds: float) -> Capture:
        """C code may take the GIL from this thread at any line. When it lets go, the program is still at the call."""
        awake_since = max(self.observer.looked_at, self._woken_at)
        if (late := time.monotonic() - awake_since) < _LATE_SECONDS:
            seen = self._capture_after(seconds)
            if (late := time.monotonic() - seen.at) < _LATE_SECONDS:
                return seen
        return self._capturer.after(self._sleep, 0.0, False, self.observer.own_threads)._replace(
            gil_wait=late
        )

    def _capture_after(self, seconds: float) -> Capture:
        pace = self._pace
        self._expect_sample(seconds)
        self._prompt = pace.wants_prompt and not self.dozing
        if self._prompt and self.observer.crowded:
            # Threads that compete for the GIL would hand it back and forth, so they get only a moment of this.
            self._prompt = pace.calls_are_short
            if self._prompt:
                self._sleep(seconds)
                seconds = _CROWDED_SECONDS * _chance()
        return self._capturer.after(
            self._sleep, 0.0 if self._closed else seconds, self._prompt, self.observer.own_threads
        )

    def _expect_sample(self, seconds: float | None) -> None:
        self._due = 0.0 if seconds is None else time.monotonic() + seconds
        if self._overseer is not None:
            self._overseer.expect_sample(self._thread.native_id or 0, self._due)

    def _stand_aside(self) -> None:
        self._samples.flush()
        self._expect_sample(None)
        pause = partial(self._sleep, _PAUSE_SECONDS)
        while _is_being_profiled() and not self._closed:
            pause()
        self.observer.start_afresh()


def _chance() -> float:
    """Samples at fixed intervals would fall in step with a program that repeats itself."""
    return time.monotonic_ns() * 0x9E3779B1 % 65521 / 65521


if sys.version_info >= (3, 12):
    # cProfile then follows every thread on one stack, and the sampler's calls would upset its figures.
    _is_being_profiled = partial(sys.monitoring.get_tool, sys.monitoring.PROFILER_ID)
else:
    _is_being_profiled = bool

_running: list[Sampler] = []


def _close() -> None:
    while _running:
        _running.pop().close()


def _after_fork() -> None:
    while _running:
        _running.pop().abandon()


recorder.on_close.append(_close)
os.register_at_fork(after_in_child=_after_fork)
