"""What ten times the waiting work costs, in time and in events: python -m benchmarks.waiting [SIZE]

Each kind of work is queued all at once on a fresh node of 2 CPUs, first SIZE of it (100) and then ten times
that. The time runs from the first submission until all of it has run or, if it never can, until as many
ordinary tasks have run beside it. Events are all that the history has gained by then.
"""

import sys
import time
from pathlib import Path

from benchmarks import harness

MIB = 1 << 20


def nap():
    time.sleep(0.005)


class Small:
    def ping(self):
        pass


def tasks_with_their_own_memory(ray, count):
    task = ray.remote(nap)
    ray.get([task.options(memory=MIB + size).remote() for size in range(count)])


def tasks_that_memory_holds_back(ray, count):
    task, most = ray.remote(nap), int(ray.cluster_resources()["memory"] * 0.6)
    ray.get([task.options(memory=most - size).remote() for size in range(count)])


def infeasible_tasks(ray, count):
    task = ray.remote(nap)
    waiting = [task.options(resources={f"device{number}": 1}).remote() for number in range(count)]
    tasks_with_their_own_memory(ray, len(waiting))


def infeasible_actors(ray, count):
    actor = ray.remote(Small)
    waiting = [actor.options(num_cpus=3 + number).remote() for number in range(count)]
    tasks_with_their_own_memory(ray, len(waiting))


def actors(ray, count):
    actor = ray.remote(num_cpus=1)(Small)
    for each in [actor.remote() for _ in range(count)]:
        ray.get(each.ping.remote())
        ray.kill(each)


def placement_groups(ray, count):
    for group in [ray.util.placement_group([{"CPU": 1}]) for _ in range(count)]:
        ray.get(group.ready())
        ray.util.remove_placement_group(group)


def tasks_that_wait_for_their_groups(ray, count):
    task, inside = ray.remote(nap), ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    groups = [ray.util.placement_group([{"CPU": 1, "memory": MIB + size}]) for size in range(count)]
    results = [task.options(scheduling_strategy=inside(group)).remote() for group in groups]
    for group, result in zip(groups, results, strict=True):
        ray.get(result)
        ray.util.remove_placement_group(group)


KINDS = (
    tasks_with_their_own_memory, tasks_that_memory_holds_back, infeasible_tasks, infeasible_actors, actors,
    placement_groups, tasks_that_wait_for_their_groups,
)  # fmt: skip


def measure(name, count):
    ray = harness.engine()

    def events():
        return ray.events.sql("select count(*) n from events").to_pylist()[0]["n"]

    ray.init(num_cpus=2)
    tasks_with_their_own_memory(ray, 4)
    before, began = events(), time.perf_counter()
    globals()[name](ray, count)
    harness.report(seconds=time.perf_counter() - began, events=events() - before)


def compare(size):
    rows = []
    for kind in KINDS:
        few, many = (harness.run(Path(__file__), "obsray", kind.__name__, n) for n in (size, 10 * size))
        row = [kind.__name__.replace("_", " ").capitalize()]
        for name in ("seconds", "events"):
            row += [harness.figure(many[name]), f"{many[name] / few[name]:.1f}"]
        rows.append(row)
    times = f"Times that of {size:,}"
    harness.print_table((f"{10 * size:,} that wait", "Seconds", times, "Events", times), rows)


if __name__ == "__main__":
    if harness.is_program():
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        compare(int(sys.argv[1]) if sys.argv[1:] else 100)
