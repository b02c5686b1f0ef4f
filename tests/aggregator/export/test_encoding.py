"""Our own protobuf bytes, read back with the protocol's generated classes."""

import json

import pytest
from hypothesis import given, settings, strategies as st
from opentelemetry.proto.common.v1.common_pb2 import KeyValueList

from obsray.aggregator.export import batches, bulk, log_records, resource, spans, wire
from tests.aggregator.export.rows import T0, ending, event, hex_id, resources, table, task
from tests.support.otlp import MESSAGES, attributes_of, items_of


def parse(signal, request):
    message = MESSAGES[signal].FromString(request)
    size = message.ByteSize()
    message.DiscardUnknownFields()
    assert message.ByteSize() == size, "a field has the wrong number or type"
    return list(items_of(message))


def events(*rows):
    return parse("logs", log_records.encode_events(table("events", rows), resources))


def attempts(*rows):
    return parse("traces", spans.encode_attempts(table("events", rows), resources))


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.integers(2**55, 2**63 - 1),
    st.floats(allow_nan=False), st.text(), st.text("ab", min_size=120, max_size=140),
)  # fmt: skip
times = st.integers(24 << 56, (25 << 56) - 1)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


@settings(max_examples=150)
@given(st.dictionaries(st.text(), values, max_size=5))
def test_json_values_come_back_as_they_were(attributes):
    assert attributes_of(KeyValueList.FromString(wire.pairs(1, attributes)).values) == attributes


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([times, st.integers(), st.integers(0, 2**63), st.text(), values]), max_size=3),
    st.data(),
)
def test_many_at_once_give_the_same_bytes_as_one_at_a_time(kinds, data):
    alike = st.fixed_dictionaries({f"key{index}": kind for index, kind in enumerate(kinds)})
    maps = data.draw(st.lists(alike, min_size=8, max_size=10))
    maps.insert(3, {"other": 1})
    assert bulk.maps(maps) == [wire.pairs(1, each, 1) for each in maps]


@pytest.mark.parametrize("size", [0, 127, 128, 16_383, 16_384, 2**21 - 1, 2**21])
def test_lengths_at_the_edges_of_varints(size):
    attributes = {"plain": "x" * size, "wide": "é" * size}
    assert attributes_of(KeyValueList.FromString(wire.pairs(1, attributes)).values) == attributes


def test_values_that_otlp_cannot_hold_become_text():
    deep = "bottom"
    for _ in range(200):
        deep = {"in": deep}
    (record,) = events(event("user.x", attributes={"huge": 2**63, "deep": deep}))
    found = record.attributes["obsray.attributes"]
    assert found["huge"] == str(2**63)
    depth, found = 0, found["deep"]
    while found != "bottom":
        depth, found = depth + 1, (json.loads(found) if isinstance(found, str) else found)["in"]
    assert depth == 200


def test_an_event_has_every_key():
    failure = {"will_retry": True, "error_type": "ValueError", "traceback": "Traceback..."}
    (record,) = events(
        ending(
            1, "task.failed", failure, severity="warning", reason="EXCEPTION", message="bad ☃",
            caused_by="cd:7", job_id="0a", worker_id="w1", attempt=2,
        )
    )  # fmt: skip
    assert record.event_name == "obsray.task.failed"
    assert (record.time_unix_nano, record.observed_time_unix_nano) == (T0, T0)
    assert (record.severity_number, record.severity_text, record.body) == (13, "WARN", "bad ☃")
    assert (record.trace_id, record.span_id) == (hex_id(1), hex_id(1)[16:])
    assert record.resource["service.name"] == "obsray-driver"
    assert record.attributes == {
        "event.name": "obsray.task.failed", "log.record.uid": "abababababababab:1", "obsray.cursor": 1,
        "obsray.severity": "warning", "obsray.source": "driver", "obsray.inferred": False,
        "obsray.entity": "task", "obsray.entity_id": hex_id(1), "obsray.label": "work", "obsray.attempt": 2,
        "obsray.state": "FAILED", "obsray.reason": "EXCEPTION", "obsray.message": "bad ☃",
        "obsray.caused_by": "cd:7", "obsray.job_id": "0a", "obsray.node_id": "n1", "obsray.worker_id": "w1",
        "obsray.attributes": ending(1, attributes=failure)["attributes"],
        "exception.type": "ValueError", "exception.message": "bad ☃", "exception.stacktrace": "Traceback...",
    }  # fmt: skip


def test_a_record_is_the_same_in_any_batch():
    rows = table("events", [*task(1), event("node.alive", source="gcs"), *task(2)])

    def by_id(part):
        found = parse("logs", log_records.encode_events(part, resources))
        return {item.attributes["log.record.uid"]: (item.proto, item.resource) for item in found}

    assert by_id(rows) == by_id(rows.slice(0, 2)) | by_id(rows.slice(2))
    assert [proto.body.string_value for proto, _ in by_id(rows.slice(2, 2)).values()] == [
        "work finished",
        "node alive",
    ]


def test_a_span_tells_waiting_from_running():
    links = [[hex_id("maker"), hex_id("maker", 8)]]
    (span,) = attempts(ending(1, attributes={"parent_span": "12" * 8, "links": links, "actor": "a1"}))
    assert (span.name, span.trace_id, span.span_id) == ("work", hex_id(1), hex_id(1)[16:])
    assert (span.parent_span_id, span.flags, span.status.code) == ("12" * 8, 1, 0)
    assert (span.start_time_unix_nano, span.end_time_unix_nano) == (T0 - 3 * 10**9, T0 - 5 * 10**8)
    assert [(mark.name, mark.time_unix_nano) for mark in span.events] == [("obsray.task.running", T0 - 10**9)]
    assert [[link.trace_id.hex(), link.span_id.hex()] for link in span.links] == links
    assert span.resource["service.name"] == "obsray-worker"
    assert span.attributes == {
        "obsray.task_id": hex_id(1), "obsray.label": "work", "obsray.attempt": 0, "obsray.state": "FINISHED",
        "obsray.node_id": "n1", "obsray.actor_id": "a1",
        "obsray.wait_seconds": 2.0, "obsray.run_seconds": 0.5,
    }  # fmt: skip


