"""The geometry of charts and timelines, in percentages, so that they fit any width without JavaScript."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from obsray.base.ids import short
from obsray.explain import wording
from obsray.explain.attempts import Attempt
from obsray.explain.pages.blocks import Chart, Series, Timeline

COLOURS = 8
MOST_POINTS = 600
MOST_TRACKS = 12
"""Of one worker. Calls that run at once beyond these overlap."""

_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Tick(NamedTuple):
    """A labelled mark on an axis."""

    percent: float
    text: str
    nanoseconds: int | None = None


class Line(NamedTuple):
    """One series of a chart, as SVG paths."""

    name: str
    colour: str
    path: str
    area: str
    last: str


class Plot(NamedTuple):
    """A chart's lines and both of its axes."""

    lines: list[Line]
    across: list[Tick]
    up: list[Tick]


def round_step(least: float) -> float:
    """The first of 1, 2, 5, 10, 20... that is not below `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))


def time_step(least: float) -> int:
    """A round number of nanoseconds that is not below `least`."""
    seconds = max(least, 1) / wording.SECOND
    if seconds <= 1:
        return max(round(round_step(seconds) * wording.SECOND), 1)
    step = next((step for step in _TIME_STEPS if step >= seconds), math.ceil(seconds / 86400) * 86400)
    return step * wording.SECOND


def figure(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}" if abs(value) < size * 999.5 else f"{value:.3g}"
    return f"{round(value, 12):.4g}"


def plot(chart: Chart) -> Plot | None:
    drawn = [(series, points) for series in chart.series if (points := _drawable(series))]
    if not drawn:
        return None
    xs = [x for _, points in drawn for x, _ in points]
    ys = [y for _, points in drawn for _, y in points]
    left, right = min(xs), max(xs)
    if left == right:
        margin = wording.SECOND if chart.x == "time" else max(abs(left) / 10, 1)
        left, right = left - margin, right + margin
    low, high = min(ys), max(ys)
    if low >= 0 and (chart.x == "time" or low < high / 2):
        low = 0
    step = round_step((high - low) / 4 if high - low > abs(high) * 1e-9 else max(abs(high), 4) / 4)
    if all(float(y).is_integer() for y in ys):
        step = max(step, 1)
    first = math.floor(low / step)
    levels = range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)
    bottom, top = levels[0] * step, levels[-1] * step
    lines = []
    for index, (series, points) in enumerate(drawn):
        scaled = [(100 * (x - left) / (right - left), 100 * (top - y) / (top - bottom)) for x, y in points]
        path = _path(scaled, chart.step)
        area = f"{path}V100H{scaled[0][0]:.2f}Z" if chart.filled and series.tone != "quiet" else ""
        lines.append(
            Line(series.name, series.tone or f"c{index % COLOURS}", path, area, figure(points[-1][1]))
        )
    up = [Tick(100 * (top - level * step) / (top - bottom), figure(level * step)) for level in levels]
    return Plot(lines, _across(left, right, chart.x == "time"), up)


def _drawable(series: Series) -> list[tuple[float, float]]:
    """Finite points. Of too many, the lowest and highest of each stretch, so that no spike is lost."""
    points = [(x, y) for x, y in series.points if _finite(x) and _finite(y)]
    if len(points) <= MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = ({min(part, key=lambda p: p[1]), max(part, key=lambda p: p[1])} for part in stretches)
    return [*(point for pair in extremes for point in sorted(pair)), points[-1]]


def _finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _path(points: Sequence[tuple[float, float]], step: bool) -> str:
    moves = (f"H{x:.2f}V{y:.2f}" if step else f"L{x:.2f} {y:.2f}" for x, y in points[1:])
    return f"M{points[0][0]:.2f} {points[0][1]:.2f}{''.join(moves) or 'h0'}"


def _across(left: float, right: float, is_time: bool) -> list[Tick]:
    step = max(time_step((right - left) / 4), wording.SECOND) if is_time else round_step((right - left) / 5)
    marks = [level * step for level in range(math.ceil(left / step), math.floor(right / step) + 1)]
    return [Tick(100 * (x - left) / (right - left), figure(x), int(x) if is_time else None) for x in marks]


class Slice(NamedTuple):
    """One attempt's bar on the timeline."""

    attempt: Attempt
    percent: float
    width: float
    track: int
    colour: str


class WorkerRow(NamedTuple):
    """One worker's bars on the timeline. Attempts that overlap are on different tracks."""

    worker_id: str
    node_id: str
    title: str
    tracks: int
    slices: list[Slice]


class Gantt(NamedTuple):
    """A timeline's rows, axis and legend."""

    workers: list[WorkerRow]
    across: list[Tick]
    legend: dict[str, str]


def gantt(timeline: Timeline) -> Gantt:
    span = max(timeline.end - timeline.start, 1)
    legend: dict[str, str] = {}
    by_worker: dict[tuple[str, str], list[Attempt]] = {}
    for attempt in sorted(timeline.attempts, key=lambda attempt: attempt.started):
        legend.setdefault(attempt.label, f"c{len(legend) % COLOURS}")
        by_worker.setdefault((attempt.node_id, attempt.worker_id), []).append(attempt)
    workers = []
    for (node_id, worker_id), own in sorted(by_worker.items(), key=lambda item: item[0][0]):
        slices = []
        for attempt, track in zip(own, _tracks(own), strict=True):
            start, end = max(attempt.started, timeline.start), min(attempt.ended, timeline.end)
            colour = "error" if attempt.state == "FAILED" else legend[attempt.label]
            percent, width = 100 * (start - timeline.start) / span, 100 * (end - start) / span
            slices.append(Slice(attempt, min(percent, 99.85), max(width, 0.15), track, colour))
        owner = own[0].label.partition(".")[0] if own[0].actor else "worker"
        tracks = max(each.track for each in slices) + 1
        workers.append(WorkerRow(worker_id, node_id, f"{owner} {short(worker_id)}", tracks, slices))
    step = time_step(span / 8)
    across = [Tick(100 * offset / span, wording.duration(offset)) for offset in range(0, span, step)]
    return Gantt(workers, across, dict(list(legend.items())[: 2 * COLOURS]))


def _tracks(attempts: Iterable[Attempt]) -> Iterable[int]:
    ends = [0] * MOST_TRACKS
    for attempt in attempts:
        track = next((index for index, end in enumerate(ends) if end <= attempt.started), MOST_TRACKS - 1)
        ends[track] = attempt.ended
        yield track
