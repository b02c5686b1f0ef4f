"""The moments at which detectors look, for the watcher and for `why` alike."""

from collections.abc import Iterable

from msgspec.structs import replace

from obsray.explain.evidence import Evidence, Record
from obsray.explain.findings.window import Window
from obsray.explain.model import Finding


def ended_jobs(window: Window) -> list[Record]:
    """Those that had a driver, the last to end first."""
    jobs = (job for job in window.records("job") if job.ended and "pid" in job.attributes)
    return sorted(jobs, key=lambda job: -(job.ended or 0))


def end_of(job: Record, evidence: Evidence) -> Evidence:
    """The history just before the job began to be torn down."""
    return evidence.at(evidence.before_the_end(job.entity_id, job.ended or evidence.now))


def ended_with(job: Record, found: Iterable[Finding]) -> list[Finding]:
    """Of what was found at a job's end, its own."""
    return [
        replace(finding, until=job.ended, ending="JOB_ENDED") if finding.open else finding
        for finding in found
        if finding.job_id == job.entity_id
    ]


def with_their_jobs(found: Iterable[Finding], ended: Iterable[Record], evidence: Evidence) -> list[Finding]:
    """What is found now. What belongs to a job that has ended is left out, unless it is of a detached actor."""
    over, kept = {job.entity_id for job in ended}, []
    for finding in found:
        if finding.job_id in over:
            culprit = evidence.record(finding.entity_id)
            if culprit is None or not culprit.open or culprit.entity == "worker":
                continue
            finding = replace(finding, job_id=None, key=f"{finding.key} detached")
        kept.append(finding)
    return kept
