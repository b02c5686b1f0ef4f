"""One request, from claiming a replica to its last reply."""

import asyncio
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import obsray
from obsray.serve import wire
from obsray.serve.routing.balancer import Ticket
from obsray.serve.routing.router import Router
from obsray.serve.versioning import NEW_REQUEST, Bond, Origin

FIRST_PATIENCE_S = 0.025
MAX_PATIENCE_S = 0.5

_prefix = os.urandom(8).hex()
_numbers = itertools.count()


def _after_fork() -> None:
    global _prefix
    _prefix = os.urandom(8).hex()


os.register_at_fork(after_in_child=_after_fork)


def new_id() -> str:
    return f"{_prefix}-{next(_numbers):x}"


class Call:
    """Whoever makes one must `close` it, however it ends.

    A replica that other callers have filled keeps the request in line for a moment, then hands it back. So
    callers get their turns in order, and a request is never tied to a replica that stays busy.
    """

    __slots__ = (
        "_args",
        "_began",
        "_entry",
        "_kwargs",
        "_loop",
        "_made",
        "_patience",
        "_ref",
        "_router",
        "_ticket",
        "error",
        "id",
        "method",
        "more",
        "queued",
        "request_id",
        "route",
    )

    def __init__(
        self,
        router: Router,
        loop: asyncio.AbstractEventLoop,
        entry: str,
        method: str,
        model: str,
        route: str,
        origin: Origin = NEW_REQUEST,
    ) -> None:
        """`entry` is the replica's method: `call`, `stream` or `http`. `loop` is where `reply` is awaited."""
        self.id = self.request_id = new_id()
        self.method = method
        self.route = route
        self.more = False
        self.queued = 0.0
        self.error = ""
        """What went wrong, for a canary's figures."""
        self._router = router
        self._loop = loop
        self._entry = entry
        self._ticket = Ticket(model, origin)
        self._ref: Any = None
        self._patience = FIRST_PATIENCE_S
        self._began = False
        """Whether a replica is known to have begun it, so that it must not be sent again."""

    @property
    def actor(self) -> Any:
        return self._ticket.target and self._ticket.target.actor

    def follow(self, earlier: "Call") -> None:
        """It takes an earlier call's result as an argument, and so belongs in that call's version."""
        route, same_app = earlier._ticket.route, earlier._router.key.app_name == self._router.key.app_name
        if same_app and route is not None and self._ticket.origin == NEW_REQUEST:
            self._ticket.origin = Origin(route.tag, Bond.PREFERENCE)

    def begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Send at once, on this thread, if a replica has room."""
        self._args, self._kwargs, self._made = args, kwargs, time.monotonic()
        self._router.claim(self._ticket, self._loop)
        if self._ticket.waker is None:
            self._send()

    def _header(self) -> wire.Header:
        ticket, route = self._ticket, self._ticket.route
        assert route is not None
        return (
            self.id, self.request_id, self.method, self.route, ticket.model, self.queued, self._patience,
            route.tag, route.variant, ticket.epoch,
        )  # fmt: skip

    def _send(self) -> None:
        self._ref = getattr(self.actor, self._entry).remote(self._header(), *self._args, **self._kwargs)

    async def reply(self) -> Any:
        """The result or, for a stream, its first items; `more` then says whether to `pull`."""
        ticket = self._ticket
        while True:
            if self._ref is None:
                await ticket.waker
                if ticket.error is not None:
                    raise ticket.error
                self.queued = time.monotonic() - self._made
                self._send()
            try:
                status, payload = await self._answer()
            except Exception as error:
                if self._began or not wire.never_ran(error, self.actor):
                    raise
                status = wire.LEAVING
            if status in (wire.DONE, wire.MORE):
                self._args, self._kwargs = (), {}
                if self._router.trial is not None:
                    self._router.answered(ticket)
                return payload
            if status == wire.STALE:  # A newer table is on its way.
                await asyncio.sleep(self._patience / 5)
            self._patience = min(2 * self._patience, MAX_PATIENCE_S)
            self._router.reclaim(ticket, self._loop, avoid=status == wire.LEAVING)

    async def pull(self) -> Any:
        self._ref = self.actor.pull.remote(self.id)
        return (await self._answer())[1]

    async def _answer(self) -> tuple[int, Any]:
        target = self._ticket.target
        assert target is not None
        try:
            status, ongoing, payload = await self._ref
        except Exception as error:
            self._ref, self.more = None, False
            if wire.actor_is_lost(error, target.actor):
                self._router.avoid(target)
            raise
        self._ref, self.more = None, status == wire.MORE
        if self.more:
            self._router.streams[self.id] = target.actor
        target.others = max(0, ongoing - target.sent + (not self.more))
        return status, payload

    def note_error(self, error: BaseException) -> None:
        if self._router.trial is not None:
            cause = getattr(error, "cause", None) or error
            self.error = f"{type(cause).__name__}: {str(cause)[:200]}"

    def close(self) -> None:
        """Give the slot back, and cancel whatever is left of the request."""
        ref, self._ref = self._ref, None
        try:
            if ref is not None or self.more:
                self._abandon(ref)
        finally:
            # An error's traceback may keep this call long after it has ended.
            self.more, self._args, self._kwargs = False, (), {}
            self._router.streams.pop(self.id, None)
            self._router.release(self._ticket, self.error)

    def _abandon(self, ref: Any) -> None:
        if (actor := self.actor) is not None and not self._router.closed:
            if ref is not None and not self.more:
                obsray.cancel(ref)
            if self._entry != "call":
                actor.hang_up.remote(self.id)
