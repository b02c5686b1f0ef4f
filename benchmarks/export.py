"""From `.remote()` to an OTLP receiver: python -m benchmarks.export [--tasks 100000]

obsray is timed until the receiver has every task's event and span. Ray runs the same tasks and exports nothing.
Then tasks are submitted at half of that rate, and each event's delay to the receiver is taken.
"""

import argparse
import os
import statistics
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness

BATCH = 1000
PACED_SECONDS = 20


def submit(tasks, rate):
    ray = harness.engine()
    ray.init()
    increment = ray.remote(lambda number: number + 1)
    ray.get([increment.options(name="warm").remote(0) for _ in range(100)])
    time.sleep(3)
    began = time.time()
    batch = int(rate / 20) if rate else BATCH
    for done in range(0, tasks, batch):
        if rate:
            time.sleep(max(0, began + done / rate - time.time()))
        count = min(batch, tasks - done)
        assert ray.get([increment.remote(number) for number in range(count)])[-1] == count
    harness.report(began=began, ended=time.time())
    if ray.__name__ == "obsray":
        time.sleep(3)  # Exit would hurry the last records along.
    ray.shutdown()


class Receiver(BaseHTTPRequestHandler):
    """Keeps each request with its time of arrival. They are read after the run."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((time.time(), self.path, body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def exported(tasks, rate=0):
    """The seconds until the last task's records arrived, and each event's delay."""
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever).start()
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        try:
            began = harness.run(Path(__file__), "obsray", tasks, rate)["began"]
        finally:
            del os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
            server.shutdown()
    delays, spans, last = [], 0, began
    for arrived, path, body in server.requests:
        found = []
        if path == "/v1/logs":
            resources = ExportLogsServiceRequest.FromString(body).resource_logs
            records = (
                record for each in resources for scope in each.scope_logs for record in scope.log_records
            )
            found = [r.time_unix_nano / 1e9 for r in records if r.event_name == "obsray.task.finished"]
            delays += [arrived - at for at in found if at > began]
        elif path == "/v1/traces":
            resources = ExportTraceServiceRequest.FromString(body).resource_spans
            found = [
                s
                for each in resources
                for scope in each.scope_spans
                for s in scope.spans
                if s.name == "<lambda>"
            ]
            spans += len(found)
        last = max(last, arrived) if found else last
    assert (len(delays), spans) == (tasks, tasks), (len(delays), spans)
    return last - began, delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--no-ray", action="store_true")
    args = parser.parse_args()
    ours, _ = exported(args.tasks)
    print(f"obsray: {args.tasks:,} tasks, events and spans in the receiver in {ours:.1f} s")
    if not args.no_ray:
        rays = harness.run(Path(__file__), "ray", args.tasks, 0)
        took = rays["ended"] - rays["began"]
        print(f"Ray, exporting nothing: {took:.1f} s. Ratio: {took / ours:.1f}x")
    rate = args.tasks / ours / 2
    _, delays = exported(int(rate * PACED_SECONDS), rate)
    cuts = statistics.quantiles(delays, n=100)
    print(f"At {rate:,.0f} tasks a second, an event's delay: median {cuts[49]:.2f} s, p99 {cuts[98]:.2f} s")


if __name__ == "__main__":
    submit(int(sys.argv[2]), float(sys.argv[3])) if harness.is_program() else main()
