"""Delivery of one cluster's history to a set of sinks: by its aggregator, or later by `obsray export`."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from obsray.aggregator.export import accounts, batches, books, pacing, resource
from obsray.aggregator.export.books import Book, Position
from obsray.aggregator.export.interface import Exporter
from obsray.aggregator.export.lanes import Lane, Outlet, RowLane
from obsray.aggregator.export.ledger import Ledger
from obsray.aggregator.export.metrics_lane import MetricsLane, MetricSource
from obsray.aggregator.export.sinks import Sink
from obsray.base.layout import ClusterFolder

if TYPE_CHECKING:
    from obsray.history.store.snapshot import Snapshot

_CLOSE_WAIT = 0.5


class Delivery:
    def __init__(self, folder: ClusterFolder, snapshot: Callable[[], "Snapshot"]) -> None:
        self._folder = folder
        self._snapshot = snapshot
        self._changed = threading.Event()
        self._sinks: list[tuple[Outlet, list[Lane]]] = []
        self._lanes: list[Lane] = []

    def add(
        self, sink: Sink, exporter: Exporter, book: Book, metrics: MetricSource | None, keep: bool = True
    ) -> None:
        """Begin from where the book stands. Without `keep`, it is not saved until something is delivered."""
        routes = [route for route in batches.routes(sink.detail) if route.signal in exporter.signals]
        metrics = metrics if "metrics" in exporter.signals else None
        for name in [route.name for route in routes] + ["metrics"] * (metrics is not None):
            book.lanes.setdefault(name, Position())
        turns = {signal: threading.Lock() for signal in exporter.signals}
        outlet = Outlet(exporter, Ledger(self._folder, sink, book, keep), turns, self._changed)
        info = self._folder.info()
        cluster_id = info.cluster_id if info else self._folder.history.name
        resources = functools.lru_cache(4096)(
            functools.partial(resource.attributes, cluster_id, env=sink.env)
        )
        lanes: list[Lane] = [RowLane(route, outlet, self._snapshot, resources) for route in routes]
        if metrics is not None:
            lanes.append(
                MetricsLane(outlet, metrics, sink.env, books.path_of(self._folder, sink.name, ".pb"))
            )
        self._sinks.append((outlet, lanes))
        self._lanes += lanes
        for lane in lanes:
            lane.thread.start()

    def wake(self) -> None:
        for lane in self._lanes:
            lane.wake()

    def report(self, everything: bool = False) -> None:
        for outlet, _ in self._sinks:
            outlet.ledger.report(everything)

    def accounts(self) -> list[dict[str, Any]]:
        """As in the audit, with `lag`: the age in seconds of the oldest row that is on its way."""
        snapshot, now = self._snapshot(), time.time_ns()
        rows = []
        for outlet, lanes in self._sinks:
            oldest = min((lane.oldest or now for lane in lanes if isinstance(lane, RowLane)), default=now)
            rows.append({**accounts.account(outlet.ledger.book, snapshot), "lag": max(0, now - oldest) / 1e9})
        return rows

    def finish(self, limit: float = pacing.EXIT_WAIT, store_more: Callable[[], object] | None = None) -> None:
        """Wait for each lane while it gets somewhere, up to `limit` seconds, and then stop them all.

        `store_more` stores what has been recorded meanwhile, such as a sink's recovery, so that it goes too.
        """
        began = time.monotonic()
        pushers = [lane for lane in self._lanes if isinstance(lane, MetricsLane)]
        try:
            for pusher in pushers:
                pusher.push()
            for lane in self._lanes:
                lane.hurry()
            self._wait(began, limit)
            if store_more is not None:
                self.report(everything=True)
                store_more()
                self._wait(began, limit)
                # The last samples stay on dashboards for minutes, and must not show a backlog that has gone.
                for pusher in pushers:
                    if not pusher.owes() and time.monotonic() < began + limit:
                        pusher.push()
                self._wait(began, limit)
        finally:
            self._stop()

    def _wait(self, began: float, limit: float) -> None:
        self.wake()
        while True:
            self._changed.clear()
            now, deadlines = time.monotonic(), []
            for lane in self._lanes:
                if lane.owes():
                    deadlines.append(pacing.give_up_at(began, lane.progress, limit))
                else:
                    lane.progress = now
            if max(deadlines, default=now) <= now:
                return
            self._changed.wait(min(max(deadlines) - now, 1.0))

    def _stop(self) -> None:
        """A sink that hangs, in `export` or in `close`, is left behind."""
        for lane in self._lanes:
            lane.stop()
        closers = [
            threading.Thread(target=_close, args=(outlet.exporter,), daemon=True) for outlet, _ in self._sinks
        ]
        for closer in closers:
            closer.start()
        deadline = time.monotonic() + _CLOSE_WAIT
        for thread in (*closers, *(lane.thread for lane in self._lanes)):
            thread.join(max(0.0, deadline - time.monotonic()))


def _close(exporter: Exporter) -> None:
    with contextlib.suppress(Exception):
        exporter.close()
