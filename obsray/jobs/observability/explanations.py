"""Why a submitted job waits, or how it ended."""

import shlex

from obsray.explain import endings, sharing, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Diagnosis, Section


def submission(record: Record, evidence: Evidence) -> Diagnosis | None:
    """A `job` that was submitted: its cause is its build, the actor that holds its resources, or its driver."""
    if record.attributes.get("type") != "submission":
        return None
    first, _, rest = (record.message or "").partition("\n")
    title, latest = wording.titled(record), evidence.events(record.entity_id)[-1]
    said = wording.sentence(first.removesuffix(" Its last lines:"))
    if record.state == "PENDING":
        waited = wording.duration(evidence.now - record.started)
        holder = evidence.record(record.attributes["actor"]) if "actor" in record.attributes else None
        cause = holder or endings.build_of(latest, "RUNNING", evidence)
        return Diagnosis(
            f"{title} has waited {waited} to start. {said}", cause.reason if cause else None, cause=cause
        )
    named = {"submission_id": record.attributes["submission_id"]}
    drivers = [
        job
        for job in evidence.records("job", attributes=named)
        if job.attributes.get("type") != "submission" and job.started >= record.started
    ]
    rows = [[job.entity_id, job.label, job.state] for job in drivers]
    sections = [Section("Drivers that it started", ["job", "script", "state"], rows)]
    if record.state != "FAILED":
        how = wording.state(record.state)
        detail = said if record.reason in ("SHUTDOWN", "CANCELLED") else ""
        summary = wording.paragraph(f"{title} {how}.", detail)
        running = [job.entity_id for job in drivers if job.open]
        diagnosis = sharing.held_up(summary, running, evidence) or Diagnosis(summary, trouble=False)
        diagnosis.sections = sections
        return diagnosis
    failed = [job for job in drivers if job.state == "FAILED"]
    cause = endings.cause_of(latest, evidence) or (failed[-1] if failed else None)
    if record.reason == "RUNTIME_ENV" and cause:
        return Diagnosis(f"{title} could not start.", cause=cause)
    return Diagnosis(
        wording.paragraph(f"{title} failed.", said, endings.inferred(record)),
        advice="" if cause else f"`obsray job logs {shlex.quote(record.label or '')}` shows its output.",
        cause=cause,
        sections=[*sections, *endings.text_section("Last output", rest)],
    )


EXPLAINERS = {"job": submission}
