"""Several processes serving one HTTP port: one accepts each connection, and passes it to the right server.

Only a connection's first request decides where it goes, so every answer closes its connection.
"""

import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def hand_over(connection: socket.socket, channel: socket.socket) -> None:
    """Queue it for the server at the other end. Raises `BlockingIOError` if too many wait there."""
    socket.send_fds(channel, [b"."], [connection.fileno()])


class Listener(socket.socket):
    """The receiving end of a channel, made to look like a listening socket."""

    def listen(self, backlog: int = 0, /) -> None:
        return

    def accept(self) -> tuple[socket.socket, Any]:
        _, fds, _, _ = socket.recv_fds(self, 1, 1)
        if not fds:
            raise ConnectionAbortedError("this process has no room for another connection")
        return socket.socket(fileno=fds[0]), None


def server(app: ASGIApp, certificate: str | None = None, key: str | None = None) -> uvicorn.Server:
    """A server to run on a `Listener`, or on an ordinary listening socket."""

    async def closing(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_last(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        if scope["client"] is None:  # Only a connection whose TLS was taken off on the way has no address.
            scope = {**scope, "scheme": "https" if scope["type"] == "http" else "wss"}
        await app(scope, receive, send_last)

    config = uvicorn.Config(
        closing, interface="asgi3", loop="asyncio", lifespan="off", log_config=None, log_level="error",
        access_log=False, server_header=False, proxy_headers=False, timeout_graceful_shutdown=1,
        ssl_certfile=certificate, ssl_keyfile=key,
    )  # fmt: skip
    return uvicorn.Server(config)
