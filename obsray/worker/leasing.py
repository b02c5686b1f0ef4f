"""An owner's dealings with raylets, on behalf of all its task queues."""

import itertools
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from obsray.runtime_env import spec
from obsray.transport.connection import Connection
from obsray.transport.endpoint import CALLS, node_of
from obsray.transport.messages import leases
from obsray.transport.messages.base import Demand, Failure, Message, Wait
from obsray.transport.messages.calls import Reply
from obsray.worker import failures
from obsray.worker.links import Link
from obsray.worker.task import Task
from obsray.worker.task_queue import Lease, TaskQueue

if TYPE_CHECKING:
    from obsray.worker.session import Session

_TICK_SECONDS = 0.04
_ASK_AGAIN_SECONDS = 0.2
_VERDICT_SECONDS = 15.0
"""How long a broken connection may go unexplained by a raylet or the GCS."""
_ALL_BEGUN = 1 << 32


class Leasing:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self._queues: weakref.WeakValueDictionary[object, TaskQueue] = weakref.WeakValueDictionary()
        self._active: set[TaskQueue] = set()
        self._numbers = itertools.count(1)
        self._requests: dict[int, TaskQueue] = {}
        self._leases: dict[tuple[str, int], Lease] = {}
        self._raylets: dict[str, Connection] = {}
        self._links: dict[str, Link] = {}
        self._warned: set[str] = set()

    @property
    def has_waiting_tasks(self) -> bool:
        return bool(self._requests)

    def queue_for(self, demand: Demand, env: dict[str, Any]) -> TaskQueue:
        key = (msgspec.msgpack.encode(demand), spec.digest(env))
        with self.session.lock:
            if (queue := self._queues.get(key)) is None:
                queue = self._queues[key] = TaskQueue(self, demand, env)
            return queue

    def request(self, queue: TaskQueue, raylet_address: str | None) -> None:
        raylet = self.session.raylet if raylet_address is None else self._raylet_at(raylet_address)
        number = next(self._numbers)
        self._requests[number], queue.requests[number] = queue, raylet
        if not self._active:
            self.session.loop.later(_TICK_SECONDS, self._tick)
        self._active.add(queue)
        raylet.send(queue.lease_request(number, raylet_address is not None))

    def withdraw(self, queue: TaskQueue, number: int) -> None:
        del self._requests[number]
        queue.requests.pop(number).send(leases.WithdrawRequest(number))

    def give_back(self, lease: Lease) -> None:
        del self._leases[lease.link.node_id, lease.number]
        lease.raylet.send(leases.ReturnLease(lease.number))

    def return_idle(self) -> None:
        for queue in list(self._active):
            queue.return_idle()

    def kill_running(self, task: Task, failure: Failure) -> None:
        if task.link is not None and (lease := self._leases.get((task.link.node_id, task.ticket >> 32))):
            lease.raylet.send(leases.KillLease(lease.number, failure, task.ticket & 0xFFFFFFFF))

    def group_removed(self) -> None:
        for queue in list(self._active):
            queue.request_more()

    def warn_infeasible(self, task: Task, wait: Wait) -> None:
        if task.queue.queue_id not in self._warned:
            self._warned.add(task.queue.queue_id)
            advice = f"It runs when a node that fits joins. {failures.see_why(task.task_id)}"
            self.session.warn_driver(f"task {task.recipe.label} {wait.message}. {advice}")

    def node_died(self, node_id: str, failure: Failure) -> None:
        for lease in [lease for lease in self._leases.values() if lease.link.node_id == node_id]:
            lease.queue.lost(lease, _ALL_BEGUN, failure)

    def hear(self, raylet: Connection, message: Message) -> None:
        if isinstance(message, leases.LeaseWaiting):
            if (queue := self._requests.get(message.request)) is not None:
                queue.waits(message.wait)
        elif isinstance(message, leases.LeaseGranted | leases.LeaseSpilled | leases.LeaseFailed):
            self._answered(raylet, message)
        elif isinstance(message, leases.LeaseWanted | leases.LeaseRecalled | leases.WorkerLost):
            if (lease := self._leases.get((node_of(raylet.peer), message.lease))) is None:
                return
            if isinstance(message, leases.LeaseWanted):
                lease.queue.want(lease)
            elif isinstance(message, leases.LeaseRecalled):
                lease.queue.recalled(lease, message.started)
            else:
                lease.queue.lost(lease, message.started, message.failure)

    def _answered(
        self, raylet: Connection, message: leases.LeaseGranted | leases.LeaseSpilled | leases.LeaseFailed
    ) -> None:
        if (queue := self._requests.pop(message.request, None)) is None:
            if isinstance(message, leases.LeaseGranted):
                raylet.send(leases.ReturnLease(message.lease))
            return
        del queue.requests[message.request]
        if isinstance(message, leases.LeaseGranted):
            lease = Lease(queue, raylet, message, self._link_to(message.worker))
            self._leases[lease.link.node_id, lease.number] = lease
            queue.granted(lease)
        elif isinstance(message, leases.LeaseSpilled):
            if queue.pending:
                self.request(queue, message.raylet)
        elif message.failure.reason in ("DRAINED", "PREEMPTED", "SHUTDOWN", "NODE_DIED"):
            self.session.loop.later(_ASK_AGAIN_SECONDS, queue.request_more)
        elif message.failure.reason == "KILLED" or queue.demand.if_busy == "fail":
            if queue.pending:
                self.session.tasks.fail(queue.pending.popleft(), message.failure)
            queue.request_more()
        else:
            queue.fail_pending(message.failure)

    def _call_answered(self, task: Task, reply: Reply | None) -> None:
        assert task.link is not None
        lease = self._leases[task.link.node_id, task.ticket >> 32]
        lease.queue.answered(lease, task, reply)

    def _link_to(self, address: str) -> Link:
        link = self._links.get(address)
        if link is None or link.connection.closed:
            link = self._links[address] = Link(self.session, address, CALLS, self._call_answered)
            link.connection.on_close = partial(self._link_closed, link)
        return link

    def _link_closed(self, link: Link) -> None:
        """Its raylet normally says why at once. If not, the worker may still run, and must be stopped first."""
        if self._links.get(link.address) is link:
            del self._links[link.address]
        failure = Failure(
            "WORKER_DIED", f"the connection to its worker was lost ({link.connection.error or 'closed'})"
        )
        for lease in [lease for lease in self._leases.values() if lease.link is link]:
            lease.queue.close(lease)
            if lease.tasks:
                self.session.loop.later(
                    _VERDICT_SECONDS / 3, partial(lease.raylet.send, leases.KillLease(lease.number, failure))
                )
                self.session.loop.later(
                    _VERDICT_SECONDS, partial(lease.queue.lost, lease, _ALL_BEGUN, failure)
                )

    def _raylet_at(self, address: str) -> Connection:
        if address == self.session.node.raylet_address:
            return self.session.raylet
        raylet = self._raylets.get(address)
        if raylet is None or raylet.closed:
            raylet = self._raylets[address] = self.session.endpoint.connect(address)
            raylet.on_message, raylet.on_close = (
                partial(self.hear, raylet),
                partial(self._raylet_closed, raylet),
            )
            raylet.send(self.session.hello)
        return raylet

    def _raylet_closed(self, raylet: Connection) -> None:
        failure = Failure("NODE_DIED", "the connection to its node was lost")
        for number, queue in list(self._requests.items()):
            if queue.requests[number] is raylet:
                self._answered(raylet, leases.LeaseFailed(number, failure))
        for lease in [lease for lease in self._leases.values() if lease.raylet is raylet]:
            lease.queue.close(lease)
            self.session.loop.later(_VERDICT_SECONDS, partial(lease.queue.lost, lease, _ALL_BEGUN, failure))

    def _tick(self) -> None:
        for queue in list(self._active):
            if not queue.tick():
                self._active.discard(queue)
        if self._active:
            self.session.loop.later(_TICK_SECONDS, self._tick)
