"""The merge of metrics, with no process around it."""

import math

import msgspec
import pytest
from hypothesis import given, strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from obsray.aggregator.metrics import exposition, otlp
from obsray.aggregator.metrics.family import LINGER
from obsray.aggregator.metrics.names import label_name, metric_name
from obsray.aggregator.metrics.registry import MAX_USER_METRICS, Registry
from obsray.telemetry import catalogue
from obsray.telemetry.records import MetricDefinition, MetricPoint, MetricRecord
from tests.support.metrics import OPENMETRICS, Scrape
from tests.support.otlp import attributes_of

COUNTER = MetricDefinition("counter")
HISTOGRAM = MetricDefinition("histogram", "s", buckets=(1.0, 10.0))
DROPPED = "obsray_metric_points_dropped_total"


def gauge(merge):
    return MetricDefinition("gauge", merge=merge)


class Merge:
    def __init__(self, max_series=100, max_user_series=10_000):
        self.limits = (max_series, max_user_series)
        self.warnings = []
        self.now = 1
        self.registry = self._fresh()

    def _fresh(self):
        return Registry(catalogue.metrics(), *self.limits, lambda name, text: self.warnings.append(name))

    def write(self, writer, name, definition, value, labels=None, counts=None, exemplar=None):
        self.now += 1
        point = MetricPoint(name, tuple((labels or {}).items()), value, counts, exemplar, definition)
        self.registry.apply(writer, MetricRecord(self.now, [point]), self.now)

    def end(self, *writers, after=0):
        self.now += after
        self.registry.retire(writers, self.now)

    def restart(self):
        saved = msgspec.json.encode(self.registry.save())
        self.registry = self._fresh()
        self.registry.restore(msgspec.json.decode(saved, type=list[msgspec.Raw]))

    def text(self, accept=""):
        return exposition.render(self.registry.read(self.now), accept)[0].decode()

    def scrape(self):
        return Scrape(self.text())

    def pushed(self):
        request = ExportMetricsServiceRequest.FromString(otlp.request(self.registry.read(self.now), self.now))
        return {metric.name: metric for metric in request.resource_metrics[0].scope_metrics[0].metrics}


writers = st.sampled_from("abc")
steps = st.one_of(
    st.tuples(st.sampled_from(["add", "set"]), writers, st.integers(0, 6), st.integers(0, 9)),
    st.tuples(st.just("end"), writers),
    st.tuples(st.just("restart")),
)


@given(st.lists(steps, max_size=30))
def test_totals_hold_through_caps_deaths_and_restarts(script):
    merge, total, levels, dead = Merge(max_series=3), 0, {}, set()
    for action, *rest in script:
        if action == "restart":
            merge.restart()
        elif action == "end":
            merge.end(rest[0])
            dead.add(rest[0])
        elif action == "add":
            merge.write(rest[0], "done", COUNTER, rest[2], {"key": str(rest[1])})
            total += rest[2]
        elif rest[0] not in dead:
            merge.write(rest[0], "open", gauge("sum"), rest[2], {"key": str(rest[1])})
            levels[rest[0], rest[1]] = rest[2]
    scrape = merge.scrape()
    assert (scrape.total("done_total") or 0) == total
    assert (scrape.total("open") or 0) == sum(v for (writer, _), v in levels.items() if writer not in dead)
    assert max(len(scrape.series("done_total")), len(scrape.series("open"))) <= 4


@pytest.mark.parametrize(("rule", "merged", "without_b"), [("sum", 10, 3), ("max", 7, 2), ("min", 1, 1)])
def test_a_gauge_follows_its_rule_over_live_processes(rule, merged, without_b):
    merge = Merge()
    for writer, value in (("a", 1), ("b", 7), ("c", 2)):
        merge.write(writer, "depth", gauge(rule), value)
    assert merge.scrape().total("depth") == merged
    merge.end("b")
    merge.write("b", "depth", gauge(rule), 100)
    assert merge.scrape().total("depth") == without_b


def test_a_last_gauge_outlives_its_process_for_one_push_and_is_then_marked_stale():
    merge = Merge()
    merge.write("a", "loss", gauge("last"), 2)
    merge.write("b", "loss", gauge("last"), 1)
    merge.end("a", "b")
    merge.restart()
    assert merge.scrape().total("loss") == 1
    merge.end(after=LINGER)
    assert merge.scrape().total("loss") is None
    assert [point.flags for point in merge.pushed()["loss"].gauge.data_points] == [1]
    merge.end(after=3600 * 10**9)
    assert "loss" not in merge.pushed()


def test_values_that_json_lacks_survive_a_restart_in_gauges_and_never_enter_counters():
    merge = Merge()
    merge.write("a", "loss", gauge("last"), math.nan)
    for value in (1e308, 1e308, math.inf, math.nan, -1):
        merge.write("a", "done", COUNTER, value)
    merge.restart()
    assert math.isnan(merge.scrape().total("loss"))
    assert merge.scrape().total("done_total") == 1e308


def test_series_past_the_cap_share_one_and_the_user_is_told_once():
    merge = Merge(max_series=2)
    for number in range(50):
        merge.write("a", "wait", HISTOGRAM, 5.0, {"user": str(number)}, {1: 1})
    assert [it.value for it in merge.scrape().series("wait_seconds_count")] == [1, 1, 48]
    assert attributes_of(merge.pushed()["wait"].histogram.data_points[-1].attributes) == {
        "otel.metric.overflow": True
    }
    assert merge.warnings == ["wait_seconds"]


