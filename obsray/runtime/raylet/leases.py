"""Requests for a worker, the leases that answer them, and what the scheduler needs of the worker pool."""

import zlib
from collections.abc import Hashable
from typing import Any, Protocol

from obsray.runtime.raylet.local_resources import Allocation
from obsray.telemetry.context import TraceParent
from obsray.wire.call_progress import CallProgress
from obsray.wire.messages.base import Demand, Failure, Holder, JobConfig, Message, NodeView, Wait


class Worker(Protocol):
    """What the scheduler needs of a worker process."""

    worker_id: str
    address: str
    pid: int
    progress: CallProgress

    def send(self, message: Message) -> None: ...


class Workers(Protocol):
    """Answers through `LocalTaskManager.worker_ready`, `.worker_unavailable` and `.worker_died`."""

    def acquire(self, lease: "Lease") -> None: ...
    def release(self, lease: "Lease") -> None:
        """The lease has ended, or no longer wants the worker that it was waiting for."""

    def kill(self, lease: "Lease", failure: Failure, grace: float = 0.0) -> None: ...


class Request:
    """An owner's request for a worker to run tasks on, or the GCS's for one to be an actor."""

    actor_id: str | None = None
    depth = 0
    backlog = 1
    stay = True
    """This node was chosen already, so it is used if it has room."""
    retriable = False
    trace: TraceParent | None = None
    stands_in = False
    """It only keeps a place for work that waits on another node."""
    permit = 0
    """The number of the permit that it has or asks for, if its job has limits."""

    def __init__(
        self, requester: Hashable, demand: Demand, label: str, job: JobConfig, env: dict[str, Any]
    ) -> None:
        self.requester = requester
        self.demand = demand
        self.label = label
        self.job = job
        self.party = job.terms.party
        self.env = env
        self.since = 0.0
        self.told: Wait | None = None
        self.lease: Lease | None = None

    @property
    def source(self) -> int:
        """Stands for its requester, on every node."""
        return zlib.crc32(repr(self.requester).encode())

    def tell(self, wait: Wait) -> None:
        if wait != self.told:
            self.told = wait
            self.waiting(wait)

    def waiting(self, wait: Wait) -> None:
        raise NotImplementedError

    def spilled(self, node: NodeView) -> None:
        raise NotImplementedError

    def failed(self, failure: Failure) -> None:
        raise NotImplementedError

    def granted(self, lease: "Lease", worker: Worker) -> None:
        raise NotImplementedError

    def lost(self, lease: "Lease", started: int, failure: Failure) -> None:
        raise NotImplementedError

    def invited(self, node: NodeView) -> None:
        """That node keeps room for it."""
        self.spilled(node)

    def contested(self) -> None:
        """It waits, and so does other jobs' work."""

    def wanted(self, lease: "Lease") -> None:
        """Others wait for what the lease holds."""

    def recalled(self, lease: "Lease", started: int) -> None:
        """No further call will begin under the lease."""


class Lease:
    """The resources, and then the worker, that one request has been given. Only the raylet's loop touches it."""

    def __init__(self, number: int, request: Request, allocation: Allocation, now: float) -> None:
        self.number = number
        self.request = request
        self.allocation = allocation
        self.since = now
        self.worker: Worker | None = None
        self.wanted_at: float | None = None
        """When its owner was told that others wait."""
        self.blocked = False
        self.leaving = False
        """Its actor is ending in good order."""
        self.claimed = False
        """It started ahead of deeper tasks, because it had waited longest."""
        self.recalled = False
        self.delay: Wait | None = None
        """Why it has no worker yet."""
        self.allocated_ns: int | None = None

    @property
    def kind(self) -> str:
        return "task" if self.request.actor_id is None else "actor"

    def age(self, now: float) -> float:
        """For how long, at least, its actor has lived or its present task has run."""
        if self.worker is None or self.kind == "actor" or self.worker.progress.started(self.number) <= 1:
            return now - self.since
        return 0.0 if self.wanted_at is None else now - self.wanted_at

    def holder(self) -> Holder:
        request, amounts = self.request, self.allocation.amounts
        group = request.demand.group
        if request.actor_id is not None:
            return Holder("actor", request.actor_id, request.label, amounts, group)
        if self.allocation.lent:
            amounts = {name: units for name, units in amounts.items() if name != "CPU"}
        return Holder("worker", self.worker.worker_id if self.worker else "", request.label, amounts, group)
