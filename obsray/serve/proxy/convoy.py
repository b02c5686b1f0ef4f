"""Small HTTP requests that reach the proxy together go to their replica in one call.

Nothing waits for a timer: a convoy leaves on the event loop's next turn, or as soon as it is full. The replica
answers once any of its requests has a response, and is then asked for the others. So a slow one delays no other.
Everything here belongs to uvicorn's event loop.
"""

import asyncio
import contextvars
import pickle
from collections.abc import Sequence
from typing import Any

from obsray.api.call_parts import Trace
from obsray.serve import wire
from obsray.serve.routing.balancer import Target
from obsray.serve.routing.call import Call
from obsray.serve.routing.router import Router

MAX_REQUESTS = 16
"""With more, the replica would stand idle while the proxy reads them."""
MAX_BYTES = 16 << 10
"""A larger request goes alone, and a convoy with this much is full. So its call needs no object store, and a
hang-up that is sent after it cannot arrive before it."""

_boarding: dict[Target, "Convoy"] = {}


class Convoy:
    """The requests of one call to a replica, until each has had its first reply."""

    __slots__ = ("_bytes", "_ref", "_requests", "_router", "_target", "_waiting")

    _tasks: "set[asyncio.Task[None]]" = set()  # noqa: RUF012 - The loop holds its tasks only weakly.

    def __init__(self, router: Router, target: Target, loop: asyncio.AbstractEventLoop) -> None:
        self._router, self._target = router, target
        self._requests: dict[str, wire.HttpRequest] = {}
        self._waiting: dict[str, asyncio.Future[Any]] = {}
        self._bytes = 0
        self._ref: Any = None
        self._tasks.add(loop.create_task(self._travel(), context=contextvars.Context()))

    def join(self, call_id: str, request: wire.HttpRequest, size: int, answer: "asyncio.Future[Any]") -> None:
        self._requests[call_id], self._waiting[call_id] = request, answer
        self._bytes += size
        if len(self._requests) >= MAX_REQUESTS or self._bytes >= MAX_BYTES:
            self._depart()

    def leave(self, call_id: str) -> bool:
        """Returns whether the request has been sent."""
        self._waiting.pop(call_id, None)
        return self._requests.pop(call_id, None) is None

    def _depart(self) -> None:
        del _boarding[self._target]
        requests, self._requests = self._requests, {}
        try:
            if requests:
                self._ref = self._target.actor.http_many.remote(list(requests.values()))
        except Exception as error:
            self._fail(error, False)

    async def _travel(self) -> None:
        target, waiting, began = self._target, self._waiting, False
        try:
            if _boarding.get(target) is self:
                self._depart()
            while waiting:
                ongoing, answers = await self._ref
                began = True
                for call_id, answer in answers.items():
                    ongoing += answer[0] != wire.MORE  # It counts in `target.sent` a moment longer.
                    if (future := waiting.pop(call_id, None)) is not None and not future.done():
                        future.set_result(answer)
                target.others = max(0, ongoing - target.sent)
                if waiting:
                    self._router.streams.update(dict.fromkeys(waiting, target.actor))
                    self._ref = target.actor.collect.remote(list(waiting))
        except Exception as error:
            self._fail(error, began)
        finally:
            self._ref = None
            self._tasks.discard(asyncio.current_task())

    def _fail(self, error: Exception, began: bool) -> None:
        if wire.actor_is_lost(error, self._target.actor):
            self._router.avoid(self._target)
        for future in self._waiting.values():
            if not future.done():
                future.set_result((None, (error, began)))
        self._waiting.clear()


class HttpCall(Call):
    """A call that travels in a convoy if it can."""

    __slots__ = ("_convoy", "_size", "_trace")

    def begin_http(self, args: Sequence[Any], size: int | None, trace: Trace) -> None:
        """`args` are the scope and the body's parts. `size` is at least theirs, or `None` to go alone."""
        self._size, self._trace = size if size is not None and size <= MAX_BYTES else None, trace
        self._convoy: Convoy | None = None
        self.begin(args, {})

    def _send(self) -> None:
        if self._size is None:
            return super()._send()
        target = self._ticket.target
        assert target is not None
        if (convoy := _boarding.get(target)) is None:
            convoy = _boarding[target] = Convoy(self._router, target, self._loop)
        self._convoy, self._ref = convoy, self._loop.create_future()
        request = (self._header(), self._trace, self._args[0], b"".join(self._args[1:]))
        convoy.join(self.id, request, self._size, self._ref)

    async def _answer(self) -> tuple[int, Any]:
        if self._convoy is None:
            return await super()._answer()
        status, parts = await self._ref
        self._convoy = self._ref = None
        if status == wire.MORE:
            self.more, self._router.streams[self.id] = True, self.actor
        elif status is None:
            error, self._began = parts
            raise error
        elif status == wire.BUSY:  # Other callers have filled the replica. Alone, it can wait in line there.
            self._size = None
            self._send()
            return await super()._answer()
        return status, pickle.loads(parts) if type(parts) is bytes else parts

    def _abandon(self, ref: Any) -> None:
        convoy, self._convoy = self._convoy, None
        if convoy is None:
            super()._abandon(ref)
        elif convoy.leave(self.id):
            super()._abandon(None)
