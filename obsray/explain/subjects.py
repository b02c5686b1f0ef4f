"""From what a user names (an id, its start, a label, a reference, a handle) to the record that is meant."""

import re
from typing import Any

from obsray.base import ids
from obsray.events import HistoryError
from obsray.explain import chain, wording
from obsray.explain.answers import Explanation
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Section

_MOST_ALIKE = 10
PRINTED_ID = 8
_URGENCY = ("FAILED", "RESTARTING", "PENDING", "DEAD", "RUNNING")
"""Of all that share a label, the one that its user most likely asks about."""


def name_of(subject: Any) -> str:
    if isinstance(subject, str):
        return subject.strip() if _is_hex(subject.strip()) else subject
    for holder in ("_actor_id", "id"):
        if hasattr(identifier := getattr(subject, holder, None), "hex"):
            subject = identifier
    if hasattr(subject, "task_id") and not hasattr(subject, "hex"):
        subject = subject.task_id()
    if isinstance(subject, bytes | float) or not hasattr(subject, "hex"):
        raise TypeError(
            f"expected an ObjectRef, an actor handle, a placement group, an id or a label, "
            f"not {type(subject).__name__}"
        )
    return str(subject.hex())


def _is_hex(name: str) -> bool:
    return re.fullmatch("[0-9a-fA-F]+", name) is not None


def explain(name: str, evidence: Evidence) -> Explanation:
    record, alike = resolve(name, evidence)
    answer = chain.explain(record, evidence)
    if evidence.history.snapshot.last("samples"):
        from obsray.explain.profiles import time_spent

        time_spent.add_to(answer, record, evidence)
    from obsray.explain.findings import review

    review.add_to(answer, record, evidence)
    if len(alike) > 1:
        rows = [[other.entity_id, other.entity, _job_of(other), other.state, other.reason] for other in alike]
        title = f"{'Everything' if len(alike) < _MOST_ALIKE else 'The latest'} with this label"
        answer.sections.append(Section(title, ["id", "entity", "job", "state", "reason"], rows))
    return answer


def resolve(name: str, evidence: Evidence) -> tuple[Record, list[Record]]:
    """The record, and for a label the latest of those that share it."""
    if not name.strip():
        raise HistoryError("an id or a label is needed. With no argument, `why` looks at the whole cluster.")
    if _is_hex(name) and (record := _with_whole_id(name.lower(), evidence)):
        return record, []
    # `add` is a label before it is the start of an id, but an id as commands print it is not.
    printed_id = _is_hex(name) and len(name) >= PRINTED_ID
    found = evidence.history.find(name, _MOST_ALIKE) if printed_id else []
    if not any(each.entity_id.startswith(name.lower()) for each in found) and (
        alike := _labelled(name, evidence) or _actors_of_class(name, evidence)
    ):
        return _most_urgent(name, _current(alike, evidence), evidence), alike
    distinct = {record.entity_id: record for record in found or evidence.history.find(name, _MOST_ALIKE)}
    if len(distinct) > 1:
        candidates = wording.listing((f"{each.entity} {each.entity_id}" for each in distinct.values()), 4)
        raise HistoryError(f"{name!r} begins several ids: {candidates}. Give more of the id.")
    if record := evidence.record(next(iter(distinct), "")):
        return record, []
    if name == "head" and (heads := evidence.records("head") or _head_nodes(evidence)):
        return heads[-1], []
    raise HistoryError(
        f"nothing in cluster {evidence.history.cluster_id} has the id or label {name!r}. `obsray list tasks` "
        "shows what there is. A small `put` value and a call with enable_task_events=False leave no record."
    )


def _head_nodes(evidence: Evidence) -> list[Record]:
    """A head that has never changed has no record but its node's."""
    nodes = evidence.records("node", limit=None)
    return sorted((node for node in nodes if node.attributes.get("head")), key=lambda node: node.started or 0)


def _labelled(label: str, evidence: Evidence) -> list[Record]:
    """The latest, newest first. Queues, workers and findings only borrow their labels."""
    names = [
        name
        for name in evidence.history.name_counts()
        if not name.startswith(("queue.", "worker.", "user.", "finding."))
    ]
    mentions = evidence.history.event_table(["entity_id"], name=names, label=label, limit=20 * _MOST_ALIKE)
    latest = list(dict.fromkeys(filter(None, mentions["entity_id"].to_pylist()[::-1])))
    return list(evidence.several(latest[:_MOST_ALIKE]).values())


def _actors_of_class(name: str, evidence: Evidence) -> list[Record]:
    """An actor that has a name has that as its label."""
    return evidence.records("actor", attributes={"class": name}, limit=_MOST_ALIKE)[::-1]


def _current(alike: list[Record], evidence: Evidence) -> list[Record]:
    """Those of the latest run, and of runs that go on. An earlier run's failure says nothing about them."""
    latest = max(alike, key=lambda record: record.started)
    jobs = {_job_of(latest), *(job.entity_id for job in evidence.records("job", states=["RUNNING"]))}

    def superseded(record: Record) -> bool:
        """A job may hold several runs too, as when an experiment is restored."""
        later = (other.started for other in alike if other.entity == record.entity)
        return record.entity not in ("task", "actor") and max(later) > (record.ended or evidence.now)

    return [
        each
        for each in alike
        if each is latest or each.open or (_job_of(each) in jobs and not superseded(each))
    ]


def _job_of(record: Record) -> str | None:
    return record.entity_id if record.entity == "job" else record.job_id


def _with_whole_id(entity_id: str, evidence: Evidence) -> Record | None:
    """A result is explained by its task, unless the task did its part and the value is lost or held."""
    if len(entity_id) < ids.TASK_ID_LENGTH:
        return None
    stored = evidence.record(entity_id)
    if stored is not None and any(step.state == "LOST" for step in stored.transitions):
        return stored
    if stored is not None and stored.state == "CREATED" and stored.attributes.get("transport"):
        return stored
    return evidence.record(ids.maker_of(entity_id)) or stored


def _most_urgent(label: str, latest: list[Record], evidence: Evidence) -> Record:
    """One failure among thousands of successes is not among the latest, so it is asked for."""
    candidates = list(latest)
    for job_id in dict.fromkeys(record.job_id for record in latest if record.entity == "task"):
        for states in (["FAILED"], ["PENDING"]):
            found = evidence.records(
                "task", label=label, job_id=job_id, states=states, limit=5, oldest=states == ["PENDING"]
            )
            candidates = [*evidence.several([task.entity_id for task in found]).values(), *candidates]

    def urgency(record: Record) -> int:
        if record.state == "DEAD" and record.severity != "error":
            return len(_URGENCY)
        if record.state == "CANCELLED":
            return len(_URGENCY) - 1
        return _URGENCY.index(record.state) if record.state in _URGENCY else len(_URGENCY)

    return min(candidates, key=urgency)
