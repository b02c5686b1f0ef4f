"""What one span, metric point or log line costs its caller, beside OpenTelemetry's SDK.

The SDK only gathers in memory here, and exports nothing. obsray's figures include the write to the journal.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from obsray.telemetry import recorder, setup, tracing
from obsray.telemetry.context import TaskContext
from obsray.telemetry.records import Writer
from obsray.util.metrics import Counter

ATTRIBUTES = {"route": "/predict", "status": 200}


def microseconds(operation: Callable[[], object], count: int) -> float:
    """CPU time of one call, from the best of five runs."""
    runs = []
    for _ in range(5):
        started = time.thread_time()
        for _ in range(count):
            operation()
        runs.append(time.thread_time() - started)
    return min(runs) / count * 1e6


def api_calls(tracer: trace.Tracer, meter: metrics.Meter) -> dict[str, Callable[[], object]]:
    counter, histogram = meter.create_counter("requests"), meter.create_histogram("latency", "s")

    def span() -> None:
        with tracer.start_as_current_span("request", attributes=ATTRIBUTES):
            pass

    return {
        "span": span,
        "counter.add": lambda: counter.add(1, ATTRIBUTES),
        "histogram.record": lambda: histogram.record(0.02, ATTRIBUTES),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    count = 2000 if parser.parse_args().quick else 20_000
    with tempfile.TemporaryDirectory() as folder:
        recorder.open_journal(Path(folder), Writer("benchmark", "worker", "node", 0))
        setup.install("worker")
        ours = api_calls(trace.get_tracer("b"), metrics.get_meter("b"))
        sdk = api_calls(
            TracerProvider().get_tracer("b"), MeterProvider([InMemoryMetricReader()]).get_meter("b")
        )
        for name in ours:
            mine, theirs = microseconds(ours[name], count), microseconds(sdk[name], count)
            print(f"{name:28}{mine:7.1f} µs   SDK {theirs:6.1f} µs   {theirs / mine:4.1f}x")

        task = TaskContext("1" * 32, 0, "f", None, "1" * 32, "1" * 16)
        logger = logging.getLogger("b")
        logger.addHandler(logging.NullHandler())
        others: dict[str, Callable[[], object]] = {
            "obsray.util.metrics inc": Counter("rows").inc,
            "logging.warning": lambda: logger.warning("read %d rows", 3),
            "a task's trace context": lambda: (
                tracing.outgoing("2" * 32, None),
                tracing.leave(tracing.enter(task)),
            ),
        }
        for name, operation in others.items():
            print(f"{name:28}{microseconds(operation, count):7.1f} µs")
        recorder.close_journal()


if __name__ == "__main__":
    main()
