"""Words for what other users, and a job's own limit, have to do with a wait."""

from collections.abc import Mapping, Sequence
from typing import Any

from obsray.explain import wording
from obsray.explain.evidence import Evidence, Record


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
