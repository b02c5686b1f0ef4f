"""Workers that have been asked to exit: they get time to end as Python does, and are killed after it."""

import math
import time
from collections.abc import Callable

from obsray.runtime.raylet.worker_process import WorkerProcess
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Failure

_REVIEW_SECONDS = 0.25
_SLACK_SECONDS = 2.0
"""A worker gives up by itself at its deadline, and prints its stacks. This is its time to do so."""


class Exits:
    """Watches the workers that are to exit. Each notes in its `CallProgress` when it begins to."""

    def __init__(self, loop: Loop, on_lingering: Callable[[WorkerProcess], None]) -> None:
        self._loop = loop
        self._on_lingering = on_lingering
        self._begin_by: dict[WorkerProcess, float] = {}
        self._waiters: list[tuple[set[WorkerProcess], Callable[[], object]]] = []

    def expect(self, worker: WorkerProcess, why: Failure, within: float = math.inf) -> None:
        """Unless it has begun to exit `within` that many seconds, it is busy, and is killed."""
        worker.retiring, worker.ending = True, worker.ending or why
        self._begin_by[worker] = min(self._begin_by.get(worker, math.inf), time.monotonic() + within)
        self._loop.once(_REVIEW_SECONDS, self._review)

    def is_due(self, worker: WorkerProcess) -> bool:
        """Whether it will be gone by a deadline. One that only retires stays while others need what it owns."""
        return self._begin_by.get(worker, math.inf) < math.inf or worker.progress.exit_deadline is not None

    def when_gone(self, workers: set[WorkerProcess], then: Callable[[], object]) -> None:
        if workers:
            self._waiters.append((workers, then))
        else:
            then()

    def gone(self, worker: WorkerProcess) -> None:
        self._begin_by.pop(worker, None)
        waiters, self._waiters = self._waiters, []
        for workers, then in waiters:
            workers.discard(worker)
            self.when_gone(workers, then)

    def _review(self) -> None:
        now = time.monotonic()
        for worker, begin_by in list(self._begin_by.items()):
            assert worker.ending is not None
            deadline = worker.progress.exit_deadline
            if now > (begin_by if deadline is None else deadline + _SLACK_SECONDS):
                worker.kill(worker.ending)
            elif deadline is not None:
                self._on_lingering(worker)
        if self._begin_by:
            self._loop.once(_REVIEW_SECONDS, self._review)
