"""An owner's dealings with raylets, on behalf of all its task queues."""

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from obsray.runtime.owner import failures
from obsray.runtime.owner.effects import Channel
from obsray.runtime.owner.groups import Groups
from obsray.runtime.owner.links import Link
from obsray.runtime.owner.refs import Finalizer, Ref, WeakTable
from obsray.runtime.owner.task import Function, Task
from obsray.runtime.owner.task_queue import Lease, TaskQueue
from obsray.wire.endpoint import CALLS, CONTROL, node_of
from obsray.wire.messages import leases
from obsray.wire.messages.base import Demand, Failure, Message, Wait
from obsray.wire.messages.calls import Reply
from obsray.wire.messages.cluster import ToDriver

if TYPE_CHECKING:
    from obsray.runtime.owner.state import OwnerState

_TICK_SECONDS = 0.04
_ASK_AGAIN_SECONDS = 0.2
_VERDICT_SECONDS = 15.0
"""How long a broken connection may go unexplained by a raylet or the GCS."""
_ALL_BEGUN = 1 << 32
_LIGHT_FUNCTION = 16 << 10
"""Workers keep a smaller function after it is dropped here, since programs often wrap the same one again."""


class Leasing:
    """This owner's requests for leases, the leases that it holds, and its links to their workers.

    Any thread may call `queue_for` and `new_function`, and read `has_waiting_tasks`.
    """

    def __init__(self, owner: "OwnerState", hello: leases.Hello) -> None:
        self.tasks, self.events, self.groups = owner.tasks, owner.events, Groups(owner.peers)
        self.node_id, self.wall_ns = owner.peers.node_id, owner.effects.wall_ns
        self._effects, self._peers, self._hello = owner.effects, owner.peers, hello
        self._queues: WeakTable[TaskQueue] = WeakTable()
        self._ticking: list[TaskQueue] = []
        self._tick_due = False
        self._numbers = itertools.count(1)
        self._requests: dict[int, TaskQueue] = {}
        self._leases: dict[tuple[str, int], Lease] = {}
        self._raylets: dict[str, Channel] = {}
        self._links: dict[str, Link] = {}

    @property
    def has_waiting_tasks(self) -> bool:
        return bool(self._requests)

    def queue_for(self, demand: Demand, env: dict[str, Any], env_digest: str) -> TaskQueue:
        key = (msgspec.msgpack.encode(demand), env_digest)
        queue = self._queues.get(key)
        return queue or self._queues.add(key, TaskQueue(self, self._effects.random_id(), demand, env))

    def new_function(self, function_id: str, code: bytes, refs: list[Ref]) -> Function:
        function = Function(function_id, code, refs)
        if refs or len(code) > _LIGHT_FUNCTION:
            function.finalizer = Finalizer(self._effects, self._forget_function, function_id)
        return function

    def request(self, queue: TaskQueue, raylet_address: str | None) -> None:
        raylet = self._raylet_at(raylet_address or self._peers.raylet.peer)
        number = next(self._numbers)
        self._requests[number], queue.requests[number] = queue, raylet
        raylet.send(queue.lease_request(number, raylet_address is not None))

    def withdraw(self, queue: TaskQueue, number: int) -> None:
        del self._requests[number]
        queue.requests.pop(number).send(leases.WithdrawRequest(number))

    def give_back(self, lease: Lease) -> None:
        del self._leases[lease.link.node_id, lease.number]
        lease.raylet.send(leases.ReturnLease(lease.number))

    def return_idle(self) -> None:
        for queue in list(self._ticking):
            queue.return_idle()

    def tick_soon(self, queue: TaskQueue) -> None:
        if not queue.ticking:
            queue.ticking = True
            self._ticking.append(queue)
        if not self._tick_due:
            self._tick_due = True
            self._effects.later(_TICK_SECONDS, self._tick)

    def kill_running(self, task: Task, failure: Failure) -> None:
        if task.link is not None and (lease := self._leases.get((task.link.node_id, task.ticket >> 32))):
            lease.raylet.send(leases.KillLease(lease.number, failure, task.ticket & 0xFFFFFFFF))

    def warn_infeasible(self, task: Task, wait: Wait) -> None:
        advice = f"It runs when a node that fits joins. {failures.see_why(task.task_id)}"
        text = f"task {task.recipe.label} {wait.message}. {advice}"
        self._peers.ask_gcs(ToDriver(self._hello.job.job_id, leases.warning(text)))

    def node_died(self, node_id: str, failure: Failure) -> None:
        lost = [lease for lease in self._leases.values() if lease.link.node_id == node_id]
        # None of them is to get the tasks of another.
        for lease in lost:
            lease.queue.close(lease)
        for lease in lost:
            lease.queue.lost(lease, _ALL_BEGUN, failure)

    def hear(self, raylet: Channel, message: Message) -> None:
        if isinstance(message, leases.LeaseWaiting):
            if (queue := self._requests.get(message.request)) is not None:
                queue.waits(message.wait)
        elif isinstance(message, leases.RequestMore):
            if (queue := self._requests.get(message.request)) is not None:
                queue.contested()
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
        self, raylet: Channel, message: leases.LeaseGranted | leases.LeaseSpilled | leases.LeaseFailed
    ) -> None:
        if (queue := self._requests.pop(message.request, None)) is None:
            if isinstance(message, leases.LeaseGranted):
                raylet.send(leases.ReturnLease(message.lease))
            return
        del queue.requests[message.request]
        if isinstance(message, leases.LeaseGranted) and node_of(message.worker) in self._peers.dead_nodes:
            queue.request_more()
        elif isinstance(message, leases.LeaseGranted):
            lease = Lease(queue, raylet, message, self._link_to(message.worker))
            self._leases[lease.link.node_id, lease.number] = lease
            queue.granted(lease)
        elif isinstance(message, leases.LeaseSpilled):
            if queue.pending:
                self.request(queue, message.raylet)
        elif message.failure.reason in ("DRAINED", "PREEMPTED", "SHUTDOWN", "NODE_DIED"):
            self._effects.later(_ASK_AGAIN_SECONDS, queue.request_more)
        elif message.failure.reason == "KILLED" or queue.demand.if_busy == "fail":
            queue.fail_pending(message.failure, most=1)
            queue.request_more()
        else:
            queue.fail_pending(message.failure)

    def _call_answered(self, task: Task, reply: Reply | None) -> None:
        assert task.link is not None
        lease = self._leases[task.link.node_id, task.ticket >> 32]
        lease.queue.answered(lease, task, reply)

    def _forget_function(self, function_id: str) -> None:
        for link in self._links.values():
            link.forget(function_id)

    def _link_to(self, address: str) -> Link:
        link = self._links.get(address)
        if link is None or link.channel.closed:
            channel = self._peers.connect(address, CALLS)
            link = self._links[address] = Link(channel, self._call_answered, self.tasks.yielded)
            channel.on_close = partial(self._link_closed, link)
        return link

    def _link_closed(self, link: Link) -> None:
        """Its raylet normally says why at once. If not, the worker may still run, and must be stopped first."""
        if self._links.get(link.address) is link:
            del self._links[link.address]
        error = link.channel.error or "closed"
        for lease in [lease for lease in self._leases.values() if lease.link is link]:
            if link.channel.refused:
                lease.queue.unreachable(
                    lease, Failure("OUT_OF_DESCRIPTORS", f"no worker can be reached: {error}")
                )
                continue
            lease.queue.close(lease)
            if lease.tasks:
                failure = Failure("WORKER_DIED", f"the connection to its worker was lost ({error})")
                kill = leases.KillLease(lease.number, failure)
                self._effects.later(_VERDICT_SECONDS / 3, partial(lease.raylet.send, kill))
                self._effects.later(_VERDICT_SECONDS, partial(lease.queue.lost, lease, _ALL_BEGUN, failure))

    def _raylet_at(self, address: str) -> Channel:
        if address == self._peers.raylet.peer:
            return self._peers.raylet
        raylet = self._raylets.get(address)
        if raylet is None or raylet.closed:
            raylet = self._raylets[address] = self._peers.connect(address, CONTROL, self._hello)
            raylet.on_message = partial(self.hear, raylet)
            raylet.on_close = partial(self._raylet_closed, raylet)
        return raylet

    def _raylet_closed(self, raylet: Channel) -> None:
        if self._raylets.get(raylet.peer) is raylet:
            del self._raylets[raylet.peer]
        failure = Failure("NODE_DIED", "the connection to its node was lost")
        if raylet.refused:
            failure = Failure(
                "OUT_OF_DESCRIPTORS", f"the node that has room cannot be reached: {raylet.error}"
            )
        for number, queue in list(self._requests.items()):
            if queue.requests.get(number) is raylet:
                self._answered(raylet, leases.LeaseFailed(number, failure))
        for lease in [lease for lease in self._leases.values() if lease.raylet is raylet]:
            lease.queue.close(lease)
            self._effects.later(_VERDICT_SECONDS, partial(lease.queue.lost, lease, _ALL_BEGUN, failure))

    def _tick(self) -> None:
        self._tick_due = False
        queues, self._ticking = self._ticking, []
        for queue in queues:
            has_leases = queue.tick()
            queue.ticking = False
            if has_leases:
                self.tick_soon(queue)
