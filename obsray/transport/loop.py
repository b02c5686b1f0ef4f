"""A small event loop on epoll. asyncio takes longer to import than a worker takes to start."""

import ctypes
import heapq
import itertools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

# Calls through PyDLL keep the GIL. Giving it up for a system call that cannot block would hand it to
# another thread, and getting it back costs many times the call.
libc = ctypes.PyDLL(None)
_eventfd_write = libc.eventfd_write
_eventfd_write.argtypes = (ctypes.c_int, ctypes.c_uint64)

READ, WRITE = select.EPOLLIN, select.EPOLLOUT


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


def _print_error() -> None:
    import traceback

    os.write(2, f"obsray: internal error\n{traceback.format_exc()}".encode(errors="replace"))


class Loop:
    """Runs callbacks on one thread, under `lock`. `soon` and `later` may be called from anywhere."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.on_error: Callable[[], None] = _print_error
        self.stopped = False
        self._poll = select.epoll()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._watchers: dict[int, Callable[[int], object]] = {}
        self._ready: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._awake = False
        self.watch(self._wake_fd, self._on_wake)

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
        self._ready.append((callback, args))
        if not self._awake:
            _eventfd_write(self._wake_fd, 1)

    def later(self, delay: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        self.soon(heapq.heappush, self._timers, (time.monotonic() + delay, next(self._order), timer))
        return timer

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
        timers, ready = self._timers, self._ready
        self._awake = False
        timeout = -1.0
        if ready or not block:
            timeout = 0.0
        elif timers:
            timeout = max(0.0, timers[0][0] - time.monotonic())
        events = self._poll.poll(timeout, 64)
        self._awake = block
        with self.lock:
            for fd, mask in events:
                watcher = self._watchers.get(fd)
                if watcher is not None:
                    try:
                        watcher(mask)
                    except Exception:
                        self.on_error()
            if timers:
                now = time.monotonic()
                while timers and timers[0][0] <= now:
                    if (due := heapq.heappop(timers)[2].callback) is not None:
                        ready.append((due, ()))
            if ready:
                self._run_ready()

    def _run_ready(self) -> None:
        for _ in range(len(self._ready)):
            callback, args = self._ready.popleft()
            try:
                callback(*args)
            except Exception:
                self.on_error()

    def _on_wake(self, mask: int) -> None:
        os.eventfd_read(self._wake_fd)

    def close(self) -> None:
        """Closes descriptors and nothing else, so a forked child may call it."""
        self.stopped = True
        self._poll.close()
        fd, self._wake_fd = self._wake_fd, -1
        if fd >= 0:
            os.close(fd)
