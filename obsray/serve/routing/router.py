"""A process's view of one deployment: its replicas, and the requests that wait for one. Thread-safe."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from obsray.serve import telemetry
from obsray.serve.config import BackpressureConfig
from obsray.serve.context import DeploymentID
from obsray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from obsray.serve.routing.balancer import Balancer, Target, Ticket
from obsray.serve.series import LoadMeter, Series
from obsray.serve.wire import Table

AVOID_S = 2.0
"""How long a replica that refused us or could not be reached is left alone. By then the controller knows."""


def wake(future: "asyncio.Future[None]") -> None:
    """Resolve a future from any thread."""
    if future.get_loop() is not asyncio._get_running_loop():
        with contextlib.suppress(RuntimeError):  # A loop that closes has cancelled its requests.
            future.get_loop().call_soon_threadsafe(wake, future)
    elif not future.done():
        future.set_result(None)


class Router:
    """Puts a lock, wake-ups and metrics around a balancer. Any thread may call it."""

    def __init__(
        self,
        key: DeploymentID,
        home: str | None,
        loop: asyncio.AbstractEventLoop,
        on_no_replica: Callable[[], None],
    ) -> None:
        """`loop` is the link's. `on_no_replica` is called, on any thread, when requests have no replica."""
        self.key = key
        self.loop = loop
        self.table = Table()
        self.closed = False
        self.streams: dict[str, Any] = {}
        """The actor of each open stream, whose lease is to be renewed."""
        self._on_no_replica = on_no_replica
        self._lock = threading.RLock()
        self._balancer = Balancer(random.Random(), home)
        self._avoid: set[str] = set()
        self._meters: tuple[LoadMeter, LoadMeter] | None = None
        self._queued = 0
        self._queued_gauge = telemetry.queued.labels(telemetry.labels(key))
        self._refused = telemetry.refused.labels(telemetry.labels(key))
        self._queued_gauge.set(0)
        self._refused.add(0)

    def claim(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> None:
        """Give the ticket a replica, or a `waker` that resolves on `loop` once it has one or an error."""
        with self._lock:
            balancer, limit = self._balancer, self.table.max_queued
            if balancer.queue or not balancer.take(ticket):
                if 0 <= limit <= len(balancer.queue):
                    raise self._refusal()
                ticket.waker = loop.create_future()
                balancer.queue[ticket] = None
            self._settle()

    def _refusal(self) -> BackPressureError:
        self._refused.add(1)
        config, limit = self.table.backpressure or BackpressureConfig(), self.table.max_queued
        return BackPressureError(limit, limit, config.status_code, config.retry_after_s)

    def reclaim(self, ticket: Ticket, loop: asyncio.AbstractEventLoop, avoid: bool) -> None:
        """Its replica did not take the request. It goes to the front of the queue."""
        with self._lock:
            if avoid and ticket.target is not None:
                self._begin_avoiding(ticket.target)
            self._balancer.release(ticket)
            ticket.waker = loop.create_future()
            self._balancer.queue[ticket] = None
            self._balancer.queue.move_to_end(ticket, last=False)
            self._settle()

    def release(self, ticket: Ticket) -> None:
        with self._lock:
            self._balancer.release(ticket)
            self._settle()

    def avoid(self, target: Target) -> None:
        with self._lock:
            self._begin_avoiding(target)

    def _begin_avoiding(self, target: Target) -> None:
        if target.id not in self._avoid and not self.closed:
            self._avoid.add(target.id)
            self._balancer.update(self.table.endpoints, self._avoid)
            self.loop.call_soon_threadsafe(self.loop.call_later, AVOID_S, self._stop_avoiding, target.id)

    def _stop_avoiding(self, replica_id: str) -> None:
        with self._lock:
            self._avoid.discard(replica_id)
            self.update(self.table)

    def update(self, table: Table) -> None:
        with self._lock:
            if table.version < self.table.version:
                return
            first, balancer = self.table.version == (0, 0), self._balancer
            if table.reporting != self.table.reporting:
                now, look_back = time.monotonic(), table.reporting[1] if table.reporting else 0
                self._meters = (LoadMeter(now, look_back), LoadMeter(now, look_back)) if look_back else None
            self.table = table
            balancer.update(table.endpoints, self._avoid)
            self._settle()
            if first and table.max_queued >= 0:
                # These were queued before the limit was known.
                for ticket in list(balancer.queue)[table.max_queued :]:
                    self._fail(ticket, self._refusal())
                self._settle()

    def without_replica(self) -> list[Ticket]:
        with self._lock:
            return [] if self._balancer.targets else list(self._balancer.queue)

    def give_up(self, tickets: Iterable[Ticket], why: str) -> None:
        with self._lock:
            for ticket in tickets:
                if ticket in self._balancer.queue:
                    self._fail(ticket, DeploymentUnavailableError(why))
            self._settle()

    def close(self, why: str) -> None:
        with self._lock:
            self.closed = True
            self.table = Table(self.table.version, unavailable=why)
            self._balancer.update(())
            self._settle()

    def load(self) -> tuple[Series, Series] | None:
        """Running and queued requests over the look-back period, if the deployment autoscales."""
        with self._lock:
            now = time.monotonic()
            return self._meters and (self._meters[0].series(now), self._meters[1].series(now))

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        self._balancer.release(ticket)
        ticket.error = error
        wake(ticket.waker)

    def _settle(self) -> None:
        balancer = self._balancer
        if balancer.queue:
            for ticket in balancer.advance():
                wake(ticket.waker)
            while self.closed and balancer.queue:
                self._fail(next(iter(balancer.queue)), DeploymentUnavailableError(self.table.unavailable))
        if len(balancer.queue) != self._queued:
            self._queued = len(balancer.queue)
            self._queued_gauge.set(self._queued)
        if self._meters is not None:
            now = time.monotonic()
            self._meters[0].set(now, balancer.sent)
            self._meters[1].set(now, self._queued)
        if self._queued and not balancer.targets:
            self._on_no_replica()
