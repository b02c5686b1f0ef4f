"""Task metrics. A batch of events is first summed up, which a relay can do, and the sums are then counted."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.aggregator.metrics.family import Exemplar
from obsray.aggregator.metrics.registry import Registry
from obsray.history import merge
from obsray.history.model import AttemptTimes
from obsray.telemetry import catalogue
from obsray.telemetry.metrics import MAX_LABEL_LENGTH

FINAL_STATES = ("FINISHED", "FAILED", "CANCELLED")
_ENDINGS = pa.array(merge.TASK_ENDINGS)


class _Attempt(AttemptTimes):
    sampled: bool = True
    will_retry: bool = False


class Times(msgspec.Struct, array_like=True):
    """What some attempts add to a histogram."""

    metric: str
    counts: list[int]
    seconds: float
    longest: tuple[str, str, float] | None
    """The trace, the span and the seconds of the longest one that has a span."""


class Attempts(msgspec.Struct, array_like=True):
    """Attempts that have one label, and ended in one state."""

    label: str
    state: str
    count: int
    failures: list[tuple[str, bool, int]]
    """A reason, whether a retry follows, and how many."""
    times: list[Times]


_decode_all = msgspec.json.Decoder(list[_Attempt]).decode
_decode_one = msgspec.json.Decoder(_Attempt).decode
decode_sums = msgspec.msgpack.Decoder(list[Attempts]).decode


def sum_up(events: pa.Table) -> list[Attempts]:
    fresh = pc.and_not(pc.is_in(events["name"], _ENDINGS), events["corrects"])
    ended = events.select(["label", "state", "reason", "attributes", "trace_id", "span_id"]).filter(fresh)
    attempts = _attempts(ended["attributes"].to_pylist())
    rows: defaultdict[tuple[str | None, str], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(ended["label"].to_pylist(), ended["state"].to_pylist(), strict=True)):
        rows[key].append(row)
    sums = []
    for (label, state), group in rows.items():
        ran = [(row, attempt) for row in group if (attempt := attempts[row]).started]
        waits = [(it.started - it.submitted, row) for row, it in ran if it.started and it.submitted]
        runs = [(it.ended - it.started, row) for row, it in ran if it.started and it.ended]
        measured = {"obsray_task_wait_seconds": waits, "obsray_task_duration_seconds": runs}
        times = [_times(metric, found, ended, attempts) for metric, found in measured.items() if found]
        failures = _failures(ended, group, attempts) if state == "FAILED" else []
        sums.append(Attempts((label or "unknown")[:MAX_LABEL_LENGTH], state, len(group), failures, times))
    return sums


def count(registry: Registry, sums: Iterable[Attempts], now: int) -> Counter[str]:
    """Returns how many attempts there were in each state."""
    totals: Counter[str] = Counter()
    for attempts in sums:
        totals[attempts.state] += attempts.count
        labels = (("label", attempts.label),)
        # All three exist from the start, or `rate()` would miss a label's first failures.
        for each in FINAL_STATES:
            amount = attempts.count if each == attempts.state else 0
            registry.count("obsray_task_attempts_total", (*labels, ("state", each)), amount, now)
        for reason, will_retry, amount in attempts.failures:
            cause = (("reason", reason), ("will_retry", "true" if will_retry else "false"))
            registry.count("obsray_task_failures_total", cause, amount, now)
        for times in attempts.times:
            family, series = registry.series(times.metric, labels, now)
            series.counts[:] = map(int.__add__, series.counts, times.counts)
            series.value += times.seconds
            if times.longest:
                family.add_exemplar(series, Exemplar(*times.longest, now))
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


def _failures(ended: pa.Table, rows: list[int], attempts: Sequence[_Attempt]) -> list[tuple[str, bool, int]]:
    reasons = ended["reason"]
    causes = Counter((reasons[row].as_py() or "UNKNOWN", attempts[row].will_retry) for row in rows)
    return [(*cause, count) for cause, count in causes.items()]


def _times(metric: str, times: list[tuple[int, int]], ended: pa.Table, attempts: Sequence[_Attempt]) -> Times:
    """`times` are nanoseconds, each with its row. Two machines' clocks can make one negative."""
    ordered = sorted([nanoseconds for nanoseconds, _ in times])
    through = [bisect_right(ordered, round(bound * 1e9)) for bound in catalogue.metrics()[metric].buckets]
    counts = list(map(int.__sub__, [*through, len(ordered)], [0, *through]))
    found = Times(metric, counts, sum(ordered[bisect_right(ordered, 0) :]) / 1e9, None)

    longest, row = max(times)
    if not attempts[row].sampled:
        longest, row = max((time for time in times if attempts[time[1]].sampled), default=(0, -1))
    if (
        row >= 0
        and (trace_id := ended["trace_id"][row].as_py())
        and (span_id := ended["span_id"][row].as_py())
    ):
        found.longest = (trace_id, span_id, max(longest, 0) / 1e9)
    return found
