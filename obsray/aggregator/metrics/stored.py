"""Rows of the table `metrics`: what the series that the catalogue marks as `stored` have gained. No I/O."""

from collections.abc import Iterable, Iterator

import msgspec

from obsray.aggregator.metrics.family import Reading, Series
from obsray.telemetry.metrics import Labels
from obsray.telemetry.records import MetricRow

EVERY = 5 * 10**9
_REPEAT_GAUGE = 60 * 10**9


class StoredMetrics:
    """Each series as of its last row. The aggregator's ingest thread uses it."""

    def __init__(self, readings: Iterable[Reading], now: int) -> None:
        self._last: dict[tuple[str, Labels], Series] = {
            (reading.description.name, series.labels): series
            for reading in readings
            if reading.description.definition.kind != "gauge"
            for series in reading.series
        }
        self._gauges: dict[tuple[str, Labels], float] = {}
        self.written_at = now

    def rows(self, readings: Iterable[Reading], now: int) -> Iterator[MetricRow]:
        repeats = now // _REPEAT_GAUGE != self.written_at // _REPEAT_GAUGE
        self.written_at, before, self._gauges = now, self._gauges, {}
        earlier, self._last = self._last, {}
        for reading in readings:
            name, definition = reading.description.name, reading.description.definition
            for series in reading.series:
                key = (name, series.labels)
                if definition.kind == "gauge":
                    self._gauges[key] = series.value
                    if before.pop(key, None) != series.value or (repeats and series.value):
                        yield MetricRow(now, name, _json(series.labels), level=series.value)
                else:
                    last = earlier.get(key)
                    if last and last.started != series.started:  # It has expired, and begun again.
                        last = None
                    yield from _gains(now, name, series, last, definition.buckets)
                    self._last[key] = series
        for name, labels in before:
            yield MetricRow(now, name, _json(labels))


def _gains(
    now: int, name: str, series: Series, last: Series | None, bounds: tuple[float, ...]
) -> Iterator[MetricRow]:
    amount = series.value - (last.value if last else 0.0)
    counts = [count - (last.counts[index] if last else 0) for index, count in enumerate(series.counts)]
    if amount or any(counts):
        labels = _json(series.labels)
        yield MetricRow(now, name, labels, amount, sum(counts) if counts else None)
        for bound, count in zip((*bounds, float("inf")), counts, strict=False):
            if count:
                yield MetricRow(now, f"{name}_bucket", labels, count=count, le=bound)


def _json(labels: Labels) -> str:
    return msgspec.json.encode(dict(labels)).decode()
