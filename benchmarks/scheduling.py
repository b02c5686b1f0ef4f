"""How the cost of a placement grows with the cluster: python -m benchmarks.scheduling

The simulation runs the real GCS and raylet decision code. Tasks are submitted at the head until they fill half
of the CPUs, and the time inside `ClusterResourceScheduler.place` is taken.
"""

import time

from benchmarks import harness
from obsray.base import resources
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler
from obsray.wire.messages.base import Demand
from tests.simulation.world import TaskRequest, World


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
            TaskRequest(world, head, Demand(resources.to_units({"CPU": 1})), 0.3, lambda at: done.append(at))
        while len(done) < nodes:
            world.run(0.1)
    finally:
        ClusterResourceScheduler.place = place
    return f"{nodes:,}", len(set(done)), f"{len(spent) / nodes:.1f}", f"{1e6 * sum(spent) / len(spent):,.0f}"


if __name__ == "__main__":
    header = ("Nodes and tasks", "Nodes used", "Decisions a task", "One decision, µs")
    harness.print_table(header, [simulate(nodes) for nodes in (10, 100, 1000)])
