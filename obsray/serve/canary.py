"""Comparing a new version's requests with the old one's. No I/O and no clock.

Callers count, not replicas, since only a caller sees a replica that dies or never answers.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from obsray.base import formatting
from obsray.serve.config import Canary

LATENCY_SLACK_S = 0.005
"""A difference below this says more about the machine than about the version."""
FEW = 5
"""Fewer slow requests than this never decide, and fewer errors never end a trial early."""

_BUCKETS_PER_DOUBLING = 16


def bucket(seconds: float) -> int:
    return math.floor(math.log2(max(seconds, 1e-6)) * _BUCKETS_PER_DOUBLING)


def _seconds(index: int) -> float:
    return math.pow(2, index / _BUCKETS_PER_DOUBLING)


class Tally(Struct):
    """The requests of one version. The dictionaries count them by `bucket`."""

    errors: int = 0
    example: str = ""
    """What the first error was."""
    answered: dict[int, int] = {}
    unanswered: dict[int, int] = {}
    """Those that were cancelled or still run, by how long they have waited."""

    @property
    def requests(self) -> int:
        return self.errors + sum(self.answered.values())

    @property
    def error_rate(self) -> float:
        return self.errors / max(1, self.requests)

    def quantile(self, share: float) -> float:
        left = share * sum(self.answered.values())
        for index in sorted(self.answered):
            if (left := left - self.answered[index]) <= 0:
                return _seconds(index + 1)
        return 0.0


def total(tallies: Iterable[Tally]) -> Tally:
    whole = Tally()
    for tally in tallies:
        whole.errors += tally.errors
        whole.example = whole.example or tally.example
        for counts, more in ((whole.answered, tally.answered), (whole.unanswered, tally.unanswered)):
            for index, count in more.items():
                counts[index] = counts.get(index, 0) + count
    return whole


class Verdict(NamedTuple):
    """`reason` is `None` for a version that has passed."""

    reason: str | None
    message: str
    figures: dict[str, Any]


def _noise(rate: float, count: int) -> float:
    """The standard deviation of a rate that is measured on `count` requests."""
    return math.sqrt(max(0.0, rate * (1 - rate)) / max(1, count))


def _slower(limits: Canary, new: Tally, old: Tally, deviations: float) -> str:
    for share in (0.5, 0.95):
        limit = limits.max_latency_ratio * old.quantile(share) + LATENCY_SLACK_S
        late, waiting = (
            sum(count for index, count in counts.items() if _seconds(index) > limit)
            for counts in (new.answered, new.unanswered)
        )
        slow, count = late + waiting, sum(new.answered.values()) + waiting
        if slow >= FEW and slow / count > 1 - share + deviations * _noise(share, count):
            return (
                f"{slow} of its {count} requests took over {formatting.seconds(limit)}, which "
                f"max_latency_ratio={limits.max_latency_ratio:g} allows to {1 - share:.0%} of them."
            )
    return ""


def judge(limits: Canary, new: Tally, old: Tally, elapsed: float) -> Verdict | None:
    """`None` while the trial must go on. It ends early only for a version that is bad beyond doubt."""
    over = elapsed >= limits.seconds
    figures = {"seconds": round(elapsed, 3), "share": limits.share}
    for prefix, tally in (("", new), ("old_", old)):
        figures |= {
            f"{prefix}requests": tally.requests, f"{prefix}errors": tally.errors,
            f"{prefix}error_rate": round(tally.error_rate, 6),
            f"{prefix}p50_s": round(tally.quantile(0.5), 6), f"{prefix}p95_s": round(tally.quantile(0.95), 6),
        }  # fmt: skip
    errors = (
        f"{new.errors} of its {new.requests} requests failed ({new.error_rate:.1%}), against "
        f"{old.errors} of {old.requests} ({old.error_rate:.1%}) for the old version."
    )
    comparable, allowed = old.requests >= limits.min_requests, old.error_rate + limits.max_error_rate
    if over:
        failing = new.error_rate > allowed + 2 * _noise(old.error_rate, min(new.requests, old.requests))
        failing = failing and new.requests >= limits.min_requests
    else:
        margin = 4 * _noise(allowed, min(new.requests, old.requests))
        failing = new.errors >= FEW and new.error_rate > allowed + margin
    if comparable and failing:
        message = f"{errors} max_error_rate is {limits.max_error_rate:g}. The first error: {new.example}"
        return Verdict("CANARY_ERRORS", message, figures)
    # A new replica's first requests are often slow, so they alone must not decide.
    timed = sum(old.answered.values()) >= limits.min_requests and elapsed >= limits.seconds / 4
    if timed and (slower := _slower(limits, new, old, 3 if over else 6)):
        return Verdict("CANARY_LATENCY", slower, figures)
    if not over:
        return None
    if not comparable or new.requests < limits.min_requests:
        message = (
            f"There were too few requests to judge it: {new.requests} for it and {old.requests} for the old "
            f"version in {limits.seconds:g} s, and each needs {limits.min_requests}. Give the canary more "
            "seconds or a larger share, or deploy without one."
        )
        return Verdict("TOO_FEW_REQUESTS", message, figures)
    medians = (formatting.seconds(tally.quantile(0.5)) for tally in (new, old))
    return Verdict(None, "{} Its median latency was {}, against {}.".format(errors, *medians), figures)
