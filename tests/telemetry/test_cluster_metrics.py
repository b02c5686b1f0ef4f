"""Metrics of a real cluster, while its workers, nodes and aggregator die."""

import collections
import contextlib
import os
import signal
import threading
from types import SimpleNamespace

import psutil
import pytest
from opentelemetry import metrics

import obsray
from obsray.util.metrics import Counter, Gauge, Histogram
from tests.support.metrics import Scrape
from tests.support.otlp import Receiver
from tests.support.programs import cli_json
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def stack(module_home):
    from obsray.cluster_utils import Cluster

    with contextlib.ExitStack() as ending:
        receiver = ending.enter_context(Receiver())
        patch = ending.enter_context(pytest.MonkeyPatch.context())
        for name, value in {**receiver.env(), "OTEL_METRIC_EXPORT_INTERVAL": "500"}.items():
            patch.setenv(name, value)
        cluster = Cluster()
        ending.callback(cluster.shutdown)
        cluster.add_node(num_cpus=4)
        obsray.init(address=cluster.address)
        ending.callback(obsray.shutdown)
        yield SimpleNamespace(cluster=cluster, receiver=receiver)


def aggregator_pid():
    (status,) = cli_json("status")
    return next(process["pid"] for process in status["processes"] if process["role"] == "aggregator")


def pushed_points(receiver, name, kind):
    item = receiver.metrics().get(name)
    return [] if item is None else getattr(item.proto, kind).data_points


def test_single_use_workers_add_up_in_one_series(stack):
    visits = Counter("visits")

    @obsray.remote(max_calls=1)
    def visit():
        visits.inc()
        return os.getpid()

    pids = obsray.get([visit.remote() for _ in range(20)])
    before = Scrape()
    pids += obsray.get([visit.remote() for _ in range(180)])
    after = Scrape()
    assert len(set(pids)) == 200
    assert [sample.value for sample in after.series("visits_total")] == [200]
    assert after.total("obsray_task_attempts_total", label="visit", state="FINISHED") == 200
    # Any metric can gain a few series, such as a state seen for the first time; none gains one for each worker.
    had, has = (
        collections.Counter(sample.name for sample in scrape.samples if "le" not in sample.labels)
        for scrape in (before, after)
    )
    assert {name: count for name, count in (has - had).items() if count >= 20} == {}


def test_what_a_call_recorded_survives_a_kill_right_after_it(stack):
    @obsray.remote
    class Recorder:
        def record(self):
            counter = Counter("recorded")
            # More than is written at once, so that the rest depends on the call's return.
            for _ in range(300):
                counter.inc()
            return os.getpid()

    for _ in range(50):
        actor = Recorder.remote()
        os.kill(obsray.get(actor.record.remote()), signal.SIGKILL)
    assert Scrape().total("recorded_total") == 50 * 300


def test_opentelemetrys_instruments_work_in_tasks_and_are_pushed_under_their_own_names(stack):
    meter = metrics.get_meter("shop")
    orders = meter.create_counter("shop.orders")

    @obsray.remote
    def order(size):
        orders.add(1, {"shop.region": "north"})
        meter.create_histogram("shop.order.size", "By").record(size)

    obsray.get([order.remote(size) for size in (10, 20)])
    orders.add(1, {"shop.region": "north"})
    scrape = Scrape()
    assert scrape.total("shop_orders_total", shop_region="north") == 3
    assert scrape.total("shop_order_size_bytes_sum") == 30
    wait_until(lambda: [it.as_double for it in pushed_points(stack.receiver, "shop.orders", "sum")] == [3])


def test_counters_keep_a_dead_nodes_share_and_its_gauges_go(stack):
    @obsray.remote(num_cpus=0.5)
    def work():
        Counter("worked").inc()
        Gauge("warm", merge="max").set(1, {})

    node = stack.cluster.add_node(num_cpus=1, resources={"doomed": 1})
    obsray.get([work.options(resources={"doomed": 0.5}).remote() for _ in range(100)])
    wait_until(lambda: Scrape().total("obsray_resources", resource="doomed", state="total") == 1)
    assert Scrape().total("worked_total") == 100
    stack.cluster.remove_node(node, allow_graceful=False)
    obsray.get([work.remote() for _ in range(50)])
    wait_until(lambda: Scrape().total("obsray_resources", resource="doomed") is None)
    wait_until(lambda: Scrape().total("obsray_nodes", state="DEAD") == 1)
    scrape = Scrape()
    assert scrape.total("worked_total") == scrape.total("obsray_task_attempts_total", label="work") == 150
    assert scrape.total("obsray_nodes", state="ALIVE") == 1
    assert [sample for sample in scrape.samples if sample.value < 0] == []


def test_nothing_falls_or_doubles_when_the_aggregator_is_killed(stack):
    @obsray.remote
    class Steady:
        def __init__(self):
            Gauge("capacity", merge="sum").set(7)

        def step(self):
            Counter("steps").inc()

    actor = Steady.remote()
    obsray.get([actor.step.remote() for _ in range(200)])
    before, pid = Scrape(), aggregator_pid()
    pending = [actor.step.remote() for _ in range(200)]
    os.kill(pid, signal.SIGKILL)
    obsray.get(pending)
    after = Scrape()
    assert after.total("steps_total") == after.total("obsray_task_attempts_total", label="Steady.step") == 400
    assert after.total("capacity") == 7
    for sample in before.samples:
        if sample.name.endswith(("_total", "_count")) and not sample.name.startswith("obsray_sink"):
            assert after.total(sample.name, **sample.labels) >= sample.value, sample


def test_a_million_observations_take_no_memory_while_the_collector_stalls(stack):
    @obsray.remote
    class Observer:
        def observe(self, count):
            histogram = Histogram("sizes", boundaries=[1, 10, 100])
            for number in range(count):
                histogram.observe(number % 200)
            return os.getpid()

    stalled, released = threading.Event(), threading.Event()

    def stall(request):
        stalled.set()
        released.wait(170)

    observer = Observer.remote()
    processes = [psutil.Process(obsray.get(observer.observe.remote(1000))), psutil.Process(aggregator_pid())]
    Scrape()
    stack.receiver.respond = stall
    try:
        assert stalled.wait(60)
        before = [process.memory_info().rss for process in processes]
        obsray.get([observer.observe.remote(9990) for _ in range(100)])
        assert Scrape().total("sizes_count") == 1_000_000
        growth = [process.memory_info().rss - rss for process, rss in zip(processes, before, strict=True)]
        assert max(growth) < 30 << 20
        wait_until(
            lambda: Scrape().total("obsray_sink_backlog") and Scrape().total("obsray_sink_lag_seconds")
        )
    finally:
        stack.receiver.respond = None
        released.set()
    wait_until(
        lambda: [it.count for it in pushed_points(stack.receiver, "sizes", "histogram")] == [1_000_000]
    )


def test_text_that_is_not_utf8_costs_no_count(stack):
    @obsray.remote
    def count(name):
        Counter("opened", name, tag_keys=("file",)).inc(2, {"file": name})
        metrics.get_meter("mine").create_histogram(f"read.{name}").record(1, {name: "x"})

    obsray.get(count.remote(os.fsdecode(b"r\xe9sum\xe9")))
    samples = Scrape().samples
    assert [(it.labels, it.value) for it in samples if it.name == "opened_total"] == [
        ({"file": "r\\udce9sum\\udce9"}, 2)
    ]
    assert [it.value for it in samples if it.name == "read_r_udce9sum_udce9_count"] == [1]
    wait_until(lambda: pushed_points(stack.receiver, "opened", "sum"))
