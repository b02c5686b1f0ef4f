"""The head's CPU for each task of other nodes, with export on: python -m benchmarks.replay [COMMIT]

This program writes the journals of 100 nodes. Each node's tasks run on the next node, under ten labels, and one in a
thousand fails. Real relays then ship the journals, two at a time, to a real aggregator that has an OTLP sink. The turn
ends when the receiver has every task's event and span. Then relays with nothing to ship stay connected for a while.
"""

import argparse
import os
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import compare, harness

WORKERS = 4


class Receiver(BaseHTTPRequestHandler):
    """Counts what arrives, by texts that each record has a fixed number of."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/logs":
            self.server.events.append(body.count(b"obsray.task.f") // 2)
        elif self.path == "/v1/traces":
            self.server.spans.append(body.count(b"obsray.task_id"))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def cpu_seconds(pid):
    return time.clock_gettime((~pid << 3) | 2)  # Linux's clock for another process's CPU time.


def write_journals(paper, machine, nodes, tasks):
    """Returns the nodes' ids, and the folder of a machine that the head cannot see."""
    node_ids, head = [paper.add_node() for _ in range(nodes)], paper.folder
    paper.folder = far = type(head)(machine / paper.id)
    owners = [paper.add_worker(node_id) for node_id in node_ids]
    workers = [[paper.add_worker(node_id) for _ in range(WORKERS)] for node_id in node_ids]
    paper.folder = head
    for number, owner in enumerate(owners):
        theirs = workers[(number + 1) % nodes]
        for index in range(tasks):
            if index % 1000 == 999:
                owner.task(
                    theirs[0], "parse", "task.failed", reason="EXCEPTION", message="ValueError: bad row"
                )
            else:
                owner.task(theirs[index % WORKERS], f"step_{index % 10}")
    return node_ids, far


def replay(nodes, tasks, idle_seconds):
    """In a checkout, with its own daemons."""
    from tests.aggregator.histories import Paper

    os.chdir(compare.ROOT)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server, tempfile.TemporaryDirectory() as scratch:
        server.events, server.spans = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        paper = Paper(Path(scratch, "head"))
        node_ids, far = write_journals(paper, Path(scratch, "far"), nodes, tasks)
        head = paper.start_daemon().pid
        while not server.events:
            time.sleep(0.1)

        def ship(node_id):
            relay = paper.start_daemon("relay", node_id, far)
            relay.send_signal(signal.SIGTERM)  # It ships all that there is, and then ends.
            assert relay.wait(60) == 0

        ship(node_ids[0])  # The aggregator loads its gRPC server for the first.
        before = cpu_seconds(head)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(ship, node_ids[1:]))
        while min(sum(server.events), sum(server.spans)) < nodes * tasks:
            time.sleep(0.1)
        used, count = cpu_seconds(head) - before, (nodes - 1) * tasks
        harness.report(task=used / count * 1e6, repeats=sum(server.spans) - nodes * tasks)

        relays = [paper.start_daemon("relay", node_id, far) for node_id in node_ids]
        while any(len(os.listdir(f"/proc/{relay.pid}/task")) < 4 for relay in relays):  # gRPC's threads.
            time.sleep(0.5)
        time.sleep(2)
        before = cpu_seconds(head)
        time.sleep(idle_seconds)
        harness.report(idle=(cpu_seconds(head) - before) / idle_seconds / nodes * 1e6)
        paper.crash()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?")
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--tasks", type=int, default=10_000, help="of each node")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        roots = {"Now": compare.ROOT}
        if args.commit:
            compare.check_out(args.commit, Path(temporary), "tests")
            roots[args.commit] = Path(temporary)
        runs = {name: [] for name in roots}
        for turn in range(args.rounds):
            for name in sorted(roots, reverse=bool(turn % 2)):
                program = roots[name] / "benchmarks/replay.py"
                runs[name].append(harness.run(program, "obsray", args.nodes, args.tasks, 5))
    titles = {
        "task": "The head's CPU for each task, µs",
        "idle": "The head's CPU for each idle node, µs a second",
        "repeats": "Spans that arrived twice",
    }
    medians = {key: [statistics.median(run[key] for run in runs[name]) for name in roots] for key in titles}
    harness.print_table(("", *roots), [(titles[key], *map(harness.figure, medians[key])) for key in titles])


if __name__ == "__main__":
    replay(*map(int, sys.argv[2:])) if harness.is_program() else main()
