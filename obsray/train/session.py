"""A worker's side of a run: what its training function's calls do."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.train.context import TrainContext
from obsray.train.messages import Arrival, Ended, Release, ReportedCheckpoint, Step
from obsray.train.storage import RunStorage

MAX_QUEUED_REPORTS = 64
"""How far a worker may run ahead of an upload in the background."""


class Session:
    """The state behind `train.report` and the like, in one worker."""

    def __init__(
        self,
        context: TrainContext,
        storage: RunStorage,
        attempt_id: str,
        first_checkpoint: Checkpoint | None,
    ) -> None:
        self.context = context
        self.shards: dict[str, Any] = {}
        self.kept = [ReportedCheckpoint(entry.checkpoint, entry.metrics) for entry in storage.checkpoints]
        self.arrivals: SimpleQueue[Arrival | Ended] = SimpleQueue()
        self.releases: SimpleQueue[Release] = SimpleQueue()
        self.waiting_since: float | None = None
        """Set while the framework waits for other ranks' gradients."""
        self._storage = storage
        self._attempt_id = attempt_id
        self._first_checkpoint = first_checkpoint
        self._reports = 0
        self._step_began = time.perf_counter()
        self._waited = 0.0
        self._meeting = threading.Lock()
        self._uploader = ThreadPoolExecutor(1, "obsray-train-upload")
        self._queued: deque[Future[Any]] = deque()

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.kept[-1].checkpoint if self.kept else self._first_checkpoint

    def begin_step(self) -> None:
        self._step_began, self._waited = time.perf_counter(), 0.0

    def begin_wait(self) -> None:
        self.waiting_since = time.perf_counter()

    def end_wait(self) -> None:
        if self.waiting_since is not None:
            self._waited += time.perf_counter() - self.waiting_since
            self.waiting_since = None

    def report(
        self,
        metrics: dict[str, Any],
        checkpoint: Checkpoint | None,
        name: str | None,
        *,
        background: bool,
        delete: bool,
    ) -> None:
        step = Step(time.perf_counter() - self._step_began, self._waited)
        self._reports += 1
        token = None if checkpoint is None else f"{self._attempt_id}-{self._reports}"
        arrival = Arrival("report", metrics, step, token, name)

        def deliver() -> None:
            if checkpoint is not None and token is not None:
                began = time.perf_counter()
                self._storage.stage(checkpoint, token, name)
                arrival.upload_seconds = time.perf_counter() - began
                if delete and files.is_local(checkpoint.remote):
                    shutil.rmtree(checkpoint.path, ignore_errors=True)
            self._meet(arrival)

        self.settle(leave=MAX_QUEUED_REPORTS)
        if background or (self._queued and checkpoint is None):
            self._enqueue(deliver)
        else:
            self.settle()
            deliver()
        self.begin_step()

    def collective(self, call: str, value: Any = None) -> Any:
        self.begin_wait()
        try:
            self.settle()
            return self._meet(Arrival(call, value))
        finally:
            self.end_wait()

    def settle(self, leave: int = 0, timeout: float | None = None) -> None:
        """Wait until at most `leave` reports are still in the background, and raise what any of them did."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._queued and (len(self._queued) > leave or self._queued[0].done()):
            self._queued[0].result(None if deadline is None else deadline - time.monotonic())
            self._queued.popleft()

    def _enqueue(self, deliver: Callable[[], None]) -> None:
        before = self._queued[-1] if self._queued else None

        def in_turn() -> None:
            if before is not None:
                before.result()  # After a failed upload, later reports would meet the wrong ones.
            deliver()

        self._queued.append(self._uploader.submit(in_turn))

    def _meet(self, arrival: Arrival) -> Any:
        with self._meeting:
            self.arrivals.put(arrival)
            release = self.releases.get()
        if release.kept is not None:
            self.kept = release.kept
        return release.value


current: Session | None = None


def require(function: str) -> Session:
    if current is None:
        raise RuntimeError(f"`train.{function}` works only inside a trainer's `train_loop_per_worker`")
    return current
