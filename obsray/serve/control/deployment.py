"""One deployment's way toward its target. No I/O: the controller reports what happened, and acts on
the replicas whose state changed."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from obsray.base.backoff import Backoff
from obsray.serve.context import DeploymentID
from obsray.serve.control import status
from obsray.serve.control.records import SERVING, Deployment, Recorder, Replica
from obsray.serve.control.room import demand_of
from obsray.serve.control.scheduling import Node
from obsray.serve.schema import DeploymentStatus, DeploymentStatusTrigger, ReplicaState
from obsray.serve.spec import DeploymentSpec

START_BACKOFF = Backoff(0.1, 30.0)
SHORT_LIFE_S = 60.0
CRASH_LOOP = 3
"""This many replicas in a row that fail within `SHORT_LIFE_S` are a crash loop."""

STARTING, RUNNING, UPDATING = ReplicaState.STARTING, ReplicaState.RUNNING, ReplicaState.UPDATING
MIGRATING, STOPPING = ReplicaState.PENDING_MIGRATION, ReplicaState.STOPPING


@dataclasses.dataclass
class Quota:
    """How many replicas of one variant there should be."""

    spec: DeploymentSpec
    least: int
    """With fewer, more are started."""
    most: float
    """With more, some are stopped."""
    in_use: bool = False
    """Requests may still need it, so its last replica must not give way."""


@dataclasses.dataclass
class Aim:
    """What its application wants of a deployment just now."""

    goal: Quota | None = None
    old: dict[str, Quota] = dataclasses.field(default_factory=dict)
    """By variant. Replicas of any other variant are stopped."""
    at_once: float = math.inf
    """How many replicas the goal may have, at the expense of old ones, at this step of a deploy."""
    in_place: bool = True
    """Whether old replicas of the same code may be given the goal's `user_config`."""


def _best_first(
    replicas: Sequence[Replica], nodes: Mapping[str, Node], per_node: Mapping[str, int]
) -> list[Replica]:
    """If there are too many, the last ones are stopped."""

    def worth(replica: Replica) -> tuple[float, ...]:
        node = nodes.get(replica.node_id or "")
        on_head = node is not None and node.head
        keeps = replica.state not in (STARTING, MIGRATING)
        return keeps, node is not None, on_head, per_node.get(replica.node_id or "", 0), -replica.created

    return sorted(replicas, key=worth, reverse=True)


