"""Metrics have no cursor: each push is the cluster's totals, and stands in for any that failed."""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from obsray.aggregator.export.senders import Destination, Sender
from obsray.base.layout import write_bytes

if TYPE_CHECKING:
    from obsray.aggregator.export.metric_batches import MetricBatch

MetricSource = Callable[[], bytes | None]
"""Gives a serialized, cumulative OTLP request."""

_DEFAULT_INTERVAL = 10.0
_SHORTEST_INTERVAL = 0.05


def interval_of(env: Mapping[str, str]) -> float:
    """As the specification asks, a value that is not a positive number is ignored."""
    with contextlib.suppress(ValueError):
        if 0 < (milliseconds := float(env.get("OTEL_METRIC_EXPORT_INTERVAL", ""))) < 1e10:
            return max(milliseconds / 1000, _SHORTEST_INTERVAL)
    return _DEFAULT_INTERVAL


class MetricsSender(Sender):
    """Pushes the cluster's totals at intervals, or their changes since the last push."""

    def __init__(
        self, destination: Destination, source: MetricSource, env: Mapping[str, str], baseline: Path
    ) -> None:
        super().__init__("metrics", "metrics", destination)
        self._source = source
        self._interval = interval_of(env)
        # An early first push gives `rate()` a sample from before the work.
        self._due = time.monotonic() + min(self._interval, 1.0)
        preference = env.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
        self._baseline = baseline if preference in ("delta", "lowmemory") else None
        self._sent: bytes | None = None
        self._pending: list[MetricBatch] = []
        self._totals = b""
        self._wanted = self._taken = self._done = 0

    def push(self) -> None:
        """Ask for a push of the totals as they are from now on."""
        self._wanted += 1
        self._tracker.owe_metrics(True)
        self._woken.set()

    def wake(self) -> None:
        """New rows are no reason for a push."""

    def owes(self) -> bool:
        return self._done < self._wanted

    def _step(self) -> None:
        if self.failures and self._baseline is None:
            self._pending.clear()  # Old samples would be refused. Deltas, though, must go as they were.
        elif not self._pending:
            self._woken.clear()
            if (
                not self.owes()
                and not self._stopped.is_set()
                and self._woken.wait(self._due - time.monotonic())
            ):
                return
        if self._stopped.is_set():
            return
        if not self._pending:
            self._take()
        while self._pending:
            batch = self._pending[-1]
            rejected = self._send(batch, batch.size(), divisible=len(batch) > 1)
            self._pending[-1:] = reversed(batch.halves()) if rejected is None else []
            if rejected is not None:
                self._tracker.advance(
                    self.name, cursor=1, delivered=int(not rejected), rejected=int(rejected > 0)
                )
        self._settle()

    def _take(self) -> None:
        from obsray.aggregator.export.metric_batches import MetricBatch

        self._taken = self._wanted
        self._totals = self._source() or b""
        if self._baseline is not None and self._sent is None:
            self._sent = self._baseline.read_bytes() if self._baseline.exists() else b""
        batch = MetricBatch.of(self._totals, since=self._sent)
        self._pending = [batch] if batch else []

    def _settle(self) -> None:
        if self._baseline is not None and self._totals:
            self._sent = self._totals
            with contextlib.suppress(OSError):
                write_bytes(self._baseline, self._totals)
        self._due = time.monotonic() + self._interval
        self.failures = 0
        self._tracker.owe_metrics(self._taken < self._wanted)
        self._done = self._taken
