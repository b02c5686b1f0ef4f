"""The planner's time for 10,000 demands on 1,000 nodes: python -m benchmarks.autoscaler"""

import argparse
import random
import statistics
import time

from benchmarks import harness
from obsray.autoscaler.packing import Shape
from obsray.autoscaler.scheduler import Demand, Group, Kind, Node, ResourceDemandScheduler
from obsray.base.resources import to_units

GIB = 1 << 30
KINDS = [
    Kind("small", to_units({"CPU": 8, "memory": 32 * GIB}), {"zone": "a"}, max_workers=5000),
    Kind("large", to_units({"CPU": 64, "memory": 256 * GIB}), {"zone": "b"}, max_workers=5000),
    Kind("memory", to_units({"CPU": 16, "memory": 512 * GIB}), {"zone": "a"}, max_workers=5000),
    Kind("gpu", to_units({"CPU": 32, "GPU": 8, "memory": 256 * GIB}), {"zone": "b"}, max_workers=5000),
]


def nodes(rng: random.Random, count: int) -> list[Node]:
    """Each resource of each node is used to its own random degree."""
    made = []
    for index in range(count):
        kind = rng.choice(KINDS)
        free = {name: int(amount * rng.random()) for name, amount in kind.resources.items()}
        made.append(Node(f"node {index}", kind.name, kind.resources, free, kind.labels))
    return made


def shape(rng: random.Random) -> Shape:
    wanted = {"CPU": rng.randint(1, 800) / 100, "memory": rng.randint(1, 32 * GIB)}
    if rng.random() < 0.1:
        wanted["GPU"] = rng.choice([0.5, 1, 2])
    return Shape(to_units(wanted), {"zone": "b"} if rng.random() < 0.1 else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round in place of five")
    rounds = 1 if parser.parse_args().quick else 5
    rng = random.Random(7)
    cluster = nodes(rng, 1000)
    strategies = ("PACK", "SPREAD", "STRICT_SPREAD")
    cases: dict[str, tuple[list[Demand], list[Group]]] = {
        "50 shapes, 200 tasks of each": ([Demand(shape(rng), 200) for _ in range(50)], []),
        "10,000 different shapes": ([Demand(shape(rng)) for _ in range(10_000)], []),
        "1,000 groups of 10 bundles": (
            [],
            [Group([shape(rng)] * 10, strategies[n % 3], str(n)) for n in range(1000)],
        ),
    }
    scheduler = ResourceDemandScheduler(KINDS, max_workers=10_000, upscaling_speed=1000)
    rows = []
    for name, (demands, groups) in cases.items():
        times = []
        for _ in range(rounds):
            started = time.perf_counter()
            plan = scheduler.plan(cluster, demands, groups)
            times.append(time.perf_counter() - started)
        launched = sum(launch.count for launch in plan.launches.values())
        rows.append([name, f"{statistics.median(times) * 1000:.0f} ms", launched, len(plan.blocked)])
    harness.print_table(
        ["10,000 demands on 1,000 nodes", "Median time to plan", "Nodes launched", "Blocked"], rows
    )


if __name__ == "__main__":
    main()
