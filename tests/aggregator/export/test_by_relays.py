"""Relays that export their own nodes' events: real daemons, on journals that the test writes."""

import threading
import time
import urllib.request
from collections import Counter

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from obsray.aggregator.export import sinks
from tests.aggregator.export.test_under_load import distinct, event_identity
from tests.aggregator.histories import Paper
from tests.aggregator.test_daemons import far_node, finished
from tests.support.metrics import Scrape
from tests.support.otlp import Receiver, Reply
from tests.support.waiting import wait_until

TASKS = 3000
FAR = b"of_the_far_node"


def is_far(request):
    return request.signal == "logs" and FAR in request.body


class Scene:
    def __init__(self, home, machine, receiver):
        self.paper, self.receiver = Paper(home), receiver
        self.worker, self.folder = far_node(self.paper, machine)
        self.tasks = []

    def work(self, count=TASKS):
        self.tasks += [self.worker.task(self.worker, FAR.decode()) for _ in range(count)]

    def head(self):
        return self.paper.start_daemon(env=self.receiver.env())

    def relay(self, **more):
        return self.paper.start_daemon("relay", self.worker.node_id, self.folder, self.receiver.env() | more)

    def settled(self):
        """The sink's account, once the head has all the tasks and owes it nothing."""
        wait_until(lambda: set(self.tasks) <= set(finished(self.paper.history())))

        def account():
            report = self.paper.history().audit()
            return next((sink for sink in report["sinks"] if not sink["waiting"]), None)

        sink = wait_until(account, 60)
        assert sink["stored"] == sink["delivered"] + sink["folded"] + sink["rejected"]
        return sink

    def assert_all_arrived(self):
        """Returns how many records came twice."""
        records, repeats = distinct(self.receiver, "logs", event_identity)
        spans, repeated_spans = distinct(self.receiver, "traces", lambda span: span.span_id)
        assert Counter(name for name, _ in records)["obsray.task.finished"] == len(spans) == len(self.tasks)
        stored = {event.id: event.cursor for event in self.paper.history().events(name="task.finished")}
        sent = (item.attributes for item in self.receiver.events("task.finished"))
        assert {each["log.record.uid"]: each["obsray.cursor"] for each in sent} == stored
        return repeats + repeated_spans

    def handed_back(self):
        return list(self.paper.history().events(name="telemetry.export_handed_back"))


@pytest.fixture(params=["http/protobuf"])
def scene(request, home, tmp_path):
    with Receiver(request.param, max_message=200_000) as receiver:
        made = Scene(home, tmp_path, receiver)
        yield made
        made.paper.crash()


@pytest.mark.parametrize("scene", ["http/protobuf", "grpc"], indirect=True)
def test_a_busy_relay_exports_its_own_events_and_the_head_counts_them(scene):
    scene.work()
    scene.worker.log("a line")
    scene.head(), scene.relay()
    # On a busy machine a relay leaves more to the head, which then may repeat what was late.
    sink = wait_until(lambda: account if (account := scene.settled())["relayed"] else scene.work(), 60)
    count = len(scene.tasks)
    assert scene.assert_all_arrived() == 0 or sink["relayed"] < 3 * count
    assert sink["folded"] == 2 * count and finished(scene.paper.history()) == scene.tasks
    scrape = Scrape(urllib.request.urlopen(scene.paper.head.metrics_url, timeout=60).read().decode())
    assert (
        scrape.total("obsray_task_attempts_total") == scrape.total("obsray_task_wait_seconds_count") == count
    )
    assert scrape.total("obsray_sink_relayed_events_total") == sink["relayed"] > 0
    assert [line.body for line in wait_until(scene.receiver.logs)] == ["a line"]


def test_a_node_with_other_settings_leaves_the_export_to_the_head(scene):
    scene.work()
    scene.head(), scene.relay(OTEL_SERVICE_NAME="another")
    assert scene.settled()["relayed"] == 0
    assert scene.assert_all_arrived() == 0


@pytest.mark.parametrize("status", [403, 503])
def test_the_head_sends_what_the_sink_did_not_take_from_a_node(scene, status):
    answers = iter([Reply(status)])
    scene.receiver.respond = lambda request: next(answers, None) if is_far(request) else None
    scene.work()
    scene.head(), scene.relay()
    assert scene.settled()["rejected"] == 0
    assert scene.assert_all_arrived() == 0
    (event,) = wait_until(scene.handed_back)
    assert event.node_id == scene.worker.node_id and str(status) in event.message


