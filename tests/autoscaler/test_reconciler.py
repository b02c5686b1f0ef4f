import itertools
import random

import msgspec
import pytest

from obsray.autoscaler import config
from obsray.autoscaler.machines import MACHINE_LABEL, TYPE_LABEL, Machine
from obsray.autoscaler.packing import Shape
from obsray.autoscaler.reconciler import Drain, Launch, Reconciler, Terminate
from obsray.autoscaler.reports import DRAIN_PREFIX, Report
from obsray.autoscaler.scheduler import Demand as Wanted
from obsray.base.layout import HeadInfo
from obsray.base.resources import to_units
from obsray.wire.messages.base import Demand, NodeView
from obsray.wire.messages.control import Backlog, ClusterState, NodeStatus

FILE = """
cluster_name: test
max_workers: {most}
launch_timeout_s: 30
head_node_type: head
available_node_types:
  head: {{}}
  cpu: {{resources: {{CPU: 1}}, min_workers: {least}, idle_timeout_s: 10}}
"""


class World:
    """A cluster and a provider that do only what a test tells them to."""

    def __init__(self, least=0, most=3):
        self.now = 0.0
        self.machines = {}
        self.nodes = {}
        self.backlog = []
        self.requested = []
        self.reports = []
        self.terminated = []
        self._ids = (f"m{number}" for number in itertools.count())
        self.restart(least, most)

    def restart(self, least=0, most=3):
        self.reconciler = Reconciler(config.parse(FILE.format(least=least, most=most)), self._ids.__next__)

    def want(self, count, reason="INFEASIBLE", resources=None, **fields):
        demand = Demand(to_units({"CPU": 1} if resources is None else resources), **fields)
        self.backlog = [Backlog(demand, count, reason, "crunch")] if count else []

    def join(self, machine_id, **resources):
        total = to_units({"CPU": 1, **resources})
        self.nodes[machine_id] = NodeStatus(
            NodeView(f"n-{machine_id}", total, dict(total), {MACHINE_LABEL: machine_id}), 0, []
        )

    def end(self, machine_id, **fields):
        self.machines[machine_id] = Machine(machine_id, "cpu", ended=True, **fields)
        if machine_id in self.nodes:
            self.nodes[machine_id].view.state = "DEAD"

    def step(self, seconds=1.0):
        self.now += seconds
        state = ClusterState(HeadInfo("c", "h", "", ""), list(self.nodes.values()), self.backlog, [])
        before = len(self.reports)
        for order in self.reconciler.step(self.now, state, list(self.machines.values()), self.requested):
            match order:
                case Launch(machine_id, kind):
                    self.machines[machine_id] = Machine(machine_id, kind)
                case Terminate(machine_id):
                    self.terminated.append(machine_id)
                    self.end(machine_id)
                    del self.machines[machine_id]
                case Drain(node_id, why, report):
                    view = self.nodes[node_id[2:]].view
                    view.state, view.drain_reason = "DRAINING", DRAIN_PREFIX + why
                    self.reports.append(report)
                case Report():
                    self.reports.append(order)
        return {
            r.name.partition(".")[2]: r for r in self.reports[before:] if r.name != "autoscaler.unblocked"
        }


def test_a_launch_names_its_demand_and_is_not_repeated_while_it_starts():
    world = World()
    world.want(2)
    report = world.step()["scaled_up"]
    assert report.message == "launching 2 nodes of type cpu for 2 x crunch (CPU: 1)"
    assert report.attributes["demand"] == [
        {"source": "work", "resources": {"CPU": 1}, "count": 2, "label": "crunch"}
    ]
    assert world.step() == {}
    world.join("m0")
    assert world.step()["node_joined"].attributes["seconds"] == 2


@pytest.mark.parametrize(
    "fields",
    [{"strategy": "GROUP", "target": "g"}, {"strategy": "NODE", "target": "n"}, {"reason": "RUNTIME_ENV"}],
)
def test_work_that_a_new_node_would_not_help_launches_none(fields):
    world = World()
    world.want(2, **fields)
    assert world.step() == {}


def test_many_actors_that_take_nothing_get_one_node():
    world = World()
    world.want(50, resources={}, capacity=to_units({"CPU": 1}))
    assert world.step()["scaled_up"].attributes["count"] == 1


def test_blocked_demand_is_reported_once_however_its_count_moves():
    world = World(most=1)
    world.want(5)
    assert "max_workers is reached" in world.step()["blocked"].message
    world.want(9)
    assert world.step() == {}
    world.want(0)
    world.step()
    assert world.reports[-1].name == "autoscaler.unblocked"


def test_an_idle_node_is_drained_and_its_machine_ended_only_after_it_has_left():
    world = World()
    world.want(1)
    world.step()
    world.join("m0")
    world.want(0)
    world.nodes["m0"].idle_seconds = 9
    assert "scaled_down" not in world.step()
    world.nodes["m0"].idle_seconds = 11
    assert world.step()["scaled_down"].reason == "IDLE"
    assert (world.step(100), world.terminated) == ({}, [])
    world.end("m0")
    assert (world.step(), world.terminated) == ({}, ["m0"])


def test_the_minimum_and_requested_nodes_stay_however_idle():
    world = World(least=1)
    world.requested = [Wanted(Shape(to_units({"CPU": 1})), 3, "request_resources")]
    world.step()
    for machine_id in world.machines:
        world.join(machine_id)
        world.nodes[machine_id].idle_seconds = 1000
    assert "scaled_down" not in world.step()
    world.requested = []
    world.step()
    assert sorted(node.view.state for node in world.nodes.values()) == ["ALIVE", "DRAINING", "DRAINING"]


