"""uvicorn's HTTP protocol, with limits on a client that never finishes its request.

uvicorn closes a connection that is idle after a response. It has no limit for the time before the first
request, for a request that stops midway, or for the size of the headers.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

MAX_HEADER_BYTES = 256 << 10

_JOINED_BYTES = 16 << 10
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class _JoinedWrites:
    """One response's transport. It sends the head and the body in one packet, if both come in one turn of the loop."""

    __slots__ = ("_head", "_loop", "_transport")

    def __init__(self, transport: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._head: bytes | None = None
        """Empty once it has been sent."""

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
            self._loop.call_soon(self._flush)
            return
        if self._head and len(data) <= _JOINED_BYTES:
            data, self._head = self._head + data, b""
        self._flush()
        self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if head := self._head:
            self._head = b""
            if not self._transport.is_closing():
                self._transport.write(head)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class LimitedProtocol(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """One client's connection. It belongs to uvicorn's event loop."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._await_more()

    def data_received(self, data: bytes) -> None:
        before = self.cycle
        had_all = before is None or not before.more_body
        super().data_received(data)
        if self.cycle is before and had_all:  # Still in the headers, which must come within one timeout.
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and self.transport.get_protocol() is self:
                if before is None or before.response_complete:
                    self.transport.write(_TOO_LARGE)
                self.transport.close()
            elif self._timer is None:
                self._await_more()
            return
        self._header_bytes = 0
        if self.cycle is not before and self.cycle.scope["method"] != "HEAD":
            self.cycle.transport = _JoinedWrites(self.transport, self.loop)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self.cycle.more_body:
            self._await_more()

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        super().connection_lost(error)

    def _await_more(self) -> None:
        self._timer = self.loop.call_later(self.config.timeout_keep_alive, self._expire)

    def _expire(self) -> None:
        if self.transport.is_closing() or self.transport.get_protocol() is not self:  # Now a WebSocket.
            return
        cycle = self.cycle
        if cycle is None or cycle.more_body or cycle.response_complete:
            self.transport.close()
        else:  # Part of the next request has come while this one is being answered.
            self._await_more()
