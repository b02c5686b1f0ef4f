"""A relay's side of errands: sending its node's stored events to a sink, for as long as that goes well."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable

import pyarrow as pa

from obsray.aggregator.export import batches, errands, pacing, resource
from obsray.aggregator.export.batches import Route, RowBatch, Unencodable
from obsray.aggregator.export.errands import Outcome
from obsray.aggregator.export.interface import Exporter, Refused, TooLarge, Unavailable
from obsray.aggregator.export.sinks import Sink, describe
from obsray.base.backoff import Backoff
from obsray.history.sink_progress import Position

_REST = Backoff(2.0, 120.0)
_MOST_WAITING = 3
_TIME_TO_BEGIN = errands.PATIENCE / 2
"""A request that began later would probably be repeated by the head."""


class NodeSender:
    """Runs the errands of one sink, on a thread of its own. It tries nothing twice: the head does the rest."""

    def __init__(self, sink: Sink, cluster_id: str, report: Callable[[list[Outcome]], None]) -> None:
        self._sink, self._report = sink, report
        self._routes = {route.name: route for route in batches.routes(sink.detail)}
        self._resources = resource.cached_attributes(cluster_id, sink.env)
        self._exporter: Exporter | None = None
        self._limit = pacing.BatchLimit()
        self._failures, self._rests_until = 0, 0.0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._waiting, self._done = 0, threading.Condition()
        threading.Thread(target=self._run, name="export", daemon=True).start()

    def is_willing(self) -> bool:
        return self._waiting < _MOST_WAITING and time.monotonic() >= self._rests_until

    def send(self, rows: pa.Table, routes: dict[str, str]) -> None:
        """`routes` has each errand's id, with the name of its route."""
        with self._done:
            self._waiting += 1
        self._inbox.put(functools.partial(self._do, rows, routes, time.monotonic() + _TIME_TO_BEGIN))

    def wait(self, seconds: float) -> None:
        """Until all is reported. A sink that takes longer is left to the head for a while."""
        if time.monotonic() >= self._rests_until:
            with self._done:
                if not self._done.wait_for(lambda: not self._waiting, seconds):
                    self._rests_until = time.monotonic() + _REST.delay(self._failures + 1)

    def _run(self) -> None:
        while True:
            self._inbox.get()()
            with self._done:
                self._waiting -= 1
                self._done.notify_all()

    def _do(self, rows: pa.Table, routes: dict[str, str], deadline: float) -> None:
        outcomes = [Outcome(errand_id, Position()) for errand_id in routes]
        try:
            for outcome in outcomes:
                route = self._routes[routes[outcome.id]]
                parts = (rows.slice(start, route.step) for start in range(0, len(rows), route.step))
                self._send_all(route, parts, outcome, deadline)
            self._failures = 0
        except Exception as error:
            self._failures += 1
            self._rests_until = time.monotonic() + _REST.delay(self._failures)
            if isinstance(error, Unavailable) and error.retry_after:
                outcome.retry_after = min(error.retry_after, pacing.LONGEST_ASKED_DELAY)
                self._rests_until += outcome.retry_after
            if self._failures == 1 or outcome.retry_after:
                outcome.failure = self._sink.scrub(describe(error, plain=(Unavailable, Refused, TooLarge)))
        self._report(outcomes)

    def _send_all(self, route: Route, parts: Iterable[pa.Table], outcome: Outcome, deadline: float) -> None:
        for rows in parts:
            batch = RowBatch(route, route.select(rows), self._resources)
            rejected = self._send(batch, outcome, deadline) if batch else 0
            if rejected is None:
                half = len(rows) // 2
                self._send_all(route, (rows.slice(0, half), rows.slice(half)), outcome, deadline)
                continue
            done = outcome.done
            done.cursor += len(rows)
            done.delivered += len(batch) - rejected
            done.rejected += rejected
            done.folded += len(rows) - len(batch)
            done.attempts += batch.attempts()

    def _send(self, batch: RowBatch, outcome: Outcome, deadline: float) -> int | None:
        """How many records the sink rejected, or `None` if the batch is to be halved."""
        if len(batch) > 1 and batch.rows.nbytes > self._limit.bytes:
            return None
        self._exporter = self._exporter or self._sink.create()
        if time.monotonic() > deadline:
            raise Unavailable("sending took too long")
        try:
            self._exporter.export(batch)
        except TooLarge as error:
            if len(batch) == 1:
                raise
            if not isinstance(error, Unencodable):
                self._limit.refused(batch.rows.nbytes)
            return None
        except Refused as error:
            if error.count is None:  # The sink kept nothing, and may only be refusing this node.
                raise
            outcome.refusal = self._sink.scrub(str(error))
            return max(0, min(error.count, len(batch)))
        self._limit.accepted()
        return 0