def test_users_metrics_are_bounded_together_and_leave_room_for_obsrays():
    merge = Merge(max_user_series=5)
    for number in range(MAX_USER_METRICS + 3):
        merge.write("a", f"m{number}", COUNTER, 1, {"key": "a"})
    merge.write("a", "obsray_objects", None, 4, {"node_id": "n"})
    scrape = merge.scrape()
    assert sum(it.labels == {"key": "a"} for it in scrape.samples) == 5
    assert scrape.total(DROPPED, reason="limit") == 3
    assert scrape.total("obsray_objects", node_id="n") == 4


def test_a_histogram_redefined_with_other_bounds_keeps_its_count_and_sum():
    merge = Merge()
    merge.write("a", "wait", HISTOGRAM, 0.5, counts={0: 1})
    merge.write("b", "wait", MetricDefinition("histogram", "s", buckets=(5.0,)), 23.0, counts={0: 1, 1: 1})
    scrape = merge.scrape()
    assert [it.value for it in scrape.series("wait_seconds_bucket")] == [1, 2, 3]
    assert scrape.total("wait_seconds_sum") == 23.5


def test_a_name_that_is_taken_is_refused_and_counted():
    merge = Merge()
    merge.write("a", "wait", HISTOGRAM, 0.5, counts={0: 1})
    for name in ("wait_seconds", "wait_seconds_count", "obsray_tasks"):
        merge.write("a", name, gauge("last"), 9)
    merge.write("a", "obsray_from_a_newer_version", None, 1)
    assert merge.scrape().total(DROPPED, reason="conflict") == len(merge.warnings) == 4
    assert merge.scrape().total("wait_seconds_count") == 1


def test_odd_text_stays_text_in_both_formats():
    merge, odd = Merge(), 'a"b\\\n# EOF\n{é}'
    merge.write(
        "a", "rows", MetricDefinition("counter", doc=odd), 1, {"9 lives": odd, "job": "j", "none": ""}
    )
    merge.write("a", "rows", gauge("last"), 2)
    merge.write("a", "wait", HISTOGRAM, 2.0, {"le": "x"}, {1: 1}, ("ab" * 16, "cd" * 8, 2.0))
    families = text_string_to_metric_families(merge.text(OPENMETRICS))
    samples = [sample for family in families for sample in family.samples]
    for found in (samples, merge.scrape().samples):
        assert [it.labels for it in found if it.name == "rows_total"] == [
            {"key_9_lives": odd, "exported_job": "j"}
        ]
    (marked,) = (sample for sample in samples if sample.exemplar)
    assert marked.labels == {"exported_le": "x", "le": "10.0"}
    assert marked.exemplar.labels == {"trace_id": "ab" * 16, "span_id": "cd" * 8}


def test_a_push_keeps_the_users_names_and_a_series_start_across_restarts():
    merge = Merge()
    merge.write("a", "db.rows", COUNTER, 1, {"db.system": "sqlite"})
    started = merge.now
    merge.restart()
    merge.write("b", "db.rows", COUNTER, 2, {"db.system": "sqlite"})
    (point,) = merge.pushed()["db.rows"].sum.data_points
    assert (point.as_double, point.start_time_unix_nano) == (3, started)
    assert attributes_of(point.attributes) == {"db.system": "sqlite"}
    assert merge.scrape().total("db_rows_total", db_system="sqlite") == 3


@pytest.mark.parametrize(
    ("name", "kind", "unit", "expected"),
    [
        ("http.server.request.duration", "histogram", "s", "http_server_request_duration_seconds"),
        ("rows_total", "counter", "{row}", "rows_total"),
        ("total.read", "counter", "By", "read_bytes_total"),
        ("cache.fill", "gauge", "1", "cache_fill_ratio"),
        ("hits", "counter", "1", "hits_total"),
        ("disk..io", "gauge", "By/s", "disk_io_bytes_per_second"),
        ("wait_seconds", "histogram", "s", "wait_seconds"),
        ("2xx", "counter", "", "_2xx_total"),
    ],
)
def test_names_follow_prometheuss_rules(name, kind, unit, expected):
    assert metric_name(name, kind, unit) == expected


@given(st.text(max_size=8))
def test_any_text_becomes_a_label_name_that_needs_no_further_change(text):
    name = label_name(text)
    assert name.isidentifier() and name.isascii() and not name.startswith("_")
    assert label_name(name) == name


def test_names_in_other_scripts_stay_apart_and_agree_between_a_scrape_and_a_push():
    merge = Merge()
    merge.write("a", "请求", COUNTER, 1, {"名前": "x", "住所": "y"})
    merge.write("a", "错误", COUNTER, 2)
    merge.write("a", "größe", gauge("last"), 3)
    prometheus_3 = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,text/plain;q=0.2"
    families = text_string_to_metric_families(merge.text(prometheus_3))
    assert {it.name: (it.labels, it.value) for family in families for it in family.samples} == {
        "u8bf7_u6c42_total": ({"u540d_u524d": "x", "u4f4f_u6240": "y"}, 1),
        "u9519_u8bef_total": ({}, 2),
        "gr_u00f6_u00df_e": ({}, 3),
    }
    assert merge.pushed().keys() == {"u8bf7_u6c42", "u9519_u8bef", "gr_u00f6_u00df_e"}
