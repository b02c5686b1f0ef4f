"""Lets a client that is still sending a request's body receive the answer that refuses it.

Most clients read nothing until they have sent everything. If the server closes first, they get a broken pipe,
and the answer is lost. So the answer goes out at once, and is only marked as complete when the rest of the
body has been read and dropped.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
App = Callable[[Any, Receive, Send], Awaitable[None]]

_MOST_SECONDS = 60.0
_SILENCE_SECONDS = 5.0


class Lingering:
    """ASGI middleware. It runs on the server's event loop."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            for name, value in scope["headers"]:
                if name == b"transfer-encoding" or (name == b"content-length" and value != b"0"):
                    exchange = _Exchange(receive, send)
                    receive, send = exchange.receive, exchange.send
                    break
        await self._app(scope, receive, send)


class _Exchange:
    """Follows one request that has a body, to know whether all of it was read."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._is_unread = True

    async def receive(self) -> Any:
        message = await self._receive()
        self._is_unread = message.get("more_body", False)
        return message

    async def send(self, message: Any) -> None:
        if self._is_unread and message["type"] == "http.response.body" and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MOST_SECONDS):
                    while self._is_unread:
                        await asyncio.wait_for(self.receive(), _SILENCE_SECONDS)
            message = {"type": "http.response.body"}
        await self._send(message)
