"""The raylet's decisions, joined up: what it does on each message from the GCS, and what it reports back."""

import random
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from obsray.base import resources
from obsray.base.tables import Recent
from obsray.runtime.raylet.claims import GROUP_CLAIM_SECONDS, GroupClaim
from obsray.runtime.raylet.cluster_task_manager import ClusterTaskManager
from obsray.runtime.raylet.hosted_actors import HostedActors
from obsray.runtime.raylet.leases import Lease, Request, Workers
from obsray.runtime.raylet.local_resources import Claim, LocalResources
from obsray.runtime.raylet.local_task_manager import LocalTaskManager
from obsray.runtime.scheduling.outcomes import CLAIM
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler
from obsray.wire import messages
from obsray.wire.messages import cluster, sharing
from obsray.wire.messages.base import Answer, Demand, Failure, Holder, Message, NodeView
from obsray.wire.requests import Requests

_HOLDERS_SHOWN = 40
_RELEASES_KEPT = 20_000
_DEAD_KEPT = 1000


class Surroundings(Protocol):
    """All that `RayletCore` can do to the world. The raylet provides it, and so does the simulation."""

    def now(self) -> float: ...
    def send_to_gcs(self, message: Message) -> None: ...
    def report(self) -> None: ...
    def schedule_soon(self) -> None:
        """Have `RayletCore.schedule` called once the current message has been dealt with."""

    def node_died(self, view: NodeView) -> None:
        """Any node, this one included."""

    def drain_began(self, view: NodeView) -> None: ...


