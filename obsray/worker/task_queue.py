"""Tasks that need the same of a node, and the leases that they run under."""

import collections
import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from obsray.common import ids
from obsray.transport.connection import Connection
from obsray.transport.messages import leases
from obsray.transport.messages.base import Demand, Failure, Wait
from obsray.transport.messages.calls import Reply
from obsray.worker.links import Link
from obsray.worker.task import Task

if TYPE_CHECKING:
    from obsray.worker.leasing import Leasing

_PIPELINE_SECONDS = 0.006
"""How much work, by its recent run times, may be with one worker at once."""
_CALL_SECONDS = 0.00002
_MAX_REQUESTS = 16


class Lease:
    def __init__(
        self, queue: "TaskQueue", raylet: Connection, granted: leases.LeaseGranted, link: Link
    ) -> None:
        self.queue = queue
        self.raylet = raylet
        self.number = granted.lease
        self.link = link
        self.allocated = granted.allocated
        self.tasks: dict[int, Task] = {}
        """Sent and not answered, by ticket."""
        self.ticket = self.number << 32
        self.seconds = 0.0
        """The estimated run time of `tasks`."""
        self.closing = False
        """It gets no more tasks."""
        self.wanted = False
        self.progressed = True


class TaskQueue:
    actor_id: str | None = None

    def __init__(
        self, leasing: "Leasing", demand: Demand, env: dict[str, Any], queue_id: str | None = None
    ) -> None:
        self.queue_id = queue_id or ids.random_id()
        self.wait: Wait | None = None
        self.demand = demand
        self.env = env
        self.pending: collections.deque[Task] = collections.deque()
        self.leases: set[Lease] = set()
        self.requests: dict[int, Connection] = {}
        self._leasing = leasing
        self._tasks = leasing.session.tasks
        self._node_id = leasing.session.node.node_id
        self._idle: list[Lease] = []
        self._window = 1
        self._reported_backlog = 0
        self._near: dict[str, TaskQueue] = {}
        self._single_use = demand.strategy == "SPREAD"

    def admit(self, task: Task) -> None:
        pass

    def push(self, task: Task) -> None:
        if task.inputs and (nearer := self._nearest_to(task)) is not self:
            task.queue = nearer
            nearer.push(task)
        elif self._idle:
            self._send(self._idle.pop(), task, now=True)
        else:
            if task.attempt:
                self.pending.appendleft(task)
            else:
                self.pending.append(task)
            if len(self.requests) < self._window:
                self.request_more()

    def withdraw(self, task: Task) -> None:
        """It stays in `pending` until it comes up, since taking it from the middle would be slow."""
        self._drop_ended()

    def request_more(self) -> None:
        self._drop_ended()
        if (
            self.demand.strategy == "GROUP"
            and self.pending
            and self._leasing.session.groups.is_removed(self.demand.target)
        ):
            self.fail_pending(Failure("KILLED", "its placement group was removed"))
        while len(self.requests) < min(self._window, len(self.pending)):
            self._leasing.request(self, None)

    def lease_request(self, number: int, sent_here: bool) -> leases.RequestLease:
        first = self.pending[0]
        self._reported_backlog = len(self.pending)
        return leases.RequestLease(
            number, self.demand, first.recipe.label, self.env, first.depth, len(self.pending), sent_here,
            first.retries_left != 0, first.trace,
        )  # fmt: skip

    def granted(self, lease: Lease) -> None:
        self.leases.add(lease)
        self._window = min(self._window * 2, _MAX_REQUESTS)
        if self.wait is not None and self.wait.reason != "RESOURCES_BUSY":
            self._tasks.events.queue_waits(self, None, None, 0)
        self._refill(lease)
        self.request_more()

    def waits(self, wait: Wait) -> None:
        self._drop_ended()
        if not self.pending or not (first := self.pending[0]).recipe.recorded:
            return
        fresh = self.wait is None or self.wait.reason != wait.reason
        self._tasks.events.queue_waits(self, wait, first, len(self.pending))
        if fresh:
            self._tasks.events.waiting(
                first, replace(wait, attributes={**wait.attributes, "queue": self.queue_id})
            )
        if fresh and wait.reason == "INFEASIBLE":
            self._leasing.warn_infeasible(first, wait)

    def fail_pending(self, failure: Failure) -> None:
        while self.pending:
            self._tasks.fail(self.pending.popleft(), failure)

    def answered(self, lease: Lease, task: Task, reply: Reply | None) -> None:
        del lease.tasks[task.ticket]
        lease.progressed = True
        if reply is None or reply.retiring:
            lease.closing = True
        if reply is None:
            self.take_back([task])
        elif (function := task.recipe.function) is not None:
            took, before = (reply.ended - reply.started) * 1e-9 + _CALL_SECONDS, function.seconds
            function.seconds = took if before is None or took > before else before * 0.5 + took * 0.5
            lease.seconds -= lease.seconds / (len(lease.tasks) + 1)
        # The lease is offered first, so that a task which this result makes ready finds it idle.
        if not lease.tasks or (self.pending and lease.seconds < _PIPELINE_SECONDS / 2):
            self._refill(lease)
        if reply is not None:
            self._tasks.finish(task, reply, lease.link)

    def recalled(self, lease: Lease, started: int) -> None:
        lease.closing = True
        self.take_back(self._remove_after(lease, started))
        self._refill(lease)

    def lost(self, lease: Lease, started: int, failure: Failure) -> None:
        """Only a call that had begun spends a retry."""
        lease.closing = True
        lease.link.connection.read_pending()
        unbegun, begun = self._remove_after(lease, started), self._remove_after(lease, 0)
        self._end(lease)
        self.take_back(unbegun)
        for task in begun:
            self._tasks.worker_lost(task, failure)

    def close(self, lease: Lease) -> None:
        lease.closing = True
        self._refill(lease)

    def want(self, lease: Lease) -> None:
        lease.wanted = True
        if not lease.tasks:
            self._end(lease)

    def take_back(self, tasks: list[Task]) -> None:
        """These never began, and are the oldest that wait."""
        for task in reversed(tasks):
            task.link = None
            if task.cancelled:
                self._tasks.end_cancelled(task)
            else:
                self.pending.appendleft(task)
        while self._idle and self.pending:
            self._refill(self._idle[-1])
        self.request_more()

    def tick(self) -> bool:
        """Return idle leases, and recall those with calls stuck behind a slow one. False if all is quiet."""
        for lease in list(self.leases):
            if not lease.progressed and not lease.tasks:
                self._end(lease)
            elif not lease.progressed and len(lease.tasks) > 1 and not lease.closing:
                lease.closing = True
                lease.raylet.send(leases.RecallLease(lease.number))
            lease.progressed = False
        self._drop_ended()
        while len(self.requests) > len(self.pending):
            self._leasing.withdraw(self, next(reversed(self.requests)))
        if not self.pending:
            self._window = 1
            self._tasks.events.queue_waits(self, None, None, 0)
        elif abs(len(self.pending) - self._reported_backlog) > self._reported_backlog // 10:
            self._reported_backlog = len(self.pending)
            for number, raylet in self.requests.items():
                raylet.post(leases.SetBacklog(number, len(self.pending)))
        return bool(self.leases or self.pending)

    def return_idle(self) -> None:
        for lease in list(self._idle):
            self._end(lease)

    def _refill(self, lease: Lease) -> None:
        if lease in self._idle:
            self._idle.remove(lease)
        pending = self.pending
        share = len(pending) // (len(self.leases) or 1) + 1
        while pending and not lease.closing and share:
            task = pending[0]
            if not task.done:
                if lease.tasks and not self._may_follow(lease, task):
                    break
                task.sent = time.time_ns()
                share -= 1
                self._send(lease, task, now=False)
            pending.popleft()
        lease.link.connection.flush()
        if lease.tasks or lease not in self.leases:
            return
        if lease.closing or lease.wanted:
            self._end(lease)
        else:
            self._idle.append(lease)

    def _may_follow(self, lease: Lease, task: Task) -> bool:
        """If another node dies, nobody can say which calls began, so one that may not be retried goes alone."""
        function = task.recipe.function
        return (
            function is not None
            and function.seconds is not None
            and lease.seconds + function.seconds <= _PIPELINE_SECONDS
            and (task.retries_left != 0 or lease.link.node_id == self._node_id)
        )

    def _send(self, lease: Lease, task: Task, now: bool) -> None:
        link, function = lease.link, task.recipe.function
        assert function is not None
        link.define(function)
        task.link, task.ticket = link, lease.ticket + 1
        call = task.call(task.ticket)
        lease.ticket += 1
        lease.seconds = (lease.seconds if lease.tasks else 0.0) + (function.seconds or _PIPELINE_SECONDS)
        lease.tasks[task.ticket] = link.calls[task.task_id] = task
        lease.progressed = True
        if lease.allocated:
            task.leased, lease.allocated = max(lease.allocated, task.ready, task.submitted), None
        if self._single_use:
            lease.closing = True
        if now:
            link.connection.send(call)
        else:
            link.connection.post(call)

    def _remove_after(self, lease: Lease, started: int) -> list[Task]:
        tickets = [ticket for ticket in lease.tasks if ticket & 0xFFFFFFFF > started]
        tasks = [lease.tasks.pop(ticket) for ticket in tickets]
        for task in tasks:
            del lease.link.calls[task.task_id]
        return tasks

    def _end(self, lease: Lease) -> None:
        if lease in self.leases:
            self.leases.remove(lease)
            if lease in self._idle:
                self._idle.remove(lease)
            self._leasing.give_back(lease)
            self.request_more()

    def _drop_ended(self) -> None:
        while self.pending and self.pending[0].done:
            self.pending.popleft()

    def _nearest_to(self, task: Task) -> "TaskQueue":
        """Tasks whose large arguments are on another node wait apart, under the same id, for a lease there."""
        sizes: dict[str, int] = {}
        for _, ref in task.inputs or ():
            if (value := ref._value) is not None and value.node is not None:
                sizes[value.node] = sizes.get(value.node, 0) + value.size
        if not sizes or self.demand.strategy != "DEFAULT" or self.demand.near is not None:
            return self
        node_id = max(sizes, key=sizes.__getitem__)
        if node_id == self._node_id:
            return self
        if node_id not in self._near:
            self._near[node_id] = TaskQueue(
                self._leasing, replace(self.demand, near=node_id), self.env, self.queue_id
            )
        return self._near[node_id]
