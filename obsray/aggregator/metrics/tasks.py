"""Task metrics, computed from a batch of final events at a time."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import pyarrow as pa

from obsray.aggregator.metrics.family import Exemplar
from obsray.aggregator.metrics.registry import Registry
from obsray.history.model import AttemptTimes
from obsray.telemetry.metrics import MAX_LABEL_LENGTH, Labels

FINAL_STATES = ("FINISHED", "FAILED", "CANCELLED")


class _Attempt(AttemptTimes):
    sampled: bool = True
    will_retry: bool = False


_decode_all = msgspec.json.Decoder(list[_Attempt]).decode
_decode_one = msgspec.json.Decoder(_Attempt).decode


def count_attempts(registry: Registry, ended: pa.Table, now: int) -> Counter[str]:
    """`ended` holds the final events of tasks. Returns how many there were in each state."""
    attempts = _attempts(ended["attributes"].to_pylist())
    rows: defaultdict[tuple[str | None, str], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(ended["label"].to_pylist(), ended["state"].to_pylist(), strict=True)):
        rows[key].append(row)
    totals: Counter[str] = Counter()
    for (label, state), group in rows.items():
        totals[state] += len(group)
        labels = (("label", (label or "unknown")[:MAX_LABEL_LENGTH]),)
        # All three exist from the start, or `rate()` would miss a label's first failures.
        for each in FINAL_STATES:
            amount = len(group) if each == state else 0
            registry.count("obsray_task_attempts_total", (*labels, ("state", each)), amount, now)
        if state == "FAILED":
            _count_failures(registry, ended, group, attempts, now)
        ran = [(row, attempt) for row in group if (attempt := attempts[row]).started]
        waits = [(it.started - it.submitted, row) for row, it in ran if it.started and it.submitted]
        runs = [(it.ended - it.started, row) for row, it in ran if it.started and it.ended]
        _observe(registry, "obsray_task_wait_seconds", labels, waits, ended, attempts, now)
        _observe(registry, "obsray_task_duration_seconds", labels, runs, ended, attempts, now)
    return totals


def _attempts(texts: list[str | None]) -> list[_Attempt]:
    try:
        return _decode_all(f"[{','.join([text or '{}' for text in texts])}]")
    except msgspec.DecodeError:
        return [_attempt(text) for text in texts]


def _attempt(text: str | None) -> _Attempt:
    try:
        return _decode_one(text or "{}")
    except msgspec.DecodeError:
        return _Attempt()


def _count_failures(
    registry: Registry, ended: pa.Table, rows: list[int], attempts: Sequence[_Attempt], now: int
) -> None:
    reasons = ended["reason"]
    causes = Counter((reasons[row].as_py() or "UNKNOWN", attempts[row].will_retry) for row in rows)
    for (reason, will_retry), count in causes.items():
        labels = (("reason", reason), ("will_retry", "true" if will_retry else "false"))
        registry.count("obsray_task_failures_total", labels, count, now)


def _observe(
    registry: Registry,
    name: str,
    labels: Labels,
    times: list[tuple[int, int]],
    ended: pa.Table,
    attempts: Sequence[_Attempt],
    now: int,
) -> None:
    """`times` are nanoseconds, each with its row. Two machines' clocks can make one negative."""
    if not times:
        return
    family, series = registry.series(name, labels, now)
    ordered = sorted([nanoseconds for nanoseconds, _ in times])
    below = 0
    for bucket, bound in enumerate(family.definition.buckets):
        through = bisect_right(ordered, round(bound * 1e9), below)
        series.counts[bucket] += through - below
        below = through
    series.counts[-1] += len(ordered) - below
    series.value += sum(ordered[bisect_right(ordered, 0) :]) / 1e9

    longest, row = max(times)
    if not attempts[row].sampled:
        longest, row = max((time for time in times if attempts[time[1]].sampled), default=(0, -1))
    if (
        row >= 0
        and (trace_id := ended["trace_id"][row].as_py())
        and (span_id := ended["span_id"][row].as_py())
    ):
        family.add_exemplar(series, Exemplar(trace_id, span_id, max(longest, 0) / 1e9, now))
