"""Metrics that are computed from events, and what the aggregator saves of them."""

import json
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa

from obsray.aggregator.metrics.totals import Metrics
from obsray.history.store import schema
from obsray.history.store.manifest import Manifest
from obsray.history.writing.incoming import Batch
from obsray.telemetry import catalogue, recorder
from obsray.telemetry.records import Writer
from tests.support.metrics import OPENMETRICS, Scrape

SECOND = 10**9


def aggregator(saved=None, open_now=None, accounts=(), **store):
    snapshot = SimpleNamespace(manifest=Manifest(states={"metrics": saved}), **store)
    return Metrics(lambda: snapshot, lambda: open_now or {}, lambda: accounts)


def event(name, entity_id="e", *, attributes=None, **fields):
    spec = catalogue.events()[name]
    row = {"name": name, "entity": spec.entity, "state": spec.state, "severity": spec.severity, "writer": "w"}
    row |= {"entity_id": entity_id, "time": time.time_ns(), "corrects": False}
    return row | {"attributes": attributes and json.dumps(attributes)} | fields


def attempt(name, wait, run, *, sampled=True, **fields):
    times = {"submitted": 100 * SECOND, "started": round((100 + wait) * SECOND), "sampled": sampled}
    return event(name, attributes=times | {"ended": round((100 + wait + run) * SECOND)}, label="f", **fields)


def table(*events):
    return pa.Table.from_pylist(list(events), schema.SCHEMAS["events"])


def feed(metrics, *events, ended=()):
    names = Counter(it["name"] for it in events)
    writers = [Writer(it, "driver", "n", 1) for it in ended]
    metrics.ingest(Batch(table(*events), schema.empty("logs"), schema.empty("spans"), [], writers, names))
    return Scrape(metrics.scrape("")[0].decode())


def test_attempts_are_counted_once_with_wait_and_run_time_apart():
    metrics = aggregator(open_now={("task", "RUNNING"): 3})
    scrape = feed(
        metrics,
        event("task.submitted"),
        attempt("task.finished", 2, 1, trace_id="a" * 32, span_id="1" * 16),
        attempt("task.finished", -5, 40, sampled=False, trace_id="b" * 32, span_id="2" * 16),
        attempt("task.finished", 9, 9, corrects=True),
        event("task.failed", label="f", reason="WORKER_DIED", attributes={"will_retry": True}),
        event("task.cancelled", label="g", attributes={"started": "not a time"}),
    )
    attempts = scrape.series("obsray_task_attempts_total", label="f")
    assert {it.labels["state"]: it.value for it in attempts} == {"FINISHED": 2, "FAILED": 1, "CANCELLED": 0}
    assert {it.labels["state"]: it.value for it in scrape.series("obsray_tasks")} == {
        "PENDING": 0, "RUNNING": 3, "FINISHED": 2, "FAILED": 1, "CANCELLED": 1,
    }  # fmt: skip
    assert scrape.total("obsray_task_failures_total", reason="WORKER_DIED", will_retry="true") == 1
    assert scrape.total("obsray_task_wait_seconds_sum") == 2
    assert scrape.total("obsray_task_duration_seconds_sum") == 41
    bounds = ("0.5", "1.0", "30.0", "60.0")
    assert [scrape.total("obsray_task_duration_seconds_bucket", le=le) for le in bounds] == [0, 1, 1, 2]
    assert scrape.total("obsray_events_total", entity="task") == 6
    text = metrics.scrape(OPENMETRICS)[0].decode()
    assert "a" * 32 in text and "b" * 32 not in text


def test_waits_end_with_their_entity_or_their_owner():
    metrics = aggregator()
    feed(
        metrics,
        event("queue.waiting", "q1", reason="INFEASIBLE"),
        event("queue.waiting", "q2", reason="INFEASIBLE", writer="gone"),
        event("actor.waiting", "a", reason="INFEASIBLE"),
        event("actor.waiting", "a", reason="RESOURCES_BUSY"),
    )
    metrics = aggregator(metrics.state())
    assert feed(metrics).total("obsray_waiting", reason="INFEASIBLE") == 2
    assert feed(metrics, ended=["gone"]).total("obsray_waiting") == 2
    assert feed(metrics, event("queue.cleared", "q1"), event("actor.alive", "a")).total("obsray_waiting") == 0


def test_an_ending_that_is_reported_twice_counts_once():
    dead = event("node.dead", "n", reason="HEARTBEAT_LOST")
    scrape = feed(aggregator(), dead, dead, event("actor.restarting", label="Cache"))
    assert scrape.total("obsray_nodes", state="DEAD") == scrape.total("obsray_node_deaths_total") == 1
    assert scrape.total("obsray_actor_restarts_total", label="Cache") == 1


def test_a_sinks_lag_is_the_age_of_the_first_event_that_it_lacks():
    account = {"name": "s", "up": False, "stored": 10, "delivered": 6, "waiting": 4, "logs": {"waiting": 2}}
    account["relayed"] = 0
    rows = {6: table(event("job.running", time=time.time_ns() - 300 * SECOND))}
    metrics = aggregator(accounts=[account], read_after=lambda name, cursor, limit: rows[cursor])
    scrape = feed(metrics)
    assert (scrape.total("obsray_sink_backlog"), scrape.total("obsray_sink_up")) == (6, 0)
    assert 300 <= scrape.total("obsray_sink_lag_seconds", sink="s") < 400


def test_totals_that_cannot_be_read_are_reported_and_counting_starts_again(monkeypatch):
    told = []
    monkeypatch.setattr(recorder, "record", lambda name, _, **fields: told.append((name, fields["message"])))
    scrape = feed(aggregator(b'{"format": 99, "started": 1}'), attempt("task.finished", 2, 1))
    assert scrape.total("obsray_task_attempts_total") == 1
    assert told[0][0] == "telemetry.part_failed" and "format 99" in told[0][1]


def test_metrics_saved_in_format_1_are_taken_up():
    metrics = aggregator(Path(__file__).with_name("format-1.json").read_bytes())
    scrape = feed(metrics, attempt("task.finished", 2, 1))
    assert scrape.total("obsray_task_attempts_total") == scrape.total("obsray_tasks", state="FINISHED") == 2
    assert scrape.total("obsray_task_duration_seconds_sum") == 2
    assert scrape.total("loss") == 0.5
    assert metrics.state() is not None and metrics.state() is None
