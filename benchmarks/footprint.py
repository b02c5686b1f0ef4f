"""Starting, a large `put`, and doing nothing, beside Ray: python -m benchmarks.footprint [--rounds 3]

The start is timed from before the interpreter is launched until the first task's result is back.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness

SETTLE, IDLE = 15, 30


def measure():
    ray = harness.engine()
    ray.init()
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
    harness.report(start=time.time() - float(os.environ[harness.LAUNCHED]))

    import psutil

    time.sleep(SETTLE)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = sum(sum(process.cpu_times()[:4]) for process in processes)
    time.sleep(IDLE)
    harness.report(
        cpu=100 * (sum(sum(process.cpu_times()[:4]) for process in processes) - before) / IDLE,
        memory=sum(process.memory_full_info().pss for process in processes) / 1e6,
    )

    import numpy

    array, times = numpy.ones(200_000_000, numpy.uint8), []
    for _ in range(21):
        began = time.perf_counter()
        ref = ray.put(array)
        times.append(1000 * (time.perf_counter() - began))
        assert ray.get(ref)[-1] == 1
        del ref
        time.sleep(0.2)  # Both free in the background.
    harness.report(cold=times[0], warm=statistics.median(times[1:]))
    ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    figures = harness.alternate(Path(__file__), rounds=parser.parse_args().rounds)
    rows = {
        "start": "Start to first result, s",
        "cold": "First `put` of 200 MB, ms",
        "warm": "Later `put`s of 200 MB, ms",
        "memory": "Idle: PSS of all processes, MB",
        "cpu": "Idle: CPU, % of a core",
    }
    ours, rays = figures["obsray"], figures["ray"]
    harness.print_table(
        ("Cost", "obsray", "Ray", "Ratio"),
        [
            (text, *map(harness.figure, (ours[key], rays[key])), f"{rays[key] / ours[key]:.1f}x")
            for key, text in rows.items()
        ],
    )


if __name__ == "__main__":
    measure() if harness.is_program() else main()
