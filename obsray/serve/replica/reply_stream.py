"""A request that answers in several parts: a generator, an HTTP response or a WebSocket.

Its first parts travel in the reply to the call that began it, so an ordinary response costs one round trip.
The caller pulls the rest, and the producer waits when the caller does not keep up.
"""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any

MAX_ITEMS = 256
MAX_BYTES = 1 << 20


class ReplyStream:
    """The parts of one reply that the caller has not yet pulled. It belongs to the replica's event loop."""

    __slots__ = (
        "_error",
        "_inbox",
        "_ready",
        "_room",
        "finished",
        "has_slot",
        "items",
        "part",
        "silences",
        "size",
        "status",
        "task",
    )

    def __init__(self, part: contextvars.Context | None = None) -> None:
        self.finished = False
        """No more parts will come. The task may go on, with a response's background work."""
        self.has_slot = True
        self.status = 0
        """That of an HTTP response, once it has begun."""
        self.silences: int | None = None
        """How many checks its caller has been silent for, once the call that began it has returned."""
        self.part = part
        """If it shares its call with others: its own context, until its response begins."""
        self.items: list[Any] = []
        self.size = 0
        self._error: BaseException | None = None
        self._ready: asyncio.Future[None] | None = None
        self._room: asyncio.Event | None = None
        self._inbox: asyncio.Queue[Any] | None = None

    def start(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> None:
        self.task = loop.create_task(work, context=self.part)

    @property
    def inbox(self) -> "asyncio.Queue[Any]":
        """What the client sends after its request: WebSocket messages, and the end."""
        if self._inbox is None:
            self._inbox = asyncio.Queue(16)
        return self._inbox

    def add(self, item: Any, size: int = 0) -> None:
        self.items.append(item)
        self.size += size
        self._notify()

    async def put(self, item: Any, size: int) -> None:
        self.add(item, size)
        # A producer that never awaits anything else would keep its items from leaving.
        await asyncio.sleep(0)
        while len(self.items) >= MAX_ITEMS or self.size >= MAX_BYTES:
            await self.taken()

    async def taken(self) -> None:
        """Returns when the caller next takes the parts."""
        self._room = self._room or asyncio.Event()
        self._room.clear()
        await self._room.wait()

    def finish(self, error: BaseException | None = None) -> None:
        if not self.finished:
            self.finished, self._error = True, error
            self._notify()

    def finish_with(self, size: int, *items: Any) -> None:
        self.items += items
        self.size += size
        self.finished = True
        self._notify()

    def _notify(self) -> None:
        if self._ready is not None and not self._ready.done():
            self._ready.set_result(None)

    def is_ready(self, else_resolve: "asyncio.Future[None] | None" = None) -> bool:
        """Whether there is anything to take."""
        if self.items or self.finished:
            return True
        self._ready = else_resolve
        return False

    def clear(self) -> bool:
        """The parts so far have been taken. Returns whether to ask again."""
        self.items, self.size = [], 0
        if self._room is not None:
            self._room.set()
        return not self.finished or self._error is not None

    async def take(self) -> tuple[list[Any], bool]:
        """The parts so far, and whether to ask again. An error comes after the parts that preceded it."""
        if not self.is_ready():
            self._ready = asyncio.get_running_loop().create_future()
            await self._ready
        items, more = self.items, self.clear()
        if not items and self._error is not None:
            raise self._error
        return items, more
