"""The controller's deciding code under a simulated clock and cluster."""

import itertools
import pickle
import types

import msgspec

from obsray import serve
from obsray.serve.build import Plan, build
from obsray.serve.context import DeploymentID
from obsray.serve.control import store
from obsray.serve.control.controller import _load_policy
from obsray.serve.control.reconciler import Reconciler
from obsray.serve.control.records import Application, Deployment
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node, covers
from obsray.telemetry import catalogue


class Model:
    def __init__(self, *others):
        pass

    def reconfigure(self, config):
        pass


def model(*others, name="Model", **options):
    return serve.deployment(Model, name, **options).bind(*others)


class World:
    """Replicas of the version `broken`, and the user_config `broken`, fail."""

    def __init__(self, cpus=(100,), pack=False):
        self.now = 1000.0
        self.events = []
        self.totals = {f"n{number}": {"CPU": count} for number, count in enumerate(cpus)}
        self.deadlines = {}
        self.on_event = lambda event: None
        self._ids = (f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}" for number in itertools.count(1))
        self._pack = pack
        self.reconciler = self._reconciler()
        self.step()

    def _reconciler(self):
        return Reconciler(self._record, lambda: next(self._ids), Scaler(_load_policy), self._pack)

    def _record(self, name, entity_id, **fields):
        assert set(fields["attributes"]) <= set(catalogue.events()[name].attributes)
        assert fields.get("reason") in (None, *catalogue.reasons())
        self.events.append(
            types.SimpleNamespace(name=name, entity_id=entity_id, time=self.now, fields=fields)
        )
        return self.on_event(self.events[-1]) or f"writer:{len(self.events)}"

    def deploy(self, app, name="app", **plan):
        self.reconciler.deploy(build(app, Plan(name, **{"route_prefix": f"/{name}", **plan})).spec, self.now)
        self.step()

    def restart_controller(self):
        def stored(record, kind):
            return store.decode(msgspec.json.encode(record), kind)

        applications = [stored(app, Application) for app in self.reconciler.applications.values()]
        deployments = [stored(state.stored, Deployment) for state in self.reconciler.deployments.values()]
        self.reconciler = self._reconciler()
        self.reconciler.restore(applications, deployments)
        self.step()

    def state(self, name="Model", app="app"):
        return self.reconciler.deployments[DeploymentID(name, app)]

    def replicas(self):
        return [
            (state, r)
            for state in self.reconciler.deployments.values()
            for r in state.stored.replicas.values()
        ]

    def nodes(self):
        nodes = {}
        for node_id, total in self.totals.items():
            held = sum(
                r.spec.options.resources().get("CPU", 0) for _, r in self.replicas() if r.node_id == node_id
            )
            free = {"CPU": total["CPU"] - held}
            deadline = self.deadlines.get(node_id)
            nodes[node_id] = Node(
                node_id, total, free, node_id == "n0", draining=bool(deadline), deadline=deadline
            )
        return nodes

    def step(self, seconds=0.0):
        self.now += seconds
        self.reconciler.set_nodes(self.nodes())
        changes = self.reconciler.step(self.now)
        for state in changes.deployments.values():
            state.moved.clear()
        return changes

    def advance(self, state, replica):
        """What the replica's actor would do next."""
        options = replica.spec.options
        bad_config = replica.spec.user_config and pickle.loads(replica.spec.user_config) == "broken"
        if replica.state == "STOPPING":
            state.stopped(replica)
        elif replica.state == "STARTING" and replica.node_id is None:
            if replica.launched and replica.actor_id is None:
                state.launched(replica, f"ac{replica.id}")
            fitting = [
                n.id for n in self.nodes().values() if not n.draining and covers(n.free, options.resources())
            ]
            if not replica.launched or not fitting:
                return
            state.placed(replica, replica.planned_node if replica.planned_node in fitting else fitting[0], 1)
        elif replica.state == "STARTING" and (options.version == "broken" or bad_config):
            state.failed(
                replica, "EXCEPTION", "Its constructor raised OSError: no weights\nTraceback...", self.now
            )
        elif replica.state == "UPDATING" and bad_config:
            state.reconfigure_failed(replica, "reconfigure raised KeyError: 'scale'\nTraceback...", self.now)
        elif replica.state in ("STARTING", "UPDATING", "RECOVERING"):
            state.ready(replica)
        else:
            return
        self.reconciler.dirty.add(state.key)

    def run(self, seconds=60, check=lambda: None):
        for _ in range(int(seconds * 2)):
            for state, replica in self.replicas():
                self.advance(state, replica)
            self.step(0.5)
            check()

    def versions(self, name="Model"):
        return sorted(replica.spec.options.version for replica in self.state(name).serving())

    def named(self, name):
        return [event for event in self.events if event.name == name]
