"""One sink's book while it is being delivered to, and the events that tell how that goes."""

import threading
import time
from collections import Counter

import msgspec

from obsray.aggregator.export import books
from obsray.aggregator.export.books import Book, Outage, Position
from obsray.aggregator.export.interface import Signal
from obsray.aggregator.export.sinks import Sink
from obsray.base.layout import ClusterFolder
from obsray.telemetry import recorder

_FAILURES_FOR_AN_OUTAGE = 2
"""One failure is often just a kept-alive connection that the other end has closed."""
_REPORT_SECONDS = 60.0


class Ledger:
    """Shared by the sink's lanes. `book` is replaced and never changed, so anyone may read it."""

    def __init__(self, folder: ClusterFolder, sink: Sink, book: Book, keep: bool) -> None:
        self.book = book
        self._folder = folder
        self._sink = sink
        self._keep = keep
        self._lock = threading.Lock()
        self._failing: set[str] = set()
        self._unreported: Counter[tuple[str, Signal]] = Counter()
        self._why: dict[tuple[str, Signal], str] = {}
        self._reported: dict[tuple[str, Signal], float] = {}
        self._update()

    def advance(self, lane: str, **amounts: int) -> None:
        with self._lock:
            old = self.book.lanes[lane]
            new = Position(**{key: getattr(old, key) + amounts.get(key, 0) for key in old.__struct_fields__})
            self._keep = self._keep or new.delivered > 0
            self._update(lanes={**self.book.lanes, lane: new})

    def owe_metrics(self, owed: bool) -> None:
        with self._lock:
            if owed != self.book.metrics_owed:
                self._update(metrics_owed=owed)

    def failed(self, lane: str, signal: Signal, failures: int, error: str) -> None:
        error, name = self._sink.scrub(error), self.book.name
        with self._lock:
            outage = self.book.outage
            if failures >= _FAILURES_FOR_AN_OUTAGE:
                self._failing.add(lane)
                if outage is None:
                    event = recorder.record(
                        "telemetry.sink_down", None, label=name, attributes={"sink": name, "kind": signal},
                        message=f"{name} is down, and its records wait in the history: {error}",
                    )  # fmt: skip
                    outage = Outage(time.time_ns(), event)
            if (outage, error) != (self.book.outage, self.book.error):
                self._update(outage=outage, error=error)

    def answered(self, lane: str) -> None:
        with self._lock:
            self._failing.discard(lane)
            outage, name = self.book.outage, self.book.name
            if self._failing:
                return
            if outage is not None:
                seconds = round(max(0, time.time_ns() - outage.since) / 1e9, 1)
                recorder.record(
                    "telemetry.sink_up", None, label=name, message=f"{name} is back after {seconds} s",
                    caused_by=outage.event, attributes={"sink": name, "seconds": seconds},
                )  # fmt: skip
            if outage is not None or self.book.error not in (None, self.book.refusal):
                self._update(outage=None, error=self.book.refusal)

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
        now, name = time.monotonic(), self.book.name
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
        self.book = msgspec.structs.replace(self.book, **changes)
        if self._keep:
            books.save(self._folder, self.book)
