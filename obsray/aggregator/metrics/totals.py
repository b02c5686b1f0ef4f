"""Metrics as a part of the aggregator: fed with each batch, saved with it, scraped and pushed."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from obsray.aggregator.metrics import expiry, stored
from obsray.aggregator.metrics.family import Reading, Series
from obsray.aggregator.metrics.lifecycles import Lifecycles, Tally
from obsray.aggregator.metrics.registry import Registry, describe
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing.incoming import Batch
from obsray.telemetry import catalogue, parts, recorder
from obsray.telemetry.catalogue.runtime_metrics import METRIC_SERIES, METRIC_TOTAL_SERIES
from obsray.telemetry.metrics import Labels

FORMAT = 1

_OUTCOMES = ("delivered", "folded", "rejected", "expired")


class Saved(msgspec.Struct):
    """The totals as they are kept in the manifest."""

    format: int
    started: int
    tally: Tally = msgspec.field(default_factory=Tally)
    families: list[msgspec.Raw] = []


class Metrics:
    """The cluster's metrics. The ingest thread feeds them, and any thread may call `scrape` and `otlp`."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        open_counts: Callable[[], dict[tuple[str, str], int]],
        sink_accounts: Callable[[], list[dict[str, Any]]],
        archive_account: Callable[[], dict[str, Any] | None] = lambda: None,
    ) -> None:
        self._archive_account = archive_account
        self._snapshot, self._open_counts, self._sink_accounts = snapshot, open_counts, sink_accounts
        self._lock = threading.Lock()
        self._registry = Registry(catalogue.metrics(), METRIC_SERIES.get(), METRIC_TOTAL_SERIES.get(), _warn)
        saved = Saved(FORMAT, now := time.time_ns())
        if encoded := snapshot().manifest.states.get("metrics"):
            with parts.guarded("saved metrics"):
                saved = _decoded(encoded)
                self._registry.restore(saved.families)
        self._started = saved.started
        self._lifecycles = Lifecycles(self._registry, saved.tally, now)
        self._tally_changed, self._expired_at = False, now
        self._stored_names = {name for name, spec in catalogue.metrics().items() if spec.stored}
        self._stored = stored.StoredMetrics(self._registry.read(now, self._stored_names), now)

    def ingest(self, batch: Batch) -> None:
        now = time.time_ns()
        with self._lock:
            for writer, record in batch.metrics:
                self._registry.apply(writer.id, record, now)
            if batch.events.num_rows:
                self._lifecycles.ingest(batch, now)
            if ended := {writer.id for writer in batch.ended}:
                self._registry.retire(ended, now)
                self._lifecycles.retire(ended)
                self._tally_changed = True

    def tick(self, living: expiry.Living) -> None:
        with self._lock:
            self._registry.retire((), now := time.time_ns())
        if abs(now - self._expired_at) >= expiry.EVERY:
            self._expired_at = now
            is_a_sink_down = not all(account["up"] for account in self._sink_accounts())
            with self._lock:
                self._registry.expire(living, is_a_sink_down, now)
        if time.time_ns() // stored.EVERY != self._stored.written_at // stored.EVERY:
            self.store_rows()

    def store_rows(self) -> None:
        """Write what the stored metrics have gained to the journal, and so to the table `metrics`."""
        with self._lock:
            readings = self._registry.read(now := time.time_ns(), self._stored_names)
        for row in self._stored.rows(readings, now):
            recorder.append(row)

    def state(self) -> bytes | None:
        """JSON to commit with the last batch, or `None` if nothing has changed."""
        with self._lock:
            if not self._registry.changed and not self._tally_changed:
                return None
            self._tally_changed = False
            return msgspec.json.encode(
                Saved(FORMAT, self._started, self._lifecycles.tally, self._registry.save())
            )

    def scrape(self, accept: str) -> tuple[bytes, str]:
        from obsray.aggregator.metrics import exposition

        return exposition.render(self._read()[0], accept)

    def otlp(self) -> bytes:
        """A cumulative `ExportMetricsServiceRequest`. Its resource is left for the sink to fill in."""
        from obsray.aggregator.metrics import otlp

        return otlp.request(*self._read())

    def _read(self) -> tuple[list[Reading], int]:
        values, open_now = list(self._pipeline()), self._open_counts()
        with self._lock:
            now = time.time_ns()
            readings = self._registry.read(now)
            values += self._lifecycles.gauges(open_now)
        values.append(("obsray_metric_series", (), sum(len(reading.series) for reading in readings)))
        computed: dict[str, Reading] = {}
        for name, labels, value in values:
            if name not in computed:
                computed[name] = Reading(describe(catalogue.metrics()[name]), [], [])
            computed[name].series.append(Series(labels, self._started, value))
        return [*computed.values(), *(it for it in readings if it.description.name not in computed)], now

    def _pipeline(self) -> Iterator[tuple[str, Labels, float]]:
        manifest = self._snapshot().manifest
        yield "obsray_events_lost_total", (), manifest.sequences.lost
        yield "obsray_history_bytes", (), sum(table.bytes for table in manifest.tables.values())
        if archive := self._archive_account():
            yield "obsray_archive_up", (), archive["up"]
            yield "obsray_archive_backlog", (), sum(archive["owed"].values())
        for account in self._sink_accounts():
            sink = (("sink", account["name"]),)
            signals = [
                account,
                *(account[signal] for signal in ("logs", "spans", "profiles") if account.get(signal)),
            ]
            yield "obsray_sink_up", sink, bool(account["up"])
            yield "obsray_sink_backlog", sink, sum(counts.get("waiting", 0) for counts in signals)
            yield "obsray_sink_lag_seconds", sink, self._lag(account)
            yield "obsray_sink_relayed_events_total", sink, account["relayed"]
            for outcome in _OUTCOMES:
                total = sum(counts.get(outcome, 0) for counts in signals)
                yield "obsray_sink_records_total", (("outcome", outcome), *sink), total

    def _lag(self, account: dict[str, Any]) -> float:
        """The age of the oldest event that a sink has not taken."""
        if not account["waiting"]:
            return 0
        cursor = account["stored"] - account["waiting"]
        for start, end in self._snapshot().manifest.tables["events"].holes:
            cursor += end - start if cursor >= start else 0
        oldest = self._snapshot().read_after("events", cursor, 1)
        return max(time.time() - float(oldest["time"][0].as_py()) / 1e9, 0) if oldest.num_rows else 0


def _warn(name: str, text: str) -> None:
    recorder.record("telemetry.metric_warning", None, label=name, message=f"Metric {name}: {text}")


def _decoded(encoded: msgspec.Raw) -> Saved:
    saved = msgspec.json.decode(encoded, type=Saved)
    if saved.format != FORMAT:
        raise ValueError(f"they have format {saved.format}, and this version reads format {FORMAT}")
    return saved