class RayletCore:
    """This node's resources, leases, queue and actors, and its view of the other nodes.

    Only the raylet's loop touches it.
    """

    def __init__(
        self, view: NodeView, gpu_ids: list[str], workers: Workers, world: Surroundings, rng: random.Random
    ) -> None:
        self.view = view
        self.nodes = ClusterResourceManager()
        self.nodes.update(view)
        self.gcs = Requests(world.send_to_gcs)
        """Requests to the GCS, which are sent again on each new connection until they are answered."""
        self.resources = LocalResources(view.total, gpu_ids)
        self.local = LocalTaskManager(self.resources, workers, world.now, self._changed)
        scheduler = self._scheduler = ClusterResourceScheduler(self.nodes, rng)
        self.queue = ClusterTaskManager(view.node_id, scheduler, self.local, self.refresh_view, self.gcs.ask)
        self.queue.claims.on_hopeless_group_claim = lambda group_id: self.gcs.ask(
            cluster.CannotKeepRoom(group_id)
        )
        self.actors = HostedActors(self.queue, self.local, self.gcs.ask)
        self._world = world
        self._stale = False
        self._released: Recent[str, float] = Recent(_RELEASES_KEPT)

    def hear(self, message: Message) -> bool:
        """False if the message is not about scheduling."""
        match message:
            case Answer():
                self.gcs.answered(message.number, messages.decode(message.body))
                return True
            case cluster.Welcome() | cluster.Views():
                if isinstance(message, cluster.Welcome):
                    self.view = replace(self.view, joined=True)
                for view in message.views:
                    self._see(view)
                for change in message.changes if isinstance(message, cluster.Views) else ():
                    if change.node_id != self.view.node_id:
                        self.nodes.apply(change)
            case sharing.Standings():
                self.queue.hear_standings(message)
            case sharing.Invite():
                self.queue.invited(message)
            case sharing.PermitNews():
                self.queue.permits.hear(message)
            case cluster.StartActor():
                self.actors.start(message)
            case cluster.StopActor():
                self.actors.stop(message)
            case cluster.PrepareBundles():
                self._prepare(message)
            case cluster.KeepRoom():
                self._keep_room(message)
            case cluster.CommitBundles():
                self.resources.commit(message.group_id, message.placement)
                self._answer_about_bundles(cluster.BundlesCommitted(message.group_id, message.placement))
            case cluster.ReleaseBundles():
                self._release(message)
            case _:
                return False
        self._world.schedule_soon()
        return True

    def submit(self, request: Request) -> None:
        self.queue.add(request)
        self._world.schedule_soon()

    def withdraw(self, request: Request) -> None:
        """A lease that was granted meanwhile is for its owner to return."""
        if request.lease is None:
            self.queue.withdraw(request)
            self._world.schedule_soon()
        elif request.lease.worker is None:
            self.local.give_back(request.lease)

    def schedule(self) -> bool:
        """True while anything waits, in which case this is to be called again before long."""
        self.nodes.expire_debits(self._world.now())
        starting = self.local.review()
        waiting = self.queue.schedule()
        self.refresh_view()
        return starting or waiting

    def terminate_all(self, failure: Failure, chosen: Callable[[Request], bool] = lambda _: True) -> None:
        for request in filter(chosen, self.queue.requests()):
            self.queue.withdraw(request)
            request.failed(failure)
        for lease in list(self.local.leases.values()):
            if chosen(lease.request):
                self.local.terminate(lease, failure)

    def note_ports(self, used_up: bool) -> None:
        if used_up != self.view.out_of_ports:
            self.view = replace(self.view, out_of_ports=used_up)
            self._changed()
            self.refresh_view()
            self._world.report()

    def no_port_for(self, lease: Lease, failure: Failure) -> None:
        """The work fails only if no other node can have it."""
        self.note_ports(used_up=True)
        if self._scheduler.has_node_with_ports(lease.request.demand):
            failure = replace(failure, reason="PREEMPTED")  # Its owner, or the GCS, then asks again.
        self.local.worker_unavailable(lease, failure)

    def holdings(self, jobs: list[str]) -> cluster.Holdings:
        """For the opening of a session with the GCS."""
        self.queue.turns.session_opened()
        bundles = {
            (each.group_id, each.placement) for each in self.resources.reservations if not each.released
        }
        actors = dict(sorted(self.actors.requests))
        return cluster.Holdings(actors, sorted(bundles), jobs, self.queue.permits.state())

    def refresh_view(self) -> None:
        if not self._stale:
            return
        self._stale = False
        node, reservations = self.resources.node, self.resources.reservations
        holders = [lease.holder() for lease in self.local.leases.values() if lease.allocation.amounts]
        holders += [
            Holder("placement_group", each.group_id, f"bundle {each.index}", each.share.amounts)
            for each in reservations
        ]
        lasting: dict[str, int] = {}
        for holder in holders:
            if holder.entity != "worker" and holder.group is None:
                resources.add(lasting, holder.resources)
        claims = [
            Holder(CLAIM, pool.claim.entity_id, pool.claim.label, pool.claim.amounts, group)
            for group, pool in [(None, node), *((each.group_id, each.pool) for each in reservations)]
            if pool.claim is not None
        ]
        holders = [holder for holder in holders if holder.resources and holder.entity_id]
        self.view = replace(
            self.view,
            available=dict(node.available),
            bundles=self.resources.bundles(),
            holders=claims[:_HOLDERS_SHOWN] + holders[:_HOLDERS_SHOWN],
            claimed=node.claimed,
            claimant=node.claim.entity_id if node.claim else "",
            lasting=lasting,
            version=self.view.version + 1,
        )
        self.nodes.update(self.view)

    def _changed(self) -> None:
        self._stale = True
        self.queue.turns.outdate()
        self._world.schedule_soon()

    def _see(self, view: NodeView) -> None:
        if view.node_id != self.view.node_id:
            if self.nodes.update(view) and view.state == "DEAD":
                if len(self.nodes.dead) > _DEAD_KEPT:
                    del self.nodes.dead[next(iter(self.nodes.dead))]
                self._world.node_died(view)
        elif view.state == "DEAD":
            self._world.node_died(view)
        elif view.state == "DRAINING" and view.drain_deadline != self.view.drain_deadline:
            self.view = replace(self.view, state="DRAINING", drain_deadline=view.drain_deadline)
            self._changed()
            for lease in list(self.local.leases.values()):
                if lease.worker is None:
                    self.local.terminate(lease, Failure("DRAINED", "its node is draining"))
                else:
                    self.local.recall(lease)
            self._world.drain_began(view)

    def _prepare(self, message: cluster.PrepareBundles) -> None:
        fresh = self.view.state == "ALIVE" and message.placement > self._released.get(message.group_id, 0)
        self.queue.turns.meet(message.terms.party)
        if self.queue.stand_ins.make_way(message.terms.party, Demand({}), message.group_id):
            self.queue.claims.suspend()
        granted = fresh and self.resources.prepare(
            message.group_id, message.placement, message.bundles, message.terms, self._world.now()
        )
        if granted:
            self._keep_room(cluster.KeepRoom(message.group_id, "", {}))
        else:
            self._note_released(message.group_id, message.placement)
        permits = self.queue.permits.state() if message.terms.limits else None
        self._answer_about_bundles(
            cluster.BundlesPrepared(message.group_id, message.placement, granted, permits)
        )

    def _keep_room(self, message: cluster.KeepRoom) -> None:
        claims, now = self.queue.claims, self._world.now()
        if message.amounts:
            claim = Claim(message.group_id, message.label, message.amounts, message.party)
            self.queue.turns.meet(message.party)
            claims.group_claim = GroupClaim(claim, now - message.waited, now + GROUP_CLAIM_SECONDS)
        elif claims.group_claim is not None and claims.group_claim.claim.entity_id == message.group_id:
            claims.drop_group_claim()

    def _answer_about_bundles(self, answer: Message) -> None:
        """The GCS sees the new view first, so that it never calls a group created whose bundles nobody can find."""
        self._changed()
        self.refresh_view()
        self._world.report()
        self.queue.turns.report(at_once=True)
        self.gcs.ask(answer)

    def _release(self, message: cluster.ReleaseBundles) -> None:
        self._note_released(message.group_id, float("inf") if message.removed else message.placement)
        released = self.resources.unreserve(message.group_id, None if message.removed else message.placement)
        pools, now = {each.pool for each in released}, self._world.now()
        for each in released:
            self.local.lifetimes.ended("bundle", now - each.since, now)
        failure = Failure("KILLED", "its placement group was removed")
        if not message.removed:
            failure = Failure("PREEMPTED", "its bundle is being placed again")
        for lease in list(self.local.leases.values()):
            if lease.allocation.pool in pools and not lease.leaving:
                self.local.terminate(lease, failure)
        self._changed()
        if released:  # The next group may be waiting in the GCS for just this.
            self.queue.turns.report(at_once=True)
            self._world.report()

    def _note_released(self, group_id: str, placement: float) -> None:
        self._released.put(group_id, max(placement, self._released.get(group_id, 0)))
