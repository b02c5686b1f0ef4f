"""OTLP/gRPC."""

import contextlib
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from obsray.events.exporter import Refused, TooLarge, Unavailable
from obsray_exporters.otlp import messages
from obsray_exporters.otlp.settings import Destination
from obsray_exporters.posting import USER_AGENT, basic_auth, host_of, is_loopback, says_too_large

_RETRIED = frozenset(
    {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
)
_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}


class GrpcSender:
    """The gRPC channel of one signal."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._host = host_of(destination.url)
        self._channel = _channel(destination)
        self._export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            messages.METHODS[destination.kind]
        )
        self._metadata = tuple(
            (name, value.encode() if name.endswith("-bin") else value)
            for name, value in {**basic_auth(destination.url), **destination.headers}.items()
        )

    def send(self, request: bytes, timeout: float | None) -> None:
        kind = self._destination.kind
        try:
            reply = self._export(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            code, delay = error.code().name, _retry_delay(error)
            message = f"{self._host}: {code}: {error.details()}"
            if says_too_large(message):
                raise TooLarge(message) from None
            if code in _RETRIED or (code == "RESOURCE_EXHAUSTED" and delay is not None):
                raise Unavailable(message, delay) from None
            raise Refused(message) from None
        with contextlib.suppress(DecodeError):
            messages.check_partial_success(kind, self._host, messages.RESPONSES[kind].FromString(reply))

    def close(self) -> None:
        self._channel.close()


def _channel(destination: Destination) -> grpc.Channel:
    url, tls = destination.url, destination.tls
    target = host_of(url) if url.port else f"{host_of(url)}:{443 if url.scheme == 'https' else 80}"
    compression = _COMPRESSIONS[destination.compression]
    options = [
        ("grpc.primary_user_agent", USER_AGENT),
        ("grpc.enable_http_proxy", int(not is_loopback(url.hostname))),
        # The caller backs off. Left alone, gRPC would go on failing for two minutes after a recovery.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if url.scheme == "http":
        return grpc.insecure_channel(f"dns:///{target}", options, compression)
    files = (Path(path).read_bytes() if path else None for path in (tls.authority, tls.key, tls.certificate))
    provider = destination.credentials
    credentials = provider.load()() if provider else grpc.ssl_channel_credentials(*files)
    return grpc.secure_channel(f"dns:///{target}", credentials, options, compression)


def _retry_delay(error: grpc.RpcError) -> float | None:
    info = RetryInfo()
    trailers: Any = error.trailing_metadata()
    for key, value in trailers or ():
        if key == "grpc-status-details-bin":
            with contextlib.suppress(DecodeError):
                if any(detail.Unpack(info) for detail in Status.FromString(value).details):
                    return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None
