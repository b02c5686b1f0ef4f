"""Between OpenTelemetry's contexts and the trace context that travels with a call."""

from typing import Any

from opentelemetry import baggage, trace
from opentelemetry.context import Context

from obsray.telemetry.context import TaskContext, TraceParent

MAX_BAGGAGE = 8192
"""Characters of baggage that travel with a call: the W3C limit. Entries that do not fit are left behind."""

# Both keys are private and random, and using them directly is several times faster than the API's functions.
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())
(_BAGGAGE_KEY,) = baggage.set_baggage("key", "value", Context())

_last: tuple[TaskContext | None, Context] = (None, Context())


def span_context(parent: TraceParent, *, is_remote: bool) -> trace.SpanContext:
    flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if parent.sampled else trace.TraceFlags.DEFAULT)
    return trace.SpanContext(int(parent.trace_id, 16), int(parent.span_id or "0", 16), is_remote, flags)


class KnownSpan(trace.NonRecordingSpan):
    """A span whose ids are at hand as text. By itself it stands for a task's, which its events make."""

    def __init__(self, trace_id: str, span_id: str, sampled: bool) -> None:
        self.trace_id = trace_id
        self.span_id = span_id
        self.sampled = sampled

    def get_span_context(self) -> trace.SpanContext:
        return span_context(TraceParent(self.trace_id, self.span_id, self.sampled), is_remote=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(trace_id={self.trace_id!r}, span_id={self.span_id!r})"


def of_task(task: TaskContext) -> Context:
    global _last
    known, made = _last
    if known is not task:
        values: dict[str, object] = {}
        if task.span_id:
            values[SPAN_KEY] = KnownSpan(task.trace_id, task.span_id, task.sampled)
        if task.baggage:
            values[_BAGGAGE_KEY] = task.baggage
        made = Context(values)
        _last = (task, made)
    return made


def with_span(context: Context, span: trace.Span) -> Context:
    """`set_span_in_context`, for code that runs on every request."""
    return Context({**context, SPAN_KEY: span})


def with_span_and_entry(context: Context, span: trace.Span, key: str, value: str) -> Context:
    """`set_span_in_context` and `set_baggage` in one step, for code that runs on every request.

    The entry goes first, so that it travels however much other baggage there is.
    """
    earlier: Any = context.get(_BAGGAGE_KEY)
    entry = {key: value}
    return Context(
        {**context, SPAN_KEY: span, _BAGGAGE_KEY: {**entry, **earlier, **entry} if earlier else entry}
    )


def span_in(context: Context) -> TraceParent | None:
    span: Any = context.get(SPAN_KEY)
    # `isinstance` is slow for abstract classes.
    if KnownSpan in type(span).__mro__:
        return TraceParent(span.trace_id, span.span_id, span.sampled)
    if isinstance(span, trace.Span) and (ids := span.get_span_context()).is_valid:
        return TraceParent(f"{ids.trace_id:032x}", f"{ids.span_id:016x}", ids.trace_flags.sampled)
    return None


def describe(context: Context) -> TraceParent | None:
    found = span_in(context)
    if _BAGGAGE_KEY in context and (entries := _baggage_in(context)):
        found = found or TraceParent("", None)
        found.baggage = entries
    return found


def _baggage_in(context: Context) -> dict[str, str]:
    kept, room = {}, MAX_BAGGAGE
    for key, value in baggage.get_all(context).items():
        name, text = (str(part).encode(errors="backslashreplace").decode() for part in (key, value))
        if len(name) + len(text) <= room:
            kept[name] = text
            room -= len(name) + len(text)
    return kept
