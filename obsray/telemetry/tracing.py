"""Trace context at the two ends of a call. Both run once a task, so neither may import OpenTelemetry."""

from obsray.telemetry.context import TaskContext, TraceParent

MAX_CHILDREN = 2000
"""Tempo caps the size of a trace, so a span's later children start traces of their own."""


def outgoing(task_id: str, caller: TaskContext | None) -> TraceParent | None:
    """The context for a task submitted now. `None` stands for a sampled trace whose id is the task's."""
    if caller is None:
        return None
    caller.children += 1
    if caller.children > MAX_CHILDREN:
        return TraceParent(task_id, None, caller.sampled, caller.baggage, (caller.trace_id, caller.span_id))
    return TraceParent(caller.trace_id, caller.span_id, caller.sampled, caller.baggage)


def enter(task: TaskContext) -> object:
    """Called on the task's own thread or coroutine before its code runs. The result goes to `leave`."""
    return None


def leave(entered: object) -> None:
    """Called after the task's code, before its reply is sent: what it recorded must now be journaled."""
