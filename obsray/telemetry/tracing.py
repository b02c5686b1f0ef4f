"""Trace context at the two ends of a call. Both run once a task, so neither may import OpenTelemetry."""

from obsray.telemetry import active, metrics, sampling
from obsray.telemetry.context import TaskContext, TraceParent

MAX_CHILDREN = 2000
"""Tempo caps the size of a trace, so a span's later children start traces of their own."""

_REMEMBERED_SPANS = 4096

# Children of the spans that user code opened, in two generations, so that old spans are forgotten.
_children: dict[str, int] = {}
_older_children: dict[str, int] = {}


def outgoing(task_id: str, caller: TaskContext | None, label: str = "") -> TraceParent | None:
    """The context for a task submitted now. `None` stands for a sampled trace whose id is the task's."""
    if (otel_context := active.attached()) is not None:
        parent = active.describe(otel_context)
    elif caller is not None:
        parent = TraceParent(caller.trace_id, caller.span_id, caller.sampled, caller.baggage)
    else:
        parent = None
    sampler = sampling.sampler
    if parent is None:
        return None if sampler.keeps(task_id, None, label) else TraceParent(task_id, None, False)
    if not parent.span_id:
        return TraceParent(task_id, None, sampler.keeps(task_id, None, label), parent.baggage)
    if not sampler.follows_parent:
        parent.sampled = sampler.keeps(parent.trace_id, parent.sampled, label)
    if caller is not None and caller.span_id == parent.span_id:
        children = caller.children = caller.children + 1
    else:
        children = _count_child(parent.span_id)
    if children > MAX_CHILDREN:
        return TraceParent(task_id, None, parent.sampled, parent.baggage, (parent.trace_id, parent.span_id))
    return parent


def _count_child(span_id: str) -> int:
    global _children, _older_children
    count = (_children.get(span_id) or _older_children.get(span_id, 0)) + 1
    if len(_children) >= _REMEMBERED_SPANS:
        _children, _older_children = {}, _children
    _children[span_id] = count
    return count


def enter(task: TaskContext) -> object:
    """Called on the task's own thread or coroutine before its code runs. The result goes to `leave`."""
    # With nothing attached, OpenTelemetry is shown the task's span. An earlier task may have left something.
    if active.attached() is not None:
        active.detach_all()
    return None


def leave(entered: object) -> None:
    """Called after the task's code, before its reply is sent: what it recorded must now be journaled."""
    if metrics.owed:
        metrics.flush()
