"""Task attempts that ran, as intervals on workers."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from obsray.explain.evidence import Evidence
from obsray.history.model import HistoryError

if TYPE_CHECKING:
    import pyarrow as pa

FINAL = ["task.finished", "task.failed", "task.cancelled"]
_COLUMNS = [
    "entity_id", "attempt", "label", "state", "reason", "job_id", "node_id", "worker_id", "time", "attributes",
    "corrects",
]  # fmt: skip
_CURSORS_AT_ONCE = 200_000


class _Times(msgspec.Struct, gc=False):
    """The attributes of a final event that a timeline needs."""

    submitted: int | None = None
    started: int | None = None
    ended: int | None = None
    parent: str | None = None
    actor: str | None = None
    arguments: tuple[str, ...] | None = None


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


_decode = msgspec.json.Decoder(_Times).decode


def _attempts_in(table: "pa.Table") -> Iterator[Attempt]:
    for row in zip(*(table[name].to_pylist() for name in _COLUMNS), strict=True):
        task_id, attempt, label, state, reason, job_id, node_id, worker_id, time, attributes, corrects = row
        times = _decode(attributes or "{}")
        if times.started is not None and not corrects:
            yield Attempt(
                task_id, attempt or 0, sys.intern(label or "task"), sys.intern(state), reason,
                job_id and sys.intern(job_id), sys.intern(node_id or ""), sys.intern(worker_id or ""),
                times.submitted or times.started, times.started, max(times.ended or time, times.started),
                times.parent, times.actor, times.arguments or (),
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
    """All of them, read a stretch of the history at a time."""
    for start in range(0, evidence.history.cursor, _CURSORS_AT_ONCE):
        before = start + _CURSORS_AT_ONCE + 1
        after = max(start, evidence.history.snapshot.expired("events"))
        yield from _attempts_in(
            evidence.history.event_table(_COLUMNS, name=FINAL, job=job, after=after, before=before)
        )


def latest(
    evidence: Evidence, most: int, *, before: int | None, job: str | None
) -> tuple[list[Attempt], int | None]:
    """The last that ended before a cursor, and the cursor to go on from if there may be more."""
    table = evidence.history.event_table(
        [*_COLUMNS, "cursor"], name=FINAL, job=job, before=before, limit=most
    )
    return list(_attempts_in(table)), table["cursor"][0].as_py() if table.num_rows == most else None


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
