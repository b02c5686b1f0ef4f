"""CPU time as the raylets measured it, process by process and with child processes: the table `usage`.

It serves where a task's final event does not: for actors, and for attempts that died, still run or kept children.
"""

import collections
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain.accounting.charges import Charge, Period
from obsray.history.readers.history import History
from obsray.history.store.selection import Selection, one_of, strings

_COLUMNS = [
    "time", "seconds", "cpu_seconds", "role", "job_id", "worker_id", "actor_id", "label", "task_id", "attempt",
    "running", "calls", "children", "cpus_reserved", "gpus_reserved",
]  # fmt: skip


class Reading(NamedTuple):
    """What a process used between two moments."""

    start: int
    end: int
    cpu: float
    shared: bool = False
    """Earlier tasks may have used some of it."""


class Processes:
    """One history's workers and actors. It reads the table a file at a time, and keeps only sums."""

    def __init__(self, history: History, period: Period) -> None:
        self.are_measured = history.snapshot.last("usage") > 0
        self.tasks_with_children: set[str] = set()
        self._snapshot, self._period = history.snapshot, period
        self._actors = collections.defaultdict[str, float](float)
        self._labels = collections.defaultdict[tuple[str, str], list[float]](lambda: [0.0, 0.0, 0.0])
        self._last_words: dict[str, list[tuple[str, Reading]]] = {}
        """By task: the workers that died while running it, and what each used after its last row."""
        totals: dict[str, tuple[float, int]] = {}
        for rows in self._snapshot.scan(
            "usage", Selection(tests=[one_of("role", ["worker", "actor"])]), _COLUMNS
        ):
            self._add(rows)
            for worker_id, cpu, last in _grouped(rows, ["worker_id"], cpu_seconds="sum", time="max"):
                before = totals.get(worker_id, (0.0, 0))
                totals[worker_id] = (before[0] + cpu, max(before[1], last))
        self._add_deaths(history, totals)

    def of_actor(self, actor_id: str) -> float | None:
        return self._actors.get(actor_id, 0.0) if self.are_measured else None

    def by_label(self) -> Iterator[Charge]:
        """Whatever tasks were running at each look. That is all there is of tasks that record no events."""
        for (job_id, label), (cpu, gpu, used) in self._labels.items():
            yield Charge(job_id, label, cpu, gpu, used)

    def of_tasks(self, task_ids: Collection[str]) -> dict[tuple[str, str], list[Reading]]:
        """By task and worker."""
        found, wanted = collections.defaultdict(list), strings(task_ids)
        workers = Selection(tests=[one_of("role", ["worker"])])
        for rows in self._snapshot.scan("usage", workers, _COLUMNS) if task_ids else ():
            rows = rows.sort_by([("worker_id", "ascending"), ("time", "ascending")])
            before = pa.concat_tables([rows[:1], rows[:-1]])
            follows = pc.and_(
                pc.equal(rows["worker_id"], before["worker_id"]), pc.less(before["time"], rows["time"])
            )
            # A row names the task that runs at its end. If none has begun in it, it has the end of the one before.
            ending = pc.if_else(pc.and_(follows, pc.equal(rows["calls"], 0)), before["task_id"], None)
            others = pc.add(rows["calls"], pc.if_else(follows, before["running"], 0))
            rows = rows.append_column("task", pc.coalesce(rows["task_id"], ending)).append_column(
                "others", others
            )
            rows = rows.filter(pc.is_in(rows["task"], wanted))
            columns = (
                rows[name].to_pylist()
                for name in ("task", "worker_id", "time", "seconds", "cpu_seconds", "others")
            )
            for task_id, worker_id, end, seconds, cpu, calls in zip(*columns, strict=True):
                found[task_id, worker_id].append(
                    Reading(end - int(seconds * 1e9), end, cpu, (calls or 0) > 1)
                )
        for task_id in self._last_words.keys() & task_ids:
            for worker_id, reading in self._last_words[task_id]:
                found[task_id, worker_id].append(reading)
        return found

    def _add(self, rows: pa.Table) -> None:
        parents = rows.filter(pc.greater(rows["children"], 0))
        self.tasks_with_children.update(pc.unique(parents["task_id"]).drop_null().to_pylist())
        rows = rows.filter(pc.greater(rows["time"], self._period.since))
        elapsed = pc.divide(pc.subtract(rows["time"], self._period.since).cast(pa.float64(), safe=False), 1e9)
        seconds = pc.min_element_wise(rows["seconds"], elapsed)
        amounts = {
            "cpu": pc.multiply(rows["cpus_reserved"], seconds),
            "gpu": pc.multiply(rows["gpus_reserved"], seconds),
            "used": pc.multiply(rows["cpu_seconds"], pc.divide(seconds, rows["seconds"])),
        }
        rows = pa.table(
            {**{name: rows[name] for name in ("actor_id", "job_id", "label", "running")}, **amounts}
        )
        for actor_id, used in _grouped(rows.filter(pc.is_valid(rows["actor_id"])), ["actor_id"], used="sum"):
            self._actors[actor_id] += used
        busy = rows.filter(pc.and_(pc.is_null(rows["actor_id"]), pc.greater(rows["running"], 0)))
        busy = busy.filter(pc.is_valid(busy["label"]))
        for job_id, label, *sums in _grouped(busy, ["job_id", "label"], cpu="sum", gpu="sum", used="sum"):
            self._labels[job_id, label] = [
                a + b for a, b in zip(self._labels[job_id, label], sums, strict=True)
            ]

    def _add_deaths(self, history: History, totals: dict[str, tuple[float, int]]) -> None:
        """`worker.dead` has all that the process used. Its rows have all but the end."""
        births = {event.entity_id: event.time for event in history.events(name="worker.alive")}
        for death in history.events(name="worker.dead"):
            if (total := death.attributes.get("cpu_seconds")) is None or death.entity_id not in births:
                continue
            self.are_measured, born = True, births[death.entity_id]
            if self._snapshot.expired("usage") and born < min(
                s.earliest for s in self._snapshot.segments("usage")
            ):
                continue  # Some of its rows have gone, and would be taken for its end.
            known, start = totals.get(death.entity_id or "", (0.0, born))
            rest = Reading(min(start, death.time - 1), death.time, max(total - known, 0.0), True)
            if actor_id := death.attributes.get("actor"):
                share = self._period.seconds_of(rest.start, rest.end) * 1e9 / (rest.end - rest.start)
                self._actors[actor_id] += rest.cpu * share
            elif task_id := death.attributes.get("task"):
                self._last_words.setdefault(task_id, []).append((death.entity_id or "", rest))


def _grouped(rows: pa.Table, keys: list[str], **functions: str) -> Iterator[tuple[Any, ...]]:
    sums = rows.group_by(keys, use_threads=False).aggregate(list(functions.items()))
    names = [*keys, *(f"{column}_{function}" for column, function in functions.items())]
    return zip(*(sums[name].to_pylist() for name in names), strict=True)
