"""From what a user gives `obsray cancel` to the unfinished work that it names. A guess would end the wrong work."""

import collections
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain import subjects, wording
from obsray.explain.evidence import Evidence, Record
from obsray.history.model import HistoryError
from obsray.history.store.selection import Selection, one_of

_OPEN_STATES = {
    "task": ["PENDING", "RUNNING"],
    "actor": ["PENDING", "ALIVE", "RESTARTING"],
    "job": ["PENDING", "RUNNING"],
}


class Target(NamedTuple):
    """One task, actor or job; or, without an id, all of one job's tasks that have a label."""

    entity: str
    entity_id: str | None
    label: str | None
    job_id: str | None
    number: int = 1
    owners: tuple[str, ...] = ()
    """The processes that submitted the tasks."""
    submission_id: str | None = None

    def __str__(self) -> str:
        if self.entity_id is None:
            return f"{wording.count(self.number, 'task')} of job {self.job_id}"
        return f"{self.entity} {wording.short(self.entity_id)}"


def find(name: str, job: str | None, everything: bool, evidence: Evidence) -> list[Target]:
    """Raises `HistoryError` unless the name is of something unfinished, and of one thing or `everything` is set."""
    record, alike = subjects.resolve(name, evidence)
    if not alike and len(name) < subjects.PRINTED_ID and record.entity in _OPEN_STATES:
        # A mistyped label or a number, such as `add` or `12`, may by chance begin the id of anyone's work.
        raise HistoryError(
            f"nothing has the label {name!r}, and an id needs at least {subjects.PRINTED_ID} characters. Nothing "
            f"was cancelled. If you mean {record.entity} {record.label}, give {wording.short(record.entity_id)}."
        )
    found = _labelled(name, evidence) if alike else [_named(record, evidence)]
    if not found:
        raise HistoryError(
            f"no unfinished task, actor or job has the label {name!r}, so there is nothing to cancel. "
            f"{wording.titled(record)} {wording.state(record.state)}."
        )
    if job is not None and not (
        found := [each for each in found if (each.job_id or "").startswith(job.lower())]
    ):
        raise HistoryError(f"{name!r} names nothing unfinished in a job whose id begins {job!r}.")
    if len(found) > 1 and not everything:
        raise HistoryError(
            f"{name!r} is the label of {wording.listing(map(str, found), 6)}. Nothing was cancelled. "
            "Give an id, narrow it with --job, or cancel them all with --all."
        )
    return found


def _named(record: Record, evidence: Evidence) -> Target:
    title = wording.titled(record)
    if record.entity not in _OPEN_STATES:
        raise HistoryError(f"{title} cannot be cancelled. Name a task, an actor or a job.")
    if record.state not in _OPEN_STATES[record.entity]:
        raise HistoryError(f"{title} has ended already, as {record.state}, so there is nothing to cancel.")
    if record.entity != "task":
        return _target(record)
    if "actor" in record.attributes and "queue" not in record.attributes:
        actor = wording.short(record.attributes["actor"])
        raise HistoryError(f"{title} is a constructor. To cancel its actor, run `obsray cancel {actor}`.")
    owners = _owners(pa.array([record.entity_id]), evidence)
    return _target(record)._replace(owners=tuple(owners[record.job_id]))


def _target(record: Record) -> Target:
    job_id = record.entity_id if record.entity == "job" else record.job_id
    submission_id = record.attributes.get("submission_id") if record.entity == "job" else None
    return Target(record.entity, record.entity_id, record.label, job_id, submission_id=submission_id)


def _labelled(label: str, evidence: Evidence) -> list[Target]:
    found = []
    parts = list(
        evidence.history.attempts.scan(
            ["entity_id", "job_id"], [one_of("label", [label])], _OPEN_STATES["task"]
        )
    )
    if parts:
        tasks = pa.concat_tables(parts)
        owners = _owners(pc.unique(tasks["entity_id"]), evidence)
        for each in pc.value_counts(tasks["job_id"]).to_pylist():
            job_id = each["values"]
            found.append(Target("task", None, label, job_id, each["counts"], tuple(owners[job_id])))
    for entity in ("actor", "job"):
        for record in evidence.records(entity, states=_OPEN_STATES[entity], limit=None):
            if label in (record.label, record.attributes.get("class")):
                found.append(_target(record))
    return found


def _owners(task_ids: pa.Array, evidence: Evidence) -> dict[str | None, list[str]]:
    """By job."""
    columns = ["job_id", "writer"]
    rows = evidence.history.snapshot.collect("events", Selection(["task.submitted"], task_ids), columns)
    owners = collections.defaultdict(list)
    for row in rows.group_by(columns, use_threads=False).aggregate([]).to_pylist():
        owners[row["job_id"]].append(row["writer"])
    return owners
