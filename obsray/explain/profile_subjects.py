"""From what a user names to the samples that are meant."""

import re

from obsray.base import ids
from obsray.explain import attempts, subjects
from obsray.explain.evidence import Evidence
from obsray.explain.profiles import scope
from obsray.explain.profiles.scope import Part, Scope
from obsray.history.model import HistoryError
from obsray.history.store.selection import Selection, one_of


def scope_of(name: str | None, evidence: Evidence, job: str | None = None) -> Scope:
    """An id is one thing. A label is all that has it in one job, the latest by default: all tasks of a function."""
    job_id = None if job is None else attempts.job_named(job, evidence)
    if name is None:
        whole = f"job {job_id}" if job_id else f"cluster {ids.short(evidence.history.cluster_id)}"
        return Scope(whole, job_id=job_id)
    actors = [
        actor
        for actor in evidence.records("actor", job_id=job_id, limit=None)
        if name in (actor.label, actor.attributes.get("class"))
    ]
    if actors:
        job_id = actors[-1].job_id
        chosen = [actor.entity_id for actor in actors if actor.job_id == job_id]
        return Scope(name, [Part("actor_id", chosen), Part("label", [name])], job_id)
    last = evidence.history.events(name="task.running", label=name, limit=1) if job_id is None else ()
    label_job = next((event.job_id for event in last), job_id)
    labelled = Selection(tests=[one_of("label", [name])])
    looks_like_id = re.fullmatch("[0-9a-fA-F]{8,}", name) is not None
    if not looks_like_id and any(
        map(len, evidence.history.snapshot.scan("samples", labelled, ["cursor"], reverse=True))
    ):
        return Scope(name, [Part("label", [name])], label_job)
    try:
        record, alike = subjects.resolve(name, evidence)
    except HistoryError:
        if (whole_label := _label_with_step(name, evidence)) is None:
            raise
        return scope_of(whole_label, evidence, job)
    if alike and record.entity == "task":
        return Scope(name, [Part("label", [name])], label_job)
    latest = next((each for each in alike if job_id in (None, each.job_id, each.entity_id)), record)
    return scope.of(latest, evidence)._replace(job_id=job_id)


def _label_with_step(name: str, evidence: Evidence) -> str | None:
    """Steps that run as one have a label such as `first->second`. This is the latest that has this step."""
    for rows in evidence.history.snapshot.scan("samples", Selection(), ["label"], reverse=True):
        for label in reversed(rows["label"].unique().to_pylist()):
            if label and label != name and name in label.split("->"):
                return str(label)
    return None
