"""Shows OpenTelemetry the running task's span and baggage wherever no context has been attached.

Nothing is done for each task, so this holds on threads that a task starts, and in the very task that first
imports OpenTelemetry.
"""

import contextvars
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
    get_attached = otel_context.get_current
    # This very object stands for "nothing attached". An empty context that a program attaches is another.
    nothing = contextvars.Context().run(get_attached)

    @functools.wraps(get_attached)
    def get_current() -> Any:
        if (found := get_attached()) is not nothing or (task := context.current()) is None:
            return found
        return _contexts().of_task(task)

    def attached() -> Any:
        return None if (found := get_attached()) is nothing else found

    def describe(found: Any) -> TraceParent | None:
        described: TraceParent | None = _contexts().describe(found)
        return described

    otel_context.get_current = get_current  # type: ignore[attr-defined]
    active.attached, active.describe = attached, describe
    active.detach_all = functools.partial(otel_context.attach, nothing)
