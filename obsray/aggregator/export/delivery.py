"""Delivery of one cluster's history to a set of sinks: while it runs, or later by `obsray export`."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from obsray.aggregator.export import batches, pacing, resource
from obsray.aggregator.export.errands import Outcome
from obsray.aggregator.export.interface import Exporter
from obsray.aggregator.export.metrics_sender import MetricSource, MetricsSender
from obsray.aggregator.export.senders import Destination, RowSender, Sender
from obsray.aggregator.export.sinks import Sink
from obsray.aggregator.export.tracker import Tracker
from obsray.base import ids
from obsray.base.layout import ClusterFolder
from obsray.history import sink_progress
from obsray.history.readers import sink_accounts
from obsray.history.sink_progress import Position, SinkProgress
from obsray.history.store.snapshot import Snapshot

_CLOSE_WAIT = 0.5


class Delivery:
    """Starts the senders of each sink, and sees them to their end."""

    def __init__(self, folder: ClusterFolder, snapshot: Callable[[], Snapshot]) -> None:
        self._folder = folder
        self._snapshot = snapshot
        self._changed = threading.Event()
        self._destinations: list[Destination] = []
        self._senders: list[Sender] = []
        self._shareable: dict[str, list[RowSender]] = {}
        """The senders of events and of their spans, by the digest of their sink's settings."""

    def add(
        self,
        sink: Sink,
        exporter: Exporter,
        progress: SinkProgress,
        metrics: MetricSource | None,
        keep: bool = True,
    ) -> None:
        """Begin from where the progress stands. Without `keep`, it is not saved until something is delivered."""
        offered = [*batches.routes(sink.detail), batches.profiles_route(self._snapshot)]
        routes = [route for route in offered if route.signal in exporter.signals]
        if wanted := getattr(exporter, "filters", None):
            routes = [
                batches.filtered(r, wanted, self._snapshot) if r.name == "events" else r for r in routes
            ]
        metrics = metrics if "metrics" in exporter.signals else None
        for name in [route.name for route in routes] + ["metrics"] * (metrics is not None):
            progress.routes.setdefault(name, Position())
        turns = {signal: threading.Lock() for signal in exporter.signals}
        destination = Destination(exporter, Tracker(self._folder, sink, progress, keep), turns, self._changed)
        info = self._folder.info()
        cluster_id = info.cluster_id if info else self._folder.history.name
        resources = resource.cached_attributes(cluster_id, sink.env)
        by_route = {route: RowSender(route, destination, self._snapshot, resources) for route in routes}
        if digest := sink.shared_digest():
            self._shareable[digest] = [each for route, each in by_route.items() if route.table == "events"]
        senders: list[Sender] = list(by_route.values())
        if metrics is not None:
            senders.append(
                MetricsSender(
                    destination, metrics, sink.env, sink_progress.path_of(self._folder, sink.name, ".pb")
                )
            )
        self._destinations.append(destination)
        self._senders += senders
        for sender in senders:
            sender.thread.start()

    def leave_to_relay(self, sinks: Iterable[str], first: int, last: int) -> list[tuple[str, str, str]]:
        """Errands for a relay that offers to send these events, each as an id, a sink's digest and a route."""
        return [
            (errand_id, digest, sender.name)
            for digest in sinks
            for sender in self._shareable.get(digest, ())
            if sender.leave_to_relay(errand_id := f"{digest}/{sender.name}/{ids.random_id()}", first, last)
        ]

    def hear(self, node_id: str, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            digest, route, _ = outcome.id.split("/")
            for sender in self._shareable.get(digest, ()):
                if sender.name == route:
                    sender.hear(node_id, outcome)

    def wake(self) -> None:
        for sender in self._senders:
            sender.wake()

    def report(self, everything: bool = False) -> None:
        for destination in self._destinations:
            destination.tracker.report(everything)

    def report_silence(self, limit: float) -> None:
        for sender in self._senders:
            sender.report_silence(limit)

    def accounts(self) -> list[dict[str, Any]]:
        """As in the audit."""
        return [sink_accounts.account(it.tracker.progress, self._snapshot()) for it in self._destinations]

    def finish(self, limit: float = pacing.EXIT_WAIT, store_more: Callable[[], object] | None = None) -> None:
        """Wait for each sender while it gets somewhere, up to `limit` seconds, and then stop them all.

        `store_more` stores what has been recorded meanwhile, such as a sink's recovery, so that it goes too.
        """
        began = time.monotonic()
        pushers = [sender for sender in self._senders if isinstance(sender, MetricsSender)]
        try:
            for pusher in pushers:
                pusher.push()
            for sender in self._senders:
                sender.hurry()
            self._wait(began, limit)
            if store_more is not None:
                self.report(everything=True)
                settled = [sender for sender in self._senders if not sender.owes()]
                store_more()
                for sender in settled:
                    sender.advanced_at = time.monotonic()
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
            for sender in self._senders:
                if sender.owes():
                    deadlines.append(pacing.give_up_at(began, sender.advanced_at, limit))
                else:
                    sender.advanced_at = now
            if max(deadlines, default=now) <= now:
                return
            self._changed.wait(min(max(deadlines) - now, 1.0))

    def _stop(self) -> None:
        """A sink that hangs, in `export` or in `close`, is left behind."""
        for sender in self._senders:
            sender.stop()
        closers = [
            threading.Thread(target=_close, args=(destination.exporter,), daemon=True)
            for destination in self._destinations
        ]
        for closer in closers:
            closer.start()
        deadline = time.monotonic() + _CLOSE_WAIT
        for thread in (*closers, *(sender.thread for sender in self._senders)):
            thread.join(max(0.0, deadline - time.monotonic()))


def _close(exporter: Exporter) -> None:
    with contextlib.suppress(Exception):
        exporter.close()
