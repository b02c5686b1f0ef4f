"""An OTLP receiver on loopback, over HTTP or gRPC, that keeps what it accepts and can be told to misbehave.

Requests are read with the protocol's own generated classes, and only when a test asks for their contents.
"""

import base64
import contextlib
import gzip
import json
import socket
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

MESSAGES = {
    "logs": ExportLogsServiceRequest,
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
}
_SERVICES = {
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}


def value_of(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [value_of(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return attributes_of(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


def attributes_of(pairs):
    found = {pair.key: value_of(pair.value) for pair in pairs}
    assert len(found) == len(pairs), "attribute keys must be unique"
    return found


def _base64_ids(value):
    for key, item in value.items():
        if key in ("traceId", "spanId", "parentSpanId"):
            value[key] = base64.b64encode(bytes.fromhex(item)).decode()
    return value


@dataclass
class Request:
    signal: str | None
    """logs, traces or metrics; `None` if the path names none of them."""
    path: str
    headers: dict[str, Any]
    body: bytes
    """Already decompressed."""

    def message(self):
        if self.headers.get("content-type") == "application/json":
            parsed = json.loads(self.body, object_hook=_base64_ids)
            return json_format.ParseDict(parsed, MESSAGES[self.signal]())
        return MESSAGES[self.signal].FromString(self.body)


@dataclass
class Reply:
    status: Any = 200
    """An HTTP status, or a `grpc.StatusCode`. 0 closes an HTTP connection with no reply."""
    headers: dict[str, Any] = field(default_factory=dict)
    """For gRPC, trailing metadata."""
    body: bytes = b""
    keep: bool | None = None
    """Whether the request counts as received. By default, if the status is 200."""


@dataclass
class Item:
    """A log record, span or metric. Fields that are not defined here are those of `proto`."""

    proto: Any
    resource: dict[str, Any]
    scope: str

    def __getattr__(self, name):
        value = getattr(self.proto, name)
        if name == "attributes":
            return attributes_of(value)
        if name == "body":
            return value_of(value)
        return value.hex() if isinstance(value, bytes) else value


def items_of(message):
    (outer,) = message.DESCRIPTOR.fields
    for group in getattr(message, outer.name):
        resource = attributes_of(group.resource.attributes)
        for scoped in getattr(group, outer.name.replace("resource_", "scope_")):
            for proto in getattr(scoped, scoped.DESCRIPTOR.fields_by_number[2].name):
                yield Item(proto, resource, scoped.scope.name)


@dataclass
class Tls:
    certificate: Path
    key: Path
    client_ca: Path | None = None


class Receiver:
    """Use as a context manager. `stop()` and `start()` make an outage on the same port.

    Set `respond` to a function from a `Request` to a `Reply`, or to `None` for an ordinary acceptance.
    """

    def __init__(self, protocol="http/protobuf", *, tls=None, port=0, max_message=4 << 20):
        self.protocol, self.tls, self.port = protocol, tls, port
        self.max_message = max_message
        """gRPC's limit on a request, in bytes."""
        self.respond = None
        self.attempts = 0
        self.requests = []
        """Those that were accepted, in order of arrival."""
        self._stop = None
        self._counted = 0
        self._counts = Counter()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def env(self):
        """The variables that send a cluster's telemetry here."""
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol}

    def start(self):
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def stop(self):
        if self._stop is not None:
            self._stop()
            self._stop = None

    def items(self, signal):
        for request in list(self.requests):
            if request.signal == signal:
                yield from items_of(request.message())

    def events(self, name=None):
        """Log records that are events, repeats included. `name` is as in the history: `task.finished`."""
        named = (item for item in self.items("logs") if item.proto.event_name)
        return [item for item in named if name is None or item.proto.event_name == f"obsray.{name}"]

    def logs(self):
        """Log records that are not events."""
        return [item for item in self.items("logs") if not item.proto.event_name]

    def spans(self, name=None):
        return [item for item in self.items("traces") if name in (None, item.proto.name)]

    def metrics(self):
        """The latest value of each metric, by name."""
        return {item.proto.name: item for item in self.items("metrics")}

    def counts(self):
        """How many have come of each event (`task.finished`), of `logs` and of `spans`. Cheap to poll."""
        while self._counted < len(self.requests):
            request = self.requests[self._counted]
            self._counted += 1
            if request.signal == "traces":
                groups = request.message().resource_spans
                self._counts["spans"] += sum(len(s.spans) for group in groups for s in group.scope_spans)
            elif request.signal == "logs":
                groups = request.message().resource_logs
                names = Counter(r.event_name for g in groups for s in g.scope_logs for r in s.log_records)
                self._counts.update({name.removeprefix("obsray.") or "logs": n for name, n in names.items()})
        return self._counts

    def _handle(self, request):
        self.attempts += 1
        reply = (self.respond(request) if self.respond else None) or Reply()
        if reply.status == 200 if reply.keep is None else reply.keep:
            self.requests.append(request)
        return reply

    def _serve_http(self):
        server = _HttpServer(("127.0.0.1", self.port), _HttpHandler)
        server.handle, server.connections = self._handle, set()
        if self.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.tls.certificate, self.tls.key)
            if self.tls.client_ca:
                context.load_verify_locations(self.tls.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        self.port = server.server_address[1]
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()

        def stop():
            server.shutdown()
            thread.join()
            for connection in list(server.connections):
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
            server.server_close()

        return stop

    def _serve_grpc(self):
        import grpc

        def service(signal):
            def export(body, context):
                reply = self._handle(Request(signal, "", dict(context.invocation_metadata()), body))
                context.set_trailing_metadata(tuple(reply.headers.items()))
                if reply.status != 200:
                    context.abort(reply.status, reply.body.decode())
                return reply.body

            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            return grpc.method_handlers_generic_handler(_SERVICES[signal], methods)

        pool = ThreadPoolExecutor(8)
        options = [("grpc.max_receive_message_length", self.max_message)]
        server = grpc.server(pool, [service(signal) for signal in _SERVICES], options=options)
        address = f"127.0.0.1:{self.port}"
        if self.tls:
            pair = (self.tls.key.read_bytes(), self.tls.certificate.read_bytes())
            authority = self.tls.client_ca and self.tls.client_ca.read_bytes()
            credentials = grpc.ssl_server_credentials([pair], authority, bool(authority))
            self.port = server.add_secure_port(address, credentials)
        else:
            self.port = server.add_insecure_port(address)
        server.start()

        def stop():
            server.stop(0).wait()
            pool.shutdown()

        return stop


class _HttpServer(ThreadingHTTPServer):
    daemon_threads = False

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)


class _HttpHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # The sender was killed, or gave up waiting.
            super().handle()

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        signal = next((signal for signal in MESSAGES if signal in self.path), None)
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.handle(Request(signal, self.path, headers, body))
        if not reply.status:
            raise ConnectionResetError
        self.send_response(reply.status)
        for name, value in {"Content-Type": headers["content-type"], **reply.headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *_):
        pass
