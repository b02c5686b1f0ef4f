"""Serve beside Ray Serve, each with its default telemetry: python -m benchmarks.serve [--quick]

An echo deployment with one replica is loaded over HTTP by `wrk`, then called through a handle, one call at a
time. On obsray alone, the controller's CPU is then measured with 200 settled deployments.
"""

import argparse
import importlib
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import harness

CONNECTIONS = 32
DEPLOYMENTS = 200

_UNITS = {"us": 1e-3, "ms": 1.0, "s": 1e3}


def wrk(url, seconds):
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "10s", "--latency", url]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in text or "Socket errors" in text:
        sys.exit(f"requests failed:\n{text}")
    value, unit = re.search(r"99%\s+([\d.]+)(\w+)", text).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", text)[1]), float(value) * _UNITS[unit]


def sequential_calls(handle, seconds):
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        assert handle.echo.remote(calls).result() == calls
        calls += 1
    return calls / (time.perf_counter() - began)


def traffic(ray, serve, seconds):
    @serve.deployment(max_ongoing_requests=100)
    class Echo:
        async def __call__(self, request):
            return request.query_params["say"]

        async def echo(self, value):
            return value

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    handle = serve.run(Echo.bind())
    url = f"http://127.0.0.1:{port}/?say=hello"
    assert urllib.request.urlopen(url).read() == b"hello"
    wrk(url, 2)
    rate, p99 = wrk(url, seconds)
    sequential_calls(handle, 1)
    harness.report(http=rate, p99=p99, calls=sequential_calls(handle, seconds / 2))


def settled_controller(ray, serve, seconds):
    import psutil

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    def idle():
        return "here"

    serve.start(http_options={"port": 0})
    serve.run_many([serve.RunTarget(idle.bind(), f"app-{n}", f"/{n}") for n in range(DEPLOYMENTS)])
    (record,) = ray.events.sql(
        "select attributes from actors where label = 'SERVE_CONTROLLER_ACTOR'"
    ).to_pylist()
    process = psutil.Process(int(re.search(r'"pid":\s*(\d+)', str(record["attributes"]))[1]))
    time.sleep(2)
    began, before = time.perf_counter(), sum(process.cpu_times()[:2])
    time.sleep(seconds)
    harness.report(controller=(sum(process.cpu_times()[:2]) - before) / (time.perf_counter() - began))


def program():
    ray = harness.engine()
    serve = importlib.import_module(f"{sys.argv[1]}.serve")
    ray.init(num_cpus=2, log_to_driver=False)
    {"traffic": traffic, "settled": settled_controller}[sys.argv[2]](ray, serve, int(sys.argv[3]))
    serve.shutdown()
    ray.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="shorter runs, and no settled controller")
    quick = parser.parse_args().quick
    if shutil.which("wrk") is None:
        sys.exit("This benchmark needs wrk on PATH.")
    figures = harness.alternate(Path(__file__), "traffic", 5 if quick else 10)
    ours, theirs = figures["obsray"], figures["ray"]
    names = {
        "http": f"HTTP requests a second ({CONNECTIONS} connections)",
        "p99": "Their p99 latency, ms",
        "calls": "Sequential handle calls a second",
    }
    rows = [
        [text, f"{ours[key]:,.1f}", f"{theirs[key]:,.1f}", f"{ours[key] / theirs[key]:.2f}x"]
        for key, text in names.items()
    ]
    if not quick:
        # Two rounds of health checks.
        share = harness.run(Path(__file__), "obsray", "settled", 20)["controller"]
        rows.append(
            [f"Controller with {DEPLOYMENTS} settled deployments, share of a core", f"{share:.1%}", "", ""]
        )
    harness.print_table(["", "obsray", "Ray Serve", "ratio"], rows)


if __name__ == "__main__":
    program() if sys.argv[1:2] in (["obsray"], ["ray"]) else main()
