"""A first-in, first-out queue that tasks and actors share. It lives in an actor."""

import asyncio
import queue
from collections.abc import Iterable
from typing import Any

import obsray


class Empty(queue.Empty):
    """The queue had too few items within the time limit."""


class Full(queue.Full):
    """The queue had no room within the time limit."""


class _QueueActor:
    """Full and empty are answers and not exceptions, so that polling a queue records no failed tasks."""

    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def size(self) -> int:
        return self._items.qsize()

    def put_now(self, items: list[Any]) -> bool:
        if 0 < self._items.maxsize < self._items.qsize() + len(items):
            return False
        for item in items:
            self._items.put_nowait(item)
        return True

    def get_now(self, count: int) -> list[Any] | None:
        return [self._items.get_nowait() for _ in range(count)] if count <= self._items.qsize() else None

    async def put(self, item: Any, timeout: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout):
                await self._items.put(item)
        except TimeoutError:
            return False
        return True

    async def get(self, timeout: float | None) -> list[Any] | None:
        try:
            async with asyncio.timeout(timeout):
                return [await self._items.get()]
        except TimeoutError:
            return None


def _patience(block: bool, timeout: float | None) -> float | None:
    if block and timeout is not None and timeout < 0:
        raise ValueError("timeout cannot be negative")
    return timeout if block else 0


def _accepted(accepted: bool) -> None:
    if not accepted:
        raise Full


def _taken(items: list[Any] | None) -> list[Any]:
    if items is None:
        raise Empty
    return items


class Queue:
    """A handle to a queue that lives in an actor. It can be passed to tasks and actors."""

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        self.maxsize = maxsize
        self.actor: Any = obsray.remote(_QueueActor).options(**(actor_options or {})).remote(maxsize)

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        size: int = obsray.get(self.actor.size.remote())
        return size

    qsize = size

    def empty(self) -> bool:
        return self.size() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        _accepted(obsray.get(self.actor.put.remote(item, _patience(block, timeout))))

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        _accepted(await self.actor.put.remote(item, _patience(block, timeout)))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return _taken(obsray.get(self.actor.get.remote(_patience(block, timeout))))[0]

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return _taken(await self.actor.get.remote(_patience(block, timeout)))[0]

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """All of them, or none."""
        _accepted(obsray.get(self.actor.put_now.remote(list(items))))

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        if num_items < 0:
            raise ValueError("num_items cannot be negative")
        return _taken(obsray.get(self.actor.get_now.remote(num_items)))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        if self.actor is not None:
            if not force:
                obsray.wait([self.actor.__ray_ready__.remote()], timeout=grace_period_s)
            obsray.kill(self.actor)
            self.actor = None