def test_an_attempt_that_failed_before_it_ran_is_all_waiting():
    never = {"started": None, "ended": None, "will_retry": False}
    (span,) = attempts(ending(1, "task.failed", never, reason="DEPENDENCY_FAILED", message="load failed"))
    assert (span.status.code, span.status.message, span.end_time_unix_nano) == (2, "load failed", T0)
    assert span.attributes["error.type"] == "DEPENDENCY_FAILED"
    assert span.attributes["obsray.wait_seconds"] == 3.0
    assert "obsray.run_seconds" not in span.attributes


def test_clocks_that_disagree_give_no_negative_time():
    (span,) = attempts(ending(1, attributes={"submitted": T0 + 50, "started": T0 + 20, "ended": None}))
    assert span.start_time_unix_nano <= span.end_time_unix_nano
    assert span.attributes["obsray.wait_seconds"] == span.attributes["obsray.run_seconds"] == 0


@pytest.mark.parametrize("bad", [None, "", "zz" * 16, "00" * 16, "ab" * 24])
def test_an_invalid_id_never_reaches_a_collector(bad):
    row = ending(1, attributes={"parent_span": bad, "links": [[bad, bad]]}, trace_id=bad, span_id=bad)
    (span,), (record,) = attempts(row), events(row)
    assert (len(span.trace_id), len(span.span_id), span.parent_span_id, len(span.links)) == (32, 16, "", 0)
    assert (record.trace_id, record.span_id) == ("", "")


def test_only_first_endings_that_are_sampled_have_spans():
    rows = [
        *task(1),
        ending(2, attributes={"sampled": False}),
        ending(3, "task.failed", inferred=True),
        ending(3, corrects=True),
        ending(4, "task.failed", {"traceback": '{"sampled":false}'}),
        event("task.cancelled", entity_id=hex_id(5)),
    ]
    by_name = {route.name: route for route in batches.routes("merged")}
    selected = by_name["task_spans"].select(table("events", rows))
    assert selected["entity_id"].to_pylist() == [hex_id(n) for n in (1, 3, 4, 5)]
    assert len(by_name["events"].select(table("events", rows))) == len(rows) - 2


def test_a_log_line_keeps_its_ids_and_its_own_attributes():
    line = {
        "body": "hello", "stream": "stderr", "severity": "error", "source": "worker", "task_id": "t1",
        "attempt": 0, "trace_id": hex_id(1), "span_id": hex_id(1, 8),
        "attributes": {"shard": 3, "obsray.task_id": "forged", "log.record.uid": "forged"},
    }  # fmt: skip
    (record,) = parse("logs", log_records.encode_lines(table("logs", [line]), resources))
    assert (record.body, record.severity_number, record.event_name) == ("hello", 17, "")
    assert (record.trace_id, record.span_id) == (hex_id(1), hex_id(1, 8))
    assert record.attributes == {
        "shard": 3, "log.record.uid": "abababababababab:1", "log.iostream": "stderr",
        "obsray.stream": "stderr",
        "obsray.source": "worker", "obsray.node_id": "n1", "obsray.task_id": "t1", "obsray.attempt": 0,
    }  # fmt: skip


def test_a_recorded_span_is_sent_whole():
    row = {
        "started": T0 - 9, "name": "query", "trace_id": hex_id(1), "span_id": hex_id(1, 8),
        "parent_span_id": hex_id(2, 8), "kind": 3, "status": 2, "status_message": "timeout", "scope": "my.db",
        "attributes": {"db.rows": 4}, "events": [[T0 - 1, "retry", {"n": 1}]],
        "links": [[hex_id(3), hex_id(3, 8)]],
    }  # fmt: skip
    (span,) = parse("traces", spans.encode_recorded(table("spans", [row]), resources))
    assert (span.name, span.scope, span.kind, span.parent_span_id) == ("query", "my.db", 3, hex_id(2, 8))
    assert (span.start_time_unix_nano, span.end_time_unix_nano) == (T0 - 9, T0)
    assert (span.status.code, span.status.message) == (2, "timeout")
    assert span.attributes == {"db.rows": 4, "obsray.node_id": "n1"}
    assert [(mark.name, attributes_of(mark.attributes)) for mark in span.events] == [("retry", {"n": 1})]
    assert span.links[0].span_id.hex() == hex_id(3, 8)


def test_resource_variables():
    given = {"OTEL_RESOURCE_ATTRIBUTES": "team=a%2Cb, service.name=listed"}
    assert (
        resource.attributes("c", "gcs", "n", given).items()
        >= {"team": "a,b", "service.name": "listed"}.items()
    )
    assert (
        resource.attributes("c", "gcs", "n", given | {"OTEL_SERVICE_NAME": "mine"})["service.name"] == "mine"
    )
    assert resource.attributes("c", "gcs", "n", {"OTEL_RESOURCE_ATTRIBUTES": "team=a,broken"})["team"] == "a"


def test_an_instance_is_a_node():
    places = [("c", "gcs", "n1"), ("c", "worker", "n1"), ("c", "worker", "n2"), ("d", "worker", "n2")]
    first, second, *others = (resource.attributes(*place, {})["service.instance.id"] for place in places)
    assert first == second
    assert len({second, *others}) == 3