def test_the_head_keeps_to_a_delay_that_the_sink_asks_of_a_node(scene):
    times = []

    def respond(request):
        if is_far(request):
            times.append(time.monotonic())
            return Reply(429, {"Retry-After": "2"}) if len(times) == 1 else None

    scene.receiver.respond = respond
    scene.work()
    scene.head(), scene.relay()
    scene.settled()
    scene.assert_all_arrived()
    assert times[-1] - times[0] >= 2


def test_records_that_a_sink_rejects_from_a_node_are_counted_and_reported(scene):
    partly = ExportLogsServiceResponse(
        partial_success={"rejected_log_records": 7, "error_message": "too old"}
    )
    answers = iter([Reply(body=partly.SerializeToString())])
    scene.receiver.respond = lambda request: next(answers, None) if is_far(request) else None
    scene.work()
    scene.head(), scene.relay()
    assert scene.settled()["rejected"] == 7
    (gap,) = wait_until(lambda: list(scene.paper.history().events(reason="SINK_REJECTED")))
    assert gap.attributes["count"] == 7 and "too old" in gap.message


@pytest.mark.parametrize("victim", ["relay", "head"])
def test_a_kill_in_the_middle_of_a_nodes_export_loses_nothing(scene, victim):
    arrived, killed = threading.Event(), threading.Event()

    def unacknowledged(request):
        if is_far(request) and not arrived.is_set():
            arrived.set()
            killed.wait(60)

    scene.receiver.respond = unacknowledged
    scene.work()
    daemons = {"head": scene.head(), "relay": scene.relay()}
    assert arrived.wait(60)
    daemons[victim].kill()
    daemons[victim].wait()
    killed.set()
    scene.work()
    getattr(scene, victim)()
    scene.settled()
    assert scene.assert_all_arrived() > 0
    history = scene.paper.history()
    assert finished(history) == scene.tasks and history.audit()["lost"] == 0


def test_an_ending_that_corrects_an_inferred_one_gives_no_second_span(scene):
    paper, worker = scene.paper, scene.worker
    task = worker.task(worker, until="task.running")
    scene.head()
    relay = scene.relay()
    wait_until(lambda: paper.history().lookup(task))
    relay.kill()
    paper.gcs.event("node.dead", worker.node_id, node_id=worker.node_id, reason="HEARTBEAT_LOST")
    wait_until(lambda: paper.history().lookup(task)[0].reason == "NODE_DIED")
    worker.event("task.finished", task, "work", attempt=0)
    scene.work()
    scene.relay()
    wait_until(lambda: len(finished(paper.history())) == TASKS + 1)
    scene.settled()
    assert len(scene.receiver.spans("work")) == 1
    scrape = Scrape(urllib.request.urlopen(paper.head.metrics_url, timeout=60).read().decode())
    assert scrape.total("obsray_task_attempts_total") == TASKS + 1


def test_a_crowd_of_nodes_is_stored_and_waited_for_like_a_few(scene):
    scene.head(), scene.relay()
    for _ in range(10):
        node = scene.paper.add_node()
        scene.paper.start_daemon("relay", node, scene.folder)
    for count in (5, 500, 5):
        scene.work(count)
        assert finished(scene.paper.history()) == scene.tasks
    scene.work(5)
    wait_until(lambda: scene.receiver.counts()["task.finished"] >= len(scene.tasks))


def test_only_otlp_is_shared_and_a_local_address_only_on_one_machine(monkeypatch):
    def digests():
        hosts = ("collector.example", "localhost", "127.0.0.1", "[::1]")
        return [sinks.at(f"otlp+http://{host}:4318").shared_digest() for host in hosts]

    here = digests()
    monkeypatch.setattr("obsray.base.procfs.boot_id", lambda: "another machine")
    assert [ours == theirs for ours, theirs in zip(here, digests(), strict=True)] == [
        True,
        False,
        False,
        False,
    ]
    assert sinks.at("file:///tmp/events.jsonl").shared_digest() is None
