"""A stretch of time cut into equal buckets, and counts, rates and mean levels for each bucket."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

SECOND = 10**9
BUCKETS = 120
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)

Points = list[tuple[float, float]]
Column: TypeAlias = pa.Array | pa.ChunkedArray


def _round_width(least: float) -> int:
    if least <= SECOND:
        power = 10 ** math.floor(math.log10(max(least, 1000)))
        return int(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least))
    days = math.ceil(least / SECOND / 86400)
    return next((step for step in _STEPS if step * SECOND >= least), days * 86400) * SECOND


class Period(NamedTuple):
    """Times are nanoseconds. The last bucket stops at `end`, so it may be shorter than the others."""

    start: int
    width: int
    number: int
    end: int

    @classmethod
    def between(cls, start: int, end: int, finest: int = 0) -> "Period":
        width = _round_width(max((end - start) / BUCKETS, finest))
        start -= start % width
        return cls(start, width, max(math.ceil((end - start) / width), 1), max(end, start + 1))

    def bucket(self, time: int) -> int | None:
        return (
            min((time - self.start) // self.width, self.number - 1)
            if self.start <= time <= self.end
            else None
        )

    def points(self, values: Iterable[float]) -> Points:
        """For a chart of steps: the last value lasts until the end."""
        points: Points = [(self.start + index * self.width, value) for index, value in enumerate(values)]
        return [*points, (self.end, points[-1][1])]

    def widths(self) -> list[int]:
        return [*[self.width] * (self.number - 1), self.end - self.start - (self.number - 1) * self.width]


class Count:
    """How many times fall in each bucket. One thread adds to it."""

    def __init__(self, period: Period) -> None:
        self._period, self._counts = period, [0] * period.number

    def add(self, times: Column) -> None:
        start, width, number, end = self._period
        within = times.filter(pc.and_(pc.greater_equal(times, start), pc.less_equal(times, end)))
        for found in pc.value_counts(pc.divide(pc.subtract(within, start), width)).to_pylist():
            self._counts[min(found["values"], number - 1)] += found["counts"]

    def points(self) -> Points:
        return self._period.points(self._counts)

    def per_second(self) -> Points:
        """A last bucket that has only just begun would show a spike or a fall, so it is joined to the one before."""
        counts, widths = self._counts, self._period.widths()
        rates = [count * SECOND / width for count, width in zip(counts, widths, strict=True)]
        if len(rates) > 1 and widths[-1] < widths[0] / 2:
            rates[-2:] = [sum(counts[-2:]) * SECOND / sum(widths[-2:])] * 2
        return self._period.points(rates)


class Level:
    """The mean in each bucket of a sum of weights, each of which lasts for an interval. One thread adds to it."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self._change, self._missed = [0.0] * period.number, [0.0] * period.number

    def add(self, opened: Column, closed: Column, weights: Column | None = None) -> None:
        """A null in `closed` is an interval that is still open. With any other null, the interval is left out."""
        start, width, _, end = self._period
        weights = pa.repeat(1.0, len(opened)) if weights is None else weights.cast(pa.float64(), safe=False)
        for sign, times in ((1, opened), (-1, closed)):
            if times.null_count == len(times):
                continue
            rows = pa.table({"time": times, "weight": weights})
            rows = rows.filter(pc.and_(pc.less(times, end), pc.is_valid(opened)))
            offsets = pc.max_element_wise(pc.subtract(rows["time"], start), 0)
            bucket = pc.divide(offsets, width)
            late = pc.subtract(offsets, pc.multiply(bucket, width)).cast(pa.float64(), safe=False)
            rows = pa.table(
                {"bucket": bucket, "weight": rows["weight"], "late": pc.multiply(late, rows["weight"])}
            )
            sums = rows.group_by("bucket", use_threads=False).aggregate([("weight", "sum"), ("late", "sum")])
            for row in sums.to_pylist():
                self._change[row["bucket"]] += sign * (row["weight_sum"] or 0)
                self._missed[row["bucket"]] += sign * (row["late_sum"] or 0)

    def points(self) -> Points:
        levels = zip(itertools.accumulate(self._change), self._missed, self._period.widths(), strict=True)
        return self._period.points(
            max(round(level - missed / width, 4), 0) for level, missed, width in levels
        )
