import collections
import os

import pytest

from obsray.base import resources
from obsray.wire.messages import control
from obsray.wire.messages.base import Demand, Failure
from obsray.wire.messages.calls import Arguments
from tests.simulation.world import JOB, NODE_TIMEOUT, TaskRequest, World

SHAPES = [{"CPU": 1}, {"CPU": 2}, {"CPU": 0.5}, {"CPU": 1, "GPU": 1}, {"GPU": 0.5}]
LARGE = {"CPU": 16, "GPU": 8}


def check_resource_accounts(world):
    """No resource is granted twice, in a node or in a bundle."""
    for node in world.nodes.values():
        local = node.core.resources
        grants = [lease.allocation for lease in node.core.local.leases.values()]
        grants += [each.share for each in local.reservations]
        for pool in [local.node, *(each.pool for each in local.reservations)]:
            granted = {}
            for grant in grants:
                if grant.pool is pool:
                    resources.add(granted, grant.amounts)
            assert all(units >= 0 for units in (*pool.available.values(), *pool.gpus.values()))
            assert resources.add(granted, pool.available) == pool.total


class Scenario:
    def __init__(self, seed):
        self.world = World(seed)
        self.rng = self.world.rng
        self.head = self.world.add_node({"CPU": 2})
        for _ in range(3):
            self.add_node()
        self.world.after_step = lambda: check_resource_accounts(self.world)
        self.tasks, self.finished = 0, collections.Counter()
        self.actors, self.groups = [], []

    def ask(self, request):
        self.head.core.gcs.ask(request)

    def demand(self):
        return Demand(resources.to_units(self.rng.choice(SHAPES)), self.rng.choice(["DEFAULT", "SPREAD"]))

    def other_node(self):
        return self.rng.choice(list(self.world.nodes.values())[1:])

    def add_node(self):
        self.world.add_node(self.rng.choice([{"CPU": 4}, {"CPU": 2, "GPU": 2}]))

    def submit_task(self):
        number = self.tasks = self.tasks + 1
        TaskRequest(
            self.world,
            self.head,
            self.demand(),
            self.rng.uniform(0.01, 3),
            lambda _: self.finished.update([number]),
        )

    def create_actor(self):
        demand = self.demand()
        if self.groups and self.rng.random() < 0.3:
            demand = Demand({"CPU": 100}, "GROUP", self.rng.choice(self.groups))
        self.actors.append(f"actor{len(self.actors)}")
        restarts = self.rng.choice([0, 1, -1])
        self.ask(control.RegisterActor(control.ActorSpec(
            self.actors[-1], "A", JOB, "driver@node0@h:1", demand, max_restarts=restarts, arguments=Arguments(b"")
        )))  # fmt: skip

    def kill_actor(self):
        if self.actors:
            restart, token = self.rng.random() < 0.5, str(self.rng.random())
            self.ask(
                control.KillActor(
                    self.rng.choice(self.actors), Failure("KILLED", ""), restart, request_id=token
                )
            )

    def create_group(self):
        self.groups.append(f"group{len(self.groups)}")
        bundles = [{"CPU": resources.UNIT}] * self.rng.randint(1, 3)
        strategy = self.rng.choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
        self.ask(control.CreateGroup(control.GroupSpec(self.groups[-1], "job", bundles, strategy)))

    def remove_group(self):
        if self.groups:
            self.ask(control.RemoveGroup(self.rng.choice(self.groups)))

    def crash_worker(self):
        node = self.other_node()
        if leases := [lease for lease in node.core.local.leases.values() if lease.worker]:
            node.kill(self.rng.choice(leases), Failure("WORKER_DIED", ""))

    def crash_node(self):
        if (node := self.other_node()).running:
            node.exit()

    def drain_node(self):
        self.ask(control.DrainNode(self.other_node().node_id, "", self.rng.choice([0.5, 5])))

    def partition_node(self):
        self.world.partition(self.other_node(), self.rng.choice([1, NODE_TIMEOUT + 3]))

    def stir(self):
        weights = {
            self.submit_task: 12, self.create_actor: 5, self.kill_actor: 2, self.create_group: 2, self.remove_group: 1,
            self.crash_worker: 2, self.crash_node: 0.5, self.drain_node: 0.7, self.partition_node: 0.7,
            self.add_node: 1, self.world.crash_gcs: 1,
        }  # fmt: skip
        for action in self.rng.choices(list(weights), list(weights.values()), k=50):
            action()
            self.world.run(self.rng.expovariate(4))


@pytest.mark.parametrize("seed", range(int(os.environ.get("OBSRAY_TEST_SEEDS", 12))))
def test_the_cluster_stays_safe_under_faults_and_settles_after_them(seed):
    scenario = Scenario(seed)
    world = scenario.world
    scenario.stir()
    world.faulty = False
    for _ in range(3):
        world.add_node(LARGE)
    world.run(2 * NODE_TIMEOUT + 10)

    assert scenario.finished == dict.fromkeys(range(1, scenario.tasks + 1), 1)
    running = [node for node in world.nodes.values() if node.running]
    assert {node.node_id for node in running} == set(world.gcs.nodes.views.live)
    assert all(view.state == "ALIVE" for view in world.gcs.nodes.views.live.values())
    living = world.gcs.actors.records.living
    assert {actor.life.state for actor in living.values()} <= {"ALIVE"}
    hosted = [
        (lease.request.actor_id, node.node_id)
        for node in running
        for lease in node.core.local.leases.values()
    ]
    assert sorted(hosted) == sorted((actor_id, actor.life.node_id) for actor_id, actor in living.items())
    groups = [status for status in world.gcs.groups.statuses() if status.state != "REMOVED"]
    assert {status.state for status in groups} <= {"CREATED"}
    reserved = [
        (each.group_id, each.index, node.node_id)
        for node in running
        for each in node.core.resources.reservations
    ]
    assert sorted(reserved) == sorted(
        (g.spec.group_id, *placed) for g in groups for placed in enumerate(g.nodes)
    )

    world.gcs.shut_down(Failure("SHUTDOWN", ""))
    entities = {event.entity_id for event in world.events}
    endings = [event.entity_id for event in world.events if event.name.endswith((".dead", ".removed"))]
    assert sorted(endings) == sorted(entities)
    assert entities >= {*scenario.actors, *scenario.groups}
    last = {event.entity_id: event.name for event in world.events}
    assert all(name.endswith((".dead", ".removed")) for name in last.values())
    drains = collections.Counter(event.entity_id for event in world.events if event.name == "node.draining")
    assert set(drains.values()) <= {1}
