"""How the cost of scheduling grows with the cluster: python -m benchmarks.scheduling [--quick]

The first table runs the real GCS and raylet decision code in the simulation. Tasks are submitted at the head until
they fill half of the CPUs, and the time inside `ClusterResourceScheduler.place` is taken. That includes building
the index and keeping it up to date.

The second takes each kind of answer alone. Every node has a different amount of memory free, every demand asks for
a different amount, and one node's view changes before each placement.

The third counts what the GCS sends to one raylet while every node starts and ends tasks as fast as it reports them.
"""

import random
import statistics
import sys
import time
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import harness
from obsray.base import resources
from obsray.runtime.gcs.nodes import NodeTable
from obsray.runtime.scheduling.outcomes import Busy, Infeasible, Placed, explain
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler
from obsray.wire import messages
from obsray.wire.messages.base import Demand, Holder, NodeView
from obsray.wire.messages.cluster import Report
from tests.simulation.world import TaskRequest, World

CPUS, MEMORY = 16, 64 << 30
ONE_CPU = resources.to_units({"CPU": 1})


def simulate(nodes):
    world, spent, done = World(0, faulty=False), [], []
    head, *_ = (world.add_node({"CPU": 2}) for _ in range(nodes))
    world.run(0.5)
    place = ClusterResourceScheduler.place

    def timed(*args, **kwargs):
        began = time.perf_counter()
        outcome = place(*args, **kwargs)
        spent.append(time.perf_counter() - began)
        return outcome

    ClusterResourceScheduler.place = timed
    try:
        for _ in range(nodes):
            TaskRequest(world, head, Demand(ONE_CPU), 0.3, lambda at: done.append(at))
        while len(done) < nodes:
            world.run(0.1)
    finally:
        ClusterResourceScheduler.place = place
    return f"{nodes:,}", len(set(done)), f"{len(spent) / nodes:.1f}", f"{1e6 * sum(spent) / len(spent):,.0f}"


def busy_node(rng):
    node_id, total = rng.randbytes(16).hex(), resources.to_units({"CPU": CPUS, "memory": MEMORY})
    labels = {"ray.io/node-id": node_id, "zone": rng.choice("abc")}
    view = NodeView(node_id, total, total, labels, address=f"{node_id}@{node_id}@10.0.0.1:40000")
    for _ in range(CPUS // 2):
        view = after_a_task(rng, view)
    return view


def after_a_task(rng, view):
    """One task has ended and another has begun."""
    holders = [*view.holders[1 - CPUS // 2 :], Holder("worker", rng.randbytes(16).hex(), "train", ONE_CPU)]
    free = resources.to_units({"CPU": rng.randint(1, CPUS // 2), "memory": rng.randint(1, MEMORY)})
    return replace(view, available=free, holders=holders, version=view.version + 1)


def answers(count):
    rng, nodes = random.Random(0), ClusterResourceManager()
    for _ in range(count):
        nodes.update(busy_node(rng))
    scheduler, node_ids, row = ClusterResourceScheduler(nodes, rng), list(nodes.live), [f"{count:,}"]
    for kind, cpus, options in [
        (Placed, 1, {}),
        (Placed, 1, {"strategy": "SPREAD", "selectors": [{"zone": "!a"}]}),
        (Busy, CPUS, {}),
        (Infeasible, CPUS + 1, {}),
    ]:
        placing, explaining = [], []
        for _ in range(500):
            nodes.update(after_a_task(rng, nodes.live[rng.choice(node_ids)]))
            demand = Demand(
                resources.to_units({"memory": rng.randint(1, MEMORY >> 6), "CPU": cpus}), **options
            )
            began = time.perf_counter()
            outcome = scheduler.place(demand, node_ids[0])
            placed = time.perf_counter()
            assert type(outcome) is kind
            placing.append(placed - began)
            if kind is not Placed:
                explain(outcome, demand.resources)
                explaining.append(time.perf_counter() - placed)
        row += [f"{1e6 * statistics.median(spent):.0f}" for spent in (placing, explaining) if spent]
    return row


class Traffic(NamedTuple):
    bytes_a_second: float
    messages_a_second: float
    oldest_view_seconds: float


class Listener:
    """The GCS's effects, of which only what is sent to one raylet is kept."""

    def __init__(self):
        self.time, self.node_id, self.heard = 0.0, None, []

    def now(self):
        return self.time

    def send(self, node_id, message):
        if node_id == self.node_id:
            self.heard.append((self.time, message))

    def load(self, *_):
        return ()

    save = record = load


def traffic(count, seconds):
    rng, listener = random.Random(0), Listener()
    table, views = NodeTable(listener, 10, 10, None), [busy_node(rng) for _ in range(count)]
    for view in views:
        table.report(Report(view))
    listener.node_id, warm_up = views[0].node_id, 1.5
    for step in range(int((warm_up + seconds) * 20)):
        listener.time = step / 20
        views = [after_a_task(rng, view) for view in views]
        for view in views:
            table.report(Report(view))
        table.gossip()
    last, oldest = {}, 0.0
    for at, message in listener.heard:
        for each in (*message.views, *message.changes):
            oldest, last[each.node_id] = max(oldest, at - last.get(each.node_id, 0.0)), at
    sizes = [len(messages.encode(message)) for at, message in listener.heard if at >= warm_up]
    return Traffic(sum(sizes) / seconds, len(sizes) / seconds, oldest)


def traffic_row(count):
    found = traffic(count, seconds=4)
    return f"{count:,}", f"{found[0] / 1000:.0f}", f"{found[1]:.0f}", f"{found[2]:.2f}"


if __name__ == "__main__":
    sizes = (10, 100, 1000)
    header = ("Nodes and tasks", "Nodes used", "Decisions a task", "One decision, µs")
    harness.print_table(
        header, [simulate(nodes) for nodes in (sizes[:2] if "--quick" in sys.argv else sizes)]
    )
    header = (
        "Nodes",
        "Placed, µs",
        "Spread by label",
        "Busy",
        "Its explanation",
        "Infeasible",
        "Its explanation",
    )
    harness.print_table(header, [answers(nodes) for nodes in sizes])
    header = ("Busy nodes", "To each, kB/s", "Messages a second", "Oldest view, s")
    harness.print_table(header, [traffic_row(nodes) for nodes in sizes])
