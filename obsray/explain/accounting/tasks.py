"""What tasks have reserved and used. Most attempts are added up in SQL, and only the others come into Python."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from obsray.explain.accounting.charges import Charge, Period
from obsray.explain.accounting.processes import Processes, Reading
from obsray.history.readers.attempt_table import AttemptTable, Stream, ask
from obsray.history.readers.history import History
from obsray.history.store import schema
from obsray.history.store.selection import Selection, one_of, strings

_REPORTED_AFTER = 10**9
"""How long a wait has lasted when `task.blocked` is written."""
_SUBMITTED = ["entity_id", "job_id", "label", "attributes"]
_REQUESTS = """
    select entity_id, job_id, label, coalesce(asked.resources.CPU, 0) as cpus, coalesce(asked.resources.GPU, 0) as gpus,
        asked.placement_group, asked.actor is not null as is_call
    from (
        select *, from_json(coalesce(attributes, '{}'), '{"resources": {"CPU": "double", "GPU": "double"},
            "placement_group": "varchar", "actor": "varchar"}') as asked
        from submitted
    )
"""
_SHAPE = "cpus, gpus, placement_group, is_call"
_SUMS = """
    select a.job_id::varchar as job_id, a.label::varchar as label, coalesce(own.cpus, usual.cpus, 0) as cpus,
        coalesce(own.gpus, usual.gpus, 0) as gpus, coalesce(own.placement_group, usual.placement_group) as "group",
        case when a.ended is null or a.started < $since or (a.cpu_seconds is null and $measured)
            or with_children.entity_id is not null or (blocked.entity_id is not null and a.blocked_seconds is null)
            then {'task_id': a.entity_id, 'attempt': a.attempt, 'worker_id': a.worker_id::varchar,
                'started': a.started, 'ended': a.ended}
        end as alone,
        sum(a.ran) / 1e9 as ran, sum(a.blocked_seconds) as blocked, sum(a.cpu_seconds) as used
    from attempts a
    left join usual on a.job_id::varchar is not distinct from usual.job_id
        and a.label::varchar is not distinct from usual.label
    left join own on hash(a.entity_id) = own.task
    left join with_children on a.entity_id = with_children.entity_id
    left join blocked on a.entity_id = blocked.entity_id
    where a.started is not null and (a.ended is null or a.ended > $since) and a.actor is null
        and not coalesce(own.is_call, usual.is_call, false)
    group by 1, 2, 3, 4, 5, 6
