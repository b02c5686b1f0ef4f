"""Tasks that need the same of a node, and the leases that they run under."""

import collections
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from obsray.runtime.owner.effects import Channel
from obsray.runtime.owner.links import Link
from obsray.runtime.owner.task import FINISHED, QUEUED, Task
from obsray.wire.messages import leases
from obsray.wire.messages.base import Demand, Failure, Wait
from obsray.wire.messages.calls import Call, Reply

if TYPE_CHECKING:
    from obsray.runtime.owner.leasing import Leasing

_PIPELINE_SECONDS = 0.006
"""How much work, by its recent run times, may be with one worker at once."""
_CALL_SECONDS = 0.00002
_MAX_REQUESTS = 16
_CONTESTED_REQUESTS = 64


class Lease:
    """The right to run one queue's tasks on one worker, and the tasks that have been sent under it."""

    def __init__(self, queue: "TaskQueue", raylet: Channel, granted: leases.LeaseGranted, link: Link) -> None:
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

    def last_ticket(self) -> int:
        """Counting the tasks that finished early."""
        early = self.link.early_ticket
        return early if early > self.ticket and early >> 32 == self.number else self.ticket


class TaskQueue:
    """Asks for as many leases as its tasks can use, and keeps each of them supplied."""

    actor_id: str | None = None

    def __init__(self, leasing: "Leasing", queue_id: str, demand: Demand, env: dict[str, Any]) -> None:
        self.queue_id = queue_id
        self.wait: Wait | None = None
        self.demand = demand
        self.env = env
        self.pending: collections.deque[Task] = collections.deque()
        self.leases: dict[Lease, None] = {}
        self.requests: dict[int, Channel] = {}
        self.warned = False
        self.ticking = False
        self._leasing = leasing
        self._tasks, self._events, self._node_id = leasing.tasks, leasing.events, leasing.node_id
        self._now = leasing.wall_ns
        self._idle: list[Lease] = []
        self._window = 1
        self._reported_backlog = 0
        self._near: dict[str, TaskQueue] = {}
        self._single_use = demand.strategy == "SPREAD"

    def idle_link(self, task: Task) -> tuple[Link, int] | None:
        for lease in self._idle[-1:]:
            function = task.recipe.function
            is_used = lease.ticket & 0xFFFFFFFF  # The first task under a lease records when that began.
            if is_used and function is not None and function.function_id in lease.link.defined:
                return lease.link, lease.last_ticket() + 1
        return None

    def sent_early(self, task: Task) -> None:
        self._assign(self._idle.pop(), task)

    def push(self, task: Task) -> None:
        if task.inputs and (nearer := self._nearest_to(task)) is not self:
            task.queue = nearer
            nearer.push(task)
        elif self._idle:
            lease = self._idle.pop()
            lease.link.channel.send(self._assign(lease, task))
        else:
            if task.state is not QUEUED:
                self._tasks.move(task, QUEUED)
            if task.attempt:
                self.pending.appendleft(task)
            else:
                self.pending.append(task)
            if len(self.requests) < self._window or not self.ticking:
                self.request_more()

    release = push

    def hold(self, task: Task) -> None:
        """A task that waits for its arguments holds up no other."""

    def withdraw(self, task: Task) -> None:
        """It stays in `pending` until it comes up, since taking it from the middle would be slow."""
        self._drop_ended()
        self._leasing.tick_soon(self)

    def runs_one_at_a_time_in(self, address: str) -> bool:
        return False

    def request_more(self) -> None:
        self._drop_ended()
        demand = self.demand
        if (
            demand.strategy == "GROUP"
            and self.pending
            and self._leasing.groups.is_removed(demand.target, self)
        ):
            self.fail_pending(Failure("KILLED", "its placement group was removed"))
        while len(self.requests) < min(self._window, len(self.pending)):
            self._leasing.request(self, None)
        self._leasing.tick_soon(self)

    def lease_request(self, number: int, sent_here: bool) -> leases.RequestLease:
        first = self.pending[0]
        self._reported_backlog = len(self.pending)
        return leases.RequestLease(
            number, self.demand, first.recipe.label, self.env, first.depth, len(self.pending), sent_here,
            first.retries_left != 0, first.trace,
        )  # fmt: skip

    def granted(self, lease: Lease) -> None:
        self.leases[lease] = None
        self._window = max(self._window, min(self._window * 2, _MAX_REQUESTS))
        if self.wait is not None and self.wait.reason not in ("RESOURCES_BUSY", "JOB_LIMIT"):
            self._events.queue_waits(self, None, None, 0)
        self._refill(lease)
        self.request_more()

    def contested(self) -> None:
        self._window = _CONTESTED_REQUESTS
        self.request_more()

    def waits(self, wait: Wait) -> None:
        self._drop_ended()
        if not self.pending or not (first := self.pending[0]).recipe.recorded:
            return
        fresh = self.wait is None or self.wait.reason != wait.reason
        self._events.queue_waits(self, wait, first, len(self.pending))
        if fresh:
            self._events.waiting(first, replace(wait, attributes={**wait.attributes, "queue": self.queue_id}))
        if wait.reason == "INFEASIBLE" and not self.warned:
            self.warned = True
            self._leasing.warn_infeasible(first, wait)

    def fail_pending(self, failure: Failure, most: float = float("inf")) -> None:
        self._drop_ended()
        while self.pending and most > 0:
            self._tasks.fail(self.pending.popleft(), failure)
            most -= 1

    def answered(self, lease: Lease, task: Task, reply: Reply | None) -> None:
        del lease.tasks[task.ticket]
        lease.progressed = True
        if reply is None or reply.retiring:
            lease.closing = True
        if reply is None:
            self._take_back([task])
        elif (function := task.recipe.function) is not None:
            took, before = (reply.ended - reply.started) * 1e-9 + _CALL_SECONDS, function.seconds
            function.seconds = took if before is None or took > before else before * 0.5 + took * 0.5
            lease.seconds -= lease.seconds / (len(lease.tasks) + 1)
        # The lease is offered first, so that a task which this result makes ready finds it idle.
        if not (lease.tasks or self.pending or lease.closing or lease.wanted):
            self._idle.append(lease)
        elif not lease.tasks or (self.pending and lease.seconds < _PIPELINE_SECONDS / 2):
            self._refill(lease)
        if reply is not None:
            self._tasks.finish(task, reply, lease.link)

    def recalled(self, lease: Lease, started: int) -> None:
        self._retire(lease)
        self._take_back(self._remove_after(lease, started))
        self._refill(lease)

    def lost(self, lease: Lease, started: int, failure: Failure) -> None:
        """Only a call that had begun spends a retry."""
        if lease not in self.leases:
            return
        self._retire(lease)
        lease.link.channel.read_pending()
        # Whatever else the worker says would be taken for the word of a later attempt.
        lease.link.channel.close(failure.message)
        unbegun, begun = self._remove_after(lease, started), self._remove_after(lease, 0)
        self._end(lease)
        self._take_back(unbegun)
        for task in begun:
            self._tasks.worker_lost(task, failure)

    def unreachable(self, lease: Lease, failure: Failure) -> None:
        """No call reached its worker, and none would if it were sent again."""
        self._retire(lease)
        for task in self._remove_after(lease, 0):
            self._tasks.fail(task, failure)
        if len(self.leases) == 1:
            self.fail_pending(failure)
        self._end(lease)

    def close(self, lease: Lease) -> None:
        self._retire(lease)
        self._refill(lease)

    def want(self, lease: Lease) -> None:
        lease.wanted = True
        if not lease.tasks:
            self._end(lease)

    def tick(self) -> bool:
        """Return idle leases, recall those with calls stuck behind a slow one, and bring the requests up to date.

        False if there is no lease to watch: a queue that only waits costs nothing until something changes.
        """
        for lease in list(self.leases):
            if (ticket := lease.last_ticket()) != lease.ticket:
                lease.ticket, lease.progressed = ticket, True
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
            self._events.queue_waits(self, None, None, 0)
        elif abs(len(self.pending) - self._reported_backlog) > self._reported_backlog // 10:
            self._reported_backlog = len(self.pending)
            for number, raylet in self.requests.items():
                raylet.post(leases.SetBacklog(number, len(self.pending)))
        return bool(self.leases)

    def return_idle(self) -> None:
        for lease in list(self._idle):
            self._end(lease)

    def _take_back(self, tasks: list[Task]) -> None:
        """Put tasks that were sent but never began at the front of the queue."""
        for task in reversed(tasks):
            if self._tasks.take_back(task):
                self.pending.appendleft(task)
        while self._idle and self.pending:
            self._refill(self._idle[-1])
        self.request_more()

    def _retire(self, lease: Lease) -> None:
        lease.closing = True
        if lease in self._idle:
            self._idle.remove(lease)

    def _refill(self, lease: Lease) -> None:
        if lease in self._idle:
            self._idle.remove(lease)
        pending, channel = self.pending, lease.link.channel
        share = len(pending) // (len(self.leases) or 1) + 1
        while pending and not lease.closing and share:
            task = pending[0]
            if task.state < FINISHED:
                if lease.tasks and not self._may_follow(lease, task):
                    break
                task.sent = self._now()
                share -= 1
                channel.post(self._assign(lease, task))
            pending.popleft()
        channel.flush()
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

    def _assign(self, lease: Lease, task: Task) -> Call:
        link, function = lease.link, task.recipe.function
        assert function is not None
        if function.function_id not in link.defined:
            link.define(function)
        task.ticket = lease.ticket = (
            lease.last_ticket() if link.early_ticket > lease.ticket else lease.ticket
        ) + 1
        lease.seconds = (lease.seconds if lease.tasks else 0.0) + (function.seconds or _PIPELINE_SECONDS)
        lease.tasks[task.ticket] = task
        lease.progressed = True
        if lease.allocated:
            task.leased, lease.allocated = max(lease.allocated, task.ready, task.submitted), None
        if self._single_use:
            lease.closing = True
        return self._tasks.depart(task, link)

    def _remove_after(self, lease: Lease, started: int) -> list[Task]:
        tickets = [ticket for ticket in lease.tasks if ticket & 0xFFFFFFFF > started]
        tasks = [lease.tasks.pop(ticket) for ticket in tickets]
        for task in tasks:
            del lease.link.calls[task.task_id]
        return tasks

    def _end(self, lease: Lease) -> None:
        if lease in self.leases:
            del self.leases[lease]
            self._retire(lease)
            self._leasing.give_back(lease)
            self.request_more()

    def _drop_ended(self) -> None:
        while self.pending and self.pending[0].state >= FINISHED:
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
            demand = replace(self.demand, near=node_id)
            self._near[node_id] = TaskQueue(self._leasing, self.queue_id, demand, self.env)
        return self._near[node_id]
