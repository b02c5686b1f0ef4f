"""One deployment's way toward its target. No I/O: the controller reports what happened, and acts on
the replicas whose state changed."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from obsray.base.backoff import Backoff
from obsray.serve.context import DeploymentID
from obsray.serve.control import status
from obsray.serve.control.records import SERVING, Deployment, Recorder, Replica
from obsray.serve.control.scheduling import Demand, Node, covers
from obsray.serve.schema import DeploymentStatus, DeploymentStatusTrigger, ReplicaState
from obsray.serve.spec import DeploymentSpec

ROOM_WAIT_S = 2.0
"""How long a new version's replica waits for resources before an old replica gives up its own."""
RESTART = Backoff(0.1, 30.0)

STARTING, RUNNING, UPDATING = ReplicaState.STARTING, ReplicaState.RUNNING, ReplicaState.UPDATING
MIGRATING, STOPPING = ReplicaState.PENDING_MIGRATION, ReplicaState.STOPPING


def demand_of(deployment_id: str, spec: DeploymentSpec) -> Demand:
    options = spec.options
    selector = dict(options.ray_actor_options.get("label_selector") or {})
    if accelerator := options.ray_actor_options.get("accelerator_type"):
        selector["ray.io/accelerator-type"] = accelerator
    return Demand(deployment_id, options.resources(), selector, options.max_replicas_per_node)


