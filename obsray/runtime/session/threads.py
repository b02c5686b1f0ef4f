"""Threads that run the user's code for obsray: a threaded actor's calls, and the callbacks of futures."""

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from obsray.wire.loop import crash


class HostThread(threading.Thread):
    """Python's exit does not wait for it, yet threads that it starts are not daemons unless they ask to be."""

    _hosting = False

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        """`start` reads this to decide whether to wait at exit, and a new thread to inherit it."""
        return not self._hosting or threading.current_thread() is not self

    def run(self) -> None:
        self._hosting = True
        try:
            super().run()
        except SystemExit:
            pass  # The process is ending: see `Ending.exit`.
        except BaseException:
            crash()
        finally:
            self._hosting = False


class Threads:
    """Runs jobs in the order given, on up to `limit` threads that start when they are needed. One thread submits."""

    def __init__(self, limit: int, name: str) -> None:
        self._limit, self._name = limit, name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._idle: list[None] = []
        self._count = self._taken = 0
        self._taken_before = -1
        self._extras: list[None] = []

    def submit(self, function: Callable[..., object], *args: Any) -> None:
        """Raises `RuntimeError` if there is no thread and none can be started."""
        self._jobs.put(partial(function, *args))
        if self._idle:
            self._idle.pop()
        elif self._count < self._limit:
            try:
                HostThread(self._work, f"{self._name}_{self._count}").start()
                self._count += 1
            except RuntimeError:
                if not self._count:
                    raise

    def relieve(self) -> bool:
        """For the submitting thread to call now and then, for as long as it returns True: jobs wait.

        If its threads have taken none since the last call, they may be waiting for those. So more threads start,
        beyond the limit, and end when no job waits.
        """
        waiting, stalled = self._jobs.qsize(), self._taken == self._taken_before
        self._taken_before = self._taken if waiting else -1
        with contextlib.suppress(RuntimeError):
            for _ in range(min(waiting, len(self._extras) + 1) if stalled else 0):
                HostThread(self._help, f"{self._name}_extra").start()
        return waiting > 0

    def close(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._taken += 1
            job()
            del job
            if self._count < self._limit:
                self._idle.append(None)

    def _help(self) -> None:
        self._extras.append(None)
        while True:
            try:
                job = self._jobs.get_nowait()
            except queue.Empty:
                break
            if job is None:
                self._jobs.put(None)
                break
            job()
            del job
        self._extras.pop()
