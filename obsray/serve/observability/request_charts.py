"""Requests, errors and latency by deployment and version, from the metrics that the history stores."""

import collections
import math
from collections.abc import Callable, Sequence

import pyarrow as pa

from obsray.explain import wording
from obsray.explain.pages.blocks import Block, Cell, Chart, Duration, Series, Table
from obsray.explain.pages.page import View
from obsray.explain.pages.periods import SECOND, Level, Period, Points
from obsray.explain.profiles import usage
from obsray.explain.profiles.usage import Point

_METRIC = "obsray_serve_request_duration_seconds"
_STORED_EVERY, _ROLLED_UP_TO, _ROLLED_UP_AFTER = 5 * SECOND, 60 * SECOND, 3600 * SECOND
_MOST_LINES = 8

Who = tuple[str, str, str]
"""An application, a deployment and a version."""


def _by_who(view: View, name: str, period: Period, only: dict[str, str]) -> dict[Who, list[Point]]:
    found = collections.defaultdict[Who, list[Point]](list)
    for point in usage.points(view.evidence, name, period.start):
        labels = point.labels
        is_in_period = point.time <= period.end or period.end >= view.evidence.now
        if is_in_period and only.items() <= labels.items():
            found[
                labels.get("application", ""), labels.get("deployment", ""), labels.get("version", "")
            ].append(point)
    return found


def _failed(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if point.labels.get("outcome") == "error"]


def _requests(points: Sequence[Point]) -> int:
    return sum(point.observations or 0 for point in points)


def _rate(points: Sequence[Point], period: Period, row_covers: int) -> Points:
    """A row's requests came in the time before it, so they are spread over that."""
    level, times = Level(period), [point.time for point in points]
    rates = [(point.observations or 0) * SECOND / row_covers for point in points]
    opened = pa.array([time - row_covers for time in times], pa.int64())
    level.add(opened, pa.array(times, pa.int64()), pa.array(rates, pa.float64()))
    return level.points()


def _latencies(buckets: Sequence[Point], period: Period) -> Points:
    grouped = collections.defaultdict[int, list[Point]](list)
    for point in buckets:
        grouped[period.bucket(min(point.time, period.end)) or 0].append(point)
    longest = max((point.le for point in buckets if point.le and math.isfinite(point.le)), default=math.inf)
    return [
        (max(point.time for point in own), min(usage.quantile(own, 0.95) or 0, longest))
        for own in grouped.values()
    ]


def _bound(buckets: Sequence[Point], share: float) -> Cell:
    bound = usage.quantile(buckets, share)
    return "longer than is measured" if bound == math.inf else Duration(bound and bound * SECOND)


def blocks(view: View, **only: str) -> list[Block]:
    """`only` holds labels that the requests must have."""
    is_old = view.period().start < view.evidence.now - _ROLLED_UP_AFTER
    row_covers = _ROLLED_UP_TO if is_old else _STORED_EVERY
    period = view.period(finest=row_covers)
    totals, buckets = (_by_who(view, name, period, only) for name in (_METRIC, f"{_METRIC}_bucket"))
    busiest = sorted(sorted(totals, key=lambda who: -_requests(totals[who]))[:_MOST_LINES])

    def lines(points_of: Callable[[Who], Points]) -> list[Series]:
        return [
            Series(wording.paragraph(f"{who[0]}/{who[1]}", who[2] and f"v{who[2]}"), points_of(who))
            for who in busiest
        ]

    def row(who: Who) -> list[Cell]:
        requests, errors = _requests(totals[who]), _requests(_failed(totals[who]))
        mean = sum(point.amount or 0 for point in totals[who]) / max(requests, 1)
        latencies = [Duration(mean * SECOND), *(_bound(buckets[who], share) for share in (0.5, 0.95, 0.99))]
        return [who[1], who[0], who[2], requests, errors, f"{errors / max(requests, 1):.2%}", *latencies]

    columns = [
        "Deployment", "Application", "Version", "Requests", "Errors", "Error rate", "Mean", "Half within",
        "95% within", "99% within",
    ]  # fmt: skip
    none = "No request has been recorded in this time."
    return [
        Chart(
            "Requests a second",
            lines(lambda who: _rate(totals[who], period, row_covers)),
            step=True,
            empty=none,
        ),
        Chart(
            "Errors a second",
            lines(lambda who: _rate(_failed(totals[who]), period, row_covers)),
            step=True,
            empty=none,
        ),
        Chart(
            "Latency of 95% of requests",
            lines(lambda who: _latencies(buckets[who], period)),
            empty=none,
            unit="seconds",
        ),
        Table(
            "Requests",
            columns,
            list(map(row, sorted(totals))),
            none,
            note="These are counted every 5 s." * bool(totals),
        ),
    ]
