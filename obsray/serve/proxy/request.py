"""One client's request at the proxy: what is sent to it, and its span and metrics (the HTTP conventions)."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from opentelemetry import context as otel_context, propagate, trace
from opentelemetry.context import Context

from obsray.api.call_parts import Trace
from obsray.serve import telemetry, versioning
from obsray.serve.wire import Route
from obsray.telemetry.otel.contexts import describe, with_span

Message = MutableMapping[str, Any]

HUNG_UP = 499
MAX_ID = 256

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"))
_PROPAGATED = frozenset((b"traceparent", b"tracestate", b"baggage"))
_MODEL = frozenset((b"serve_multiplexed_model_id", b"serve-multiplexed-model-id"))
_OF_INTEREST = (
    _PROPAGATED | _MODEL | {b"content-length", b"transfer-encoding", b"x-request-id", b"user-agent"}
)
_HEADER_BYTES = 130
"""What Python needs to hold one header, besides its text."""
_ROOT = Context()


@functools.lru_cache(maxsize=4096)
def _duration(app: str, method: str, route: str, status: int, scheme: str, error: str) -> Any:
    return telemetry.http_duration.labels(
        {
            "application": app,
            "http_request_method": method,
            "http_route": route,
            "http_response_status_code": str(status),
            "url_scheme": scheme,
            "error_type": error,
        }
    )


@functools.cache
def _active(app: str, method: str, scheme: str) -> Any:
    return telemetry.http_active.labels(
        {"application": app, "http_request_method": method, "url_scheme": scheme}
    )


class ProxiedRequest:
    """Sends one client its response, and records the request's span and metrics."""

    __slots__ = (
        "_active",
        "_app",
        "_attached",
        "_began",
        "_complete",
        "_error",
        "_method",
        "_route",
        "_scheme",
        "_send",
        "_span",
        "_websocket",
        "client_left",
        "header_bytes",
        "held",
        "length",
        "model",
        "queued",
        "request_id",
        "status",
        "trace",
    )

    def __init__(
        self, scope: Message, send: Callable[[Message], Awaitable[None]], route: Route | None
    ) -> None:
        self._began = time.perf_counter()
        self.status = self.length = 0
        """`length` is the body's, or -1 if it comes in chunks."""
        self.held = 0
        """The bytes that it counts for against `max_buffered_bytes`."""
        self.queued = 0.0
        self.request_id = self.model = self._error = ""
        self.client_left = self._complete = False
        self._send = send
        self._websocket = scope["type"] == "websocket"
        self._app, self._route = (route.app, route.prefix) if route else ("", "")
        method, self._scheme = scope.get("method", "GET"), scope["scheme"]
        self._method = method if method in _METHODS else "_OTHER"
        attributes = {
            "http.request.method": self._method,
            "url.scheme": self._scheme,
            "url.path": scope["path"][:1024],
            "network.protocol.version": scope["http_version"],
        }
        if self._method != method:
            attributes["http.request.method_original"] = method
        if client := scope.get("client"):
            attributes["client.address"] = client[0]
        parent = self._read_headers(scope["headers"], attributes)
        span: Any = telemetry.tracer.start_span("HTTP", parent, trace.SpanKind.SERVER, attributes)
        inherited = None if parent is _ROOT else describe(parent)
        baggage = None if inherited is None else inherited.baggage
        self.trace: Trace = (span.trace_id, span.span_id, span.sampled, baggage)
        self._span: trace.Span = span
        self._attached = otel_context.attach(with_span(parent, span))
        self._active = _active(self._app, self._method, self._scheme)
        self._active.add(1)

    def _read_headers(self, headers: Iterable[tuple[bytes, bytes]], attributes: dict[str, str]) -> Context:
        carrier, size = {}, 0
        for name, value in headers:
            size += len(name) + len(value) + _HEADER_BYTES
            if name not in _OF_INTEREST:
                continue
            if name == b"user-agent":
                attributes["user_agent.original"] = value[:MAX_ID].decode("latin-1")
            elif name == b"content-length":
                self.length = int(value)
            elif name == b"transfer-encoding":
                self.length = -1
            elif name == b"x-request-id":
                text = value[:MAX_ID].decode("latin-1")
                self.request_id = text if text.isprintable() else ""
            elif name in _MODEL:
                self.model = value.decode(errors="replace")
            else:
                carrier[name.decode()] = value.decode("latin-1")
        self.header_bytes = size
        if not carrier:
            return _ROOT

        return versioning.without_tags(propagate.extract(carrier, _ROOT))

    async def relay(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if not self.status:
                self._begin(message)
            kind = message["type"]
            if self._websocket:
                with contextlib.suppress(OSError):  # The client has left, and its handler is about to hear.
                    if not self.client_left:
                        await self._send(message)
            else:
                await self._send(message)
            if kind == "websocket.close" or (kind.endswith("response.body") and not message.get("more_body")):
                self._complete = True

    def _begin(self, message: Message) -> None:
        if template := message.pop("route", None):
            self._route = self._route.rstrip("/") + template
        kind = message["type"]
        self.status = message.get("status") or (101 if kind == "websocket.accept" else 403)
        if self.request_id and kind != "websocket.close":
            headers = message["headers"] = list(message.get("headers") or ())
            for name, _ in headers:
                if name == b"x-request-id":
                    break
            else:
                headers.append((b"x-request-id", self.request_id.encode("latin-1")))

    async def refuse(
        self,
        status: int,
        text: str,
        error: BaseException | None = None,
        retry_after: int | None = None,
        close: bool = False,
    ) -> None:
        """Answer for the replica. A response that has begun can only be cut short, which the server does."""
        if error is not None:
            self._error = type(getattr(error, "cause", None) or error).__name__
            self._span.set_status(trace.StatusCode.ERROR, str(error)[:2000] or text)
        if self._complete:
            return
        if self.status:
            if self._websocket:
                await self.relay([{"type": "websocket.close", "code": 1011}])
            return
        body = text.encode()
        headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(body))]
        if retry_after is not None:
            headers.append((b"retry-after", b"%d" % retry_after))
        if close:
            headers.append((b"connection", b"close"))
        prefix = "websocket." if self._websocket else ""
        start = {"type": f"{prefix}http.response.start", "status": status, "headers": headers}
        await self.relay([start, {"type": f"{prefix}http.response.body", "body": body}])

    def hung_up(self) -> None:
        if not self._complete and not (self._websocket and self.status):
            self.status = HUNG_UP

    def end(self) -> None:
        span, status, route = self._span, self.status or 500, self._route
        error = self._error or (str(status) if status >= 500 else "")
        attributes: dict[str, Any] = {"http.response.status_code": status}
        if route:
            attributes["http.route"] = route
            attributes["obsray.serve.application"] = self._app
            attributes["obsray.serve.request_id"] = self.request_id
        if self.queued:
            attributes["obsray.serve.queued_seconds"] = self.queued
        if error:
            attributes["error.type"] = error
            if not self._error:
                span.set_status(trace.StatusCode.ERROR)
        span.set_attributes(attributes)
        verb = "HTTP" if self._method == "_OTHER" else self._method
        span.update_name(f"{verb} {route}" if route else verb)
        if status != 101:  # A WebSocket's life is no latency.
            series = _duration(self._app, self._method, route, status, self._scheme, error)
            series.observe(time.perf_counter() - self._began)
        self._active.add(-1)
        span.end()
        otel_context.detach(self._attached)
