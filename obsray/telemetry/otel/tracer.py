"""A tracer whose spans are written to the journal as they end."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry import context as otel_context, trace
from opentelemetry.context import Context

from obsray.telemetry import logs, recorder, sampling, spans
from obsray.telemetry.otel.contexts import SPAN_KEY, KnownSpan, span_in
from obsray.telemetry.records import SpanRecord
from obsray.telemetry.values import MAX_ATTRIBUTES, plain_attributes

MAX_EVENTS = 128
MAX_LINKS = 128
_EVENTS_BUDGET = 120_000
_MAX_NAME = 1000
_STATUS_OK = 1


class Span(KnownSpan):
    """Past 128 attributes, events or links, later ones are left out and counted in `obsray.dropped`."""

    def __init__(self, record: SpanRecord) -> None:
        self.trace_id = record.trace_id
        self.span_id = record.span_id
        self.sampled = True
        self._record = record
        self._ended = False
        self._dropped = 0

    def is_recording(self) -> bool:
        return not self._ended

    def end(self, end_time: int | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        record = self._record
        record.time = time.time_ns() if end_time is None else int(end_time)
        record.attributes = plain_attributes(record.attributes)
        if self._dropped:
            record.attributes = {**(record.attributes or {}), "obsray.dropped": self._dropped}
        if record.events:
            budget = _EVENTS_BUDGET // len(record.events)
            record.events = [(at, name, plain_attributes(it, budget) or {}) for at, name, it in record.events]
        recorder.append(record)

    def set_attribute(self, key: str, value: Any) -> None:
        if (attributes := self._record.attributes) is None:
            attributes = self._record.attributes = {}
        if len(attributes) < MAX_ATTRIBUTES or key in attributes:
            attributes[key] = value
        else:
            self._dropped += 1

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        if (own := self._record.attributes) is not None and len(own) + len(attributes) <= MAX_ATTRIBUTES:
            return own.update(attributes)
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        events = self._record.events = self._record.events or []
        if len(events) < MAX_EVENTS:
            events.append((int(timestamp or time.time_ns()), str(name)[:_MAX_NAME], dict(attributes or {})))
        else:
            self._dropped += 1

    def add_link(self, context: trace.SpanContext, attributes: Any = None) -> None:
        links = self._record.links = self._record.links or []
        if len(links) >= MAX_LINKS:
            self._dropped += 1
        elif context.is_valid:
            links.append((f"{context.trace_id:032x}", f"{context.span_id:016x}"))

    def update_name(self, name: str) -> None:
        self._record.name = str(name)[:_MAX_NAME]

    def set_status(self, status: trace.Status | trace.StatusCode, description: str | None = None) -> None:
        if isinstance(status, trace.Status):
            description, status = status.description, status.status_code
        if self._record.status != _STATUS_OK and status is not trace.StatusCode.UNSET:
            self._record.status = status.value
            failed = status is trace.StatusCode.ERROR and description
            self._record.status_message = recorder.clip(str(description)) if failed else None

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        self.add_event("exception", {**logs.exception_attributes(exception), **(attributes or {})}, timestamp)

    def fail(self, error: BaseException | None, record: bool = True, set_status: bool = True) -> None:
        # Cancellation and exit are not errors.
        if isinstance(error, Exception):
            if record:
                self.record_exception(error)
            if set_status:
                message = logs.exception_attributes(error)["exception.message"]
                self.set_status(trace.StatusCode.ERROR, f"{type(error).__name__}: {message}")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.fail(error)
        self.end()


class Tracer(trace.Tracer):
    """Starts spans for one instrumentation scope. Any thread may use it."""

    def __init__(self, scope: str) -> None:
        self._scope = str(scope)

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        attributes: Any = None,
        links: Sequence[trace.Link] | None = None,
        start_time: int | None = None,
        record_exception: bool = True,
        set_status_on_exception: bool = True,
        **newer_options: Any,
    ) -> KnownSpan:
        parent = span_in(otel_context.get_current() if context is None else context)
        trace_id = spans.new_trace_id() if parent is None else parent.trace_id
        if not sampling.sampler.keeps(trace_id, None if parent is None else parent.sampled, name):
            return KnownSpan(trace_id, spans.new_span_id(), False)
        started = time.time_ns() if start_time is None else int(start_time)
        record = SpanRecord(
            0, started, str(name)[:_MAX_NAME], trace_id, spans.new_span_id(),
            None if parent is None else parent.span_id, kind.value + 1, 0, None, self._scope,
        )  # fmt: skip
        span = Span(record)
        if attributes and len(attributes) <= MAX_ATTRIBUTES:
            record.attributes = dict(attributes)
        elif attributes:
            span.set_attributes(attributes)
        for link in links or ():
            span.add_link(link.context)
        return span

    def start_as_current_span(  # type: ignore[override]
        self,
        name: str,
        context: Context | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        attributes: Any = None,
        links: Sequence[trace.Link] | None = None,
        start_time: int | None = None,
        record_exception: bool = True,
        set_status_on_exception: bool = True,
        end_on_exit: bool = True,
        **newer_options: Any,
    ) -> "CurrentSpan":
        start = functools.partial(self.start_span, name, context, kind, attributes, links, start_time)
        return CurrentSpan(start, record_exception, set_status_on_exception, end_on_exit)


class CurrentSpan:
    """A context manager, or a decorator, inside which a new span is the current one."""

    __slots__ = ("_end", "_record_exception", "_set_status", "_span", "_start", "_token")

    def __init__(self, start: Callable[[], KnownSpan], record_exception: bool, set_status: bool, end: bool):
        self._start = start
        self._record_exception = record_exception
        self._set_status = set_status
        self._end = end

    def __enter__(self) -> trace.Span:
        span = self._span = self._start()
        self._token = otel_context.attach(Context({**otel_context.get_current(), SPAN_KEY: span}))
        return span

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        otel_context.detach(self._token)
        if error is not None and isinstance(self._span, Span):
            self._span.fail(error, self._record_exception, self._set_status)
        if self._end:
            self._span.end()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        options = (self._start, self._record_exception, self._set_status, self._end)
        return _traced(function, functools.partial(CurrentSpan, *options))


class ProxiedSpan:
    """The same for the API's proxy tracer, which may have a provider by the time that it is used.

    Unlike what the API returns, a function that this decorates can be pickled, and so can be a task.
    """

    def __init__(self, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = (proxy, args, kwargs)

    def __enter__(self) -> Any:
        proxy, args, kwargs = self._call
        self._entered = proxy.obsray_current_span(*args, **kwargs)
        return self._entered.__enter__()

    def __exit__(self, *error: object) -> Any:
        return self._entered.__exit__(*error)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _traced(function, functools.partial(ProxiedSpan, *self._call))


def _traced(function: Callable[..., Any], span: Callable[[], Any]) -> Callable[..., Any]:
    async def traced_coroutine(*args: Any, **kwargs: Any) -> Any:
        with span():
            return await function(*args, **kwargs)

    def traced(*args: Any, **kwargs: Any) -> Any:
        with span():
            return function(*args, **kwargs)

    return functools.wraps(function)(traced_coroutine if inspect.iscoroutinefunction(function) else traced)
