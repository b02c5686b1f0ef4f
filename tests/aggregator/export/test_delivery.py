"""Cursors, retries and counts, with exporters that the tests script."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from obsray.aggregator.export import pacing, senders
from obsray.aggregator.export.delivery import Delivery
from obsray.aggregator.export.sinks import Sink
from obsray.base.layout import ClusterFolder
from obsray.events.exporter import Exporter, Refused, TooLarge, Unavailable
from obsray.history import sink_progress
from obsray.history.readers import sink_accounts
from obsray.history.sink_progress import Position, SinkProgress
from obsray.history.store.manifest import Manifest, Table
from obsray.history.store.snapshot import Snapshot
from obsray.telemetry import recorder
from tests.aggregator.export.rows import Store, ending, event, task
from tests.support.otlp import MESSAGES, items_of
from tests.support.waiting import wait_until

KEYS = ("delivered", "folded", "waiting", "rejected", "expired")


class Scripted(Exporter):
    def __init__(self, answer=None, signals=("events",)):
        self.signals, self.answer = signals, answer
        self.got = {signal: [] for signal in signals}

    def export(self, batch):
        if self.answer:
            self.answer(batch)
        self.got[batch.signal] += batch.records()

    def cursors(self):
        return [record["cursor"] for record in self.got["events"]]


def raising(*errors):
    pending = list(errors)

    def answer(batch):
        if pending and (error := pending.pop(0)):
            raise error

    return answer


def down(batch):
    raise Unavailable("connection refused")


class Rig:
    def __init__(self, folder):
        self.folder, self.store = ClusterFolder(folder), Store()
        self.delivery = Delivery(self.folder, lambda: self.store)

    def sink(self, exporter, url="test://a", detail="merged", metrics=None, **env):
        self.delivery.add(Sink(url, detail, env), exporter, sink_progress.load(self.folder, url), metrics)
        return exporter

    def add(self, rows, kind="events"):
        self.store.add(kind, rows)
        self.delivery.wake()

    def restart(self):
        self.delivery.finish(limit=0)
        self.delivery = Delivery(self.folder, lambda: self.store)

    def account(self, index=0):
        row = sink_accounts.accounts(self.folder, self.store)[index]
        assert row["stored"] == sum(row[key] for key in KEYS) == self.store.last("events")
        return row

    def counts(self, index=0):
        return {key: count for key, count in self.account(index).items() if key in KEYS and count}

    def settled(self):
        wait_until(lambda: not sink_accounts.amounts(self.account(), "waiting"))
        return self.counts()


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "RETRY", pacing.RETRY._replace(first=0.005))
    monkeypatch.setattr(senders, "_LINGER", 0)
    made = Rig(tmp_path / "cluster")
    yield made
    made.delivery.finish(limit=0)


@pytest.fixture
def reports(monkeypatch):
    found = []

    def record(name, entity_id, **fields):
        found.append({"name": name, **fields})
        return f"w:{len(found)}"

    monkeypatch.setattr(recorder, "record", record)
    return found


@pytest.mark.parametrize(
    ("detail", "counts"), [("merged", {"delivered": 3, "folded": 4}), ("all", {"delivered": 7})]
)
def test_detail_decides_what_is_folded(rig, detail, counts):
    sink = rig.sink(Scripted(), detail=detail)
    rig.add([*task(1), event("task.waiting"), *task(2)])
    assert rig.settled() == counts
    assert sink.cursors() == ([3, 4, 7] if detail == "merged" else [1, 2, 3, 4, 5, 6, 7])


def test_a_restart_goes_on_from_the_last_acknowledgement(rig):
    rig.sink(Scripted(raising(None, *[Unavailable("no")] * 1000)))
    rig.add(task(1))
    rig.settled()
    rig.add(task(2))
    wait_until(lambda: rig.account()["error"] == "no")
    rig.restart()
    second = rig.sink(Scripted())
    assert rig.settled() == {"delivered": 2, "folded": 4}
    assert second.cursors() == [6]


def test_an_outage_is_reported_once_even_across_a_restart(rig, reports):
    rig.add(task(1))
    rig.sink(Scripted(down, ("events", "spans")))
    wait_until(lambda: not rig.account()["up"])
    rig.restart()
    rig.sink(Scripted(raising(OSError("again"), OSError("again")), ("events",)))
    wait_until(lambda: rig.account()["up"])
    assert [report["name"] for report in reports] == ["telemetry.sink_down", "telemetry.sink_up"]
    assert "connection refused" in reports[0]["message"]
    assert reports[1]["caused_by"] == "w:1"
    assert rig.account()["error"] is None


def test_one_failure_is_not_an_outage(rig, reports):
    rig.sink(Scripted(raising(Unavailable("reset"))))
    rig.add(task(1))
    assert rig.settled()["delivered"] == 1
    assert reports == []


def test_a_refused_batch_is_counted_and_does_not_block_the_next(rig, reports):
    sink = rig.sink(
        Scripted(raising(Refused("bad tenant"), Refused("one too old", 1), Refused("careful", 0)))
    )
    for first in (0, 2, 4, 6):
        rig.add([ending(first), ending(first + 1)])
        rig.settled()
    assert rig.counts() == {"delivered": 5, "rejected": 3}
    assert sink.cursors() == [7, 8]
    rig.delivery.report(everything=True)
    told = [(report["name"], report["reason"], report["attributes"]["count"]) for report in reports]
    assert told == [("telemetry.gap", "SINK_REJECTED", 2), ("telemetry.gap", "SINK_REJECTED", 1)]
    assert "bad tenant" in reports[0]["message"]


def test_the_refusal_of_a_report_is_not_reported(rig, reports):
    rig.sink(Scripted(raising(Refused("never"))))
    rig.add([event("telemetry.gap")])
    assert rig.settled() == {"rejected": 1}
    assert reports == []


def test_halving_singles_out_a_record_that_is_too_large(rig):
    def answer(batch):
        if any(record["cursor"] == 6 for record in batch.records()):
            raise TooLarge("big")

    sink = rig.sink(Scripted(answer))
    rig.add([row for number in range(5) for row in task(number)])
    assert rig.settled() == {"delivered": 4, "folded": 10, "rejected": 1}
    assert sink.cursors() == [3, 9, 12, 15]


def test_a_row_that_cannot_be_encoded_holds_up_no_other(rig):
    sink = rig.sink(Scripted(signals=("spans",)))
    rig.add([ending(1), ending(2, attributes={"started": "yesterday"}), ending(3)])
    assert rig.settled() == {"delivered": 2, "rejected": 1}
    assert len(sink.got["spans"]) == 2


def test_a_sink_that_hangs_holds_up_no_other(rig):
    released = threading.Event()
    rig.sink(Scripted(lambda batch: released.wait(60)), "test://hung")
    rig.sink(Scripted(), "test://fine")
    rig.add(task(1))
    assert rig.settled() == {"delivered": 1, "folded": 2}
    assert rig.counts(1) == {"waiting": 3}
    released.set()


def test_an_ending_waits_until_its_span_has_gone_too(rig):
    sink = rig.sink(Scripted(lambda batch: batch.signal == "spans" and down(batch), ("events", "spans")))
    rig.add([*task(1), event("job.succeeded")])
    wait_until(lambda: rig.counts() == {"delivered": 1, "folded": 2, "waiting": 1})
    sink.answer = None
    assert rig.settled() == {"delivered": 2, "folded": 2}
    assert [span["name"] for span in sink.got["spans"]] == ["work"]


def test_what_expires_first_is_counted_and_reported(rig, reports):
    rig.add([ending(number) for number in range(5)])
    rig.store.gone["events"] = 3
    sink = rig.sink(Scripted(signals=("events", "spans")))
    assert rig.settled() == {"delivered": 2, "expired": 3}
    assert sink.cursors() == [4, 5]
    assert [(report["reason"], report["attributes"]["count"]) for report in reports] == [("SINK_BEHIND", 3)]


def test_credentials_that_a_server_repeats_are_kept_out(rig, reports):
    said = "401 for Bearer s3cret-token"
    exporter = Scripted(raising(Unavailable(said), Unavailable(said), Refused(said)))
    rig.sink(exporter, OTEL_EXPORTER_OTLP_HEADERS="authorization=Bearer%20s3cret-token")
    rig.add(task(1))
    rig.settled()
    written = "".join(path.read_text() for path in rig.folder.history.rglob("*.json")) + json.dumps(reports)
    assert "401 for ***" in written
    assert "s3cret" not in written


def test_the_end_waits_for_progress_and_not_for_a_stalled_sink(rig, monkeypatch):
    monkeypatch.setattr(pacing, "STALLED_WAIT", 2)
    rig.add(task(1))
    rig.sink(Scripted(raising(*[Unavailable("soon")] * 3)), "test://a")
    rig.sink(Scripted(down), "test://b")
    rig.delivery.finish(limit=1000, store_more=lambda: rig.store.add("events", [event("telemetry.sink_up")]))
    assert (rig.counts(0), rig.counts(1)) == ({"delivered": 2, "folded": 2}, {"waiting": 4})


def test_how_long_the_end_waits():
    assert pacing.give_up_at(began=100, last_progress=0) == 105
    assert pacing.give_up_at(began=100, last_progress=112) == 117
    assert pacing.give_up_at(began=100, last_progress=129) == 130


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_delays_grow_to_a_bound_unless_the_sink_names_one(failures, jitter):
    assert (
        0 < pacing.retry_delay(failures, None, jitter) <= pacing.retry_delay(failures + 1, None, jitter) <= 5
    )
    assert pacing.retry_delay(failures, 42, jitter) == 42
    assert pacing.retry_delay(failures, 10**9, jitter) == 600


@st.composite
def positions(draw):
    delivered, folded, rejected, expired = (draw(st.integers(0, 5)) for _ in range(4))
    cursor = delivered + folded + rejected + expired
    return Position(cursor, delivered, folded, rejected, expired, draw(st.integers(0, delivered + rejected)))


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(["events", "task_spans"]), positions()), st.integers(0, 25), st.data())
def test_an_account_always_balances(by_route, last, data):
    gone = data.draw(st.integers(0, last))
    snapshot = Snapshot(None, Manifest(tables={"events": Table((), last, gone)}), {})
    row = sink_accounts.account(SinkProgress("a", by_route), snapshot)
    assert row["stored"] == sum(row[key] for key in KEYS)
    assert min(row[key] for key in KEYS) >= 0


def test_a_book_of_format_1_is_read(rig):
    shutil.copytree(Path(__file__).with_name("fixtures") / "progress-1", sink_progress.folder_of(rig.folder))
    rig.add([row for number in range(4) for row in task(number)])
    assert rig.counts() == {"delivered": 2, "folded": 6, "rejected": 1, "waiting": 3}
    assert sink_progress.load(rig.folder, "otlp").routes["events"].cursor == 9


def totals(count):
    request = MESSAGES["metrics"]()
    metrics = request.resource_metrics.add().scope_metrics.add().metrics
    point = {"time_unix_nano": 100 + count, "start_time_unix_nano": 1}
    counter = {
        "is_monotonic": True,
        "aggregation_temporality": 2,
        "data_points": [{**point, "as_double": count}],
    }
    buckets = {"count": count, "sum": 2 * count, "bucket_counts": [count, 0], "explicit_bounds": [5]}
    metrics.add(name="calls", sum=counter)
    metrics.add(name="sizes", histogram={"aggregation_temporality": 2, "data_points": [point | buckets]})
    metrics.add(name="level", gauge={"data_points": [{**point, "as_double": count}]})
    return request.SerializeToString()


class Pushes(Exporter):
    """Takes one metric at a time, and fails at its second."""

    signals = ("metrics",)

    def __init__(self):
        self.got, self._answer = {}, raising(None, Unavailable("no"))

    def export(self, batch):
        if len(batch) > 1:
            raise TooLarge
        self._answer(batch)
        for item in items_of(MESSAGES["metrics"].FromString(batch.otlp())):
            self.got.setdefault(item.name, []).append(item.proto)


def test_deltas_add_up_to_the_total_across_failures_and_a_restart(rig):
    sink, delta = Pushes(), {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
    for count in (3, 10):
        rig.sink(sink, metrics=lambda count=count: totals(count), **delta)
        rig.delivery.finish()
        rig.restart()
    calls = [metric.sum.data_points[0] for metric in sink.got["calls"]]
    assert [(point.as_double, point.start_time_unix_nano) for point in calls] == [(3, 1), (7, 103)]
    assert [list(metric.histogram.data_points[0].bucket_counts) for metric in sink.got["sizes"]] == [
        [3, 0],
        [7, 0],
    ]
    assert [metric.gauge.data_points[0].as_double for metric in sink.got["level"]] == [3, 10]
    assert {metric.sum.aggregation_temporality for metric in sink.got["calls"]} == {1}


def test_totals_are_pushed_at_the_interval(rig):
    sink = rig.sink(Pushes(), metrics=lambda: totals(3), OTEL_METRIC_EXPORT_INTERVAL="50")
    wait_until(lambda: len(sink.got.get("level", ())) >= 2)
    assert {metric.sum.data_points[0].as_double for metric in sink.got["calls"]} == {3}
