"""OTLP/HTTP, as protobuf or JSON."""

import base64
import gzip
import json
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from obsray.events.exporter import Unavailable
from obsray_exporters.otlp import messages
from obsray_exporters.otlp.settings import Destination
from obsray_exporters.posting import Poster, Reply

_RETRIED = frozenset({429, 502, 503, 504})
_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "none": bytes,
    "gzip": partial(gzip.compress, compresslevel=1, mtime=0),
    "deflate": partial(zlib.compress, level=1),
}


class HttpSender:
    """Encodes, compresses and posts the requests of one signal."""

    def __init__(self, destination: Destination) -> None:
        self._kind = destination.kind
        self._json = destination.protocol == "http/json"
        self._compress = _COMPRESSORS[destination.compression]
        headers = {**destination.headers, "content-type": _JSON if self._json else _PROTOBUF}
        if destination.compression != "none":
            headers["content-encoding"] = destination.compression
        session = destination.credentials and destination.credentials.load()()
        self._poster = Poster(destination.url, headers, destination.tls, session)

    def send(self, request: bytes, timeout: float | None) -> None:
        body = _as_json(messages.REQUESTS[self._kind].FromString(request)) if self._json else request
        reply = self._poster.post(self._compress(body), timeout)
        if not 200 <= reply.status < 300:
            status = _read(reply, Status())
            detail = reply.body.decode(errors="replace") if status is None else status.message
            raise self._poster.failure(reply, _RETRIED, detail)
        if (response := _read(reply, messages.RESPONSES[self._kind]())) is not None:
            messages.check_partial_success(self._kind, self._poster.host, response)
        elif reply.body.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
            raise Unavailable(f"{self._poster.host} answered with a web page, so it is no OTLP endpoint")

    def close(self) -> None:
        self._poster.close()


def _read(reply: Reply, message: Any) -> Any:
    try:
        if reply.body and reply.headers.get("content-type", "").startswith(_JSON):
            json_format.Parse(reply.body, message, ignore_unknown_fields=True)
        else:
            message.ParseFromString(reply.body)
    except (DecodeError, json_format.ParseError, UnicodeDecodeError):
        return None
    return message


def _as_json(request: Any) -> bytes:
    """OTLP's JSON is protobuf's, but for hex ids and numeric enums."""
    value = json_format.MessageToDict(request, use_integers_for_enums=True)
    pending: list[Any] = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            for key in item.keys() & {"traceId", "spanId", "parentSpanId", "profileId"}:
                item[key] = base64.b64decode(item[key]).hex()
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
    return json.dumps(value, separators=(",", ":")).encode()
