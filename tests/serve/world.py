"""The controller's deciding code and its store, under a simulated clock and cluster."""

import contextlib
import itertools
import pickle
import types

from obsray import serve
from obsray.serve.build import Plan, build
from obsray.serve.config import HTTPOptions
from obsray.serve.context import DeploymentID
from obsray.serve.control.controller import _load_policy
from obsray.serve.control.reconciler import Reconciler
from obsray.serve.control.records import Settings
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node, covers
from obsray.serve.control.store import Store
from obsray.telemetry import catalogue


class Model:
    def __init__(self, *others):
        pass

    def reconfigure(self, config):
        pass


def model(*others, name="Model", **options):
    return serve.deployment(Model, name, **options).bind(*others)


class Killed(Exception):
    """The controller's process ends here."""


class Values(dict):
    def __init__(self, before_change):
        self._before_change = before_change

    def keys(self, prefix):
        return [key for key in self if key.startswith(prefix)]

    def put(self, key, value):
        self._before_change()
        self[key] = value

    def delete(self, key):
        self._before_change()
        self.pop(key, None)


class World:
    """Replicas of the version `broken`, and the user_config `broken`, fail. Those of `slow` never come up."""

    def __init__(self, cpus=(100,), pack=False, stored=()):
        self.now = 1000.0
        self.events = []
        self.totals = {f"n{number}": {"CPU": count} for number, count in enumerate(cpus)}
        self.deadlines = {}
        self.on_event = lambda event: None
        self.writes_until_killed = None
        self.values = Values(self._may_die)
        self.values.update(stored)
        self._ids = (f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}" for number in itertools.count(1))
        self._pack = pack
        self.restart_controller()

    def _may_die(self):
        if self.writes_until_killed is not None:
            self.writes_until_killed -= 1
            if self.writes_until_killed < 0:
                self.writes_until_killed = None
                raise Killed

    def _record(self, name, entity_id, **fields):
        self._may_die()
        assert set(fields["attributes"]) <= set(catalogue.events()[name].attributes)
        assert fields.get("reason") in (None, *catalogue.reasons())
        self.events.append(
            types.SimpleNamespace(name=name, entity_id=entity_id, time=self.now, fields=fields)
        )
        return self.on_event(self.events[-1]) or f"writer:{len(self.events)}"

    def deploy(self, app, name="app", **plan):
        spec = build(app, Plan(name, **{"route_prefix": f"/{name}", **plan})).spec
        return self.ask(lambda: self.reconciler.deploy(spec, self.now))

    def roll_back(self, to=None):
        request_id = next(self._ids)
        return self.ask(lambda: self.reconciler.roll_back("app", to, self.now, request_id))

    def ask(self, request):
        """As a client does: again, if the controller dies before it answers."""
        while True:
            controller, answer = self.reconciler, request()
            self.step()
            if controller is self.reconciler:
                return answer

    def restart_controller(self):
        while True:
            with contextlib.suppress(Killed):
                self.store = Store(self.values, self._record)
                self.settings, applications = self.store.load(Settings(id="serve", http=HTTPOptions()))
                self.store.settle_doubts({event.fields["attributes"]["change"] for event in self.events})
                break
        self.reconciler = Reconciler(lambda: next(self._ids), Scaler(_load_policy), self._pack)
        self.reconciler.restore(applications, self.now)
        self.step()

    @property
    def app(self):
        return self.reconciler.applications["app"]

    def state(self, name="Model", app="app"):
        return self.reconciler.deployment(DeploymentID(name, app))

    def replicas(self):
        states = [
            state for app in self.reconciler.applications.values() for state in app.deployments.values()
        ]
        return [(state, replica) for state in states for replica in state.stored.replicas.values()]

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
        try:
            for change in changes:
                self.store.commit(change.app.stored)
        except Killed:
            self.restart_controller()
            return []
        for change in changes:
            for state in change.deployments:
                state.moved.clear()
            self.act(change.app)
        return changes

    def act(self, app):
        """What the controller does once a step is stored."""

    def finish_versions(self):
        for name, app in self.reconciler.applications.items():
            for version in app.active:
                if version.closed_at is not None and not self.has_requests(version):
                    app.drained(version.number, version.closed_at, ())
                    self.reconciler.dirty.add(name)

    def has_requests(self, version):
        return False

    def kill(self, state, replica):
        state.failed(replica, "ACTOR_DIED", "It died.", self.now, {"signal": "SIGKILL"})
        self.reconciler.dirty.add(state.key.app_name)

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
            on_trial = self.reconciler.applications[state.key.app_name].candidate is not None
            state.reconfigure_failed(
                replica, "reconfigure raised KeyError: 'scale'\nTraceback...", self.now, on_trial
            )
        elif replica.state in ("STARTING", "UPDATING", "RECOVERING") and options.version != "slow":
            state.ready(replica)
        else:
            return
        self.reconciler.dirty.add(state.key.app_name)

    def run(self, seconds=60, check=lambda: None):
        for _ in range(int(seconds * 2)):
            for state, replica in self.replicas():
                self.advance(state, replica)
            self.finish_versions()
            self.step(0.5)
            check()

    def versions(self, name="Model"):
        return sorted(replica.spec.options.version for replica in self.state(name).serving())

    def named(self, name):
        return [event for event in self.events if event.name == name]
