"""What the detectors cost: the watcher's CPU at full load and at rest, and `why` on a million tasks.

Healthy work must also open no finding, so this fails if it does. Usage: findings.py [--quick]
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

import obsray
from benchmarks.harness import print_table
from benchmarks.history import cpu_seconds, time_command


@obsray.remote
def nothing() -> None:
    pass


@obsray.remote
class Counter:
    def add(self) -> None:
        pass


def watcher() -> psutil.Process | None:
    sides = (each for each in psutil.Process().children(recursive=True) if "side_main" in each.cmdline()[-1])
    return next(sides, None)


def measure(title: str, seconds: float, work: Callable[[], int]) -> list[str]:
    process = watcher()
    assert process is not None
    began, before, calls = time.monotonic(), cpu_seconds(process), 0
    while time.monotonic() - began < seconds:
        calls += work()
    took = time.monotonic() - began
    share, memory = (cpu_seconds(process) - before) / took, process.memory_full_info().pss
    return [title, f"{calls / took:,.0f}", f"{share:.2%}", f"{memory / 1e6:.0f}"]


def main(home: Path, seconds: float, least_tasks: int) -> None:
    def tasks() -> int:
        return len(obsray.get([nothing.remote() for _ in range(5000)]))

    def calls() -> int:
        return len(obsray.get([counter.add.remote() for _ in range(5000)]))

    os.environ["OBSRAY_HOME"] = str(home)
    obsray.init(include_dashboard=False)
    counter = Counter.options(num_cpus=0).remote()
    while (process := watcher()) is None or process.num_threads() < 2 or cpu_seconds(process) < 0.2:
        tasks()
    measure("", 4, tasks)  # The watcher is still importing.
    rows = [measure("Tasks", seconds, tasks), measure("Actor calls", seconds, calls)]
    while (total := obsray.events.open_history().name_counts()["task.finished"]) < least_tasks:
        for _ in range(10):
            calls()
    live = time_command(home, "why")
    time.sleep(seconds)
    rows.append(measure("Nothing", seconds, lambda: time.sleep(1) or 0))
    obsray.shutdown()
    print_table(["Load", "Calls a second", "The watcher's share of a core", "Its memory (MB, PSS)"], rows)
    print(f"\nOn {total:,} tasks:\n")
    times = [["`why`, running", *live[1:]], ["`why`, ended", *time_command(home, "why")[1:]]]
    print_table(["Command", "Seconds", "CPU seconds", "Peak memory (MB)"], times)
    if found := [problem.summary for problem in obsray.why().problems if problem.finding]:
        sys.exit(f"Healthy work has findings: {found}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="shorter, and with fewer tasks")
    parser.add_argument("--keep", type=Path, help="leave the history in this new folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.keep or Path(scratch), *((10, 0) if options.quick else (15, 1_000_000)))
