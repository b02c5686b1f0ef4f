"""Time series of load: made by callers and replicas, added up by the controller. No I/O and no clock."""

import collections
import itertools
from collections.abc import Sequence

Series = list[tuple[float, float]]
"""A step function: each (time, value) holds until the next. The last point is the value when it was sent."""


class LoadMeter:
    """A level, kept as its mean over short periods, so that a request between two samples still counts."""

    def __init__(self, now: float, look_back: float) -> None:
        self.look_back = look_back
        self._period = look_back / 60
        self._points: collections.deque[tuple[float, float]] = collections.deque()
        self._level = 0.0
        self._opened = self._changed = now
        self._area = 0.0

    def set(self, now: float, level: float) -> None:
        end = self._opened + self._period
        if now > end:
            self._close(end)
            self._close(now - (now - end) % self._period)
        self._area += self._level * (now - self._changed)
        self._changed, self._level = now, level

    def _close(self, end: float) -> None:
        if end > self._opened:
            mean = round((self._area + self._level * (end - self._changed)) / (end - self._opened), 9)
            if not self._points or self._points[-1][1] != mean:
                self._points.append((self._opened, mean))
        self._opened = self._changed = end
        self._area = 0.0
        while len(self._points) > 1 and self._points[1][0] <= end - self.look_back:
            self._points.popleft()

    def series(self, now: float) -> Series:
        """Times are relative to `now`, so the receiver's clock need not agree with the sender's."""
        self.set(now, self._level)
        self._close(now)
        return [(max(time - now, -self.look_back), value) for time, value in self._points] + [
            (0.0, self._level)
        ]


def add(parts: Sequence[Series]) -> Series:
    """The sum of step functions, from when all of them have a point."""
    parts = [part for part in parts if part]
    if not parts:
        return []
    start = max(part[0][0] for part in parts)
    steps: dict[float, float] = collections.defaultdict(float)
    for part in parts:
        before = 0.0
        for time, value in part:
            steps[max(time, start)] += value - before
            before = value
    times = sorted(steps)
    levels = itertools.accumulate(steps[time] for time in times)
    return [(time, round(level, 9) + 0.0) for time, level in zip(times, levels, strict=True)]


def aggregate(series: Series, function: str) -> float:
    """The time-weighted `mean`, the `max` or the `min`."""
    if not series:
        return 0.0
    if function != "mean":
        return (max if function == "max" else min)(value for _, value in series)
    span = series[-1][0] - series[0][0]
    if span <= 0:
        return series[-1][1]
    return sum(value * (end - start) for (start, value), (end, _) in itertools.pairwise(series)) / span
