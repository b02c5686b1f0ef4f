"""A request that answers in several parts: a generator, an HTTP response or a WebSocket.

Its first parts travel in the reply to the call that began it, so an ordinary response costs one round trip.
The caller pulls the rest, and the producer waits when the caller does not keep up.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

MAX_ITEMS = 256
MAX_BYTES = 1 << 20


class ReplyStream:
    """The parts of one reply that the caller has not yet pulled. It belongs to the replica's event loop."""

    __slots__ = (
        "_bytes",
        "_error",
        "_inbox",
        "_items",
        "_ready",
        "_room",
        "finished",
        "heard",
        "status",
        "task",
    )

    def __init__(self) -> None:
        self.finished = False
        """No more parts will come. The task may go on, with a response's background work."""
        self.status = 0
        """That of an HTTP response, once it has begun."""
        self.heard = 0.0
        """When its caller last gave a sign of life, once its first parts have left."""
        self._items: list[Any] = []
        self._bytes = 0
        self._error: BaseException | None = None
        self._ready: asyncio.Future[None] | None = None
        self._room: asyncio.Event | None = None
        self._inbox: asyncio.Queue[Any] | None = None

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.task = asyncio.get_running_loop().create_task(work)

    @property
    def inbox(self) -> "asyncio.Queue[Any]":
        """What the client sends after its request: WebSocket messages, and the end."""
        if self._inbox is None:
            self._inbox = asyncio.Queue(16)
        return self._inbox

    def add(self, item: Any, size: int = 0) -> None:
        self._items.append(item)
        self._bytes += size
        self._notify()

    async def put(self, item: Any, size: int) -> None:
        self.add(item, size)
        # A producer that never awaits anything else would keep its items from leaving.
        await asyncio.sleep(0)
        while len(self._items) >= MAX_ITEMS or self._bytes >= MAX_BYTES:
            self._room = self._room or asyncio.Event()
            self._room.clear()
            await self._room.wait()

    def finish(self, error: BaseException | None = None) -> None:
        if not self.finished:
            self.finished, self._error = True, error
            self._notify()

    def finish_with(self, *items: Any) -> None:
        self._items += items
        self.finished = True
        self._notify()

    def _notify(self) -> None:
        if self._ready is not None and not self._ready.done():
            self._ready.set_result(None)

    async def take(self) -> tuple[list[Any], bool]:
        """The parts so far, and whether to ask again. An error comes after the parts that preceded it."""
        if not self._items and not self.finished:
            self._ready = asyncio.get_running_loop().create_future()
            await self._ready
        items, self._items, self._bytes = self._items, [], 0
        if self._room is not None:
            self._room.set()
        if not items and self._error is not None:
            raise self._error
        return items, not self.finished or self._error is not None
