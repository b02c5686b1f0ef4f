"""Words for what other users, and a job's own limit, have to do with a wait."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from obsray.explain import wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis

_MOST_EXAMINED = 50


def other_jobs(
    details: Mapping[str, Any], holders: Sequence[Mapping[str, Any]], job_id: str | None, evidence: Evidence
) -> str:
    """Which other jobs hold the resources, and whose waiting work goes first. Empty if there are none."""
    own = evidence.record(job_id or "", "job")
    priority = own.attributes.get("priority", 0) if own else 0
    jobs = details.get("jobs") or _of_holders(holders, details.get("resources") or {}, job_id, evidence)
    holdings = [f"{_whose(each)} holds {wording.resources(each['resources'])}" for each in jobs]
    sentences = [_sentence(wording.listing(holdings, 3))] if holdings else []
    if ahead := details.get("ahead"):
        because = "has had a smaller share"
        if ahead["priority"] > priority:
            because = f"has priority {ahead['priority']}, and this job {priority}"
        sentences.append(_sentence(f"{_whose(ahead)} waits too, and goes first: it {because}"))
    return wording.paragraph(*sentences)


def advice(details: Mapping[str, Any]) -> str:
    if not details.get("ahead"):
        return ""
    return "Free resources go to the higher priority, then to the user who holds least. No running work is stopped."


def limit_advice(holders: Sequence[Mapping[str, Any]]) -> str:
    kinds = {holder["entity"] for holder in holders}
    remedy = "start the job with a higher max_resources. Another node would not help."
    if kinds & {"actor", "placement_group"}:
        return f"Actors and placement groups count until they end. End one, give them less, or {remedy}"
    return f"The work starts as the job's other work ends. To run more at once, {remedy}"


def waiting_to_go_on(evidence: Evidence) -> list[Record]:
    """Tasks whose `get` or `wait` has ended, and whose job's limit keeps them from taking their CPUs back."""
    blocked = {key for key, event in evidence.blocked().items() if event.reason == "JOB_LIMIT"}
    return [task for task in evidence.running() if task.entity_id in blocked] if blocked else []


def held_up(summary: str, job_ids: Collection[str], evidence: Evidence) -> Diagnosis | None:
    """For running jobs, some work that their limit or another job keeps waiting."""
    for record, wait in _waits_of(job_ids, evidence):
        if wait.reason == "JOB_LIMIT":
            obstacle = "its max_resources"
        elif wait.attributes.get("jobs") or wait.attributes.get("ahead"):
            obstacle = "another job"
        else:
            continue
        said = f"Some of its work waits because of {obstacle}."
        return Diagnosis(wording.paragraph(summary, said), wait.reason, cause=record)
    return None


def _waits_of(job_ids: Collection[str], evidence: Evidence) -> Iterator[tuple[Record, Event]]:
    for task in waiting_to_go_on(evidence):
        if task.job_id in job_ids:
            yield task, evidence.blocked()[task.entity_id]
    states = ["WAITING", "PENDING", "RESTARTING", "RESCHEDULING"]
    for job_id in job_ids:
        for entity in ("queue", "actor", "placement_group"):
            for record in evidence.records(
                entity, states=states, job_id=job_id, limit=_MOST_EXAMINED, oldest=True
            ):
                if wait := evidence.wait_of(record.entity_id):
                    yield record, wait


def terms_of(job: Record) -> str:
    """Empty for a job with the default priority and no limit."""
    details = job.attributes
    parts = [f"priority {details['priority']}"] if details.get("priority") else []
    if limits := details.get("max_resources"):
        parts.append(f"the max_resources {as_limits(limits)}")
    return f"It belongs to user {details.get('user')}, and has {' and '.join(parts)}." if parts else ""


def as_limits(limits: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {wording.amount(name, value)}" for name, value in limits.items())


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _whose(job: Mapping[str, Any]) -> str:
    return f"job {job['job']} of user {job['user']}" if job.get("user") else "another job"


def _of_holders(
    holders: Sequence[Mapping[str, Any]], asked: Mapping[str, float], job_id: str | None, evidence: Evidence
) -> list[dict[str, Any]]:
    """Work far back in a queue is not told who holds what, so the history is asked."""
    records = evidence.several([holder["entity_id"] for holder in holders])
    jobs: dict[str, dict[str, Any]] = {}
    for holder in holders:
        record = records.get(holder["entity_id"])
        job = evidence.record(record.job_id or "", "job") if record and record.job_id != job_id else None
        if job is not None and job.attributes.get("user"):
            entry = {
                "job": job.entity_id,
                "user": job.attributes["user"],
                "resources": dict.fromkeys(asked, 0.0),
            }
            held = jobs.setdefault(job.entity_id, entry)["resources"]
            for name in asked:
                held[name] += holder["resources"].get(name, 0)
    return list(jobs.values())
