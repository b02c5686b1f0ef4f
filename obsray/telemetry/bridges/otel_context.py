"""Shows OpenTelemetry the running task's span and baggage wherever no context has been attached.

Nothing is done for each task, so this holds on threads that a task starts, and in the very task that first
imports OpenTelemetry.
"""

import functools
from types import ModuleType
from typing import Any

from obsray.telemetry import active, context
from obsray.telemetry.context import TraceParent


@functools.cache
def _contexts() -> ModuleType:
    from obsray.telemetry.otel import contexts

    return contexts


def connect(otel_context: ModuleType) -> None:
    runtime = otel_context._RUNTIME_CONTEXT
    attached = runtime._current_context
    empty = otel_context.Context()

    def get_current() -> Any:
        if (found := attached.get(None)) is not None:
            return found
        task = context.current()
        return empty if task is None else _contexts().of_task(task)

    def describe(found: Any) -> TraceParent | None:
        described: TraceParent | None = _contexts().describe(found)
        return described

    runtime.get_current = get_current
    active.attached, active.describe = attached, describe
