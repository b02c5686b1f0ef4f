"""Code that has stopped for a debugger."""

from collections.abc import Iterable

from obsray.explain import wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Diagnosis

STATES = {"ATTACHED": "is being debugged", "ENDED": "has ended"}


def diagnosis(record: Record, title: str, evidence: Evidence) -> Diagnosis:
    error, waited = record.attributes.get("error"), wording.duration(evidence.lasted(record))
    attached = record.state == "ATTACHED"
    summary = wording.paragraph(
        f"{title} has waited {waited} at a breakpoint, at {record.attributes['place']}.",
        wording.sentence(f"This is a post-mortem: it raised {error}") if error else "",
        "A debugger is attached." if attached else "No debugger is attached.",
    )
    if not evidence.live:
        advice = "Unset OBSRAY_POST_MORTEM" if error else "Remove the call of breakpoint()"
        advice += ", or attach with `obsray debug` while the program runs."
    elif attached:
        advice = "Type `continue` in that debugger to let it go on."
    else:
        advice = (
            f"Run `obsray debug {wording.short(record.entity_id)}` to attach, and `continue` to let it go on."
        )
    return Diagnosis(summary, "BREAKPOINT", advice)


def breakpoint_(record: Record, evidence: Evidence) -> Diagnosis:
    if any(each.entity_id == record.entity_id for each in evidence.breakpoints()):
        return diagnosis(record, wording.named(record), evidence)
    summary = f"{wording.named(record)} no longer waits at {record.attributes.get('place')}."
    return Diagnosis(summary, "", cause=record.attributes.get("task"), trouble=False)


def attention(evidence: Evidence) -> Iterable[Record]:
    for record in evidence.breakpoints():
        task = evidence.record(record.attributes.get("task") or "")
        yield task if task and task.state == "RUNNING" else record


EXPLAINERS = {"breakpoint": breakpoint_}
