"""What processes use, from the table `usage`; and series of the table `metrics`."""

import collections
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain.evidence import Evidence
from obsray.history.readers.history import History
from obsray.history.store.selection import Selection, one_of
from obsray.telemetry.records import UsageRecord

_ROLES = ("driver", "worker", "actor")
_FIRST_ROW_SECONDS = 2.0
_LATELY = 12 * 10**9
"""A driver or a worker has a row at least every five seconds."""


class Process(NamedTuple):
    """One process's rows within some time, oldest first."""

    node_id: str
    rows: list[UsageRecord]

    @property
    def last(self) -> UsageRecord:
        return self.rows[-1]

    def rate(self, column: str) -> float | None:
        """A column's gain each second: cores for `cpu_seconds`. `None` if no row has it."""
        known = [(value, row.seconds) for row in self.rows if (value := getattr(row, column)) is not None]
        seconds = sum(seconds for _, seconds in known)
        return float(sum(value for value, _ in known) / seconds) if seconds else None


class TopRow(msgspec.Struct):
    """One row of `obsray top`. The figures are its process's, and `None` until that has been looked at."""

    entity: str
    entity_id: str
    label: str | None
    cpu: float | None = None
    memory_bytes: int | None = None
    cpus_reserved: float | None = None
    waiting_for_cpu: float | None = None
    """How many of its threads were ready and had no CPU, on average."""
    gpu: float | None = None
    gpu_memory_bytes: int | None = None
    read_bytes_per_second: float | None = None
    write_bytes_per_second: float | None = None
    node_id: str | None = None
    pid: int | None = None


class Point(NamedTuple):
    """A row of `metrics`."""

    time: int
    labels: dict[str, str]
    amount: float | None
    observations: int | None
    le: float | None
    level: float | None


def processes(evidence: Evidence, since: int, **equal: str) -> list[Process]:
    """Each process with a row since then. `equal` holds values that columns must have, such as `job_id`."""
    until = None if evidence.as_of is None else evidence.as_of + 1
    selection = Selection(
        since=since, until=until, tests=[one_of(key, [value]) for key, value in equal.items()]
    )
    rows = evidence.history.snapshot.collect("usage", selection).sort_by("time")
    found: dict[tuple[Any, ...], Process] = {}
    columns = [rows[name].to_pylist() for name in ("node_id", *UsageRecord.__struct_fields__)]
    for node_id, *fields in zip(*columns, strict=True):
        row = UsageRecord(*fields)
        found.setdefault((node_id, row.pid, row.worker_id), Process(node_id, [])).rows.append(row)
    return list(found.values())


def top(evidence: Evidence) -> list[TopRow]:
    """Each running task, living actor and driver, the busiest first. An actor's row stands for its calls."""
    latest = {each.last.worker_id: each for each in processes(evidence, evidence.now - _LATELY)}
    by_actor = {each.last.actor_id: each for each in sorted(latest.values(), key=lambda each: each.last.time)}
    drivers = {each.last.job_id: each for each in latest.values() if each.last.role == "driver"}
    rows = []
    for task in evidence.running():
        process = latest.get(task.worker_id)
        if not task.attributes.get("actor"):
            is_its = process and process.last.label and (task.label or "").startswith(process.last.label)
            rows.append(_row("task", task.entity_id, task.label, task.node_id, process if is_its else None))
    for actor in evidence.records("actor", states=["PENDING", "ALIVE", "RESTARTING"], limit=None):
        process = by_actor.get(actor.entity_id)
        if actor.state == "ALIVE" or (
            process and process.last.running
        ):  # Its constructor may be what is busy.
            rows.append(_row("actor", actor.entity_id, actor.label, actor.node_id, process))
    for job in evidence.records("job", states=["RUNNING"], limit=None):
        if "pid" in job.attributes:
            rows.append(_row("driver", job.entity_id, job.label, job.node_id, drivers.get(job.entity_id)))
    return sorted(rows, key=lambda row: (-(row.cpu or 0), -(row.memory_bytes or 0)))


def top_at(history: History, moment: int | None) -> list[TopRow]:
    """With no moment, it waits a little for the first figures of what has just begun."""
    deadline = time.monotonic() + _FIRST_ROW_SECONDS
    while True:
        rows = top(Evidence(history, as_of=moment))
        if (
            moment is not None
            or not history.live
            or time.monotonic() > deadline
            or all(row.pid for row in rows)
        ):
            return rows
        time.sleep(0.25)
        history = history.refreshed(catch_up=True)


def busiest(history: History) -> int | None:
    """The end of the second in which drivers and workers used the most CPU. `None` if there are no rows."""
    rows = history.snapshot.collect(
        "usage", Selection(tests=[one_of("role", _ROLES)]), ["time", "cpu_seconds", "seconds"]
    )
    rates = pa.table(
        {
            "second": pc.divide(rows["time"], 10**9),
            "time": rows["time"],
            "cpu": pc.divide(rows["cpu_seconds"], rows["seconds"]),
        }
    )
    seconds = rates.group_by("second", use_threads=False).aggregate([("cpu", "sum"), ("time", "max")])
    return int(seconds.sort_by([("cpu_sum", "descending")])["time_max"][0].as_py()) if len(seconds) else None


def _row(
    entity: str, entity_id: str, label: str | None, node_id: str | None, process: Process | None
) -> TopRow:
    if process is None:
        return TopRow(entity, entity_id, label, node_id=node_id)
    last = process.last

    def rate(column: str) -> float | None:
        found = Process(process.node_id, [last]).rate(column)
        return found and round(found, 3)

    return TopRow(
        entity, entity_id, label, rate("cpu_seconds"), (last.memory_bytes or 0) + (last.child_memory_bytes or 0),
        last.cpus_reserved, rate("runnable_seconds"), last.gpu_utilization, last.gpu_memory_bytes,
        rate("read_bytes"), rate("write_bytes"), process.node_id, last.pid,
    )  # fmt: skip


def points(evidence: Evidence, name: str, since: int | None = None) -> list[Point]:
    """A stored metric's rows, oldest first. A histogram's buckets are the metric `<name>_bucket`."""
    until = None if evidence.as_of is None else evidence.as_of + 1
    selection = Selection(since=since, until=until, tests=[one_of("name", [name])])
    columns = ["time", "labels", "amount", "count", "le", "level"]
    rows = evidence.history.snapshot.collect("metrics", selection, columns).sort_by("time")
    labels = {text: msgspec.json.decode(text) for text in rows["labels"].unique().to_pylist()}
    cells = zip(*(rows[column].to_pylist() for column in columns), strict=True)
    return [Point(at, labels[text], *figures) for at, text, *figures in cells]


def quantile(buckets: Sequence[Point], share: float) -> float | None:
    """The upper bound of the bucket that holds this quantile. It is infinite beyond the last bound."""
    counts = collections.Counter[float]()
    for point in buckets:
        counts[point.le or 0.0] += point.observations or 0
    left = share * counts.total()
    for bound in sorted(counts):
        if (left := left - counts[bound]) <= 0:
            return bound
    return None
