"""LATENCY: a deployment whose requests take much longer than they did, or wait long for a replica.

A deployment is judged by its own time, without its waits for others. So the one downstream is named, and not each
of its callers.
"""

from collections.abc import Iterator

from obsray.base import formatting
from obsray.explain import wording
from obsray.explain.evidence import Record
from obsray.explain.findings.window import Window, where
from obsray.explain.model import Finding, Remark
from obsray.explain.profiles import stacks
from obsray.serve.observability import traffic
from obsray.serve.observability.traffic import Name, Traffic

RATIO, LEAST_RISE, LEAST_QUEUEING = 3, 0.15, 1.0
LEAST_REQUESTS = 3
SPAN, _BASELINE_SPAN = 15, 3600
_OWN, _QUEUED = "obsray_serve_own_duration_seconds", "obsray_serve_queued_requests"


def _usual(earlier: Traffic) -> float | None:
    """The mean time in the quicker rows: those that hold the quickest quarter of the requests."""
    left = earlier.requests / 4
    for point in sorted(earlier.points, key=lambda point: Traffic([point]).mean):
        if (left := left - (point.observations or 0)) <= 0 and earlier.requests >= LEAST_REQUESTS:
            return Traffic([point]).mean
    return None


def _lasts(recent: Traffic, limit: float) -> bool:
    """One slow row may be a model that loads, or a pause of the machine."""
    moments = {point.time for point in recent.points}
    slow = [
        at for at in moments if Traffic([point for point in recent.points if point.time == at]).mean >= limit
    ]
    return len(slow) >= 2 and max(moments) in slow and recent.requests >= LEAST_REQUESTS


def _context(name: Name, record: Record, window: Window) -> tuple[str, list[str]]:
    """Where its replicas' time goes and who waits for them, in words; and the ids of those."""
    spent = window.spent(SPAN, "actor_id", traffic.replica_actors(record, window))
    busy = where([each for each in spent if not stacks.ends_in_obsray(each.stack)])
    own = traffic.by_deployment(window.points(_OWN, SPAN))
    whole = traffic.by_deployment(window.points(traffic.DURATION, SPAN))
    callers = [
        other for key, other in traffic.deployments(window).items()
        if key != name and key.application == name.application
        and whole[key].amount - own[key].amount > own[name].amount / 2
    ]  # fmt: skip
    waiting = (
        f"Requests to {wording.listing(str(each.label) for each in callers)} spend that time waiting for it."
    )
    words = wording.paragraph(busy and f"Its replicas' time goes {busy}.", waiting if callers else "")
    return words, [record.attributes["application"], *(each.entity_id for each in callers)]


def _queueing(name: Name, recent: Traffic, window: Window) -> tuple[float, float]:
    """The shortest that its queue has been lately, and how long a request waits in one so long."""
    labels = name._asdict()
    queued = min(window.level(_QUEUED, ago, **labels) for ago in (SPAN, SPAN / 2, 0))
    return queued, queued * SPAN / max(recent.requests, 1)


def find(window: Window) -> Iterator[Finding | Remark]:
    recent = traffic.by_deployment(window.points(_OWN, SPAN))
    slow = {name for name, requests in recent.items() if requests.mean >= LEAST_RISE}
    queues = {
        Name(p.labels["application"], p.labels["deployment"]) for p in window.levels(_QUEUED) if p.level
    }
    if not slow and not queues:
        return
    points = window.points(_OWN, _BASELINE_SPAN) if slow else []
    earlier = traffic.by_deployment(point for point in points if point.time <= window.ago(SPAN))
    records = traffic.deployments(window)
    for name in sorted((slow | queues) & records.keys(), key=lambda name: -recent[name].mean):
        record, mean, usual = records[name], recent[name].mean, _usual(earlier[name])
        queued, wait = _queueing(name, recent[name], window)
        took = f"A request spends {formatting.seconds(mean)} in its own code"
        if usual is not None and _lasts(recent[name], max(RATIO * usual, usual + LEAST_RISE)):
            summary = f"has become slow. {took}, where it used to spend {formatting.seconds(usual)}."
            advice = f"`obsray profile {wording.short(record.entity_id)} --since 1m` shows the slow lines."
        elif recent[name].requests and wait >= max(LEAST_QUEUEING, 2 * mean):
            summary = (
                f"cannot keep up. {took}, after about {formatting.seconds(wait)} in a queue of {queued:.0f}."
            )
            advice = (
                "Add replicas, raise max_ongoing_requests if they are not busy, or make each request cheaper."
            )
        else:
            if name in slow and recent[name].requests >= LEAST_REQUESTS:
                words = _context(name, record, window)[0]
                yield Remark(
                    wording.paragraph(
                        f"{traffic.titled(record)} is not known to have been much faster. {took}.", words
                    )
                )
            continue
        words, affected = _context(name, record, window)
        yield Finding(
            **traffic.culprit(record),
            since=window.ago(SPAN),
            advice=advice,
            affected=affected,
            summary=wording.paragraph(f"{traffic.titled(record)} {summary}", words),
            evidence={
                "seconds": round(mean, 4),
                "usual_seconds": usual and round(usual, 4),
                "queued": queued,
            },
        )
