"""The span that the calling code is in: one that it opened through OpenTelemetry, else its task's."""

from collections.abc import Callable
from typing import Any

from obsray.telemetry import context
from obsray.telemetry.context import TraceParent


def _nothing(otel_context: Any = None) -> None:
    return None


attached: Callable[[], Any] = _nothing
"""The context that `opentelemetry.context.attach` has set, if any. Loading that module replaces these three."""

detach_all: Callable[[], object] = _nothing

describe: Callable[[Any], TraceParent | None] = _nothing
"""Reads the span and baggage of an OpenTelemetry context. With baggage alone, `trace_id` is empty."""


def span() -> TraceParent | None:
    if (otel_context := attached()) is not None:
        found = describe(otel_context)
        return found if found is not None and found.span_id else None
    if (task := context.current()) is not None and task.span_id:
        return TraceParent(task.trace_id, task.span_id, task.sampled, task.baggage)
    return None
