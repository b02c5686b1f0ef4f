"""Charts and timelines as the data that `static/charts.js` draws with uPlot.

JavaScript's numbers cannot hold nanoseconds, so times are seconds after an `origin`, which is given as text.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from obsray.base.ids import short
from obsray.explain import wording
from obsray.explain.attempts import Attempt
from obsray.explain.pages.blocks import Chart, Timeline
from obsray.explain.pages.page import View, slug
from obsray.history.model import QueryError

COLOURS = 8
_BRIGHT_COLOURS = 7
"""The last colour is grey, which on the timeline means cancelled."""
MOST_POINTS = 600
MOST_TRACKS = 12
"""Of one worker. Calls that run at once beyond these overlap."""

Point = tuple[float, float]


def plot(chart: Chart, view: View) -> dict[str, Any] | None:
    """`None` if it has no point. Charts over time share one zoom; each of the others has its own."""
    is_time = chart.x == "time"
    parameters = ["from", "to"] if is_time else [f"{slug(chart.title)}.{end}" for end in ("from", "to")]
    low, high = (view.number(name) if is_time else _real(view, name) for name in parameters)
    drawn = [(series, points) for series in chart.series if (points := _drawable(series.points, low, high))]
    if not drawn:
        return None
    left = min(points[0][0] for _, points in drawn) if low is None else low
    right = max(points[-1][0] for _, points in drawn) if high is None else high
    origin, scale = (int(left), 1e9) if is_time else (0, 1)
    lines = [
        {
            "name": series.name,
            "tone": series.tone or f"c{index % COLOURS}",
            "x": [(x - origin) / scale for x, _ in points],
            "y": [y for _, y in points],
        }
        for index, (series, points) in enumerate(drawn)
    ]
    return {
        "origin": str(origin) if is_time else None,
        "range": [(left - origin) / scale, (right - origin) / scale],
        "parameters": parameters,
        "unzoomed": None if low is None and high is None else view.but(**dict.fromkeys(parameters)),
        "lines": lines,
        **{name: getattr(chart, name) for name in ("step", "filled", "unit")},
    }


def _real(view: View, name: str) -> float | None:
    try:
        if (value := float(view.query[name]) if name in view.query else None) is None or math.isfinite(value):
            return value
    except ValueError:
        pass
    raise QueryError(f"{name} must be a number, not {view.query[name]!r}")


def _drawable(given: Sequence[Point], low: float | None, high: float | None) -> list[Point]:
    """Finite points within the zoom. Of too many, the lowest and highest of each stretch, so no spike is lost."""
    points = sorted({x: y for x, y in given if _finite(x) and _finite(y)}.items())
    first = max(sum(x <= low for x, _ in points) - 1, 0) if low is not None else 0
    points = points[first : None if high is None else sum(x < high for x, _ in points) + 1]
    if len(points) <= MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / (MOST_POINTS - 2))
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = (pick(part, key=lambda point: point[1]) for part in stretches for pick in (min, max))
    return sorted({points[0], *extremes, points[-1]})


def _finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def gantt(timeline: Timeline) -> dict[str, Any]:
    """A bar is its track, start, end, tone, label, state and number of attempts, and for one attempt its task."""
    counts = timeline.counts or [1] * len(timeline.attempts)
    by_worker: dict[tuple[str, str], list[tuple[Attempt, int]]] = {}
    for attempt, count in sorted(
        zip(timeline.attempts, counts, strict=True), key=lambda pair: pair[0].started
    ):
        by_worker.setdefault((attempt.node_id, attempt.worker_id), []).append((attempt, count))
    times_of = collections.Counter[str]()
    for attempt in timeline.attempts:
        times_of[attempt.label] += min(attempt.ended, timeline.end) - max(attempt.started, timeline.start)
    legend = _tones([label for label, _ in times_of.most_common()])
    labels = {label: index for index, label in enumerate(legend)}
    workers, bars, top = [], [], 0
    for (node_id, worker_id), own in sorted(by_worker.items()):
        is_actor = any(attempt.actor for attempt, _ in own)
        tracks = list(_tracks(own)) if is_actor else [0] * len(own)
        for (attempt, count), track in zip(own, tracks, strict=True):
            tone = {"FAILED": "error", "CANCELLED": "quiet"}.get(attempt.state, legend[attempt.label])
            times = [(time - timeline.start) / 1e9 for time in (attempt.started, attempt.ended)]
            state = wording.paragraph(attempt.state, attempt.reason)
            task = attempt.task_id if count == 1 else None
            bars.append([top + track, *times, tone, labels[attempt.label], state, count, task])
        title = f"{own[-1][0].label.partition('.')[0] if is_actor else 'worker'} {short(worker_id)}"
        workers.append(
            {"id": worker_id, "node": node_id, "title": title, "top": top, "tracks": max(tracks) + 1}
        )
        top += max(tracks) + 1
    return {
        "origin": str(timeline.start),
        "range": [0, max(timeline.end - timeline.start, 1) / 1e9],
        "parameters": ["from", "to"],
        "workers": workers,
        "tracks": top,
        "legend": list(legend.items()),
        "bars": sorted(bars, key=lambda bar: bar[3] == "error"),
    }


def _tones(labels: Sequence[str]) -> dict[str, str]:
    """A label keeps its colour as the zoom changes, unless another label in view has taken it."""
    tones: dict[str, str] = {}
    for label in sorted(labels):
        own = xxhash.xxh32_intdigest(label.encode(errors="replace"))
        choices = [f"c{(own + step) % _BRIGHT_COLOURS}" for step in range(_BRIGHT_COLOURS)]
        taken = list(tones.values()) if len(tones) < _BRIGHT_COLOURS else []
        tones[label] = next(tone for tone in choices if tone not in taken)
    return {label: tones[label] for label in labels}


def _tracks(bars: Iterable[tuple[Attempt, int]]) -> Iterable[int]:
    ends = [0] * MOST_TRACKS
    for attempt, _ in bars:
        track = next((index for index, end in enumerate(ends) if end <= attempt.started), MOST_TRACKS - 1)
        ends[track] = attempt.ended
        yield track
