"""Every application, and which of them need looking at. No I/O and no clock.

An application is reconciled only when it is dirty: something was reported about it, a node began to drain,
or a time that it asked for has come. A settled one costs nothing.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from obsray.serve.context import DeploymentID
from obsray.serve.control.application import RESTORABLE, ApplicationState
from obsray.serve.control.deployment import DeploymentState
from obsray.serve.control.records import Application, Replica
from obsray.serve.control.room import demand_of
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node, Planner
from obsray.serve.exceptions import RayServeException
from obsray.serve.schema import ReplicaState
from obsray.serve.spec import ApplicationSpec
from obsray.serve.wire import INGRESS, Route


class ScaleRefused(Exception):
    """An external scaler's request cannot be met. `status` is the HTTP status to answer with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Change(NamedTuple):
    """An application to store and then to act on, with its deployments. Some of those may have gone."""

    app: ApplicationState
    deployments: list[DeploymentState]


class Reconciler:
    """Moves every application toward its target, and says what to store and act on."""

    def __init__(self, new_id: Callable[[], str], scaler: Scaler, pack: bool = False) -> None:
        self.applications: dict[str, ApplicationState] = {}
        self.nodes: Mapping[str, Node] = {}
        self.scaler = scaler
        self.dirty: set[str] = set()
        self._timers: dict[str, float] = {}
        self._new_id = new_id
        self._pack = pack

    def restore(self, applications: Iterable[Application], now: float) -> None:
        for stored in applications:
            self._adopt(stored).recover(now)

    def _adopt(self, stored: Application) -> ApplicationState:
        app = self.applications[stored.name] = ApplicationState(stored, self._new_id, self.scaler)
        self.dirty.add(stored.name)
        return app

    def deployment(self, key: DeploymentID) -> DeploymentState | None:
        app = self.applications.get(key.app_name)
        return app.deployments.get(app.spec.ingress if key.name == INGRESS else key.name) if app else None

    def check_routes(self, specs: Sequence[ApplicationSpec], leaving: Iterable[str] = ()) -> None:
        replaced = {*leaving, *(spec.name for spec in specs)}
        owners = {
            spec.route_prefix: name
            for name, app in self.applications.items()
            if name not in replaced and not app.deleting
            for spec in (app.spec, *(version.spec for version in app.active if version is app.candidate))
        }
        for spec in specs:
            if spec.route_prefix and owners.setdefault(spec.route_prefix, spec.name) != spec.name:
                raise RayServeException(
                    f"Application {spec.name!r} cannot have the route prefix {spec.route_prefix!r}: "
                    f"{owners[spec.route_prefix]!r} has it. Choose another route_prefix, or delete that one."
                )

    def deploy(self, spec: ApplicationSpec, now: float) -> int:
        """Returns the number of the version."""
        app = self.applications.get(spec.name) or self._adopt(Application(id=self._new_id(), name=spec.name))
        self.dirty.add(spec.name)
        return app.deploy(spec, now)

    def named(self, name: str) -> ApplicationState:
        if name not in self.applications:
            known = ", ".join(self.applications) or "none"
            raise RayServeException(f"There is no application {name!r}. There are: {known}.")
        return self.applications[name]

    def roll_back(self, name: str, number: int | None, now: float, request_id: str) -> int:
        app = self.named(name)
        if (sent_before := app.made_by(request_id)) is not None:
            return sent_before
        target = app.to_restore(number)
        self.check_routes([target.spec])
        self.dirty.add(name)
        return app.restore(target, now, request_id)

    def delete(self, name: str) -> None:
        if name in self.applications:
            self.applications[name].delete()
            self.dirty.add(name)

    def scale(self, key: DeploymentID, replicas: int) -> None:
        """An external scaler's request."""
        app, state = self.applications.get(key.app_name), self.deployment(key)
        if app is None:
            raise ScaleRefused(404, f"There is no application {key.app_name!r}.")
        if app.deleting or (state is not None and state.stored.deleting):
            raise ScaleRefused(412, f"The {key} is being deleted.")
        if state is None:
            raise ScaleRefused(404, f"There is no {key}.")
        if not (app.goal.spec if app.goal else app.spec).external_scaler_enabled:
            raise ScaleRefused(
                412, f"Application {key.app_name!r} does not have external_scaler_enabled: true."
            )
        state.scale(replicas, "EXTERNALLY_SCALED", f"An external scaler asked for {replicas}.")
        self.dirty.add(key.app_name)

    def set_nodes(self, nodes: Mapping[str, Node]) -> None:
        draining = {(node.id, node.deadline) for node in nodes.values() if node.draining}
        if draining - {(node.id, node.deadline) for node in self.nodes.values() if node.draining}:
            self.dirty.update(self.applications)
        self.nodes = nodes

    def routes(self) -> list[Route]:
        """Oldest first: while a prefix moves between applications, the one that was given it last has it."""
        apps = sorted(self.applications.values(), key=lambda app: app.current.deployed if app.current else 0)
        return [
            Route(app.spec.route_prefix, app.stored.name)
            for app in apps
            if app.spec.route_prefix is not None and not app.deleting
        ]

    def code_in_use(self) -> set[str]:
        versions = (version for app in self.applications.values() for version in app.stored.versions)
        kept = (spec for v in versions if v.active or v.state in RESTORABLE for spec in v.spec.deployments)
        return {spec.code for spec in kept} | {replica.spec.code for _, replica in self._replicas()}

    def next_due(self) -> float | None:
        return 0.0 if self.dirty else min((*self._timers.values(), *self.scaler.due.values()), default=None)

    def step(self, now: float) -> list[Change]:
        self.dirty.update(key.app_name for key in self.scaler.run(now))
        self.dirty.update(name for name, due in self._timers.items() if due <= now)
        names, self.dirty, changes = sorted(self.dirty & self.applications.keys()), set(), []
        per_node = collections.Counter(r.node_id or "" for _, r in self._replicas()) if names else {}
        for name in names:
            app = self.applications[name]
            changes.append(Change(app, app.step(now, self.nodes, per_node)))
            self._timers.pop(name, None)
            if app.stored.gone:
                del self.applications[name]
            elif (due := app.next_look(now)) is not None:
                self._timers[name] = due
        self._place([state for change in changes for state in change.deployments])
        return changes

    def _replicas(self) -> Iterable[tuple[DeploymentState, Replica]]:
        states = (state for app in self.applications.values() for state in app.deployments.values())
        return ((state, replica) for state in states for replica in state.stored.replicas.values())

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
