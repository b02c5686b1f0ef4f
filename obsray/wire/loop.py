"""A small event loop on epoll. asyncio takes longer to import than a worker takes to start."""

import contextlib
import ctypes
import heapq
import itertools
import mmap
import os
import select
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from obsray.base import system

READ, WRITE = select.POLLIN, select.POLLOUT
RECEIVE_BYTES = 120 << 10  # just under the size from which malloc maps fresh pages
INTERNAL_ERROR = 70
"""The exit code of a process in which one of obsray's own handlers raised."""

Command = tuple[Callable[..., object], tuple[Any, ...]]
_Buffer = ctypes.c_char * RECEIVE_BYTES


class Timer:
    """A callback that waits for its time. Any thread may cancel it."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


def receive_buffer() -> Any:
    """Only the pages that are used cost anything."""
    return _Buffer.from_buffer(mmap.mmap(-1, RECEIVE_BYTES, mmap.MAP_PRIVATE))


def report_error() -> str:
    """Write the exception that is being handled to standard error, and return its last line."""
    text = traceback.format_exc()
    with contextlib.suppress(OSError):
        os.write(2, f"obsray: internal error\n{text}".encode(errors="replace"))
    return text.strip().splitlines()[-1].encode(errors="replace").decode()[:2000]


def crash() -> NoReturn:
    """After a handler of ours has raised, whoever waits for it would wait for ever. A death is noticed."""
    try:
        report_error()
    finally:
        os._exit(INTERNAL_ERROR)


class Loop:
    """Runs callbacks on one thread. `soon` and `later` may be called from anywhere."""

    def __init__(self) -> None:
        self.on_error: Callable[[], None] = crash
        self.stopped = False
        self.buffer: Any = receive_buffer()
        """For this loop's thread to read a socket into."""
        self._poll = system.Poller()
        self.poller = self._poll.fileno()
        self._wakeup = system.Wakeup()
        self._wake = self._wakeup.wake
        self._watchers: dict[int, Callable[[int], object]] = {}
        self._ready: deque[Command] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._due: set[Callable[[], object]] = set()
        self._order = itertools.count()
        self.awake = False
        """It will look at its queues again without being woken."""
        self.watch(self._wakeup.fd, self._on_wake)

    def fileno(self) -> int:
        return self._poll.fileno()

    def watch(self, fd: int, callback: Callable[[int], object], events: int = READ) -> None:
        self._watchers[fd] = callback
        self._poll.register(fd, events)

    def modify(self, fd: int, events: int) -> None:
        self._poll.modify(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None) is not None and not self._poll.closed:
            self._poll.unregister(fd)

    def soon(self, callback: Callable[..., object], *args: Any) -> None:
        """Takes no lock, so finalizers and signal handlers may call it."""
        self._enqueue(self._ready, (callback, args))

    def later(self, delay: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        self.soon(heapq.heappush, self._timers, (time.monotonic() + delay, next(self._order), timer))
        return timer

    def once(self, delay: float, callback: Callable[[], object]) -> None:
        """On the loop's thread: run `callback` after `delay`, unless an earlier call has made it due already."""

        def run() -> None:
            self._due.discard(callback)
            callback()

        if callback not in self._due:
            self._due.add(callback)
            if delay:
                self.later(delay, run)
            else:
                self.soon(run)

    def every(self, interval: float, callback: Callable[[], object]) -> None:
        def tick() -> None:
            self.later(interval, tick)
            callback()

        self.later(interval, tick)

    def stop(self) -> None:
        self.stopped = True
        self.soon(int)

    def run(self) -> None:
        while not self.stopped:
            self.step()

    def step(self, block: bool = True) -> None:
        self.awake = False
        timeout = -1.0
        if not block or self._has_work():
            timeout = 0.0
        elif self._timers:
            timeout = max(0.0, self._timers[0][0] - time.monotonic())
        events = self._poll.poll(timeout, 64)
        self.awake = block
        self._handle(events)
        if not block:  # Another event loop watches `fileno`, and calls again only if something wakes it.
            self.awake = False
            if self._has_work():
                self._wake()

    def _enqueue(self, queue: deque[Command], command: Command) -> None:
        try:
            queue.append(command)
        finally:
            # A signal's handler may raise after any call, and a command must not be left with the loop asleep.
            if not self.awake:
                try:
                    self.awake = True
                    self._wake()
                except BaseException:
                    self.awake = False
                    self._wake()
                    raise

    def _has_work(self) -> bool:
        return bool(self._ready)

    def _handle(self, events: list[tuple[int, int]]) -> None:
        for fd, mask in events:
            watcher = self._watchers.get(fd)
            if watcher is not None:
                try:
                    watcher(mask)
                except Exception:
                    self.on_error()
        if timers := self._timers:
            now = time.monotonic()
            while timers and timers[0][0] <= now:
                if (due := heapq.heappop(timers)[2].callback) is not None:
                    self._ready.append((due, ()))
        if self._ready:
            self._run_queued(self._ready)

    def _run_queued(self, queue: deque[Command]) -> None:
        """Those that are there now, and not those that they add."""
        for _ in range(len(queue)):
            try:
                callback, args = queue.popleft()
            except IndexError:
                return
            try:
                callback(*args)
            except Exception:
                self.on_error()

    def _on_wake(self, mask: int) -> None:
        self._wakeup.clear()

    def close(self) -> None:
        """Closes descriptors and nothing else, so a forked child may call it."""
        self.stopped = True
        self._poll.close()
        self._wakeup.close()
