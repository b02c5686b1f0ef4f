"""Leases on this node: taking resources, getting a worker, and taking both back."""

import itertools
from collections.abc import Callable

from obsray.runtime.raylet.leases import Lease, Request, Worker, Workers
from obsray.runtime.raylet.lifetimes import Lifetimes
from obsray.runtime.raylet.local_resources import LocalResources, Pool
from obsray.wire.messages.base import Failure

TIME_SLICE = 0.25
"""How long a lease goes on taking new tasks while others wait."""
PATIENCE = 0.2
"""Shorter waits are not reported."""
_FIRST_CALL_SECONDS = 5.0
"""A lease that has run nothing yet is not recalled sooner: its owner may still be connecting."""


class LocalTaskManager:
    """The leases on this node, from taking their resources until giving them back.

    Only the raylet's loop touches it.
    """

    def __init__(
        self, local: LocalResources, workers: Workers, now: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self.resources = local
        self.leases: dict[int, Lease] = {}
        self.lifetimes = Lifetimes()
        self._workers = workers
        self.now = now
        self.on_change = on_change
        self._numbers = itertools.count(1)

    def allocate(self, request: Request, claimed: Pool | None = None) -> Lease | None:
        """`None` if the resources are not to be had after all, as when free GPU fractions are on two devices."""
        if claimed is None:
            allocation = self.resources.allocate(request.demand)
        else:
            allocation = claimed.allocate(request.demand.resources, claimant=True)
        if allocation is None:
            return None
        lease = request.lease = Lease(next(self._numbers), request, allocation, self.now())
        self.leases[lease.number] = lease
        self.on_change()
        return lease

    def find_worker(self, lease: Lease) -> None:
        self._workers.acquire(lease)

    def worker_ready(self, lease: Lease, worker: Worker) -> None:
        lease.worker, lease.since = worker, self.now()
        worker.progress.grant(lease.number)
        self.on_change()
        lease.request.granted(lease, worker)

    def worker_unavailable(self, lease: Lease, failure: Failure) -> None:
        if self._end(lease):
            lease.request.failed(failure)

    def worker_died(self, lease: Lease, failure: Failure) -> None:
        if self._end(lease) and lease.worker is not None:
            lease.request.lost(lease, lease.worker.progress.started(lease.number), failure)

    def give_back(self, lease: Lease) -> None:
        if self._end(lease):
            if lease.worker is not None:
                lease.worker.progress.revoke(lease.number)
            self._workers.release(lease)

    def set_blocked(self, lease: Lease, blocked: bool) -> None:
        """The task may be waiting for one that is queued behind it, so those are taken back."""
        lease.blocked = blocked
        lease.allocation.lend_cpu(blocked)
        self.on_change()
        if blocked:
            self.recall(lease)

    def free_cpu(self, lease: Lease) -> None:
        """Its actor only waits for its threads. It still has its memory and GPUs until it has gone."""
        if "CPU" in lease.allocation.amounts:
            lease.allocation.give_up_cpu()
            self.on_change()

    def recall(self, lease: Lease) -> None:
        if lease.worker is None or lease.request.actor_id is not None:
            return
        if not lease.recalled:
            lease.recalled = True
            lease.request.recalled(lease, lease.worker.progress.revoke(lease.number))
        if not lease.worker.progress.busy:
            self.give_back(lease)

    def terminate(self, lease: Lease, failure: Failure, grace: float = 0.0) -> None:
        """End the lease now, killing its worker if that is running anything."""
        if lease.worker is None:
            self._workers.release(lease)
            self.worker_unavailable(lease, failure)
            return
        self.recall(lease)
        if lease.number in self.leases:
            lease.leaving = grace > 0
            self._workers.kill(lease, failure, grace)

    def ask_back(self, lease: Lease, time_slice: float) -> None:
        """Ask for a lease back from its owner, and once it has had its slice insist."""
        if lease.worker is None or lease.request.actor_id is not None:
            return
        if lease.wanted_at is None:
            lease.wanted_at = self.now()
            lease.request.wanted(lease)
        begun = lease.worker.progress.started(lease.number)
        if self.now() - lease.since > (time_slice if begun else _FIRST_CALL_SECONDS):
            self.recall(lease)

    def review(self) -> bool:
        """Report slow starts, and take back recalled leases from owners that are slow to return them."""
        unsettled = False
        for lease in list(self.leases.values()):
            if lease.worker is None:
                unsettled = True
                if lease.delay is not None and self.now() - lease.since > PATIENCE:
                    lease.request.tell(lease.delay)
            elif lease.recalled:
                self.recall(lease)
        return unsettled

    def _end(self, lease: Lease) -> bool:
        if self.leases.pop(lease.number, None) is None:
            return False
        if lease.allocation.amounts:
            self.lifetimes.ended(lease.kind, lease.age(self.now()), self.now())
        self.resources.release(lease.allocation)
        self.on_change()
        return True
