"""Tasks, actors and objects beside Ray, both on default settings: python -m benchmarks.core [--only NAME...]

On obsray every event is recorded, and a timed run ends only when its events are stored. CPU is the whole
machine's. Dask runs the task workloads too, and two processes that echo over a Unix socket show the limit.
"""

import argparse
import importlib
import os
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import harness, workloads

PROGRAM = Path(__file__)


def timed(name, step, seconds, finish):
    step()
    finish()
    count, cpu, began = 0, harness.machine_cpu_seconds(), time.perf_counter()
    while time.perf_counter() - began < seconds:
        count += step()
    finish()
    took, cpu = time.perf_counter() - began, harness.machine_cpu_seconds() - cpu
    harness.report(**{name: count / took, f"{name} cpu": cpu / count * 1e6})


def on_an_engine(seconds, names):
    ray = harness.engine()
    ray.init()
    finish = ray.events.flush if ray.__name__ == "obsray" else lambda: None
    for name in names:
        timed(name, workloads.ALL[name](ray), seconds, finish)
    ray.shutdown()


def on_dask(seconds, names):
    distributed = importlib.import_module("dask.distributed")
    with distributed.Client(host="127.0.0.1", dashboard_address=None) as client:
        for name, step in workloads.on_dask(client).items():
            if name in names:
                timed(name, step, seconds, lambda: None)


def echoes_a_second(seconds):
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        while data := theirs.recv(100):
            theirs.send(data)
        os._exit(0)
    count, began = 0, time.perf_counter()
    with ours, theirs:
        while (took := time.perf_counter() - began) < seconds:
            ours.send(b"ping")
            count += ours.recv(100) == b"ping"
    os.waitpid(child, 0)
    return count / took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=workloads.ALL, default=list(workloads.ALL))
    parser.add_argument("--no-dask", action="store_true")
    args = parser.parse_args()
    figures = harness.alternate(PROGRAM, args.seconds, *args.only, rounds=args.rounds)
    ours, rays = figures["obsray"], figures["ray"]
    dasks = {} if args.no_dask else harness.run(PROGRAM, "dask", args.seconds, *args.only)
    harness.print_table(
        ("Work", "obsray, /s", "Ray, /s", "Ratio", "Dask, /s", "obsray CPU, µs each", "Ray CPU, µs each"),
        [
            (
                name.replace("_", " ").capitalize(), f"{ours[name]:,.0f}", f"{rays[name]:,.{int(rays[name] < 100)}f}",
                f"{ours[name] / rays[name]:.1f}x", f"{dasks[name]:,.0f}" if name in dasks else "",
                f"{ours[f'{name} cpu']:,.0f}", f"{rays[f'{name} cpu']:,.0f}",
            )
            for name in args.only
        ],
    )  # fmt: skip
    print(f"\nA bare socket echo makes {echoes_a_second(min(args.seconds, 3)):,.0f} round trips a second.")


if __name__ == "__main__":
    if sys.argv[1:2] in (["obsray"], ["ray"], ["dask"]):
        (on_dask if sys.argv[1] == "dask" else on_an_engine)(float(sys.argv[2]), sys.argv[3:])
    else:
        main()
