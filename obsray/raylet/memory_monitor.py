"""Kills a worker, and says why, before the kernel kills one and says nothing."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from obsray.common import settings, system
from obsray.raylet.worker_pool import WorkerPool
from obsray.raylet.worker_process import WorkerProcess
from obsray.transport.messages.base import Failure

_LARGE_IDLE = 1 << 30
_SAMPLES_A_TURN = 8
_LISTED = 5


class Candidate(NamedTuple):
    worker_id: str
    memory: int
    leased_at: float | None
    """`None` for an idle worker."""
    retriable: bool


def choose_victim(candidates: Sequence[Candidate]) -> Candidate | None:
    """A large idle worker; else work that can be retried before work that cannot; the newest first."""
    if idle := [each for each in candidates if each.leased_at is None and each.memory >= _LARGE_IDLE]:
        return max(idle, key=lambda each: each.memory)
    working = [each for each in candidates if each.leased_at is not None]
    return max(working, key=lambda each: (each.retriable, each.leased_at or 0.0), default=None)


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


class MemoryMonitor:
    def __init__(self, memory: system.Memory, pool: WorkerPool) -> None:
        self.used = 0
        self._memory = memory
        self._pool = pool
        self._threshold = settings.MEMORY_THRESHOLD.get()
        self._unsampled: list[WorkerProcess] = []

    def check_if_working(self) -> None:
        if any(worker.lease for worker in self._pool.workers.values()):
            self.check()

    def check(self) -> None:
        self._sample_some()
        self.used, limit = self._memory.used(), self._memory.limit
        workers = [worker for worker in self._pool.workers.values() if worker.address] if self._over() else []
        if not workers or any(worker.killed for worker in workers):
            return
        for worker in workers:
            worker.memory = system.resident_bytes(worker.pid) or worker.memory
        victim = choose_victim([_candidate(worker) for worker in workers])
        if victim is None:
            return
        largest = sorted(workers, key=lambda worker: -worker.memory)[:_LISTED]
        worker = self._pool.workers[victim.worker_id]
        worker.evidence = {
            "memory_used": self.used,
            "memory_limit": limit,
            "largest": [{"pid": each.pid, "label": each.label, "memory": each.memory} for each in largest],
        }
        message = (
            f"worker {worker.pid} was killed because the node used {_mib(self.used)} of {_mib(limit)}. Largest: "
            + ", ".join(f"{each.label} (pid {each.pid}, {_mib(each.memory)})" for each in largest)
        )
        self._pool.kill_all(Failure("OUT_OF_MEMORY", message), lambda each: each is worker)

    def _over(self) -> bool:
        return self._threshold < 1 and self.used > self._threshold * self._memory.limit

    def _sample_some(self) -> None:
        self._unsampled = self._unsampled or [
            worker for worker in self._pool.workers.values() if worker.lease
        ]
        for worker in itertools.islice(self._unsampled, _SAMPLES_A_TURN):
            worker.memory = system.resident_bytes(worker.pid) or worker.memory
        del self._unsampled[:_SAMPLES_A_TURN]


def _candidate(worker: WorkerProcess) -> Candidate:
    lease = worker.lease
    if lease is None or (lease.request.actor_id is None and not worker.slate.busy):
        return Candidate(worker.worker_id, worker.memory, None, False)
    return Candidate(worker.worker_id, worker.memory, lease.since, lease.request.retriable)