"""

Span = tuple[int, int | None]


def charges(history: History, period: Period, processes: Processes) -> Iterator[Charge]:
    """An actor's calls are left out, since the actor's figures have them."""
    usual, own, recorded = _requests(history)
    waits = _waits(history)
    sums = AttemptTable(history, period.now).query(
        _SUMS, {"since": period.since, "measured": processes.are_measured}, usual=usual, own=own,
        with_children=pa.table({"entity_id": strings(processes.tasks_with_children)}),
        blocked=pa.table({"entity_id": strings({task_id for task_id, _ in waits})}),
    )  # fmt: skip
    readings = processes.of_tasks({row["alone"]["task_id"] for row in sums if row["alone"]})
    for row in sums:
        ran, blocked, used = row["ran"], row["blocked"] or 0.0, row["used"]
        if (alone := row["alone"]) is not None:
            span = (alone["started"], period.now if alone["ended"] is None else alone["ended"])
            ran = period.seconds_of(*span)
            blocked = _blocked(
                row["blocked"], span, waits.get((alone["task_id"], alone["attempt"]), ()), period
            )
            if processes.are_measured or used is not None:
                used = _used(used, span, readings.get((alone["task_id"], alone["worker_id"]), ()), period)
        cpu = row["cpus"] * max(ran - blocked, 0.0)
        yield Charge(row["job_id"], row["label"], cpu, row["gpus"] * ran, used, row["group"])
    yield from (each for each in processes.by_label() if (each.job_id, _start_of(each.label)) not in recorded)


def _start_of(label: str | None) -> str:
    """The table `usage` has only so much of a label."""
    return (label or "").encode(errors="replace")[:128].decode(errors="ignore")


def _requests(history: History) -> tuple[pa.Table, pa.Table, set[tuple[str | None, str]]]:
    """What the tasks of a job and label all asked for; where they differ, what each did; and all jobs and labels."""

    def submitted(*tests: Any) -> Stream:
        selection = Selection(["task.submitted"], tests=tests)
        columns = schema.empty("events").select(_SUBMITTED).schema
        return Stream(columns, lambda: history.snapshot.scan("events", selection, _SUBMITTED))

    shapes = ask(
        f"select *, count(*) over (partition by job_id, label) = 1 as alike "
        f"from (select distinct job_id, label, {_SHAPE} from ({_REQUESTS}))",
        {},
        submitted=submitted(),
    )
    keys = list(zip(*(shapes[name].to_pylist() for name in ("job_id", "label", "alike")), strict=True))
    varied = one_of("label", {label for _, label, alike in keys if not alike})
    own = ask(
        f"select distinct hash(entity_id) as task, {_SHAPE} from ({_REQUESTS})",
        {},
        submitted=submitted(varied),
    )
    return shapes.filter(shapes["alike"]), own, {(job_id, _start_of(label)) for job_id, label, _ in keys}


def _waits(history: History) -> dict[tuple[str, int], list[Span]]:
    """By attempt, its long waits. Those of several threads are joined."""
    columns = ["entity_id", "attempt", "name", "time"]
    rows = history.snapshot.collect("events", Selection(["task.blocked", "task.unblocked"]), columns).sort_by(
        "time"
    )
    found: dict[tuple[str, int], list[Span]] = {}
    waiting = collections.Counter[tuple[str, int]]()
    for task_id, attempt, name, time in zip(*(rows[column].to_pylist() for column in columns), strict=True):
        spans = found.setdefault(key := (task_id, attempt or 0), [])
        if name == "task.blocked":
            waiting[key] += 1
            if waiting[key] == 1:
                spans.append((max(time - _REPORTED_AFTER, spans[-1][1] or 0 if spans else 0), None))
        elif waiting[key]:
            waiting[key] -= 1
            if not waiting[key]:
                spans[-1] = (spans[-1][0], time)
    return found


def _blocked(total: float | None, span: tuple[int, int], waits: Sequence[Span], period: Period) -> float:
    """`total` is from its final event. Long waits are known by their times, and the rest is spread evenly."""
    within = [(max(start, span[0]), min(end or span[1], span[1])) for start, end in waits]
    long = sum(max(end - start, 0) for start, end in within) / 1e9
    inside = sum(period.seconds_of(*each) for each in within)
    if total is None or span[0] >= period.since:
        return inside if total is None else total
    share = (period.seconds_of(*span) - inside) / max((span[1] - span[0]) / 1e9 - long, 1e-9)
    return inside + max(total - long, 0.0) * min(share, 1.0)


def _used(total: float | None, span: tuple[int, int], readings: Sequence[Reading], period: Period) -> float:
    """`total` is from its final event, and lacks the children that it did not wait for."""
    seen = inside = 0.0
    for reading in readings:
        start, end = max(reading.start, span[0]), min(reading.end, span[1])
        if end > start:
            rate = reading.cpu * 1e9 / (reading.end - reading.start)
            cpu = min(reading.cpu, (end - start) / 1e9 * max(rate, 1.0)) if reading.shared else reading.cpu
            seen, inside = seen + cpu, inside + cpu * period.seconds_of(start, end) * 1e9 / (end - start)
    if total is None or total <= seen:
        return inside
    # What no reading has is mostly from after the last one.
    last = min(max((reading.end for reading in readings), default=0), span[1])
    start = last if span[0] < last < span[1] else span[0]
    return inside + (total - seen) * period.seconds_of(start, span[1]) * 1e9 / max(span[1] - start, 1)
