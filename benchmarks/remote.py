"""Calls a second through a remote driver, against Ray Client. Each connects to a head of its own, over loopback.

python benchmarks/remote.py [--quick]
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import harness

BATCH = 1000
MEGABYTES = 20
NAMES = {
    "tasks": "Tasks, one at a time",
    "task_batches": f"Tasks, in batches of {BATCH:,}",
    "calls": "Actor calls, one at a time",
    "call_batches": f"Actor calls, in batches of {BATCH:,}",
    "megabytes": f"MB put and then read, {MEGABYTES} at a time",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def head(engine):
    """Yields the address for `init`."""
    port, cpus = free_port(), len(os.sched_getaffinity(0))
    os.environ["RAY_AUTH_TOKEN"] = os.environ["OBSRAY_TOKEN"] = os.urandom(32).hex()
    os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"
    if engine == "obsray":
        command = ["-m", "obsray", "start", f"--port={port}"]
    else:
        command = [
            "-m", "ray.scripts.scripts", "start", f"--ray-client-server-port={port}", f"--port={free_port()}",
            "--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats",
        ]  # fmt: skip
    command += ["--head", "--block", f"--num-cpus={cpus}", "--object-store-memory=500000000"]
    with subprocess.Popen([sys.executable, *command], stdout=sys.stderr) as started:
        try:
            while started.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"ray://127.0.0.1:{port}"
        finally:
            started.terminate()


def rate(step, count, seconds):
    """After one step to warm up."""
    step()
    began, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        step()
        done += count
    return done / elapsed


def program():
    ray, seconds = harness.engine(), float(sys.argv[2])

    @ray.remote
    def nothing():
        return b"ok"

    @ray.remote(num_cpus=0)
    class Actor:
        def nothing(self):
            return b"ok"

    with head(sys.argv[1]) as address:
        try:
            ray.init(address)
        except (
            ConnectionAbortedError
        ):  # Ray's server for a client sometimes fails to start on a busy machine.
            ray.init(address)
        call, data = Actor.remote().nothing, os.urandom(MEGABYTES * 10**6)
        ray.get([call.remote(), nothing.remote()])
        harness.report(
            tasks=rate(lambda: ray.get(nothing.remote()), 1, seconds),
            task_batches=rate(lambda: ray.get([nothing.remote() for _ in range(BATCH)]), BATCH, seconds),
            calls=rate(lambda: ray.get(call.remote()), 1, seconds),
            call_batches=rate(lambda: ray.get([call.remote() for _ in range(BATCH)]), BATCH, seconds),
            megabytes=rate(lambda: ray.get(ray.put(data)), MEGABYTES, seconds),
        )
        ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="half a second a figure")
    figures = harness.alternate(Path(__file__), 0.5 if parser.parse_args().quick else 4)
    ours, theirs = figures["obsray"], figures["ray"]
    rows = [
        [text, harness.figure(ours[key]), harness.figure(theirs[key]), f"{ours[key] / theirs[key]:.1f}x"]
        for key, text in NAMES.items()
    ]
    harness.print_table(["A second", "obsray", "Ray Client", "ratio"], rows)


if __name__ == "__main__":
    program() if harness.is_program() else main()
