"""What it costs to outlive the head: python -m benchmarks.heads [--quick]

The first table runs the same work on each set-up in turn, on a real PostgreSQL that syncs its commits. The second
kills the active head, and takes the time until a new actor on another node has answered.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import obsray
from benchmarks import harness
from tests.support.heads import Machine, running_database

QUICK = "--quick" in sys.argv
ROUNDS, CALLS, ACTORS = (1, 500, 4) if QUICK else (3, 10_000, 20)
CPUS = 2


def nothing():
    pass


class Actor:
    def nothing(self):
        pass


def a_second(count, work):
    """The best of a few tries, since the first starts workers and others meet the machine's noise."""
    times = []
    for _ in range(2 if QUICK else 3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return count / min(times)


def measure():
    task, kind = obsray.remote(nothing), obsray.remote(num_cpus=0)(Actor)
    actor = kind.remote()

    def create():
        for _ in range(ACTORS):
            obsray.get(kind.remote().nothing.remote())

    return {
        "Tasks": a_second(CALLS, lambda: obsray.get([task.remote() for _ in range(CALLS)])),
        "Actor calls": a_second(CALLS, lambda: obsray.get([actor.nothing.remote() for _ in range(CALLS)])),
        "New actors, one at a time": a_second(ACTORS, create),
    }


@contextlib.contextmanager
def machines(count):
    with tempfile.TemporaryDirectory() as folder:
        made = [Machine(Path(folder, str(number))) for number in range(count)]
        try:
            with mock.patch.dict(os.environ, made[0].env):
                yield made
        finally:
            obsray.shutdown()
            for machine in made:
                machine.kill()


def speed(set_up, database):
    with machines(2) as (first, second):
        if set_up == "`init()`":
            obsray.init("local", num_cpus=CPUS)
            return measure()
        state = ("--state", database.fresh()) if "--state" in set_up else ()
        if "archive" in set_up:
            first.env["OBSRAY_ARCHIVE"] = str(first.home.with_name("archive"))
        first.start_head(*state, cpus=CPUS)
        if state:
            second.start_head(*state, cpus=CPUS)
        obsray.init(f"{first.address},{second.address}" if "own node" in set_up else first.address)
        return measure()


def time_to_new_work(fault, database):
    with machines(3) as (node, first, second):
        state = () if "resume" in fault else ("--state", database.fresh())
        first.start_head(*state)
        if state:
            second.start_head(*state)
        node.start("--address", first.address, "--resources", '{"node": 1}')
        obsray.init(first.address)
        kind = obsray.remote(resources={"node": 0.1})(Actor)
        obsray.get(kind.remote().nothing.remote())
        began = time.perf_counter()
        first.pause() if "paused" in fault else first.kill()
        if not state:
            first.start("--head", "--resume")
        obsray.get(kind.remote().nothing.remote())
        return f"{time.perf_counter() - began:.1f}"


def main():
    set_ups = (
        "`start --head`",
        "`init()`",
        "`--state`",
        "`--state`, driver on its own node",
        "With an archive",
    )
    with running_database(synced=True) as database:
        runs = defaultdict(list)
        for _ in range(ROUNDS):
            for set_up in set_ups:
                runs[set_up].append(speed(set_up, database))
        faults = (
            "Killed, with a standby",
            "Everything paused, with a standby",
            "Killed, and resumed at once",
        )
        times = [(fault, time_to_new_work(fault, database)) for fault in faults]
    rows = []
    for figure in runs[set_ups[0]][0]:
        base, *others = (statistics.median(run[figure] for run in runs[each]) for each in set_ups)
        rows.append([figure, harness.figure(base), *(f"{other / base:.2f}" for other in others)])
    harness.print_table(["A second", set_ups[0], *(f"{each}, ratio" for each in set_ups[1:])], rows)
    print()
    harness.print_table(["The head", "Seconds to new work"], times)


if __name__ == "__main__":
    main()
