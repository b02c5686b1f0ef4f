"""gRPC between daemons: the token on every call, and mutual TLS if it is set. Workers never import this."""

import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from obsray.base import settings
from obsray.wire import tls

_TOKEN_KEY = "obsray-token-bin"


def _limits() -> list[tuple[str, int]]:
    limit = settings.MAX_FRAME.get()
    return [("grpc.max_receive_message_length", limit), ("grpc.max_send_message_length", limit)]


class _RequireToken(grpc.ServerInterceptor):
    """Runs on a call's headers, so a stranger's payload is never parsed."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        given = dict(details.invocation_metadata).get(_TOKEN_KEY, b"")
        if isinstance(given, bytes) and hmac.compare_digest(given, self._token):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
        )


def server(address: str, token: str, threads: int = 16) -> grpc.Server:
    """A server bound to `host:port`, not yet started. Threads are made only as calls need them."""
    made = grpc.server(
        ThreadPoolExecutor(threads, "grpc"),
        interceptors=[_RequireToken(token)],
        options=[*_limits(), ("grpc.so_reuseport", 0)],
    )
    if files := tls.files():
        ca, cert, key = (Path(path).read_bytes() for path in files)
        made.add_secure_port(address, grpc.ssl_server_credentials([(key, cert)], ca, True))
    else:
        made.add_insecure_port(address)
    return made


def channel(address: str) -> grpc.Channel:
    """A channel to a daemon. Pass `metadata(token)` with each call."""
    options = [
        *_limits(),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if files := tls.files():
        ca, cert, key = (Path(path).read_bytes() for path in files)
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), options)
    return grpc.insecure_channel(address, options)


def metadata(token: str) -> tuple[tuple[str, bytes], ...]:
    return ((_TOKEN_KEY, token.encode()),)
