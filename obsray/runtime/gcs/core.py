"""The GCS's decisions: messages in, effects out."""

import itertools
import random

import msgspec

from obsray.base import versions
from obsray.base.layout import HeadInfo
from obsray.runtime.gcs import living
from obsray.runtime.gcs.actors import ActorManager
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.groups import GroupManager
from obsray.runtime.gcs.jobs import JobTable
from obsray.runtime.gcs.limits import Headroom, LimitTable
from obsray.runtime.gcs.nodes import NodeTable
from obsray.runtime.gcs.sharing import SharingTable
from obsray.runtime.gcs.watches import Watches
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler
from obsray.wire.messages import cluster, control, sharing
from obsray.wire.messages.base import Done, Failure, Message, Refused
from obsray.wire.requests import Requests, Respond

_STACK_SECONDS = 5.0
_CANCEL_SECONDS = 30.0


class Gcs:
    """Joins the tables of nodes, jobs, actors and groups, and hands each request to one.

    Only the GCS's loop touches it.
    """

    def __init__(
        self, effects: Effects, head: HeadInfo, rng: random.Random, node_timeout: float, drain_seconds: float
    ) -> None:
        self._effects = effects
        self._head = head
        self.nodes = NodeTable(effects, node_timeout, drain_seconds, self._node_died)
        self.jobs = JobTable(effects, self.nodes, node_timeout, self._job_ended)
        views = self.nodes.views
        scheduler = ClusterResourceScheduler(views, rng)
        self.actors = ActorManager(effects, scheduler, self.jobs.warn, self._actor_died)
        self.limits = LimitTable(effects, views.live, self.jobs.warn_account)
        self.sharing: SharingTable = SharingTable(effects, views, lambda: self.groups.wants())
        self.groups: GroupManager = GroupManager(
            effects, views, self.jobs.warn, self.actors.group_removed, self.limits, self.sharing.shares
        )
        self._stack_watches = Watches(effects, _STACK_SECONDS)
        self._cancel_watches = Watches(effects, _CANCEL_SECONDS)
        self.raylets = Requests(self.nodes.broadcast)
        """Requests that go to every raylet, and that the first answer settles."""
        self._closed = False

    def report(self, report: cluster.Report) -> None:
        node_id = report.view.node_id
        changed = not self._closed and self.nodes.report(report)
        if report.holdings is not None and node_id in self.nodes.views.live:
            self.actors.reconcile(node_id, report.holdings.actors)
            self.groups.reconcile(node_id, report.holdings.bundles)
            self.limits.hear(node_id, report.holdings.permits, opening=True)
            self.sharing.node_opened(node_id)
            for job_id in filter(self.jobs.has_ended, report.holdings.jobs):
                self._effects.send(node_id, cluster.EndJob(job_id, self.jobs.ending_of(job_id)))
        if changed:
            self._place_waiting()

    def request(self, node_id: str, request: Message, reply: Respond) -> None:
        """`node_id` is the raylet that it came through; empty for a command."""
        if node_id and node_id not in self.nodes.views.live:
            reply(Refused("this node has been declared dead"))
            return
        match request:
            case control.WatchActor():
                self.actors.records.watch(request.actor_id, request.after, reply)
            case control.WatchGroup():
                self.groups.watch(request.group_id, request.after, reply)
            case control.FinishJob():
                self.jobs.finish(request, reply)
            case control.GetStack():
                self._find_stack(request, reply)
            case control.CancelTasks():
                number, silence = self.raylets.ask(request, reply), control.TasksCancelled(answered=False)
                self._cancel_watches.add(str(number), lambda: self.raylets.answered(number, silence))
            case _:
                reply(self._query(request) or self._change(node_id, request) or Done())
        if self.limits.admitted_groups:
            self.groups.place_waiting()

    def tick(self) -> None:
        self.nodes.check_heartbeats()
        self.nodes.views.expire_debits(self._effects.now())
        for watches in (
            self.actors.records.watches,
            self.groups.watches,
            self.jobs.watches,
            self._stack_watches,
            self._cancel_watches,
        ):
            watches.expire()
        self._place_waiting()
        self.groups.tick()
        self.limits.tick()
        self._count_jobs()
        self.sharing.tick()
        self.nodes.forget_old()
        self.jobs.forget_old(self.actors.records.of_job.__contains__)

    def shut_down(self, failure: Failure) -> None:
        """The head is going, and the cluster with it. The head's death is the last event."""
        self._closed = True
        ending = Failure("SHUTDOWN", "the cluster was shut down")
        if failure.reason != "SHUTDOWN":
            ending = Failure("NODE_DIED", f"the head died: {failure.message}")
        self.actors.end_all(lambda _: True, ending)
        self.groups.remove_all(lambda _: True, ending)
        for job in self.jobs.running():
            self.jobs.finish(
                control.FinishJob(job.job_id, "STOPPED" if failure.reason == "SHUTDOWN" else "FAILED", ending)
            )
        for view in sorted(self.nodes.views.live.values(), key=lambda view: view.head):
            self.nodes.end(view.node_id, failure if view.head else ending)

    def _is_head(self, node_id: str) -> bool:
        return node_id in self.nodes.views.live and self.nodes.views.live[node_id].head

    def _query(self, request: Message) -> Message | None:
        match request:
            case control.GetHead():
                why = versions.mismatch(request.obsray_version, request.python_version)
                return Refused(why) if why else control.Head(self._head)
            case control.GetClusterState():
                headroom = Headroom(held := self.limits.held())
                groups = list(self.groups.pending(headroom))
                backlog = list(headroom.split([*self.nodes.backlog(), *self.actors.backlog()]))
                return control.ClusterState(self._head, self.nodes.statuses(), backlog, groups, held)
            case control.FindActor():
                actor = self.actors.records.named.get((request.namespace, request.name))
                return control.Blob(actor.spec.handle if actor else None)
            case control.ListActorNames():
                return control.ActorNames(list(self.actors.records.named))
            case control.ListLiving():
                events = itertools.chain(
                    *map(living.of_node, self.nodes.views.live.values()),
                    *map(living.of_job, self.jobs.running()),
                    *map(living.of_actor, self.actors.records.living.values()),
                    *map(living.of_group, self.groups.living()),
                )
                return control.Blob(msgspec.msgpack.encode(list(events)))
            case control.ListGroups():
                return control.Groups(self.groups.statuses())
        return None

    def _change(self, node_id: str, request: Message) -> Message | None:
        match request:
            case control.RegisterActor():
                return self._register_actor(request.spec)
            case control.ExpectStop():
                self.jobs.expect_stop(request.submission_id, request.cancelled_by)
            case control.CancelJob():
                return control.Flag(self.jobs.cancel(request.job_id, request.user))
            case control.ProvideArguments():
                self.actors.provide_arguments(request)
            case control.KillActor():
                self.actors.kill(request)
                return self.actors.records.status(request.actor_id)
            case (
                cluster.ActorStarted()
                | cluster.ActorStopped()
                | cluster.ActorWaiting()
                | cluster.ActorDeclined()
            ):
                self.actors.hear(node_id, request)
            case control.CreateGroup():
                self.sharing.changed()
                return self.groups.create(request.spec)
            case control.RemoveGroup():
                self.groups.remove(request.group_id, Failure("KILLED", "remove_placement_group was called"))
            case sharing.Use():
                self.sharing.hear(node_id, request)
            case sharing.Permits():
                self.limits.hear(node_id, request)
            case sharing.Invite() if request.want.group_id:
                self.groups.invited(node_id, request.want)
            case sharing.Invite():
                self._effects.send(request.want.node_id, request)
            case cluster.BundlesPrepared() | cluster.BundlesCommitted():
                if isinstance(request, cluster.BundlesPrepared) and request.permits is not None:
                    self.limits.hear(node_id, request.permits)
                self.groups.hear(node_id, request)
            case cluster.CannotKeepRoom():
                self.groups.room.refused(request.group_id, node_id)
            case control.StartJob():
                self.jobs.start(request)
                self._count_jobs()
            case cluster.ToDriver():
                self.jobs.to_driver(request)
            case cluster.JobCleared():
                self.jobs.cleared(request.job_id, node_id)
            case cluster.ProcessGone():
                self.jobs.process_gone(request.worker_id, request.failure)
                self.actors.owner_died(request.worker_id, request.failure)
            case control.DrainNode():
                return self.nodes.drain(request)
            case cluster.Leave() if request.failure.reason == "SHUTDOWN" and self._is_head(request.node_id):
                self.shut_down(request.failure)
            case cluster.Leave():
                self.nodes.end(request.node_id, request.failure, request.remaining)
            case _:
                return Refused(f"the GCS does not take {type(request).__name__}")
        return None

    def _register_actor(self, spec: control.ActorSpec) -> Message:
        answer = self.actors.register(spec)
        actor = self.actors.records.living.get(spec.actor_id)
        if actor is None:
            return answer
        if spec.demand.strategy == "GROUP" and self.groups.is_removed(spec.demand.target):
            self.actors.end(actor, Failure("UNSCHEDULABLE", "its placement group was removed"))
        elif spec.job.detached_actor is None and self.jobs.has_ended(spec.job.job_id):
            self.actors.end(actor, Failure("JOB_ENDED", "its job ended"))
        return answer

    def _count_jobs(self) -> None:
        """A job that has ended counts while it has detached actors."""
        accounts = {job.account for job in self.jobs.running()}
        accounts.update(next(iter(own)).spec.job.terms.account for own in self.actors.records.of_job.values())
        self.sharing.count_jobs(len(accounts))

    def _place_waiting(self) -> None:
        changes = self.nodes.views.take_changes()
        if changes.nodes:
            self.groups.nodes_changed()
        self.groups.place_waiting()
        self.actors.place_waiting(changes)

    def _node_died(self, node_id: str, failure: Failure) -> None:
        self.limits.node_died(node_id)
        self.sharing.node_died(node_id)
        self.groups.node_died(node_id, failure)
        self.actors.node_died(node_id, failure)
        for job in self.jobs.running():
            if job.node_id == node_id:
                self.jobs.process_gone(job.driver_id, failure)
        self._place_waiting()

    def _job_ended(self, job_id: str, failure: Failure) -> None:
        self.actors.job_ended(job_id, failure)
        self.groups.remove_all(
            lambda spec: spec.job_id == job_id and not (spec.detached or spec.detached_actor), failure
        )

    def _actor_died(self, actor_id: str, cause: Failure) -> None:
        failure = Failure("OWNER_DIED", "the detached actor that created it died", cause.caused_by)
        self.groups.detached_actor_died(actor_id, failure)

    def _find_stack(self, request: control.GetStack, reply: Respond) -> None:
        number = self.raylets.ask(request, reply)
        nobody = control.Stack(None, f"no live node has worker {request.worker_id}")
        self._stack_watches.add(str(number), lambda: self.raylets.answered(number, nobody))
