"""What surrounds each request in a replica: its context, its span, its metrics and its log line."""

import logging
import time
import traceback
from typing import Any, Self

from opentelemetry import context as otel_context, trace

from obsray import events
from obsray.serve import context, telemetry, versioning, wire
from obsray.serve.context import ReplicaID, RequestContext
from obsray.serve.exceptions import refusal_for
from obsray.telemetry.otel.contexts import with_span_and_entry

log = logging.getLogger("obsray.serve")

MAX_ERROR_TYPES = 20
"""A replica labels this many kinds of error by name, and the rest as `other`."""
EXAMPLE_EVERY_S = 60.0


class Observer:
    """The labels and metric series that all of a replica's requests share."""

    def __init__(self, replica: ReplicaID) -> None:
        key = replica.deployment_id
        self.name, self.app_name = key.name, key.app_name
        self.baggage_key = versioning.BAGGAGE_PREFIX + key.app_name
        self._replica = replica
        self._series: dict[tuple[str, str, str], tuple[Any, Any, Any]] = {}
        self._error_types: set[str] = set()
        self._last_example: dict[tuple[str, str], float] = {}
        self.access_log = False
        self.attributes = {
            "obsray.serve.application": key.app_name,
            "obsray.serve.deployment": key.name,
            "obsray.serve.replica": replica.unique_id,
        }

    def series(self, tag: str, outcome: str, error_type: str) -> tuple[Any, Any, Any]:
        """The histograms of a request's whole time, its own time, and its wait for other deployments."""
        if (found := self._series.get((tag, outcome, error_type))) is None:
            labels = telemetry.labels(self._replica.deployment_id, version=tag.partition(":")[0])
            found = self._series[tag, outcome, error_type] = (
                telemetry.request_duration.labels({**labels, "outcome": outcome, "error_type": error_type}),
                telemetry.own_duration.labels(labels),
                telemetry.downstream_wait.labels(labels),
            )
        return found

    def note_error(self, header: wire.Header, error_type: str, error: BaseException | None) -> str:
        """Write an example of this kind of error now and then. Returns its label."""
        if len(self._error_types) < MAX_ERROR_TYPES:
            self._error_types.add(error_type)
        label, now = error_type if error_type in self._error_types else "other", time.monotonic()
        if now >= self._last_example.get((header[7], label), -EXAMPLE_EVERY_S) + EXAMPLE_EVERY_S:
            self._last_example[header[7], label] = now
            cause = getattr(error, "cause", None) or error
            attributes = {
                "application_name": self.app_name, "deployment_name": self.name, "method": header[2],
                "application_version": int(header[7].partition(":")[0]), "error_type": error_type,
                "request_id": header[1], "traceback": error and "".join(traceback.format_exception(error))[-4000:],
            }  # fmt: skip
            events.record(
                "replica.request_failed", self._replica.unique_id, reason="EXCEPTION", attributes=attributes,
                label=f"{self.name}#{self._replica.unique_id[:8]}",
                message=f"{error_type}: {str(cause)[:500]}" if error else f"It answered with status {error_type}.",
            )  # fmt: skip
        return label


class Observed:
    """A context manager for one request."""

    __slots__ = ("_attached", "_began", "_header", "_observer", "_request", "_span", "status")

    def __init__(self, observer: Observer, header: wire.Header) -> None:
        self._observer = observer
        self._header = header
        self.status = 0

    def __enter__(self) -> Self:
        _, request_id, method, route, model, queued, _, tag, _, _ = self._header
        attributes: dict[str, str | float] = {
            **self._observer.attributes,
            "obsray.serve.request_id": request_id,
        }
        if queued:
            attributes["obsray.serve.queued_seconds"] = queued
        if model:
            attributes["obsray.serve.model"] = model
        self._request = RequestContext(request_id, route, model, tag)
        context.running[self._request] = None
        context.request.set(self._request)
        self._span = telemetry.tracer.start_span(f"{self._observer.name}.{method}", attributes=attributes)
        tagged = with_span_and_entry(otel_context.get_current(), self._span, self._observer.baggage_key, tag)
        self._attached = otel_context.attach(tagged)
        self._began = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        waited, error_type = self._request.finish(), ""
        elapsed, span, outcome = time.perf_counter() - self._began, self._span, "ok"
        request_id, method, tag = self._header[1], self._header[2], self._header[7]
        if error is not None and not isinstance(error, context.STOPS):
            outcome, name = "error", type(getattr(error, "cause", None) or error).__name__
            error_type = self._observer.note_error(self._header, name, error)
            span.set_attribute("error.type", type(error).__qualname__)
            span.record_exception(error)
            span.set_status(trace.StatusCode.ERROR, str(error)[:500])
            if refusal := refusal_for(error):  # Under overload, a traceback for each would flood the logs.
                log.warning(
                    "%s.%s failed (request %s). %s", self._observer.name, method, request_id, refusal[1]
                )
            else:
                log.error(
                    "%s.%s failed (request %s)", self._observer.name, method, request_id, exc_info=error
                )
        elif error is not None:
            outcome, self._request.cancelled = "cancelled", True
            span.set_attribute("obsray.serve.cancelled", True)
            for call in list(self._request.calls):
                call.cancel()
        elif self.status >= 500:
            outcome, error_type = "error", self._observer.note_error(self._header, str(self.status), None)
        whole, own, downstream = self._observer.series(tag, outcome, error_type)
        whole.observe(elapsed)
        own.observe(elapsed - waited if waited < elapsed else 0.0)
        if waited:
            downstream.observe(waited)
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
