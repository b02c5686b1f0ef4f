"""Placing actors, restarting them and ending them."""

from collections.abc import Callable, Iterable
from typing import Any

from obsray.base import ids, resources
from obsray.base.tables import Recent
from obsray.runtime.gcs.actor_records import Actor, ActorRecords
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.scheduling import labels, limits
from obsray.runtime.scheduling.outcomes import Impossible, Infeasible, Placed, explain
from obsray.runtime.scheduling.resource_manager import Changes
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler, Outcome
from obsray.telemetry.recorder import clip
from obsray.wire.endpoint import name_of, node_of
from obsray.wire.messages import cluster
from obsray.wire.messages.base import Done, Failure, Message, Refused, Wait
from obsray.wire.messages.control import ActorSpec, Backlog, KillActor, ProvideArguments

_ASKED_FOR = ("KILLED", "OUT_OF_SCOPE", "JOB_ENDED", "SHUTDOWN", "CANCELLED")
_EARLY_KILLS_KEPT = 10_000


class ActorManager:
    """Decides where each actor runs, and whether it restarts. Only the GCS's loop touches it."""

    def __init__(
        self,
        effects: Effects,
        scheduler: ClusterResourceScheduler,
        warn: Callable[[str, str], None],
        on_death: Callable[[str, Failure], None],
    ) -> None:
        self.records = ActorRecords(effects)
        self._effects = effects
        self._nodes = scheduler.nodes
        self._scheduler = scheduler
        self._warn = warn
        self._on_death = on_death
        self._early_kills: Recent[str, KillActor] = Recent(_EARLY_KILLS_KEPT)
        """A handle can reach another node, and be used to kill, before its actor's registration is here."""
        self._warned: dict[str, set[str]] = {}
        self._unplaced = {
            actor_id: actor
            for actor_id, actor in self.records.living.items()
            if actor.life.node_id is None and actor.spec.arguments is not None
        }

    def register(self, spec: ActorSpec) -> Message:
        if self.records.knows(spec.actor_id):
            return Done()
        if (spec.namespace, spec.name) in self.records.named:
            return Refused(
                f"The name {spec.name} (namespace={spec.namespace}) is already taken. Use another name, "
                f"get_if_exists=True, or get_actor({spec.name!r}, namespace={spec.namespace!r})."
            )
        actor = self.records.add(spec)
        self.records.move(actor, "PENDING", attributes_of(spec))
        if (kill := self._early_kills.pop(spec.actor_id, None)) is not None:
            self.kill(kill)
        elif spec.arguments is None:
            self._wait(
                actor, Wait("DEPENDENCY", "waits for its constructor's arguments", {"arguments": spec.makers})
            )
        else:
            self._place(actor)
        return Done()

    def provide_arguments(self, request: ProvideArguments) -> None:
        actor = self.records.living.get(request.actor_id)
        if actor is not None and actor.spec.arguments is None:
            actor.spec.arguments = request.arguments
            self.records.save_spec(actor)
            self._place(actor)

    def kill(self, request: KillActor) -> None:
        if not request.restart and not self.records.knows(request.actor_id):
            self._early_kills.put(request.actor_id, request)
        actor = self.records.living.get(request.actor_id)
        if actor is None or (request.restart and actor.life.last_kill == request.request_id):
            return
        actor.life.last_kill = request.request_id
        if not request.restart:
            self.end(actor, request.failure, graceful=request.graceful, init_error=request.init_error)
        elif actor.life.node_id is not None:
            self._stop(actor, request.failure)
            self._lose(actor, request.failure)

    def hear(self, node_id: str, news: cluster.ActorNews) -> None:
        actor = self.records.living.get(news.actor_id)
        if actor is None or actor.life.placement != news.placement or actor.life.node_id != node_id:
            return
        if isinstance(news, cluster.ActorStopped):
            if news.restartable:
                self._lose(actor, news.failure)
            else:
                self.end(actor, news.failure, init_error=news.init_error, traceback=news.traceback)
        elif actor.life.state == "ALIVE":
            return
        elif isinstance(news, cluster.ActorStarted):
            actor.life.address = news.address
            self.records.move(actor, "ALIVE", {"pid": news.pid, "restarts": actor.life.incarnation})
            self._span(actor, None)
        elif isinstance(news, cluster.ActorWaiting):
            self._wait(actor, news.wait)
        else:
            actor.life.node_id = None
            self.records.save(actor)
            self._place(actor, news.invited_to)

    def place_waiting(self, changes: Changes) -> None:
        """Only actors that no node could run wait here. The others wait at a raylet."""
        actors = list(self._unplaced.values()) if changes.nodes else []
        for group in sorted(changes.groups_moved):
            actors += self.records.in_group.get(group, ())
        for actor in actors:
            if actor.spec.actor_id in self._unplaced:
                self._place(actor)

    def job_ended(self, job_id: str, failure: Failure) -> None:
        self.end_all(
            lambda spec: spec.job.job_id == job_id and spec.job.detached_actor is None,
            failure,
            graceful=failure.reason == "JOB_ENDED",
        )
        self._warned.pop(job_id, None)

    def group_removed(self, group_id: str, failure: Failure) -> None:
        for actor in list(self.records.in_group.get(group_id, ())):
            self.end(actor, failure)

    def reconcile(self, node_id: str, held: dict[str, int]) -> None:
        """A node's session has opened: say again whatever it may have missed."""
        for actor_id, placement in held.items():
            actor = self.records.living.get(actor_id)
            if actor is None or actor.life.placement != placement or actor.life.node_id != node_id:
                failure = Failure("KILLED", "the actor was ended while its node was out of touch")
                self._effects.send(node_id, cluster.StopActor(actor_id, placement, failure))
        for actor in self._on_node(node_id):
            if actor.life.state != "ALIVE":
                self._start(actor, node_id)

    def node_died(self, node_id: str, failure: Failure) -> None:
        owners = {
            name_of(a.spec.owner) for a in self.records.living.values() if node_of(a.spec.owner) == node_id
        }
        for actor in self._on_node(node_id):
            if name_of(actor.spec.owner) in owners and not actor.spec.detached:
                self.end(actor, failure)
            elif actor.life.state == "ALIVE" or failure.reason == "SHUTDOWN":
                self._lose(actor, failure)
            else:
                actor.life.node_id = None
                actor.life.lost_starts += 1
                self._place(actor)
        for owner in sorted(owners):
            self.owner_died(owner, failure)

    def owner_died(self, worker_id: str, cause: Failure) -> None:
        failure = Failure(
            "OWNER_DIED", f"the process that created it has gone: {cause.message}", cause.caused_by
        )
        for actor in list(self.records.owned.get(worker_id, ())):
            if not actor.spec.detached or actor.spec.arguments is None:
                self.end(actor, failure)

    def end_all(
        self, chosen: Callable[[ActorSpec], bool], failure: Failure, *, graceful: bool = False
    ) -> None:
        for actor in [actor for actor in self.records.living.values() if chosen(actor.spec)]:
            self.end(actor, failure, graceful=graceful)

    def end(
        self,
        actor: Actor,
        failure: Failure,
        *,
        graceful: bool = False,
        init_error: bytes | None = None,
        traceback: str | None = None,
    ) -> None:
        life = actor.life
        if life.state == "DEAD":
            return
        if life.state != "ALIVE" and failure.reason not in _ASKED_FOR:
            self._span(actor, failure.message)
        self._unplaced.pop(life.actor_id, None)
        life.failure, life.init_error = failure, init_error
        attributes = {"traceback": clip(traceback)} if traceback else {}
        if failure.cancelled_by is not None:
            attributes["cancelled_by"] = failure.cancelled_by
        severity = "info" if failure.reason in _ASKED_FOR else "error"
        self.records.move(actor, "DEAD", attributes, severity=severity, **failure.fields())
        self._stop(actor, life.failure, graceful)
        self._on_death(life.actor_id, life.failure)

    def backlog(self) -> Iterable[Backlog]:
        for actor in self._unplaced.values():
            reason = actor.life.wait.reason if actor.life.wait else "RESOURCES_BUSY"
            terms = actor.spec.job.terms
            yield Backlog(actor.spec.demand, 1, reason, actor.label, terms if terms.limits else None)

    def _lose(self, actor: Actor, failure: Failure) -> None:
        """Its process has gone."""
        life, budget = actor.life, actor.spec.max_restarts
        free = failure.reason == "PREEMPTED" and budget != 0
        if not free and 0 <= budget <= life.restarts_spent:
            self.end(actor, failure)
            return
        life.restarts_spent += not free
        life.incarnation += 1
        life.failure, life.since = failure, self._effects.wall_ns()
        self.records.move(actor, "RESTARTING", {}, **failure.fields())
        life.node_id = life.address = None
        self.records.save(actor)
        self._place(actor)

    def _place(self, actor: Actor, invited_to: str | None = None) -> None:
        """Send it to a node, if only to wait there: that node can recall leases for it. Otherwise say why not."""
        spec, life = actor.spec, actor.life
        home = node_of(spec.owner) if spec.demand.resources else None
        inviting = self._nodes.live.get(invited_to or "")
        outcome: Outcome
        if why := limits.beyond(spec.job.terms, limits.counted(spec.job.terms, spec.demand)):
            outcome = Impossible(why)
        elif inviting is not None and inviting.state == "ALIVE":
            outcome = Placed(inviting.node_id)
        else:
            outcome = self._scheduler.place(spec.demand, home)
        if isinstance(outcome, Impossible):
            self.end(actor, Failure("UNSCHEDULABLE", outcome.why))
            return
        if isinstance(outcome, Infeasible):
            self._unplaced[spec.actor_id] = actor
            wait = explain(outcome, {**spec.demand.capacity, **spec.demand.resources}, spec.demand.group)
            self._wait(actor, wait)
            return
        node_id = (
            outcome.node_id if isinstance(outcome, Placed) else self._scheduler.soonest(spec.demand, outcome)
        )
        if spec.demand.strategy != "GROUP":
            self._nodes.debit(node_id, spec.demand.resources, self._effects.now())
        self._unplaced.pop(spec.actor_id, None)
        life.placement += 1
        life.node_id = node_id
        self.records.save(actor)
        self._start(actor, node_id)

    def _wait(self, actor: Actor, wait: Wait) -> None:
        if wait == actor.life.wait:
            return
        actor.life.wait = wait
        # A head's raylet is missing only for a moment, while it starts or is replaced.
        wants_head = any(labels.HEAD in selector for selector in actor.spec.demand.selectors)
        awaits_head = wants_head and not any(view.head for view in self._nodes.live.values())
        hopeless = wait.reason == "INFEASIBLE" and not awaits_head
        self.records.announce(
            actor, "actor.waiting", wait.attributes,
            reason=wait.reason, message=wait.message, severity="warning" if hopeless else None,
        )  # fmt: skip
        job_id, needs = actor.spec.job.job_id, resources.describe(actor.spec.demand.resources)
        if hopeless and needs not in self._warned.setdefault(job_id, set()):
            self._warned[job_id].add(needs)
            advice = (
                f"It starts when a node that fits joins. See `obsray why {ids.short(actor.spec.actor_id)}`."
            )
            self._warn(job_id, f"actor {actor.label} {wait.message}. {advice}")

    def _start(self, actor: Actor, node_id: str) -> None:
        life = actor.life
        attempt = life.incarnation + life.lost_starts
        self._effects.send(node_id, cluster.StartActor(actor.spec, life.placement, life.incarnation, attempt))

    def _stop(self, actor: Actor, failure: Failure, graceful: bool = False) -> None:
        life = actor.life
        if life.node_id is not None:
            self._effects.send(
                life.node_id, cluster.StopActor(life.actor_id, life.placement, failure, graceful)
            )

    def _on_node(self, node_id: str) -> list[Actor]:
        return [actor for actor in self.records.living.values() if actor.life.node_id == node_id]

    def _span(self, actor: Actor, error: str | None) -> None:
        attributes = {"obsray.actor_id": actor.spec.actor_id, "obsray.label": actor.label}
        self._effects.span("create actor", actor.life.since, actor.spec.trace, attributes, error)


def attributes_of(spec: ActorSpec) -> dict[str, Any]:
    """Those of its first event."""
    attributes = {
        "class": spec.class_name, "name": spec.name, "namespace": spec.namespace, "detached": spec.detached,
        "owner": name_of(spec.owner), "resources": resources.to_floats(spec.demand.resources),
        "max_restarts": spec.max_restarts, "max_concurrency": spec.max_concurrency, "parent": spec.parent,
        "arguments": spec.makers or None, "placement_group": spec.demand.group,
    }  # fmt: skip
    return {key: value for key, value in attributes.items() if value is not None}
