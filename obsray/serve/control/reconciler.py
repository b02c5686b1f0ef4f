"""Every application and deployment, and which of them need looking at. No I/O and no clock.

A deployment is reconciled only when it is dirty: something was reported about it, a node began to drain,
or a time that it asked for has come. A settled one costs nothing.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from obsray.serve import schema
from obsray.serve.context import DeploymentID
from obsray.serve.control import status
from obsray.serve.control.deployment import DeploymentState, demand_of
from obsray.serve.control.records import Application, Deployment, Recorder, Replica
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node, Planner
from obsray.serve.exceptions import RayServeException
from obsray.serve.schema import ApplicationStatus, ReplicaState
from obsray.serve.spec import ApplicationSpec, DeploymentSpec
from obsray.serve.wire import Route

RETIRE_S = 1.0
"""How long a deployment that a new version no longer has goes on, for requests already routed to it."""


class ScaleRefused(Exception):
    """An external scaler's request cannot be met. `status` is the HTTP status to answer with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass
class Changes:
    """What to store, and then to act on. Those that are no longer in the reconciler are to be forgotten."""

    deployments: dict[DeploymentID, DeploymentState] = dataclasses.field(default_factory=dict)
    applications: dict[str, Application] = dataclasses.field(default_factory=dict)


class Reconciler:
    """Moves every application toward its target, and says what to store and act on."""

    def __init__(
        self, record: Recorder, new_id: Callable[[], str], scaler: Scaler, pack: bool = False
    ) -> None:
        self.applications: dict[str, Application] = {}
        self.deployments: dict[DeploymentID, DeploymentState] = {}
        self.nodes: Mapping[str, Node] = {}
        self.scaler = scaler
        self.dirty: set[DeploymentID] = set()
        self._dirty_apps: set[str] = set()
        self._members: dict[str, dict[str, DeploymentState]] = collections.defaultdict(dict)
        self._timers: dict[DeploymentID, float] = {}
        self._retiring: dict[DeploymentID, float] = {}
        self._record = record
        self._new_id = new_id
        self._pack = pack

    def restore(self, applications: Iterable[Application], deployments: Iterable[Deployment]) -> None:
        for stored in deployments:
            self._adopt(stored).recover()
        for app in applications:
            self.applications[app.spec.name] = app
            self._dirty_apps.add(app.spec.name)
            app.changes += 100
            if app.status is not ApplicationStatus.DELETING:
                self._deploy_members(app)
        for state in self.deployments.values():
            if state.key.app_name not in self.applications:
                state.delete()

    def _adopt(self, stored: Deployment) -> DeploymentState:
        state = DeploymentState(stored, self._record, self._new_id)
        self.deployments[state.key] = self._members[stored.app][state.key.name] = state
        self.dirty.add(state.key)
        return state

    def check_routes(self, specs: Sequence[ApplicationSpec], leaving: Iterable[str] = ()) -> None:
        replaced = {*leaving, *(spec.name for spec in specs)}
        owners = {route.prefix: route.app for route in self.routes() if route.app not in replaced}
        for spec in specs:
            if spec.route_prefix and owners.setdefault(spec.route_prefix, spec.name) != spec.name:
                raise RayServeException(
                    f"Application {spec.name!r} cannot have the route prefix {spec.route_prefix!r}: "
                    f"{owners[spec.route_prefix]!r} has it. Choose another route_prefix, or delete that one."
                )

    def deploy(self, spec: ApplicationSpec, now: float) -> None:
        app = self.applications.get(spec.name)
        if app is None:
            app = Application(id=self._new_id(), spec=spec, deployed=now, serving=spec.ingress)
            self.applications[spec.name] = app
        serving = self._members[spec.name].get(app.serving)
        if serving is None or serving.stored.deleting or serving.stored.good is None:
            app.serving = spec.ingress
        app.spec, app.deployed = spec, now
        self._set_status(app, ApplicationStatus.DEPLOYING, "", None)
        self._deploy_members(app)

    def _deploy_members(self, app: Application) -> None:
        for spec in app.spec.deployments:
            state = self._members[app.spec.name].get(spec.name)
            before = None if state is None or state.stored.deleting else state.stored.spec
            state = state or self._adopt(
                Deployment(id=self._new_id(), app=app.spec.name, app_id=app.id, spec=spec)
            )
            if before != spec or (app.status is ApplicationStatus.DEPLOYING and state.stored.given_up):
                state.deploy(spec)
                self._set_count(state, before, app.spec.external_scaler_enabled)
            self._retiring.pop(state.key, None)
            self.dirty.add(state.key)
        self.scaler.configure(app.spec, self._members[app.spec.name])

    def _set_count(self, state: DeploymentState, before: DeploymentSpec | None, external: bool) -> None:
        options = state.stored.spec.options
        if (scaling := options.autoscaling_config) is None:
            if not (external and before and before.options.num_replicas == options.num_replicas):
                state.scale(options.num_replicas, "CONFIGURED", f"num_replicas is {options.num_replicas}.")
        elif before is None:
            name = "min_replicas" if scaling.initial_replicas is None else "initial_replicas"
            state.scale(getattr(scaling, name), "CONFIGURED", f"It starts at {name}.")
        else:
            bounds = f"The bounds are now {scaling.min_replicas} to {scaling.max_replicas}."
            state.scale(scaling.clamp(state.stored.wanted), "CONFIGURED", bounds)

    def delete(self, name: str) -> None:
        if (app := self.applications.get(name)) is not None and app.status is not ApplicationStatus.DELETING:
            self._set_status(app, ApplicationStatus.DELETING, "", None)

    def scale(self, key: DeploymentID, replicas: int) -> None:
        """An external scaler's request."""
        app, state = self.applications.get(key.app_name), self.deployments.get(key)
        if app is None:
            raise ScaleRefused(404, f"There is no application {key.app_name!r}.")
        if app.status is ApplicationStatus.DELETING or (state is not None and state.stored.deleting):
            raise ScaleRefused(412, f"The {key} is being deleted.")
        if state is None:
            raise ScaleRefused(404, f"There is no {key}.")
        if not app.spec.external_scaler_enabled:
            raise ScaleRefused(
                412, f"Application {key.app_name!r} does not have external_scaler_enabled: true."
            )
        state.scale(replicas, "EXTERNALLY_SCALED", f"An external scaler asked for {replicas}.")
        self.dirty.add(key)

    def set_nodes(self, nodes: Mapping[str, Node]) -> None:
        draining = {(node.id, node.deadline) for node in nodes.values() if node.draining}
        if draining - {(node.id, node.deadline) for node in self.nodes.values() if node.draining}:
            self.dirty.update(self.deployments)
        self.nodes = nodes

    def routes(self) -> list[Route]:
        return [
            Route(app.spec.route_prefix, name, app.serving)
            for name, app in self.applications.items()
            if app.spec.route_prefix is not None and app.status is not ApplicationStatus.DELETING
        ]

    def next_due(self) -> float | None:
        if self.dirty or self._dirty_apps:
            return 0.0
        return min(
            (*self._timers.values(), *self._retiring.values(), *self.scaler.due.values()), default=None
        )

    def step(self, now: float) -> Changes:
        changes = Changes()
        self.dirty.update(self.scaler.run(now))
        self.dirty.update(key for key, due in self._timers.items() if due <= now)
        self._dirty_apps.update(key.app_name for key, due in self._retiring.items() if due <= now)
        while self.dirty or self._dirty_apps:
            states = [self.deployments[key] for key in self.dirty if key in self.deployments]
            self.dirty.clear()
            self._reconcile(states, now, changes)
            names, self._dirty_apps = self._dirty_apps, set()
            for name in names & self.applications.keys():
                changes.applications[name] = app = self.applications[name]
                self._advance(app, now)
            self._dirty_apps -= names
        return changes

    def _reconcile(self, states: Sequence[DeploymentState], now: float, changes: Changes) -> None:
        per_node = (
            collections.Counter(replica.node_id or "" for _, replica in self._replicas()) if states else {}
        )
        for state in states:
            key = state.key
            self._timers.pop(key, None)
            if (due := state.reconcile(now, self.nodes, per_node)) is not None:
                self._timers[key] = due
            if state.gone:
                del self.deployments[key], self._members[key.app_name][key.name]
                state.note(
                    "deployment.stopped", reason="DELETED", attributes={"version": state.stored.changes + 1}
                )
            changes.deployments[key] = state
            self._dirty_apps.add(key.app_name)
        self._place(states)

    def _replicas(self) -> Iterable[tuple[DeploymentState, Replica]]:
        return ((state, r) for state in self.deployments.values() for r in state.stored.replicas.values())

    def _place(self, states: Sequence[DeploymentState]) -> None:
        new = [
            (state, replica)
            for state in states
            for replica in state.stored.replicas.values()
            if replica.state is ReplicaState.STARTING and not replica.launched
        ]
        if not new:
            return
        planner = Planner(self.nodes.values(), self._pack)
        for state, replica in self._replicas():
            if node_id := replica.node_id or replica.planned_node:
                planner.count(
                    state.stored.id, node_id, {} if replica.node_id else replica.spec.options.resources()
                )
        free = [pair for pair in new if pair[1].spec.options.placement_group_bundles is None]
        chosen = planner.place([demand_of(state.stored.id, replica.spec) for state, replica in free])
        for (_, replica), node_id in zip(free, chosen, strict=True):
            replica.planned_node = node_id
        for state, replica in new:
            # One that fits nowhere is launched all the same, so that the node autoscaler sees its demand.
            if replica.planned_node or replica.spec.options.max_replicas_per_node is None:
                replica.launched = True
                state.moved[replica.id] = replica

    def _advance(self, app: Application, now: float) -> None:
        name, members = app.spec.name, self._members[app.spec.name]
        if app.status is ApplicationStatus.DELETING:
            # The ingress goes first: its last requests may still call the others.
            for state in [members[app.serving]] if app.serving in members else members.values():
                self._delete(state)
            if not members:
                del self.applications[name], self._members[name]
                app.changes += 1
                self._record("application.stopped", app.id, label=name, reason="DELETED",
                             attributes={"version": app.changes})  # fmt: skip
            return
        wanted = {spec.name for spec in app.spec.deployments}
        rolled_out = not any(members[member].stored.rolling for member in wanted)
        if rolled_out:
            app.serving = app.spec.ingress
        for member, state in members.items():
            if member in wanted or not rolled_out:
                self._retiring.pop(state.key, None)
            elif not state.stored.deleting and now >= self._retiring.setdefault(state.key, now + RETIRE_S):
                self._delete(state)
        current = [state.stored for member, state in members.items() if member in wanted]
        state_now, message, cause = status.of_application(app, current, len(members) - len(current))
        if (state_now, message) != (app.status, app.message):
            self._set_status(app, state_now, message, cause)

    def _delete(self, state: DeploymentState) -> None:
        self._retiring.pop(state.key, None)
        if not state.stored.deleting:
            state.delete()
            self.scaler.forget(state.key)
            self.dirty.add(state.key)

    def _set_status(
        self, app: Application, state: ApplicationStatus, message: str, cause: Deployment | None
    ) -> None:
        # The deployments' own events tell each step of a rollout.
        quiet = state is app.status is ApplicationStatus.DEPLOYING and bool(message)
        app.status, app.message = state, message
        self._dirty_apps.add(app.spec.name)
        if not quiet:
            app.changes += 1
            attributes = {
                "version": app.changes, "route_prefix": app.spec.route_prefix, "ingress": app.serving,
                "deployment": cause and cause.id,
            }  # fmt: skip
            self._record(
                f"application.{state.lower()}", app.id, label=app.spec.name, message=message or None,
                caused_by=cause.fault_event if cause else None, attributes=attributes,
            )  # fmt: skip

    def overview(self, name: str) -> schema.ApplicationStatusOverview | None:
        if (app := self.applications.get(name)) is None:
            return None
        deployments = {member: status.overview(state.stored) for member, state in self._members[name].items()}
        return schema.ApplicationStatusOverview(
            app.status, app.message, app.deployed, deployments, app.spec.route_prefix
        )
