"""The span that the calling code is in: one that it opened through OpenTelemetry, else its task's."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from obsray.telemetry import context
from obsray.telemetry.context import TraceParent


def _nothing(otel_context: Any) -> TraceParent | None:
    return None


attached: ContextVar[Any] = ContextVar("obsray_no_opentelemetry")
"""What `opentelemetry.context.attach` has set. Once that module is loaded, this is its own variable."""

describe: Callable[[Any], TraceParent | None] = _nothing
"""Reads the span and baggage of an OpenTelemetry context. With baggage alone, `trace_id` is empty."""


def span() -> TraceParent | None:
    if (otel_context := attached.get(None)) is not None:
        found = describe(otel_context)
        return found if found is not None and found.span_id else None
    if (task := context.current()) is not None and task.span_id:
        return TraceParent(task.trace_id, task.span_id, task.sampled, task.baggage)
    return None