class DeploymentState:
    """Decides which replicas of one deployment start, change and stop."""

    def __init__(self, stored: Deployment, record: Recorder, new_id: Callable[[], str]) -> None:
        self.stored = stored
        self.key = DeploymentID(stored.spec.name, stored.app)
        self.moved: dict[str, Replica] = {}
        """Replicas whose state has changed since the controller last acted."""
        self._record = record
        self._new_id = new_id

    @property
    def goal(self) -> DeploymentSpec:
        stored = self.stored
        return stored.good if stored.given_up and stored.good else stored.spec

    @property
    def gone(self) -> bool:
        return self.stored.deleting and not self.stored.replicas

    def serving(self) -> list[Replica]:
        return [replica for replica in self.stored.replicas.values() if replica.state in SERVING]

    def deploy(self, spec: DeploymentSpec) -> None:
        """Aim for this spec. Deploying one that was given up tries it again."""
        stored = self.stored
        same = (spec.version, spec.config) == (stored.spec.version, stored.spec.config)
        fresh = not same or stored.given_up or stored.deleting or not stored.changes
        stored.spec = spec
        if fresh:
            stored.rolling, stored.proven, stored.given_up, stored.deleting = True, False, False, False
            stored.failures, stored.retry_at = 0, 0.0
            stored.fault, stored.fault_event, stored.fault_replica = "", None, None
            trigger = DeploymentStatusTrigger.CONFIG_UPDATE_STARTED
            self._set_status(DeploymentStatus.UPDATING, trigger, f"Rolling out version {spec.version}.")

    def scale(self, wanted: int, reason: str, message: str, figures: Mapping[str, Any] | None = None) -> None:
        stored, before = self.stored, self.stored.wanted
        if wanted == before:
            return
        stored.wanted = wanted
        attributes = {"from": before, "to": wanted, **(figures or {})}
        self.note("deployment.scaled", reason=reason, message=message, attributes=attributes)
        if not stored.rolling and not stored.fault and not stored.deleting:
            state = DeploymentStatus.UPSCALING if wanted > before else DeploymentStatus.DOWNSCALING
            automatic = reason == "AUTOSCALED"
            trigger = DeploymentStatusTrigger["AUTOSCALING" if automatic else "CONFIG_UPDATE_STARTED"]
            self._set_status(state, trigger, f"Going from {before} to {wanted} replicas.")

    def delete(self) -> None:
        if not self.stored.deleting:
            self.stored.deleting, self.stored.wanted = True, 0
            self._set_status(DeploymentStatus.UPDATING, DeploymentStatusTrigger.DELETING, "Being deleted.")

    def recover(self) -> None:
        """After a controller's death. Events that it wrote and did not store must not outrank ours."""
        self.stored.changes += 100
        for replica in self.stored.replicas.values():
            replica.changes += 100
            self.moved[replica.id] = replica
            if replica.state is RUNNING:
                self._move(replica, ReplicaState.RECOVERING, "The controller restarted. It serves on.")

    def launched(self, replica: Replica, actor_id: str) -> None:
        replica.actor_id = actor_id
        self._write(replica, "replica.launched")

    def placed(self, replica: Replica, node_id: str, pid: int) -> None:
        if replica.node_id is None:
            replica.node_id, replica.pid = node_id, pid
            self._write(replica, "replica.placed")

    def ready(self, replica: Replica) -> None:
        """Its constructor or its `reconfigure` has returned, or it has answered a new controller."""
        if replica.state not in (STARTING, UPDATING, ReplicaState.RECOVERING):
            return
        stored = self.stored
        if replica.state is STARTING and replica.spec.version == self.goal.version:
            stored.failures, stored.retry_at = 0, 0.0
        replica.served, replica.config_unknown = True, False
        if (replica.spec.version, replica.spec.config) == (stored.spec.version, stored.spec.config):
            stored.proven = True
        self._move(replica, RUNNING)

    def failed(self, replica: Replica, reason: str, message: str, now: float) -> None:
        """It could not start, failed its health checks, or died."""
        if replica.state is STOPPING:
            return
        stored, starting = self.stored, replica.state is STARTING
        stored.fault, stored.fault_replica = message, replica.id
        stored.fault_event = self._stop(replica, reason, message, severity="error")
        if starting and replica.spec.version == self.goal.version:
            stored.failures += 1
            stored.retry_at = now + RESTART.delay(stored.failures)
            if status.out_of_tries(stored) and not stored.proven:
                self._give_up()

    def reconfigure_failed(self, replica: Replica, message: str, now: float) -> None:
        stored = self.stored
        if replica.state is not UPDATING:
            return
        if replica.spec.config != self.goal.config:
            replica.config_unknown = True
            self._move(replica, RUNNING, message, reason="EXCEPTION", severity="error")
        elif stored.given_up or stored.good is None or stored.good.config == replica.spec.config:
            self.failed(replica, "EXCEPTION", message, now)
        else:
            replica.config_unknown = True
            stored.fault, stored.fault_replica = message, replica.id
            stored.fault_event = self._move(replica, RUNNING, message, reason="EXCEPTION", severity="error")
            self._give_up()

    def _give_up(self) -> None:
        if not self.stored.given_up:
            self.stored.given_up, self.stored.failures, self.stored.retry_at = True, 0, 0.0

    def stopped(self, replica: Replica, message: str | None = None) -> None:
        if self.stored.replicas.pop(replica.id, None) is not None:
            severity = "warning" if message else None
            self._move(replica, ReplicaState.STOPPED, message, reason=replica.reason, severity=severity)

    def reconcile(self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> float | None:
        """Take the next steps. Returns when to look again if nothing happens first; `None` for never.

        `per_node` counts the replicas of all deployments on each node.
        """
        stored, goal = self.stored, self.goal
        self._leave_draining_nodes(now, nodes)
        current, outdated = [], []
        for replica in list(stored.replicas.values()):
            if replica.state is STOPPING:
                continue
            if stored.deleting:
                self._stop(replica, "DELETED", "Its deployment is being deleted.")
            elif replica.spec.version == goal.version and replica.state is not MIGRATING:
                current.append(replica)
            elif replica.state is STARTING:
                self._stop(replica, "REPLACED", f"Version {goal.version} is wanted instead.")
            else:
                outdated.append(replica)
        self._stop_surplus(current, outdated, nodes, per_node)
        self._start_missing(current, outdated, now)
        self._make_room(current, outdated, now, nodes)
        self._reconfigure(current)
        self._settle(now, nodes)
        return self._next_look(now, len(current))

    def _leave_draining_nodes(self, now: float, nodes: Mapping[str, Node]) -> None:
        for replica in self.stored.replicas.values():
            node = nodes.get(replica.node_id or "")
            if node is None or not node.draining or replica.state is STOPPING:
                continue
            if replica.state is STARTING:
                self._stop(replica, "DRAINED", "Its node began to drain before it was up.")
                continue
            if replica.state is not MIGRATING:
                if node.deadline is not None:
                    grace = replica.spec.options.graceful_shutdown_timeout_s
                    replica.stop_by = node.deadline - min(grace, (node.deadline - now) / 3)
                message = "Its node is draining. It serves until a replacement is up."
                self._move(replica, MIGRATING, message, reason="DRAINED")
            if replica.stop_by is not None and now >= replica.stop_by:
                message = "Its node's deadline is near, and no replacement is up yet."
                self._stop(replica, "DRAINED", message, severity="warning")

    def _stop_surplus(
        self,
        current: list[Replica],
        outdated: list[Replica],
        nodes: Mapping[str, Node],
        per_node: Mapping[str, int],
    ) -> None:
        def worth(replica: Replica) -> tuple[float, ...]:
            node = nodes.get(replica.node_id or "")
            on_head = node is not None and node.head
            keeps = replica.state not in (STARTING, MIGRATING)
            return keeps, node is not None, on_head, per_node.get(replica.node_id or "", 0), -replica.created

        wanted = self.stored.wanted
        current.sort(key=worth, reverse=True)
        while len(current) > wanted:
            self._stop(current.pop(), "SCALED_DOWN", f"The target is now {wanted}.")
        outdated.sort(key=worth, reverse=True)
        up = sum(replica.state is not STARTING for replica in current)
        while outdated and up + len(outdated) > wanted:
            replica = outdated.pop()
            if replica.state is MIGRATING:
                self._stop(replica, "DRAINED", "Its node is draining, and its replacement is up.")
            else:
                self._stop(replica, "REPLACED", f"Version {self.goal.version} has taken over from it.")

    def _step(self) -> int:
        options = self.goal.options
        share = options.max_surge_percent / 100 or options.rolling_update_percentage
        return max(1, math.floor(share * self.stored.wanted + 1e-9))

    def _start_missing(self, current: list[Replica], outdated: list[Replica], now: float) -> None:
        stored = self.stored
        if now < stored.retry_at or (stored.given_up and stored.good is None):
            return
        staying = sum(replica.state is not MIGRATING for replica in outdated)
        limit = min(stored.wanted, stored.wanted + self._step() - staying)
        taken = {replica.rank for replica in current}
        ranks = (rank for rank in itertools.count() if rank not in taken)
        while len(current) < limit:
            replica = Replica(id=self._new_id(), spec=self.goal, rank=next(ranks), created=now)
            stored.replicas[replica.id] = replica
            current.append(replica)
            self._move(replica, STARTING)

    def _make_room(
        self, current: list[Replica], outdated: list[Replica], now: float, nodes: Mapping[str, Node]
    ) -> None:
        """Old replicas stop only for new ones that are up, unless they hold what the new ones need."""
        starting = [replica for replica in current if replica.state is STARTING]
        if not outdated or not starting or any(replica.node_id for replica in starting):
            return
        if now < min(replica.created for replica in starting) + ROOM_WAIT_S:
            return
        if any(replica.state is STOPPING for replica in self.stored.replicas.values()):
            return
        if victim := self._in_the_way(current, outdated, nodes):
            outdated.remove(victim)
            self._stop(victim, "REPLACED", f"Version {self.goal.version} needs its resources.")
            for replica in starting:
                replica.created = now

    def _in_the_way(
        self, current: list[Replica], outdated: list[Replica], nodes: Mapping[str, Node]
    ) -> Replica | None:
        demand, found = demand_of(self.stored.id, self.goal), None
        limit = demand.max_per_node or math.inf
        siblings = collections.Counter(replica.node_id for replica in current)
        if bundles := self.goal.options.placement_group_bundles:
            free = sum(
                (collections.Counter(node.free) for node in nodes.values()), collections.Counter[str]()
            )
            needed = sum(map(collections.Counter, bundles), collections.Counter[str]())
            held = [bundle for old in outdated for bundle in old.spec.options.placement_group_bundles or ()]
            helps = not covers(free, needed) and covers(sum(map(collections.Counter, held), free), needed)
            return outdated[-1] if helps else None
        for node in filter(demand.suits, nodes.values()):
            old = [replica for replica in outdated if replica.node_id == node.id]
            if covers(node.free, demand.resources) and siblings[node.id] + len(old) < limit:
                return None
            freed = dict(node.free)
            for name, amount in (pair for r in old for pair in r.spec.options.resources().items()):
                freed[name] = freed.get(name, 0) + amount
            if old and covers(freed, demand.resources) and siblings[node.id] < limit:
                found = old[-1]
        return found

    def _reconfigure(self, current: list[Replica]) -> None:
        goal = self.goal
        # One replica tries a new config before the rest do.
        room = self._step() if self.stored.proven or self.stored.given_up else 1
        room -= sum(replica.state is UPDATING for replica in current)
        for replica in current:
            if (
                room > 0
                and replica.state is RUNNING
                and (replica.config_unknown or replica.spec.config != goal.config)
            ):
                replica.spec = goal
                self._move(replica, UPDATING, "Its config is changed in place. It serves meanwhile.")
                room -= 1

    def _settle(self, now: float, nodes: Mapping[str, Node]) -> None:
        stored = self.stored
        if stored.deleting:
            return
        if not stored.given_up and status.at_target(stored):
            if stored.proven or stored.replicas:
                stored.good, stored.proven = stored.spec, True
            stored.rolling, stored.fault, stored.fault_event, stored.fault_replica = False, "", None, None
        self._set_status(*status.of_deployment(stored, demand_of(stored.id, self.goal), now, nodes))

    def _next_look(self, now: float, current: int) -> float | None:
        stored = self.stored
        times = [
            r.stop_by for r in stored.replicas.values() if r.state is MIGRATING and r.stop_by is not None
        ]
        if any(replica.state is STARTING for replica in stored.replicas.values()):
            times.append(now + 1)
        if current < stored.wanted and stored.retry_at > now:
            times.append(stored.retry_at)
        return min(times, default=None)

    def _set_status(self, state: DeploymentStatus, trigger: DeploymentStatusTrigger, message: str) -> None:
        stored = self.stored
        if stored.changes and (state, trigger, message) == (stored.status, stored.trigger, stored.message):
            return
        stored.status, stored.trigger, stored.message = state, trigger, message
        stored.changes += 1
        failing = state in (DeploymentStatus.UNHEALTHY, DeploymentStatus.DEPLOY_FAILED)
        scaling = stored.spec.options.autoscaling_config
        attributes = {
            "version": stored.changes, "trigger": trigger.value, "code_version": stored.spec.version,
            "target": stored.wanted, "replica": stored.fault_replica,
            "bounds": scaling and [scaling.min_replicas, scaling.max_replicas],
        }  # fmt: skip
        self.note(
            f"deployment.{state.lower()}",
            reason=trigger.value if failing else None,
            message=message or None,
            caused_by=stored.fault_event,
            attributes=attributes,
        )

    def note(self, name: str, *, attributes: Mapping[str, Any] | None = None, **fields: Any) -> None:
        stored = self.stored
        shared = {"application": stored.app_id, "application_name": stored.app}
        self._record(
            name, stored.id, label=self.key.name, attributes={**shared, **(attributes or {})}, **fields
        )

    def _stop(self, replica: Replica, reason: str, message: str, severity: str | None = None) -> str | None:
        replica.reason = reason
        return self._move(replica, STOPPING, message, reason=reason, severity=severity)

    def _move(
        self, replica: Replica, state: ReplicaState, message: str | None = None, **fields: str | None
    ) -> str | None:
        replica.state = state
        self.moved[replica.id] = replica
        return self._write(replica, f"replica.{state.lower()}", message, **fields)

    def _write(self, replica: Replica, name: str, message: str | None = None, **fields: Any) -> str | None:
        replica.changes += 1
        attributes = {
            "version": replica.changes, "deployment": self.stored.id, "application": self.stored.app_id,
            "code_version": replica.spec.version, "actor": replica.actor_id, "pid": replica.pid,
            "node": replica.node_id,
        }  # fmt: skip
        label = f"{self.key.name}#{replica.id[:8]}"
        return self._record(
            name,
            replica.id,
            label=label,
            message=message,
            attributes=attributes,
            node_id=replica.node_id,
            **fields,
        )
