"""What a journal holds: events, log lines, spans, metric updates, samples and usage, as MessagePack arrays.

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


class MetricDefinition(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What the catalogue would say of a metric that is not in it."""

    kind: str
    """counter, gauge or histogram."""
    unit: str = ""
    doc: str = ""
    merge: str = "last"
    buckets: tuple[float, ...] = ()


class MetricPoint(msgspec.Struct, array_like=True, gc=False):
    name: str
    labels: tuple[tuple[str, str], ...]
    value: float | None
    """What a counter gained, the sum of a histogram's new values, or a gauge's value (`None` removes it)."""
    counts: dict[int, int] | None = None
    """How many new values fell in each of a histogram's buckets."""
    exemplar: tuple[str, str, float] | None = None
    """The trace id, span id and size of the largest of them."""
    definition: MetricDefinition | None = None
    """Repeated with every point, so that a record which is lost takes no other with it."""


class MetricRecord(msgspec.Struct, array_like=True, tag=3, gc=False):
    """Changes to this writer's metrics."""

    time: int
    points: list[MetricPoint]


class Frame(msgspec.Struct, frozen=True, gc=False):
    function: str
    file: str
    line: int
    first_line: int
    """Where the function begins, which tells it from others of its name. 0 if that is not known."""
    origin: str
    """Whose code it is: user, package, python or obsray."""


class StackRecord(msgspec.Struct, array_like=True, tag=4, gc=False):
    """Written before the first sample that names it."""

    time: int
    stack_id: int
    frames: list[Frame]
    """The outermost comes first."""


class SampleRecord(msgspec.Struct, array_like=True, tag=5, gc=False):
    """Time that one thread spent in one stack. What is neither CPU time nor waiting was spent ready for a CPU."""

    time: int
    """When it was last seen there."""
    seconds: float
    cpu_seconds: float
    waiting_seconds: float
    stack_id: int
    thread: str
    task_id: str | None = None
    attempt: int | None = None
    label: str | None = None
    actor_id: str | None = None
    job_id: str | None = None
    worker_id: str | None = None
    stuck_seconds: float | None = None
    """How long it had not run at all, if that is some seconds and it was not in a sleep."""


class UsageRecord(msgspec.Struct, array_like=True, tag=6, gc=False):
    """What one process used in the `seconds` up to `time`. `docs/profiles.md` describes the fields."""

    time: int
    pid: int
    role: str
    job_id: str | None = None
    worker_id: str | None = None
    actor_id: str | None = None
    label: str | None = None
    task_id: str | None = None
    attempt: int | None = None
    running: int | None = None
    calls: int | None = None
    cpus_reserved: float = 0.0
    gpus_reserved: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    runnable_seconds: float | None = None
    throttled_seconds: float | None = None
    memory_bytes: int | None = None
    child_memory_bytes: int | None = None
    shared_bytes: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    threads: int | None = None
    children: int | None = None
    gpu_utilization: float | None = None
    gpu_memory_bytes: int | None = None


class MetricRow(msgspec.Struct, array_like=True, tag=7, gc=False):
    """What one series, merged over all processes, gained since its last row; or a gauge's `level`."""

    time: int
    name: str
    labels: str
    """A JSON object."""
    amount: float | None = None
    count: int | None = None
    le: float | None = None
    level: float | None = None


Record = (
    EventRecord | LogRecord | SpanRecord | MetricRecord | StackRecord | SampleRecord | UsageRecord | MetricRow
)
