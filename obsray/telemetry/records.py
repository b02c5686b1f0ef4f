"""What a journal holds: events, log lines, spans and metric updates, as MessagePack arrays.

Fields are positional, so new ones go at the end, with a default. Times are Unix nanoseconds. An id
that is `None` is the writer's own (see `Writer`). Attributes are JSON values.
"""

from typing import Any

import msgspec


class Writer(msgspec.Struct):
    """One journal's author. A driver's or a worker's writer id is its worker id."""

    id: str
    source: str
    """driver, worker, raylet, gcs, supervisor, aggregator, relay, autoscaler..."""
    node_id: str
    pid: int
    job_id: str | None = None
    worker_id: str | None = None


class EventRecord(msgspec.Struct, array_like=True, tag=0, gc=False):
    """The catalogue gives an event's entity, state and usual severity from its name."""

    time: int
    name: str
    entity_id: str | None
    label: str | None = None
    attempt: int | None = None
    job_id: str | None = None
    node_id: str | None = None
    worker_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    attributes: dict[str, Any] | None = None
    reason: str | None = None
    message: str | None = None
    caused_by: str | None = None
    severity: str | None = None


class LogRecord(msgspec.Struct, array_like=True, tag=1, gc=False):
    time: int
    body: str
    stream: str
    """stdout, stderr, logging or structlog."""
    severity: str = "info"
    job_id: str | None = None
    worker_id: str | None = None
    task_id: str | None = None
    attempt: int | None = None
    actor_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    attributes: dict[str, Any] | None = None


class SpanRecord(msgspec.Struct, array_like=True, tag=2, gc=False):
    """A finished span, other than a task attempt's, which is made from its final event."""

    time: int
    """When it ended."""
    started: int
    name: str
    trace_id: str
    span_id: str
    parent_span_id: str | None = None
    kind: int = 1
    """OTLP's `SpanKind`."""
    status: int = 0
    """OTLP's `StatusCode`."""
    status_message: str | None = None
    scope: str = "obsray"
    attributes: dict[str, Any] | None = None
    events: list[tuple[int, str, dict[str, Any]]] | None = None
    links: list[tuple[str, str]] | None = None
    job_id: str | None = None


class MetricRecord(msgspec.Struct, array_like=True, tag=3, gc=False):
    """Changes to this writer's metrics."""

    time: int
    points: list[Any]


Record = EventRecord | LogRecord | SpanRecord | MetricRecord
