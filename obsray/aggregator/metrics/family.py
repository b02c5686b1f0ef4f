"""One metric and its series. No I/O, and no clock but the times that it is handed."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from zlib import crc32

import msgspec

from obsray.telemetry.metrics import OVERFLOW, Labels
from obsray.telemetry.records import MetricDefinition

LINGER = 15 * 10**9
"""How long a dead process's `last` gauge stays: a little over the time between two pushes."""


class Exemplar(NamedTuple):
    trace_id: str
    span_id: str
    value: float
    time: int


class Share(msgspec.Struct, array_like=True):
    """One process's value of a gauge."""

    text: str
    """The value's `repr`, since JSON has no NaN or infinity."""
    time: int
    expires: int | None = None

    @property
    def value(self) -> float:
        return float(self.text)


class Series(msgspec.Struct, omit_defaults=True):
    labels: Labels
    started: int
    value: float = 0.0
    """A counter's total, a histogram's sum or a gauge's merged value."""
    counts: list[int] = []
    exemplars: dict[int, Exemplar] = {}
    """The latest of each bucket."""
    shares: dict[str, Share] = {}


class Description(msgspec.Struct):
    name: str
    """As scraped."""
    pushed_name: str
    definition: MetricDefinition
    declared: bool
    """Whether it is in the catalogue."""
    pushed_labels: dict[str, str] = {}
    """Labels that are pushed under another name, with dots for instance."""


class Reading(NamedTuple):
    """A copy of a metric, to render at leisure."""

    description: Description
    series: list[Series]
    gone: list[Labels]
    """Gauges' series that have lately ceased to exist."""


class Family:
    """The series of one metric, by their labels."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.definition = description.definition
        self.series: dict[Labels, Series] = {}
        self.gone: dict[Labels, int] = {}

    def open(self, labels: Labels, now: int) -> Series:
        size = len(self.definition.buckets) + 1 if self.definition.kind == "histogram" else 0
        series = self.series[labels] = Series(labels, now, counts=[0] * size)
        self.gone.pop(labels, None)
        return series

    def add_counts(self, series: Series, counts: Mapping[int, int], bounds: tuple[float, ...]) -> None:
        """Counts made for other bounds than this metric's go to the first bucket sure to hold them."""
        ours = self.definition.buckets
        for bucket, count in counts.items():
            if not 0 <= bucket < len(bounds):
                bucket = len(ours)
            elif bounds != ours:
                bucket = bisect_left(ours, bounds[bucket])
            series.counts[bucket] += max(count, 0)

    def add_exemplar(self, series: Series, exemplar: Exemplar) -> None:
        series.exemplars[bisect_left(self.definition.buckets, exemplar.value)] = exemplar

    def overflowed(self, writer: str, labels: Labels) -> bool:
        """Whether this writer's gauge is in the overflow series, where it must then stay."""
        overflow = self.series.get(OVERFLOW)
        return overflow is not None and _share_key(writer, labels, overflow) in overflow.shares

    def set_share(self, series: Series, writer: str, labels: Labels, share: Share | None, now: int) -> None:
        key = _share_key(writer, labels, series)
        if share is None:
            series.shares.pop(key, None)
            self._close_if_empty(series, now)
        else:
            series.shares[key] = share

    def retire(self, writers: set[str], now: int) -> bool:
        """Take dead writers out of this gauge, and those whose time has passed. True if anything changed."""
        changed = False
        for series in list(self.series.values()):
            for key, share in list(series.shares.items()):
                if share.expires is None and key.partition("/")[0] in writers:
                    share.expires = now + (LINGER if self.definition.merge == "last" else 0)
                    changed = True
                if share.expires is not None and share.expires <= now:
                    del series.shares[key]
                    changed = True
            self._close_if_empty(series, now)
        return changed

    def copies(self) -> Iterator[Series]:
        for series in self.series.values():
            value = self._merged(series) if series.shares else series.value
            yield Series(series.labels, series.started, value, series.counts.copy(), series.exemplars.copy())

    def _merged(self, series: Series) -> float:
        rule, shares = self.definition.merge, series.shares.values()
        if rule in ("max", "min"):
            return (max if rule == "max" else min)(share.value for share in shares)
        if rule == "last" and series.labels != OVERFLOW:
            return max(shares, key=lambda share: share.time).value
        return sum(share.value for share in shares)

    def _close_if_empty(self, series: Series, now: int) -> None:
        if not series.shares:
            del self.series[series.labels]
            self.gone[series.labels] = now


def _share_key(writer: str, labels: Labels, series: Series) -> str:
    return f"{writer}/{crc32(repr(labels).encode()):x}" if series.labels == OVERFLOW else writer
