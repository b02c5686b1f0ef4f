"""Kills the worker that is using up the node's memory, and says why, before the kernel does and says nothing."""

import collections
import itertools
import time
from pathlib import Path

from obsray.base import formatting, procfs, settings, system
from obsray.runtime.raylet.memory_policy import Candidate, Pressure, choose_victim
from obsray.runtime.raylet.worker_pool import WorkerPool
from obsray.runtime.raylet.worker_process import WorkerProcess
from obsray.telemetry import recorder
from obsray.wire.messages.base import Failure

_SAMPLES_A_TURN = 8
_CALM_SAMPLES = 40
_LISTED = 5
_SETTLE_SECONDS = 0.5
"""After a kill, how long the node's figure gets to come down."""
_TIME_SHARE = 0.1
"""Of the raylet's time, the most that goes on measuring processes while the pressure lasts."""


class MemoryMonitor:
    """Watches the node's memory, on the raylet's thread."""

    def __init__(self, node_id: str, memory: procfs.Memory, pool: WorkerPool, store: Path) -> None:
        self.used = 0
        self._node_id = node_id
        self._memory = memory
        self._pool = pool
        self._store = store
        self._threshold = settings.MEMORY_THRESHOLD.get()
        self._unsampled: list[WorkerProcess] = []
        self._calm = collections.deque([(memory.used(), 0)], maxlen=_CALM_SAMPLES)
        """The node's use and the workers', at the latest looks that found no pressure."""
        self._look_at = 0.0
        self._warned = self._killed_a_large_one = False

    def check(self) -> None:
        self.used = self._memory.used()
        workers = [worker for worker in self._pool.workers.values() if worker.address]
        if self._threshold >= 1 or self.used <= self._threshold * self._memory.limit:
            self._sample_some()
            self._calm.append((self.used, sum(worker.memory for worker in workers)))
            self._warned = self._killed_a_large_one = False
        elif not any(worker.killed for worker in workers) and (began := time.monotonic()) >= self._look_at:
            killed = self._relieve(workers)
            self._look_at = began + (time.monotonic() - began) / _TIME_SHARE + _SETTLE_SECONDS * killed

    def _relieve(self, workers: list[WorkerProcess]) -> bool:
        families = procfs.families({worker.pid for worker in workers})
        for worker in workers:
            worker.memory = procfs.family_bytes(families[worker.pid], self._store)
        total, theirs = sum(worker.memory for worker in workers), set(itertools.chain(*families.values()))
        others = {pid: procfs.private_bytes(pid) for pid in self._memory.pids() if pid not in theirs}
        calm_node, calm_workers = min(self._calm)
        pressure = Pressure(
            self._memory.limit,
            self._memory.used_by_others(total, sum(others.values())),
            self.used - calm_node,
            total - calm_workers,
        )
        victim = choose_victim([_candidate(worker) for worker in workers], pressure)
        # If a large one's death did not help, those of ordinary workers will not.
        if victim is None or (self._killed_a_large_one and victim.memory < pressure.ordinary):
            self._warn(total, others)
            return False
        self._killed_a_large_one |= victim.memory >= pressure.ordinary
        worker = self._pool.workers[victim.worker_id]
        self._kill(worker, workers, families[worker.pid][1:])
        return True

    def _kill(self, worker: WorkerProcess, workers: list[WorkerProcess], children: list[int]) -> None:
        largest = sorted(workers, key=lambda each: -each.memory)[:_LISTED]
        worker.evidence = {
            "memory_used": self.used,
            "memory_limit": self._memory.limit,
            "workers_memory": sum(each.memory for each in workers),
            "children": len(children),
            "largest": [{"pid": each.pid, "label": each.label, "memory": each.memory} for each in largest],
        }
        own = formatting.size(worker.memory) + (" with its child processes" if children else "")
        message = (
            f"worker {worker.pid}, which used {own}, was killed because the node used {self._figures()}. "
            "Largest: "
            + ", ".join(f"{each.label} (pid {each.pid}, {formatting.size(each.memory)})" for each in largest)
        )
        self._pool.kill_all(Failure("OUT_OF_MEMORY", message), lambda each: each is worker)
        system.kill_all(children)  # Some may have left its process group.

    def _warn(self, workers_use: int, others: dict[int, int]) -> None:
        if self._warned:
            return
        self._warned = True
        labels = {pid: procfs.name_of(pid) for pid in sorted(others, key=lambda pid: -others[pid])[:_LISTED]}
        largest = [{"pid": pid, "label": label, "memory": others[pid]} for pid, label in labels.items()]
        names = [f"{label} (pid {pid}, {formatting.size(others[pid])})" for pid, label in labels.items()]
        message = (
            f"the node uses {self._figures()}, and no worker is killed because they are not the cause: they "
            f"use {formatting.size(workers_use)}. "
            f"Shared memory, with the object store, is {formatting.size(self._memory.shared())}."
        )
        recorder.record(
            "node.warning", self._node_id,
            message=f"{message} Largest other processes: {', '.join(names)}" if names else message,
            attributes={
                "memory_used": self.used, "memory_limit": self._memory.limit,
                "workers_memory": workers_use, "largest": largest,
            },
        )  # fmt: skip

    def _figures(self) -> str:
        return f"{formatting.size(self.used)} of {formatting.size(self._memory.limit)}"

    def _sample_some(self) -> None:
        self._unsampled = self._unsampled or [
            worker for worker in self._pool.workers.values() if worker.lease
        ]
        for worker in itertools.islice(self._unsampled, _SAMPLES_A_TURN):
            worker.memory = procfs.resident_bytes(worker.pid) or worker.memory
        del self._unsampled[:_SAMPLES_A_TURN]


def _candidate(worker: WorkerProcess) -> Candidate:
    lease = worker.lease
    if lease is None or (lease.request.actor_id is None and not worker.progress.busy):
        return Candidate(worker.worker_id, worker.memory, None, False)
    return Candidate(worker.worker_id, worker.memory, lease.since, lease.request.retriable)
