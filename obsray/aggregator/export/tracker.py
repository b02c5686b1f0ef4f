"""One sink's progress during a delivery, and the events that tell how that goes."""

import threading
import time
from collections import Counter

import msgspec

from obsray.aggregator.export.interface import Signal
from obsray.aggregator.export.sinks import Sink
from obsray.base import ids
from obsray.base.layout import ClusterFolder
from obsray.history import sink_progress
from obsray.history.sink_progress import Outage, Position, SinkProgress
from obsray.telemetry import recorder

_REPORT_SECONDS = 60.0


class Tracker:
    """Shared by the sink's senders. `progress` is replaced and never changed, so anyone may read it."""

    def __init__(self, folder: ClusterFolder, sink: Sink, progress: SinkProgress, keep: bool) -> None:
        self.progress = progress
        self._folder = folder
        self._sink = sink
        self._keep = keep
        self._lock = threading.Lock()
        self._failing: set[str] = set()
        self._unreported: Counter[tuple[str, Signal]] = Counter()
        self._why: dict[tuple[str, Signal], str] = {}
        self._reported: dict[tuple[str, Signal], float] = {}
        self._update()

    def advance(self, route: str, **amounts: int) -> None:
        with self._lock:
            old = self.progress.routes[route]
            new = Position(**{key: getattr(old, key) + amounts.get(key, 0) for key in old.__struct_fields__})
            self._keep = self._keep or new.delivered > 0
            self._update(routes={**self.progress.routes, route: new})

    def owe_metrics(self, owed: bool) -> None:
        with self._lock:
            if owed != self.progress.metrics_owed:
                self._update(metrics_owed=owed)

    def failed(self, route: str, signal: Signal, error: str, is_outage: bool) -> None:
        error, name = self._sink.scrub(error), self.progress.name
        with self._lock:
            outage = self.progress.outage
            if is_outage:
                self._failing.add(route)
                if outage is None:
                    event = recorder.record(
                        "telemetry.sink_down", None, label=name, attributes={"sink": name, "kind": signal},
                        message=f"{name} is down, and its records wait in the history: {error}",
                    )  # fmt: skip
                    outage = Outage(time.time_ns(), event)
            if (outage, error) != (self.progress.outage, self.progress.error):
                self._update(outage=outage, error=error)

    def answered(self, route: str) -> None:
        with self._lock:
            self._failing.discard(route)
            outage, name = self.progress.outage, self.progress.name
            if self._failing:
                return
            if outage is not None:
                seconds = round(max(0, time.time_ns() - outage.since) / 1e9, 1)
                recorder.record(
                    "telemetry.sink_up", None, label=name, message=f"{name} is back after {seconds} s",
                    caused_by=outage.event, attributes={"sink": name, "seconds": seconds},
                )  # fmt: skip
            if outage is not None or self.progress.error not in (None, self.progress.refusal):
                self._update(outage=None, error=self.progress.refusal)

    def handed_back(self, node_id: str, error: str) -> None:
        name, error = self.progress.name, self._sink.scrub(error)
        recorder.record(
            "telemetry.export_handed_back", None, label=name, node_id=node_id, attributes={"sink": name},
            message=f"node {ids.short(node_id)} could not send its events to {name}, so the head does: {error}",
        )  # fmt: skip

    def refused(self, signal: Signal, count: int, why: str, report: bool) -> None:
        why = self._sink.scrub(why)
        with self._lock:
            self._update(error=why, refusal=why)
        if report and count:
            self.dropped("SINK_REJECTED", signal, count, f"were refused: {why}")

    def dropped(self, reason: str, signal: Signal, count: int, why: str) -> None:
        with self._lock:
            self._unreported[reason, signal] += count
            self._why[reason, signal] = why
        self.report()

    def report(self, everything: bool = False) -> None:
        """The first drop of a kind is told at once, and later ones are added up for a minute."""
        now, name = time.monotonic(), self.progress.name
        with self._lock:
            for key in list(self._unreported):
                if everything or now - self._reported.get(key, -_REPORT_SECONDS) >= _REPORT_SECONDS:
                    (reason, signal), count, self._reported[key] = key, self._unreported.pop(key), now
                    recorder.record(
                        "telemetry.gap", None, label=name, reason=reason, severity="error",
                        message=f"{count:,} of the {signal} for {name} {self._why[key]}",
                        attributes={"sink": name, "kind": signal, "count": count},
                    )  # fmt: skip

    def _update(self, **changes: object) -> None:
        self.progress = msgspec.structs.replace(self.progress, **changes)
        if self._keep:
            sink_progress.save(self._folder, self.progress)
