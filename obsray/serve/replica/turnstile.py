"""Lets a response leave before the next request begins, if handlers keep the event loop to themselves.

Requests that arrive together begin in one turn of the loop, and responses leave in a later one. That suits quick
handlers. But if each computes for a while without awaiting, the first response would wait for the last.
"""

import asyncio
import contextlib
import time

from obsray.serve.replica.reply_stream import ReplyStream

QUICK_S = 0.005
"""A request that ends this soon after the newest one began has held up nobody."""
PATIENCE_S = 0.1
"""How long requests wait for a response to be fetched. Its caller may have gone."""


class Turnstile:
    """It belongs to the replica's event loop."""

    def __init__(self) -> None:
        self._newest = self._until = 0.0
        self._ahead: ReplyStream | None = None

    async def enter(self) -> None:
        while (ahead := self._ahead) is not None:
            if ahead.items and (left := self._until - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await ahead.taken()
            if self._ahead is ahead:
                self._ahead = None
        self._newest = time.monotonic()

    def leave(self, replies: ReplyStream) -> None:
        """Nobody waits for the end of a response that has begun to leave, since its client sets that pace."""
        now = time.monotonic()
        if now - self._newest > QUICK_S and replies.items and "status" in replies.items[0]:
            self._ahead, self._until = replies, now + PATIENCE_S
