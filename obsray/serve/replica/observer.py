"""What surrounds each request in a replica: its context, its span, its metrics and its log line."""

import logging
import time
from types import TracebackType

from opentelemetry import context as otel_context, trace

from obsray.serve import context, telemetry, wire
from obsray.serve.context import ReplicaID, RequestContext

log = logging.getLogger("obsray.serve")

OUTCOMES = ("ok", "error", "cancelled")


class Observer:
    """The labels and metric series that all of a replica's requests share."""

    def __init__(self, replica: ReplicaID) -> None:
        key = replica.deployment_id
        self.name = key.name
        self.access_log = False
        self.attributes = {
            "obsray.serve.application": key.app_name,
            "obsray.serve.deployment": key.name,
            "obsray.serve.replica": replica.unique_id,
        }
        self.durations = {
            outcome: telemetry.request_duration.labels(telemetry.labels(key, outcome=outcome))
            for outcome in OUTCOMES
        }


class Observed:
    """A context manager for one request."""

    __slots__ = ("_attached", "_began", "_header", "_observer", "_request", "_span")

    def __init__(self, observer: Observer, header: wire.Header) -> None:
        self._observer = observer
        self._header = header

    def __enter__(self) -> None:
        _, request_id, method, route, model, queued, _ = self._header
        attributes: dict[str, str | float] = {
            **self._observer.attributes,
            "obsray.serve.request_id": request_id,
        }
        if queued:
            attributes["obsray.serve.queued_seconds"] = queued
        if model:
            attributes["obsray.serve.model"] = model
        self._request = RequestContext(request_id, route, model)
        context.request.set(self._request)
        self._span = telemetry.tracer.start_span(f"{self._observer.name}.{method}", attributes=attributes)
        self._attached = otel_context.attach(trace.set_span_in_context(self._span))
        self._began = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        elapsed, span, outcome = time.perf_counter() - self._began, self._span, "ok"
        _, request_id, method, *_ = self._header
        if isinstance(error, Exception):
            outcome = "error"
            span.set_attribute("error.type", type(error).__qualname__)
            span.record_exception(error)
            span.set_status(trace.StatusCode.ERROR, str(error)[:500])
            log.error("%s.%s failed (request %s)", self._observer.name, method, request_id, exc_info=error)
        elif error is not None:
            outcome = "cancelled"
            span.set_attribute("obsray.serve.cancelled", True)
            for call in list(self._request.calls):
                call.cancel()
        self._observer.durations[outcome].observe(elapsed)
        if self._observer.access_log:
            log.info(
                "%s.%s %s in %.1f ms (request %s)",
                self._observer.name,
                method,
                outcome,
                elapsed * 1e3,
                request_id,
            )
        span.end()
        otel_context.detach(self._attached)
