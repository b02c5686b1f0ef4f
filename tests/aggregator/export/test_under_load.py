"""Large runs, with the collector and the aggregator failing."""

import itertools
import os
import re
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import obsray
from obsray.base import layout
from tests.support.otlp import Receiver, Reply
from tests.support.programs import cli_json
from tests.support.waiting import wait_until

MEMORY_LIMIT = 400 * 10**6

pytestmark = pytest.mark.timeout(600)


@obsray.remote
def work(number):
    return number


@obsray.remote
def observe(count):
    from obsray.util.metrics import Histogram

    sizes = Histogram("shard_sizes", boundaries=[1, 10], tag_keys=("kind",))
    for number in range(count):
        sizes.observe(number % 20, {"kind": "even"})


def run_tasks(count):
    for _ in range(count // 5000):
        assert obsray.get([work.remote(number) for number in range(5000)]) == list(range(5000))


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as running:
        for name, value in running.env().items():
            monkeypatch.setenv(name, value)
        yield running


def aggregator_pid():
    return next((p.pid for n in layout.running_nodes() for p in n.processes if p.role == "aggregator"), None)


def peak_memory(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def kill_aggregator():
    pid = aggregator_pid()
    peak = peak_memory(pid)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: aggregator_pid() not in (None, pid))
    return peak


def assert_books_balance():
    (report,) = cli_json("audit")
    (sink,) = report["sinks"]
    assert report["written"] == report["stored"] == sink["delivered"] + sink["folded"]
    return sink


def distinct(receiver, kind, identity):
    """Each record once, having checked that its repeats are the same; and how many repeats there were."""
    first, repeats = {}, 0
    for item in receiver.items(kind):
        key, content = identity(item.proto), (hash(item.proto.SerializeToString()), item.resource)
        repeats += key in first
        assert first.setdefault(key, content) == content
    return first, repeats


def event_identity(record):
    uid = next(pair.value.string_value for pair in record.attributes if pair.key == "log.record.uid")
    return record.event_name, uid


def test_fifty_thousand_tasks_give_exactly_as_many_endings_and_spans(receiver):
    obsray.init(num_cpus=2)
    run_tasks(50_000)
    obsray.shutdown()
    assert receiver.counts()["task.finished"] == 50_000
    span_ids = [item.proto.span_id for item in receiver.items("traces") if item.proto.name == "work"]
    assert len(span_ids) == len(set(span_ids)) == 50_000
    assert max(len(request.body) for request in receiver.requests) < 4 << 20
    assert_books_balance()


def test_every_event_arrives_through_outages_and_two_kills_of_the_aggregator(receiver):
    obsray.init(num_cpus=2)
    receiver.stop()
    run_tasks(30_000)
    wait_until(lambda: list(obsray.events.query(name="telemetry.sink_down")), 120)
    peaks = [kill_aggregator()]

    turns = itertools.cycle(
        [Reply(429, {"Retry-After": "1"}), None, Reply(503), None, Reply(0, keep=True), None]
    )

    def slow_and_moody(request):
        time.sleep(0.1)
        return next(turns)

    receiver.respond = slow_and_moody
    receiver.start()
    run_tasks(40_000)
    wait_until(lambda: receiver.attempts > 12, 120)

    # The second kill comes between a batch's arrival and its acknowledgement.
    arrived, killed = threading.Event(), threading.Event()

    def unacknowledged(request):
        if b"obsray.task.finished" in request.body:
            arrived.set()
            killed.wait(120)

    receiver.respond = unacknowledged
    run_tasks(30_000)
    assert arrived.wait(120)
    peaks.append(kill_aggregator())
    killed.set()
    obsray.events.flush()
    wait_until(lambda: cli_json("audit")[0]["sinks"][0]["waiting"] == 0, 240)
    peaks.append(peak_memory(aggregator_pid()))
    obsray.shutdown()

    assert max(peaks) < MEMORY_LIMIT
    records, repeats = distinct(receiver, "logs", event_identity)
    names = Counter(name for name, _ in records if name)
    assert repeats > 0
    assert names["obsray.task.finished"] == 100_000
    assert names["obsray.telemetry.sink_down"] == names["obsray.telemetry.sink_up"] > 0
    assert names.total() == assert_books_balance()["delivered"]
    spans, _ = distinct(receiver, "traces", lambda span: (span.name, span.span_id))
    assert sum(name == "work" for name, _ in spans) == 100_000


def test_a_million_observations_while_the_collector_stalls(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "100")
    released = threading.Event()
    receiver.respond = lambda request: released.wait(500) and None
    try:
        obsray.init(num_cpus=2)
        wait_until(lambda: receiver.attempts)
        obsray.get([observe.remote(10_000) for _ in range(100)])
        obsray.events.flush()
        assert receiver.requests == []
        assert peak_memory(aggregator_pid()) < MEMORY_LIMIT
    finally:
        released.set()
    obsray.shutdown()
    assert [point.count for point in receiver.metrics()["shard_sizes"].histogram.data_points] == [1_000_000]
    assert receiver.counts()["task.finished"] >= 100
