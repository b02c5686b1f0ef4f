"""obsray's own series go some time after their subjects, and only then."""

from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from obsray.aggregator.export.metric_batches import MetricBatch
from obsray.aggregator.metrics import otlp
from obsray.aggregator.metrics.expiry import AFTER, EVERY
from obsray.aggregator.metrics.stored import StoredMetrics
from obsray.telemetry import catalogue
from tests.aggregator.metrics.test_registry import COUNTER, Merge

SPILLED, CPU = "obsray_object_spilled_bytes_total", "obsray_process_cpu_seconds_total"


def alive(entity, name, **attributes):
    return {entity: {name: SimpleNamespace(entity_id=name, label=name, attributes=attributes)}}


def wait(merge, living, time=AFTER + EVERY, is_a_sink_down=False):
    for _ in range(time // EVERY):
        merge.now += EVERY
        merge.registry.expire(living, is_a_sink_down, merge.now)


def series_of(merge, name):
    return [
        dict(each.labels) for reading in merge.registry.read(merge.now, {name}) for each in reading.series
    ]


@pytest.mark.parametrize(
    ("name", "living", "kept", "gone"),
    [
        (SPILLED, alive("node", "a"), {"node_id": "a"}, {"node_id": "b"}),
        ("obsray_actor_restarts_total", alive("actor", "x" * 300), {"label": "x" * 200}, {"label": "y"}),
        (
            CPU, alive("node", "a"),
            {"node_id": "a", "role": "worker", "label": "f"}, {"node_id": "a", "role": "actor", "label": "f"},
        ),
        (
            "obsray_serve_own_duration_seconds", alive("application", "shop", current_version=4),
            {"application": "shop", "version": "4"}, {"application": "shop", "version": "5"},
        ),
        ("obsray_train_reports_total", alive("train_run", "a"), {"run": "a"}, {"run": "b"}),
        ("obsray_train_reports_total", alive("experiment", "a"), {"run": "a"}, {"run": "b"}),
    ],
)  # fmt: skip
def test_a_series_goes_after_its_subject_and_stays_gone_after_a_restart(name, living, kept, gone):
    merge = Merge()
    for labels in (kept, gone):
        merge.write("w", name, None, 1, labels, counts={0: 1})
    merge.write("w", "mine", COUNTER, 1, gone)
    merge.restart()
    wait(merge, living, AFTER)
    assert series_of(merge, name) == [kept, gone]
    wait(merge, living, EVERY)
    merge.restart()
    assert series_of(merge, name) == [kept] and series_of(merge, "mine_total") == [gone]


def test_a_series_stays_while_it_changes_or_a_sink_is_down():
    merge = Merge()
    for _ in range(3):
        merge.write("w", SPILLED, None, 1, {"node_id": "late"})
        wait(merge, {}, AFTER)
    wait(merge, {}, 3 * AFTER, is_a_sink_down=True)
    wait(merge, {}, AFTER - EVERY)
    assert merge.scrape().total(SPILLED) == 3
    wait(merge, {}, EVERY)
    assert series_of(merge, SPILLED) == []


def test_any_number_of_nodes_in_turn_never_crowd_out_the_living():
    merge = Merge(max_series=20)
    for node in map(str, range(200)):
        merge.write("w", SPILLED, None, 7, {"node_id": node})
        wait(merge, alive("node", node), EVERY, is_a_sink_down=int(node) > 100)
        assert merge.scrape().total(SPILLED, node_id=node) == 7
    assert merge.warnings == []


@given(st.lists(st.integers(1, 9) | st.sampled_from(["expire", "look"]), max_size=20))
def test_stored_rows_and_deltas_add_up_although_a_series_begins_again(script):
    merge, stored, sent = Merge(), StoredMetrics([], 0), b""
    written = in_rows = in_deltas = 0
    for step in [*script, "look"]:
        if isinstance(step, int):
            merge.write("w", SPILLED, None, step, {"node_id": "n"})
            written += step
            continue
        merge.now += 1
        readings = merge.registry.read(merge.now, {SPILLED})
        in_rows += sum(row.amount for row in stored.rows(readings, merge.now))
        totals = otlp.request(readings, merge.now)
        pushed, sent = MetricBatch.of(totals, since=sent).otlp(), totals
        for resource in ExportMetricsServiceRequest.FromString(pushed).resource_metrics:
            in_deltas += sum(it.sum.data_points[0].as_double for it in resource.scope_metrics[0].metrics)
        if step == "expire":
            wait(merge, {})
    assert written == in_rows == in_deltas


def test_subjects_name_real_entities_labels_and_fields():
    for spec in catalogue.metrics().values():
        for subject in spec.about:
            assert {*subject.fields, *subject.where} <= set(spec.labels)
            for entity in subject.entities:
                states = [it for it in catalogue.events().values() if it.entity == entity and it.state]
                attributes = set(subject.fields.values()) - {"label"}
                assert states and all(attributes <= it.attributes.keys() for it in states if not it.final)
