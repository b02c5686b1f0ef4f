"""A process's view of one deployment: its replicas, and the requests that wait for one. Thread-safe."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from obsray.serve import telemetry
from obsray.serve.canary import Tally
from obsray.serve.config import BackpressureConfig
from obsray.serve.context import DeploymentID
from obsray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from obsray.serve.routing.balancer import Balancer, Target, Ticket
from obsray.serve.routing.trial import TrialCounter
from obsray.serve.routing.versions import VersionChooser
from obsray.serve.series import LoadMeter, Series
from obsray.serve.versioning import NEW_REQUEST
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
        self._random, self._home = random.Random(), home
        self._chooser = VersionChooser(self._random)
        self._undecided = Balancer(self._random)
        """It has no replicas. Its queue holds the requests that no version can take yet."""
        self._balancers = {"": self._undecided}
        """By variant. Each has a queue of its own, so that one version's requests never hold up another's."""
        self._avoid: set[str] = set()
        self._meters: tuple[LoadMeter, LoadMeter] | None = None
        self._queued = 0
        self.trial: TrialCounter | None = None
        self._label(key.name)

    def _label(self, name: str) -> None:
        """A router for `INGRESS` learns its deployment's name from its table."""
        labels = telemetry.labels(DeploymentID(name, self.key.app_name))
        self._name = name
        self._queued_gauge, self._refused = telemetry.queued.labels(labels), telemetry.refused.labels(labels)
        if name:
            self._queued_gauge.add(self._queued)
            self._refused.add(0)

    def claim(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> None:
        """Give the ticket a replica, or a `waker` that resolves on `loop` once it has one or an error."""
        with self._lock:
            if ticket.origin is NEW_REQUEST and (route := self._chooser.only) is not None:
                ticket.route, ticket.epoch = route, self.table.epoch
                balancer = ticket.balancer = self._balancers[route.variant]
            else:
                balancer = self._assign(ticket)
            if self.trial is not None and ticket.epoch > 0:
                self.trial.running[ticket] = time.monotonic()
            if balancer.queue or not balancer.take(ticket):
                if 0 <= self.table.max_queued <= self._queued:
                    raise self._refusal()
                ticket.waker, ticket.queued_at = loop.create_future(), time.monotonic()
                balancer.queue[ticket] = None
            elif self._meters is None:
                return
            self._settle()

    def _assign(self, ticket: Ticket) -> Balancer:
        self._chooser.choose(ticket)
        balancer = ticket.balancer = self._balancers[ticket.route.variant if ticket.route else ""]
        return balancer

    def _requeue(self, ticket: Ticket, first: bool = False) -> None:
        try:
            queue = self._assign(ticket).queue
        except DeploymentUnavailableError as error:
            return self._fail(ticket, error)
        queue[ticket] = None
        queue.move_to_end(ticket, last=not first)

    def _refusal(self) -> BackPressureError:
        self._refused.add(1)
        config, limit = self.table.backpressure or BackpressureConfig(), self.table.max_queued
        return BackPressureError(limit, limit, config.status_code, config.retry_after_s)

    def reclaim(self, ticket: Ticket, loop: asyncio.AbstractEventLoop, avoid: bool) -> None:
        """Its replica did not take the request. It goes to the front of the queue."""
        with self._lock:
            if avoid and ticket.target is not None:
                self._begin_avoiding(ticket.target)
            _release(ticket)
            ticket.waker = loop.create_future()
            self._requeue(ticket, first=True)
            self._settle()

    def answered(self, ticket: Ticket) -> None:
        with self._lock:
            if self.trial is not None:
                self.trial.answered(ticket, time.monotonic())

    def release(self, ticket: Ticket, error: str = "") -> None:
        with self._lock:
            if self.trial is not None:
                self.trial.ended(ticket, time.monotonic(), error)
            if ticket.balancer is not None:
                ticket.balancer.release(ticket)
            if self._queued or self._meters is not None:
                self._settle()

    def avoid(self, target: Target) -> None:
        with self._lock:
            self._begin_avoiding(target)

    def _begin_avoiding(self, target: Target) -> None:
        if target.id not in self._avoid and not self.closed:
            self._avoid.add(target.id)
            self._update_balancers()
            self.loop.call_soon_threadsafe(self.loop.call_later, AVOID_S, self._stop_avoiding, target.id)

    def _stop_avoiding(self, replica_id: str) -> None:
        with self._lock:
            self._avoid.discard(replica_id)
            self.update(self.table)

    def update(self, table: Table) -> None:
        with self._lock:
            if table.version < self.table.version:
                return
            old, self.table = self.table, table
            if table.reporting != old.reporting:
                now, look_back = time.monotonic(), table.reporting[1] if table.reporting else 0
                self._meters = (LoadMeter(now, look_back), LoadMeter(now, look_back)) if look_back else None
            if table.trial != old.trial:
                self.trial = TrialCounter(table.trial) if table.trial else None
            if table.name and table.name != self._name:
                if self._name:
                    self._queued_gauge.add(-self._queued)
                self._label(table.name)
            self._chooser.update(table)
            self._update_balancers()
            self._reassign(everything=(table.routes, table.epoch) != (old.routes, old.epoch))
            if old.version == (0, 0) and table.max_queued >= 0:
                # These were queued before the limit was known.
                for ticket in self._waiting()[table.max_queued :]:
                    self._fail(ticket, self._refusal())
                self._settle()

    def _update_balancers(self) -> None:
        variants = {route.variant for route in self.table.routes}
        for variant in variants - self._balancers.keys():
            self._balancers[variant] = Balancer(self._random, self._home)
        for variant, balancer in list(self._balancers.items()):
            balancer.update((e for e in self.table.endpoints if e.variant == variant), self._avoid)
            if variant and variant not in variants and not balancer.sent and not balancer.queue:
                del self._balancers[variant]

    def _waiting(self, everything: bool = True) -> list[Ticket]:
        """The queued tickets, oldest first: all, or those whose version has no replica."""
        queues = (each.queue for each in self._balancers.values() if everything or not each.targets)
        return sorted((ticket for queue in queues for ticket in queue), key=lambda ticket: ticket.queued_at)

    def _reassign(self, everything: bool) -> None:
        for ticket in self._waiting(everything):
            _release(ticket)
            self._requeue(ticket)
        self._settle()

    def without_replica(self) -> list[Ticket]:
        with self._lock:
            return self._waiting(everything=False)

    def note_fresh(self, names: list[str]) -> None:
        with self._lock:
            self._chooser.note_fresh(names)
            self._reassign(everything=False)

    def give_up(self, tickets: Iterable[Ticket], why: str) -> None:
        with self._lock:
            if self._name and repr(self._name) not in why:
                why = f"Deployment {self._name!r} cannot be called. {why}"
            for ticket in tickets:
                if ticket.balancer is not None and ticket in ticket.balancer.queue:
                    self._fail(ticket, DeploymentUnavailableError(why))
            self._settle()

    def close(self, why: str) -> None:
        with self._lock:
            self.closed = True
            self.update(Table(self.table.version, unavailable=why))

    def load(self) -> tuple[Series, Series] | None:
        """Running and queued requests over the look-back period, if the deployment autoscales."""
        with self._lock:
            now = time.monotonic()
            return self._meters and (self._meters[0].series(now), self._meters[1].series(now))

    def tallies(self) -> tuple[str, dict[str, Tally]] | None:
        """The id of the canary's trial, if there is one, and this caller's figures."""
        with self._lock:
            return (self.trial.id, self.trial.tallies(time.monotonic())) if self.trial else None

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        _release(ticket)
        ticket.error = error
        wake(ticket.waker)

    def _settle(self) -> None:
        queued = sent = 0
        stranded = False
        for balancer in self._balancers.values():
            if balancer.queue:
                for ticket in balancer.advance():
                    wake(ticket.waker)
                while self.closed and balancer.queue:
                    self._fail(next(iter(balancer.queue)), DeploymentUnavailableError(self.table.unavailable))
                queued += len(balancer.queue)
                stranded |= bool(balancer.queue) and not balancer.targets
            sent += balancer.sent
        if queued != self._queued:
            if self._name:
                self._queued_gauge.add(queued - self._queued)
            self._queued = queued
        if self._meters is not None:
            now = time.monotonic()
            self._meters[0].set(now, sent)
            self._meters[1].set(now, queued)
        if stranded:
            self._on_no_replica()


def _release(ticket: Ticket) -> None:
    if ticket.balancer is not None:
        ticket.balancer.release(ticket)