class DeploymentState:
    """Decides which replicas of one deployment start, change and stop."""

    def __init__(self, stored: Deployment, record: Recorder, new_id: Callable[[], str]) -> None:
        self.stored = stored
        self.key = DeploymentID(stored.spec.name, stored.app)
        self.aim = Aim()
        self.moved: dict[str, Replica] = {}
        """Replicas whose state has changed since the controller last acted."""
        self._record = record
        self._new_id = new_id

    @property
    def gone(self) -> bool:
        return self.stored.deleting and not self.stored.replicas

    @property
    def needed(self) -> int:
        """How many replicas must be up for a deploy to be complete."""
        stored = self.stored
        return stored.wanted if stored.enough is None else min(stored.wanted, stored.enough)

    @property
    def step(self) -> int:
        """How many replicas a deploy replaces at a time."""
        options = self.stored.spec.options
        share = options.max_surge_percent / 100 or options.rolling_update_percentage
        return max(1, math.floor(share * self.stored.wanted + 1e-9))

    def serving(self, variant: str | None = None) -> list[Replica]:
        return [
            replica
            for replica in self.stored.replicas.values()
            if replica.state in SERVING and replica.ready_as and variant in (None, replica.ready_as)
        ]

    def by_variant(self) -> dict[str, list[Replica]]:
        """The replicas that are not stopping. Those whose `reconfigure` has raised are under no variant."""
        groups = collections.defaultdict(list)
        for replica in self.stored.replicas.values():
            if replica.state is not STOPPING:
                changing = replica.state in (STARTING, UPDATING)
                groups[replica.spec.variant if changing else replica.ready_as].append(replica)
        return groups

    def deploy(self, spec: DeploymentSpec) -> None:
        stored = self.stored
        same = (spec.version, spec.config) == (stored.spec.version, stored.spec.config)
        stored.spec = spec
        if not same or stored.deleting or not stored.changes:
            stored.rolling, stored.deleting = True, False
            if not stored.rejected:
                self._forget_fault()
                trigger = DeploymentStatusTrigger.CONFIG_UPDATE_STARTED
                self._set_status(DeploymentStatus.UPDATING, trigger, f"Rolling out version {spec.version}.")

    def begin_again(self, rejected: str = "") -> None:
        """A deploy begins or is undone: earlier failures no longer count."""
        stored = self.stored
        if stored.rejected:
            stored.rolling = True
            self._forget_fault()
        stored.failures, stored.retry_at, stored.config_refused = {}, {}, False
        stored.rejected, stored.given_way, stored.enough = rejected, 0, None

    def _forget_fault(self) -> None:
        self.stored.fault, self.stored.fault_event, self.stored.fault_replica = "", None, None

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
        """After a controller's death."""
        for replica in self.stored.replicas.values():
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
        if replica.state is STARTING:
            self.stored.failures.pop(replica.spec.variant, None)
            self.stored.retry_at.pop(replica.spec.variant, None)
        if replica.state is not ReplicaState.RECOVERING:
            replica.ready_as = replica.spec.variant
        replica.served = True
        self._move(replica, RUNNING)

    def failed(
        self,
        replica: Replica,
        reason: str,
        message: str,
        now: float,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        """It could not start, failed its health checks, or died."""
        if replica.state is STOPPING:
            return
        stored, variant, lived = self.stored, replica.spec.variant, now - replica.created
        came_up = replica.state is not STARTING
        stored.crashes = stored.crashes + 1 if lived < SHORT_LIFE_S else 1
        if not came_up:
            stored.failures[variant] = stored.failures.get(variant, 0) + 1
            stored.retry_at[variant] = now + START_BACKOFF.delay(stored.failures[variant])
        figures = {"lived_s": round(lived, 3), "failures_in_a_row": stored.crashes, **(details or {})}
        stored.fault, stored.fault_replica = message, replica.id
        stored.fault_event = self.stop(
            replica, reason, message, severity="error", attributes={**figures, "came_up": came_up}
        )
        if stored.crashes >= CRASH_LOOP and stored.crashes % CRASH_LOOP == 0:
            self.note(
                "deployment.crash_looping", reason=reason, caused_by=stored.fault_event,
                message=f"{stored.crashes} replicas in a row have failed. The last one: {message}",
                attributes={**figures, "replica": replica.id},
            )  # fmt: skip

    def reconfigure_failed(self, replica: Replica, message: str, now: float, on_trial: bool) -> None:
        """`on_trial`: a deploy is under way. Otherwise the config is known to be good, and the replica is not."""
        stored = self.stored
        if replica.state is not UPDATING:
            return
        is_goal = replica.spec.variant == stored.spec.variant
        if is_goal and not on_trial:
            return self.failed(replica, "EXCEPTION", message, now)
        replica.ready_as = ""
        event = self._move(replica, RUNNING, message, reason="EXCEPTION", severity="error")
        if is_goal:
            stored.config_refused = True
            stored.fault, stored.fault_replica, stored.fault_event = message, replica.id, event

    def stopped(self, replica: Replica, message: str | None = None) -> None:
        if self.stored.replicas.pop(replica.id, None) is not None:
            severity = "warning" if message else None
            self._move(replica, ReplicaState.STOPPED, message, reason=replica.reason, severity=severity)

    def reconcile(self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> None:
        """Take the next steps toward `aim`. `per_node` counts the replicas of all deployments on each node."""
        self._leave_draining_nodes(now, nodes)
        goal = None if self.stored.deleting else self.aim.goal
        quotas = {} if self.stored.deleting else self.aim.old | ({goal.spec.variant: goal} if goal else {})
        if goal is not None:
            self._reconfigure(goal)
        reserved = {replica.id for replica in self.reserved()}
        groups = self.by_variant()
        for variant in {**groups, **quotas}:
            replicas = _best_first(groups[variant], nodes, per_node)
            replicas.sort(key=lambda replica: replica.id not in reserved)
            quota = quotas.get(variant)
            self._stop_surplus(replicas, quota, reserved)
            if quota is not None:
                least = min(quota.least, quota.most - len(reserved)) if quota is goal else quota.least
                self._start_missing(replicas, quota.spec, least, now)

    def reserved(self) -> list[Replica]:
        """The old replicas that are to become the goal's by taking its `user_config`."""
        goal, groups = self.aim.goal, self.by_variant()
        if goal is None or self.stored.deleting or not self.aim.in_place or goal.spec.user_config is None:
            return []
        missing = int(goal.most) - sum(r.state is not MIGRATING for r in groups.pop(goal.spec.variant, ()))
        able = [
            replica
            for variant in sorted(groups, key=lambda variant: variant in self.aim.old)
            for replica in groups[variant]
            if replica.spec.version == goal.spec.version
            and replica.state not in (STARTING, MIGRATING)
            and (replica.ready_as or replica.state is UPDATING)  # Otherwise its `reconfigure` has raised.
            and not replica.stuck
        ]
        return able[: max(0, missing)]

    def surplus(self, keep: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> list[Replica]:
        """The goal's own replicas that are stopped if only `keep` of them stay."""
        own = [r for r in self.by_variant()[self.stored.spec.variant] if r.state is not MIGRATING]
        return _best_first(own, nodes, per_node)[int(keep) :]

    def is_in_use(self, variant: str) -> bool:
        return variant in self.aim.old and self.aim.old[variant].in_use

    def can_spare(self, replica: Replica) -> bool:
        """Whether every version that still has requests can do without it."""
        return not self.is_in_use(replica.ready_as) or len(self.serving(replica.ready_as)) > 1

    def give_way(self, replica: Replica, message: str) -> None:
        self.stored.given_way += 1
        self.stop(replica, "REPLACED", message)

    def _leave_draining_nodes(self, now: float, nodes: Mapping[str, Node]) -> None:
        for replica in self.stored.replicas.values():
            node = nodes.get(replica.node_id or "")
            if node is None or not node.draining or replica.state is STOPPING:
                continue
            if not replica.ready_as:
                self.stop(replica, "DRAINED", "Its node began to drain before it was up.")
                continue
            if replica.state is not MIGRATING:
                if node.deadline is not None:
                    grace = replica.spec.options.graceful_shutdown_timeout_s
                    replica.stop_by = node.deadline - min(grace, (node.deadline - now) / 3)
                message = "Its node is draining. It serves until a replacement is up."
                self._move(replica, MIGRATING, message, reason="DRAINED")
            if replica.stop_by is not None and now >= replica.stop_by:
                message = "Its node's deadline is near, and no replacement is up yet."
                self.stop(replica, "DRAINED", message, severity="warning")

    def _stop_surplus(self, replicas: list[Replica], quota: Quota | None, reserved: set[str]) -> None:
        """`replicas` are of one variant, with the best first. Those that it stops are taken out."""
        most = quota.most if quota else 0
        staying = [replica for replica in replicas if replica.state is not MIGRATING]
        moving = [replica for replica in replicas if replica.state is MIGRATING]
        while len(staying) > most and staying[-1].id not in reserved:
            if self.stored.deleting:
                self.stop(staying.pop(), "DELETED", "Its deployment is being deleted.")
            elif quota is not None and quota is self.aim.goal:
                self.stop(staying.pop(), "SCALED_DOWN", f"The target is now {most}.")
            else:
                self.stop(staying.pop(), "REPLACED", "Another version of its application has taken over.")
        up = sum(replica.state is not STARTING for replica in staying)
        while moving and up + len(moving) > most:
            self.stop(moving.pop(), "DRAINED", "Its node is draining, and it is no longer needed.")
        replicas[:] = staying

    def _start_missing(
        self, replicas: Sequence[Replica], spec: DeploymentSpec, least: float, now: float
    ) -> None:
        if now < self.stored.retry_at.get(spec.variant, 0):
            return
        # A replica that is reconfigured keeps its rank.
        taken = {
            replica.rank
            for replica in self.stored.replicas.values()
            if replica.spec.version == spec.version and replica.state not in (STOPPING, MIGRATING)
        }
        ranks = (rank for rank in itertools.count() if rank not in taken)
        for _ in range(int(least) - len(replicas)):
            replica = Replica(id=self._new_id(), spec=spec, rank=next(ranks), created=now)
            self.stored.replicas[replica.id] = replica
            self._move(replica, STARTING)

    def _reconfigure(self, goal: Quota) -> None:
        if self.stored.config_refused:
            return
        spec, own = goal.spec, self.by_variant()[goal.spec.variant]
        # One replica tries a new user_config before the rest do.
        room = self.step if self.serving(spec.variant) else 1
        room -= sum(replica.state is UPDATING for replica in own)
        count = len(own)
        for replica in (*own, *self.reserved()):
            if room <= 0 or replica.state is not RUNNING:
                continue
            if replica.ready_as != spec.variant:
                if count >= self.aim.at_once or not self.can_spare(replica):
                    continue
                self.stored.given_way += 1
                if (old := self.aim.old.get(replica.ready_as)) is not None:
                    old.least = min(old.least, len(self.serving(replica.ready_as)) - 1)
                replica.spec, replica.ready_as, count = spec, "", count + 1
                self._move(replica, UPDATING, "It finishes its requests, and then takes another user_config.")
                room -= 1
            elif replica.spec.config != spec.config:
                replica.spec = spec
                self._move(replica, UPDATING, "Its options are changed in place. It serves meanwhile.")
                room -= 1

    def settle(self, now: float, nodes: Mapping[str, Node]) -> None:
        """Bring its status up to date."""
        stored = self.stored
        if stored.deleting:
            return
        if not stored.rejected and status.at_target(stored):
            stored.rolling = False
            self._forget_fault()
        self._set_status(*status.of_deployment(stored, demand_of(stored.id, stored.spec), now, nodes))

    def next_look(self, now: float) -> float | None:
        """When to look again if nothing happens first; `None` for never."""
        replicas = self.stored.replicas.values()
        times = [r.stop_by for r in replicas if r.state is MIGRATING and r.stop_by is not None]
        if any(replica.state is STARTING for replica in replicas):
            times.append(now + 1)
        return min((*times, *(time for time in self.stored.retry_at.values() if time > now)), default=None)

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

    def stop(self, replica: Replica, reason: str, message: str, **fields: Any) -> str | None:
        replica.reason = reason
        return self._move(replica, STOPPING, message, reason=reason, **fields)

    def _move(
        self, replica: Replica, state: ReplicaState, message: str | None = None, **fields: Any
    ) -> str | None:
        replica.state = state
        self.moved[replica.id] = replica
        return self._write(replica, f"replica.{state.lower()}", message, **fields)

    def _write(self, replica: Replica, name: str, message: str | None = None, **fields: Any) -> str | None:
        replica.changes += 1
        attributes = {
            "version": replica.changes, "deployment": self.stored.id, "application": self.stored.app_id,
            "code_version": replica.spec.version, "actor": replica.actor_id, "pid": replica.pid,
            "node": replica.node_id, **fields.pop("attributes", {}),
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
