"""The head: which one is active, how it came to be, and whether it reaches its database."""

from collections.abc import Iterable

from obsray.explain import waits, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Diagnosis, Section

_CHANGES = ("head.took_over", "head.resumed")
_ADVICE = {
    "LEASE_EXPIRED": "The history does not say whether that head died, was paused or lost its way to PostgreSQL. "
    "Look at its machine, and start a head there again so that one stands by.",
    "HANDED_OVER": "Somebody stopped that head, or its machine was shut down.",
    "REBOOTED": "Work that ran on the head's machine was lost. The other nodes kept theirs.",
    "HEAD_DIED": "Work that ran on the head's machine was lost. Run `dmesg` there to see if memory ran out.",
}


def head(record: Record, evidence: Evidence) -> Diagnosis:
    details, events = record.attributes, evidence.events(record.entity_id)
    changes = [event for event in events if event.name in _CHANGES]
    rows = [
        [wording.clock(event.time), *map(event.attributes.get, ("epoch", "address", "cause", "seconds"))]
        for event in changes
    ]
    sections = [Section("Changes of head", ["time", "epoch", "address", "cause", "seconds"], rows[-20:])]
    title = f"The head at {details.get('address')}"
    if record.state == "WAITING":
        outage = [event for event in events if event.name == "head.waiting"][-1]
        summary = wording.paragraph(
            f"{title} has waited {wording.duration(evidence.now - outage.time)} for PostgreSQL, "
            "which has the cluster's state.",
            wording.sentence(f"It {outage.message}"),
            "Running work goes on. New actors, placement groups, jobs and nodes wait, and no node is declared dead.",
        )
        advice = "Bring PostgreSQL back, or the network to it. The cluster then carries on by itself."
        return Diagnosis(summary, "STATE_UNREACHABLE", advice, sections=sections)
    summary = f"{title} {'is' if evidence.live else 'was'} active, in epoch {details.get('epoch')}."
    if not changes:
        return Diagnosis(summary, "", trouble=False)
    last = changes[-1]
    advice = _ADVICE.get(last.attributes.get("cause") or "", "")
    return Diagnosis(
        wording.paragraph(summary, wording.sentence(last.message)), "", advice, None, sections, False
    )


def attention(evidence: Evidence) -> Iterable[Record]:
    return filter(None, [waits.waiting_head(evidence)])


EXPLAINERS = {"head": head}
