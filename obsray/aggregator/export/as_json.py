"""Spans for sinks that take JSON. They are read back from OTLP, so that the two forms cannot disagree."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from obsray.history.model import iso

_KINDS = dict(enumerate(("internal", "internal", "server", "client", "producer", "consumer")))
_STATUSES = dict(enumerate(("unset", "ok", "error")))


def spans_of(request: bytes) -> list[dict[str, Any]]:
    found = []
    for group in ExportTraceServiceRequest.FromString(request).resource_spans:
        resource = _attributes(group.resource.attributes)
        for scoped in group.scope_spans:
            found += [
                {**_span(span), "scope": scoped.scope.name, "resource": resource} for span in scoped.spans
            ]
    return found


def _span(span: Span) -> dict[str, Any]:
    return {
        "trace_id": span.trace_id.hex(),
        "span_id": span.span_id.hex(),
        "parent_span_id": span.parent_span_id.hex() or None,
        "name": span.name,
        "kind": _KINDS.get(span.kind),
        "started": iso(span.start_time_unix_nano),
        "ended": iso(span.end_time_unix_nano),
        "status": _STATUSES.get(span.status.code),
        "status_message": span.status.message or None,
        "attributes": _attributes(span.attributes),
        "events": [
            {
                "time": iso(event.time_unix_nano),
                "name": event.name,
                "attributes": _attributes(event.attributes),
            }
            for event in span.events
        ],
        "links": [{"trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()} for link in span.links],
    }


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    return getattr(value, kind) if kind else None
