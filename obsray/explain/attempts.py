"""Task attempts that ran, as intervals on workers."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from obsray.explain.evidence import Evidence
from obsray.history.model import HistoryError

FINAL = ["task.finished", "task.failed", "task.cancelled"]
COLUMNS = (
    "entity_id", "attempt", "label", "state", "reason", "job_id", "node_id", "worker_id", "submitted", "started",
    "ended", "parent", "actor", "arguments",
)  # fmt: skip
"""Of `obsray.history.readers.attempt_table`, in the order of an `Attempt`'s fields."""


class Attempt(NamedTuple):
    """One run of a task on a worker. Times are nanoseconds since the epoch."""

    task_id: str
    attempt: int
    label: str
    state: str
    reason: str | None
    job_id: str | None
    node_id: str
    worker_id: str
    submitted: int
    started: int
    ended: int
    parent: str | None = None
    actor: str | None = None
    arguments: tuple[str, ...] = ()


def from_row(row: Sequence[Any], now: int) -> Attempt:
    """From the `COLUMNS` of an attempt that has begun. One that still runs lasts until `now`."""
    task_id, attempt, label, state, reason, job_id, node_id, worker_id, submitted, started, ended, *more = row
    return Attempt(
        task_id, attempt, sys.intern(label or "task"), sys.intern(state), reason, job_id and sys.intern(job_id),
        sys.intern(node_id or ""), sys.intern(worker_id or ""), submitted, started, ended or max(now, started),
        more[0], more[1], tuple(more[2] or ()),
    )  # fmt: skip


def job_named(name: str, evidence: Evidence) -> str:
    """The id of the latest job with this label, or whose id begins so."""
    jobs = evidence.records("job", limit=None)
    named = [job for job in jobs if job.label == name][-1:] or [
        j for j in jobs if j.entity_id.startswith(name.lower())
    ]
    if len(named) != 1:
        raise HistoryError(f"{name!r} names {len(named) or 'no'} jobs. `obsray list jobs` shows all jobs.")
    return named[0].entity_id


def ended(evidence: Evidence, job: str | None = None) -> Iterator[Attempt]:
    """All that began, also those whose worker died. They are read a segment at a time, the newest first."""
    import pyarrow.compute as pc

    from obsray.history.readers.attempt_table import AttemptTable, equal, plain

    for rows in AttemptTable(evidence.history, evidence.now).ended():
        rows = rows.filter(pc.is_valid(rows["started"]))
        rows = rows if job is None else rows.filter(equal(rows["job_id"], job))
        columns = (plain(rows[name]).to_pylist() for name in COLUMNS)
        yield from (from_row(row, evidence.now) for row in zip(*columns, strict=True))


def latest(evidence: Evidence, most: int, jobs: Sequence[str] | None) -> tuple[list[Attempt], bool]:
    """The last that began and have ended, of these jobs or of all; and whether there are more."""
    from obsray.history.readers.attempt_table import AttemptTable

    statement = (
        f"select {', '.join(COLUMNS)} from attempts where started is not null and ended is not null "
        f"and ($jobs::varchar[] is null or list_contains($jobs, job_id)) order by ended desc limit {most + 1}"
    )
    rows = AttemptTable(evidence.history, evidence.now).query(statement, {"jobs": jobs})
    return [from_row(list(row.values()), evidence.now) for row in rows[:most]], len(rows) > most


def running(evidence: Evidence, job: str | None = None) -> Iterator[Attempt]:
    for task in evidence.running():
        started = next(step.time for step in task.transitions if step.state == "RUNNING")
        if job is None or task.job_id == job:
            yield Attempt(
                task.entity_id, task.attempt or 0, task.label or "task", "RUNNING", None, task.job_id,
                task.node_id or "", task.worker_id or "", task.started or started, started,
                max(evidence.now, started), task.attributes.get("parent"), task.attributes.get("actor"),
                tuple(task.attributes.get("arguments") or ()),
            )  # fmt: skip
