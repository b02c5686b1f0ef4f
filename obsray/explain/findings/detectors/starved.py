"""STARVED: work that waits for resources, while work that came later, or another job's, keeps getting them."""

import collections
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.evidence import Event, Record
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Waiter, Window
from obsray.explain.model import Finding

LEAST_PASSERS = 3
_MOST_READ = 300


def _passes(waiter: Waiter, start: Event, record: Record) -> bool:
    """Whether this task or actor took what the waiter needs, out of turn."""
    asked, details = waiter.wait.attributes, record.attributes
    short_of = [
        name
        for name in asked.get("resources") or ()
        if any(name in why.split() for why in asked.get("ruled_out") or [name])
    ]
    return (
        any((details.get("resources") or {}).get(name) for name in short_of)
        and details.get("placement_group")
        == (None if waiter.record.entity == "placement_group" else asked.get("placement_group"))
        and (record.started > waiter.since or record.job_id != waiter.record.job_id)
        and (asked.get("nodes") or {}).get(start.node_id, "busy").endswith("busy")
    )


def find(window: Window) -> Iterator[Finding]:
    if not window.waiters:
        return
    starts = window.events(["task.running", "actor.alive"], SUSTAINED * 0.75, limit=_MOST_READ)
    records = window.evidence.several({event.entity_id or "" for event in starts})
    started = [(event, records[event.entity_id]) for event in starts if event.entity_id in records]
    for waiter in window.waiters:
        record = waiter.record
        if any(other.attributes.get("queue") == record.entity_id for _, other in started):
            continue
        passers = [other for event, other in started if _passes(waiter, event, other)]
        if len(passers) < LEAST_PASSERS:
            continue
        (label, job_id), _ = collections.Counter((each.label, each.job_id) for each in passers).most_common(
            1
        )[0]
        example = next(each for each in reversed(passers) if each.label == label)
        who = f"Task {wording.named(record)}" if record.entity == "queue" else wording.titled(record)
        whose = "" if job_id == record.job_id else f" of job {job_id}"
        least = "at least " if len(starts) == _MOST_READ else ""
        asked = wording.resources(waiter.wait.attributes.get("resources"))
        ahead, own = waiter.wait.attributes.get("ahead"), window.evidence.record(record.job_id or "", "job")
        outranked = ""
        if ahead and own and ahead["priority"] > own.attributes.get("priority", 0):
            outranked = f" Job {ahead['job']} of user {ahead['user']} has a higher priority."
        yield Finding(
            **Culprit.of(record)._replace(node_id=None)._asdict(),
            key=f"{record.entity} {record.label}",
            since=waiter.since,
            summary=f"{who} has waited {wording.duration(window.now - waiter.since)} for {asked}, and is passed over "
            f"by {example.entity}s of {label}{whose}, which take "
            f"{wording.resources(example.attributes['resources'])} each. "
            f"In the last {SUSTAINED * 0.75:g} s, {least}{len(passers)} started ahead of it.{outranked}",
            advice=f"Ask for less, submit fewer of {label} at a time, or add a node. "
            f"`obsray why {wording.short(record.entity_id)}` shows who holds the resources.",
            evidence={
                "waited_seconds": (window.now - waiter.since) // wording.SECOND,
                "passed_by": label,
                "passed": len(passers),
            },
        )


DETECTORS = [Detector("STARVED", "work that is passed over", find)]
