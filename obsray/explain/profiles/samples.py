"""Reading the table `samples`: as a profile, or as where each thread has been lately."""

import msgspec
import pyarrow as pa

from obsray.explain.evidence import Evidence
from obsray.explain.profiles import stacks
from obsray.explain.profiles.model import Profile, Spent, added_up
from obsray.explain.profiles.scope import Scope
from obsray.history.readers.stacks import load_stacks
from obsray.history.store import schema
from obsray.history.store.selection import Selection
from obsray.history.store.snapshot import Snapshot

_TIMES = ("seconds", "cpu_seconds", "waiting_seconds")
_WHO = ("task_id", "attempt", "label", "actor_id", "job_id", "worker_id", "node_id", "thread")


class Sighting(msgspec.Struct):
    """The time that one thread spent in one stack, for one attempt."""

    task_id: str | None
    attempt: int | None
    label: str | None
    actor_id: str | None
    job_id: str | None
    worker_id: str | None
    node_id: str
    thread: str
    first_seen: int
    last_seen: int
    spent: Spent
    in_obsray: bool
    """It was inside a call of obsray's, such as `get`."""


def read(
    scope: Scope,
    evidence: Evidence,
    *,
    since: int | None = None,
    until: int | None = None,
    all_frames: bool = False,
) -> Profile:
    """Unless `all_frames`, obsray's own are folded away, and so are waits for work that is here too."""
    snapshot, skips_waits = evidence.history.snapshot, scope.is_broad and not all_frames
    until = until or (None if evidence.as_of is None else evidence.as_of + 1)
    rows = totals(
        snapshot, scope.selection(since, until), ["stack_id", "source"] if skips_waits else ["stack_id"]
    )
    stored, spent = load_stacks(snapshot, rows["stack_id"]), []
    for row in rows.to_pylist():
        stack = stored.get(row["stack_id"], ())
        seconds, cpu, waiting = (row[name] for name in _TIMES)
        shown = stack if all_frames and stack else stacks.folded(stack)
        is_runtime = shown == (stacks.RUNTIME,) and not scope.is_of_tasks
        if is_runtime or (row.get("source") == "driver" and stacks.ends_in_obsray(stack)):
            seconds, waiting = seconds - waiting, 0.0
        if seconds > 1e-6:
            spent.append(Spent(shown, seconds, cpu, waiting))
    return Profile(scope.title, added_up(spent))


def sightings(evidence: Evidence, since: int, scope: Scope | None = None) -> list[Sighting]:
    """Where each thread has been since then, the latest last. A running task's newest is under two seconds old."""
    snapshot = evidence.history.snapshot
    selection = (scope or Scope("")).selection(since, None if evidence.as_of is None else evidence.as_of + 1)
    rows = snapshot.collect("samples", selection, [*_WHO, "stack_id", "time", *_TIMES])
    wanted = [("time", "min"), ("time", "max"), *((name, "sum") for name in _TIMES)]
    rows = rows.group_by([*_WHO, "stack_id"], use_threads=False).aggregate(wanted).sort_by("time_max")
    stored = load_stacks(snapshot, rows["stack_id"])
    read = {key: (stacks.folded(stack), stacks.ends_in_obsray(stack)) for key, stack in stored.items()}
    found = []
    for row in rows.to_pylist():
        stack, in_obsray = read.get(row["stack_id"], ((stacks.MISSING,), False))
        spent = Spent(stack, *(row[f"{name}_sum"] for name in _TIMES))
        who = {name: row[name] for name in _WHO}
        found.append(
            Sighting(
                **who, first_seen=row["time_min"], last_seen=row["time_max"], spent=spent, in_obsray=in_obsray
            )
        )
    return found


def totals(snapshot: Snapshot, selection: Selection, keys: list[str]) -> pa.Table:
    """Samples added up by these columns, a segment at a time."""

    def summed(rows: pa.Table) -> pa.Table:
        grouped = rows.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in _TIMES])
        return grouped.select([*keys, *(f"{name}_sum" for name in _TIMES)]).rename_columns([*keys, *_TIMES])

    parts = list(map(summed, snapshot.scan("samples", selection, [*keys, *_TIMES])))
    return summed(pa.concat_tables(parts or [schema.empty("samples").select([*keys, *_TIMES])]))