def test_failed_launches_back_off_for_longer_each_round_until_one_joins():
    world = World()
    world.want(2)
    world.step()
    pauses = []
    for _ in range(4):
        for machine_id in list(world.machines):
            world.end(machine_id, note="quota exceeded")
        reports = world.step()
        assert "quota exceeded" in reports["launch_failed"].message
        pauses.append(pause := reports["launch_failed"].attributes["backoff_seconds"])
        world.step(pause - 0.5)
        assert not world.machines
        assert [each.reason for each in world.reconciler.plan.blocked] == ["BACKING_OFF"]
        assert world.step(0.5)["scaled_up"].attributes["count"] == 2
    assert pauses == [2, 4, 8, 16]
    good, bad = world.machines
    world.join(good)
    world.step()
    world.end(bad)
    assert world.step()["launch_failed"].attributes["backoff_seconds"] == 2


def test_a_machine_that_never_joins_is_reported_with_what_held_it_and_ended():
    world = World()
    world.want(1)
    world.step()
    world.machines["m0"] = Machine("m0", "cpu", note="ImagePullBackOff")
    assert "ImagePullBackOff" in world.step()["launch_waiting"].message
    assert world.step(28) == {}
    cause = world.step(2)["launch_failed"].attributes["cause"]
    assert cause == "it did not join in 30 s (launch_timeout_s). ImagePullBackOff"
    assert world.terminated == ["m0"]


def test_a_lost_node_is_reported_with_the_providers_reason_and_replaced():
    world = World(least=1)
    world.step()
    world.join("m0")
    world.step()
    world.machines["m0"] = Machine("m0", "cpu", ended=True, note="OOM-killed", reason="OUT_OF_MEMORY")
    reports = world.step()
    assert (reports["node_lost"].reason, reports["node_lost"].node_id) == ("OUT_OF_MEMORY", "n-m0")
    assert reports["scaled_up"].attributes["machines"] == ["m1"]


def test_a_restarted_autoscaler_adopts_machines_and_drains_down_to_a_lower_limit():
    world = World()
    world.want(3)
    world.step()
    for machine_id in world.machines:
        world.join(machine_id)
    world.restart(most=3)
    assert world.step() == {}
    world.restart(most=1)
    assert world.step()["scaled_down"].reason == "MAX_WORKERS"
    assert [node.view.state for node in world.nodes.values()].count("ALIVE") == 1


def test_memory_that_a_type_does_not_declare_is_learnt_from_its_first_node():
    world = World(least=1)
    world.want(2, resources={"CPU": 1, "memory": 800})
    assert world.step()["blocked"].reason == "NO_NODE_TYPE"
    world.join("m0", memory=1000)
    assert world.step()["scaled_up"].attributes["count"] == 1


@pytest.mark.parametrize("seed", range(20))
def test_under_random_faults_limits_hold_and_afterwards_the_cluster_settles_at_its_minimum(seed):
    rng = random.Random(seed)
    world, tasks = World(least=1, most=4), 0
    for tick in range(900):
        faulty = tick < 200
        tasks += rng.choice([0] * 15 + [12]) if faulty else 0
        for machine_id, machine in list(world.machines.items()):
            node = world.nodes.get(machine_id)
            if faulty and rng.random() < 0.05:
                world.end(machine_id)
                if rng.random() < 0.5:
                    del world.machines[machine_id]
            elif machine.ended:
                continue
            elif node is None and rng.random() < 0.3:
                world.join(machine_id)
            elif node and node.view.state == "DRAINING":
                world.end(machine_id)
            elif node:
                busy, tasks = tasks > 0, max(0, tasks - 1)
                view = msgspec.structs.replace(node.view, available={} if busy else dict(node.view.total))
                world.nodes[machine_id] = NodeStatus(view, 0 if busy else node.idle_seconds + 1, [])
        if faulty and rng.random() < 0.02:
            world.restart(least=1, most=4)
        world.nodes = {key: node for key, node in world.nodes.items() if key in world.machines}
        world.want(tasks)
        world.step()
        assert len(world.machines) <= 4
        if not faulty and not tasks and len(world.machines) == 1 and world.nodes:
            return
    pytest.fail(f"{tasks} tasks and {len(world.machines)} machines are left")


def test_nodes_whose_machines_only_an_earlier_head_knew_are_counted_and_drained_when_idle():
    world = World(least=2)
    world.step()
    for machine_id in list(world.machines):
        world.join(machine_id)
        world.nodes[machine_id].view.labels[TYPE_LABEL] = "cpu"
    world.machines.clear()
    world.restart(least=2)
    world.step()
    assert world.machines == {} and len(world.reconciler.nodes) == 2
    world.restart(least=1)
    world.nodes["m0"].idle_seconds = 60
    world.step()
    assert [status.view.state for status in world.nodes.values()] == ["DRAINING", "ALIVE"]
    world.nodes["m0"].view.state = world.nodes["m1"].view.state = "DEAD"
    world.step()
    lost = [report.attributes["machine"] for report in world.reports if report.name == "autoscaler.node_lost"]
    assert (lost, list(world.machines)) == (["m1"], ["m2"])
