"""obsray beside what the bare machine does: python -m benchmarks.limits [COMMIT] [--quick] [--only NAME...]

In each turn, each kind of work runs on the bare machine, on this checkout and on the earlier commit, if one is given.
The share is obsray's speed over the bare machine's. Every figure is the median of the turns.

- transfer: a task on another node gets a new 256 MB array. Its limit: as many bytes go to another process over TCP.
- array: an actor is called with a 1 MB array, one call at a time. Its limit: they go through a Unix socket.
- http: `wrk` loads an echo deployment. Its limit: it loads an echo application under uvicorn.
- calls: an actor is called with a number, one call at a time. Its limit: a few bytes go to another process and back.
"""

import argparse
import contextlib
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import compare, core, harness, serve, workloads

LARGE, ARRAY = 256 << 20, 1 << 20
TITLES = {
    "transfer": "256 MB from node to node, MB/s",
    "array": "An actor call with a 1 MB array, /s",
    "http": "Serve over HTTP, /s",
    "calls": "Actor calls, one at a time, /s",
}


def rate(step, seconds):
    """`step` returns how many operations it did."""
    step()
    count, began = 0, time.perf_counter()
    while (took := time.perf_counter() - began) < seconds:
        count += step()
    return count / took


@contextlib.contextmanager
def receiver(ours, theirs, size):
    """Gives a step that sends `size` bytes to another process, and waits until it has them all."""
    if not (child := os.fork()):
        ours.close()
        buffer = bytearray(size)
        while theirs.recv_into(buffer, size, socket.MSG_WAITALL):
            theirs.send(b"1")
        os._exit(0)
    data = b"x" * size
    with ours, theirs:
        yield lambda: ours.sendall(data) or len(ours.recv(1))
    os.waitpid(child, 0)


def bare_transfer(seconds):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = socket.create_connection(server.getsockname())
        with receiver(ours, server.accept()[0], LARGE) as step:
            return rate(step, seconds) * (LARGE >> 20)


def bare_array(seconds):
    with receiver(*socket.socketpair(), ARRAY) as step:
        return rate(step, seconds)


async def echo(scope, receive, send):
    said = scope["query_string"].removeprefix(b"say=")
    headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(said))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": said})


def bare_http(seconds):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/?say=hello"
        options = ["--fd", str(listener.fileno()), "--lifespan", "off", "--log-level", "error"]
        command = [sys.executable, "-m", "uvicorn", "benchmarks.limits:echo", *options]
        with subprocess.Popen(command, cwd=compare.ROOT, pass_fds=[listener.fileno()]) as server:
            try:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                assert opener.open(url, timeout=60).read() == b"hello"
                return serve.wrk(url, max(1, round(seconds)))[0]
            finally:
                server.terminate()


BARE = {"transfer": bare_transfer, "array": bare_array, "http": bare_http, "calls": core.echoes_a_second}


def transfer(ray, seconds):
    import numpy as np

    from obsray.cluster_utils import Cluster

    cluster = Cluster()
    for name in ("here", "there"):
        cluster.add_node(num_cpus=1, resources={name: 1}, object_store_memory=4 * LARGE)
    cluster.connect()
    ends = ray.remote(resources={"there": 1})(lambda array: (int(array[0]), int(array[-1]), array.nbytes))
    array, times = np.ones(LARGE // 8, np.int64), []
    while sum(times[1:]) < seconds / 2 or len(times) < 4:
        array[0] = array[-1] = len(times)
        ref = ray.put(array)
        began = time.perf_counter()
        assert ray.get(ends.remote(ref)) == (len(times), len(times), LARGE)
        times.append(time.perf_counter() - began)
        del ref
        time.sleep(0.05)  # Both stores free it meanwhile.
    ray.shutdown()
    cluster.shutdown()
    return (LARGE >> 20) / statistics.median(times[1:])


def program(name, seconds):
    ray = harness.engine()
    if name == "transfer":
        harness.report(transfer=transfer(ray, seconds))
        return
    ray.init()
    workload = workloads.calls_with_an_array if name == "array" else workloads.calls_one_at_a_time
    core.timed(name, workload(ray), seconds, ray.events.flush)
    ray.shutdown()


def on_obsray(root, name, seconds):
    if name == "http":
        return harness.run(root / "benchmarks/serve.py", "obsray", "traffic", max(1, round(seconds)))[name]
    return harness.run(root / "benchmarks/limits.py", "obsray", name, seconds)[name]


def row(name, roots, seconds, rounds):
    turns = []
    for turn in range(rounds):
        found = {None: BARE[name](seconds)}
        for root in roots if turn % 2 else reversed(roots):
            found[root] = on_obsray(root, name, seconds)
        turns.append(found)

    def ratios(one, other):
        return sorted(found[one] / found[other] for found in turns)

    cells = [TITLES[name], harness.figure(statistics.median(found[None] for found in turns))]
    for root in roots:
        speed, share = (
            statistics.median(found[root] for found in turns),
            statistics.median(ratios(root, None)),
        )
        cells += [harness.figure(speed), f"{share:.2f}"]
    if len(roots) == 2:
        gains = ratios(*roots)
        cells.append(f"{statistics.median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})")
    return cells


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit", nargs="?")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--quick", action="store_true", help="one short turn")
    args = parser.parse_args()
    if "http" in args.only and shutil.which("wrk") is None:
        sys.exit("The row on HTTP needs wrk on PATH. Install it, or choose the other rows with --only.")
    seconds, rounds = (0.5, 1) if args.quick else (args.seconds, args.rounds)
    header, roots = ["Work", "Bare machine", "obsray", "Share"], [compare.ROOT]
    with tempfile.TemporaryDirectory() as earlier:
        if args.commit:
            compare.check_out(args.commit, Path(earlier))
            roots.append(Path(earlier))
            header += [args.commit, "Its share", "Gain, and its range"]
        harness.print_table(header, [row(name, roots, seconds, rounds) for name in args.only])


if __name__ == "__main__":
    program(sys.argv[2], float(sys.argv[3])) if harness.is_program() else main()
