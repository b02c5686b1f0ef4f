"""The recent past of a cluster, as detectors read it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain import wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.profiles import stacks, usage
from obsray.explain.profiles.model import Profile, Spent, added_up
from obsray.explain.profiles.usage import Point, Process
from obsray.explain.wording import SECOND
from obsray.history.readers.stacks import Stack, load_stacks
from obsray.history.store.selection import Selection, Test, one_of

T = TypeVar("T")

SUSTAINED = 20
"""Seconds for which most kinds of trouble must last before they count."""
LATELY = 12
"""Seconds within which a living process has a row of usage, and each of its threads a sample."""

_GAUGE_REPEATS = 75
_WAITERS, _MOST_WAITERS = ("queue", "actor", "placement_group"), 10
_LASTING = ("RESOURCES_BUSY", "INFEASIBLE")
_THREAD = ["worker_id", "node_id", "job_id", "actor_id", "task_id", "attempt", "label", "thread"]


class Thread(NamedTuple):
    """A thread, or a suspended coroutine, as it was last sampled."""

    worker_id: str
    node_id: str
    job_id: str | None
    actor_id: str | None
    task_id: str | None
    attempt: int | None
    label: str | None
    thread: str
    time: int
    stuck_seconds: float
    stack: Stack
    """With obsray's own frames."""

    @property
    def place(self) -> str:
        return stacks.describe(stacks.users_frame(stacks.folded(self.stack)))


class Waiter(NamedTuple):
    """A queue of tasks, an actor or a placement group that waits for resources."""

    record: Record
    wait: Event
    since: int


class Window:
    """The history up to one moment. It reads each thing once and only when asked, so one thread uses it.

    Lengths of time are given in seconds before that moment. Nothing here reads every task's events.
    """

    def __init__(self, evidence: Evidence, kept: dict[Any, Any] | None = None) -> None:
        self.evidence, self.now = evidence, evidence.now
        self._kept = {} if kept is None else kept
        self._until = None if evidence.as_of is None else evidence.as_of + 1

    def ago(self, seconds: float) -> int:
        return self.now - int(seconds * SECOND)

    def keep(self, question: Any, answer: Callable[[], T]) -> T:
        """For a slow question whose answer never changes. The watcher keeps it from one window to the next."""
        if question not in self._kept:
            self._kept[question] = answer()
        kept: T = self._kept[question]
        return kept

    def rows(self, table: str, seconds: float, columns: Sequence[str], *tests: Test) -> pa.Table:
        selection = Selection(since=self.ago(seconds), until=self._until, tests=tests)
        return self.evidence.history.snapshot.collect(table, selection, columns)

    def events(self, name: str | Sequence[str], seconds: float, **filters: Any) -> list[Event]:
        return list(self.evidence.history.events(name=name, **self._bounds(seconds), **filters))

    def event_table(self, columns: Sequence[str], name: str | Sequence[str], seconds: float) -> pa.Table:
        return self.evidence.history.event_table(columns, name=name, **self._bounds(seconds))

    def count(self, name: str | Sequence[str], seconds: float, **filters: Any) -> int:
        return self.evidence.history.count_events(name=name, **self._bounds(seconds), **filters)

    def _bounds(self, seconds: float) -> dict[str, int | None]:
        return {"since": self.ago(seconds), "until": self._until}

    def points(self, metric: str, seconds: float) -> list[Point]:
        return usage.points(self.evidence, metric, self.ago(seconds))

    def levels(self, gauge: str, ago: float = 0, **labels: str) -> list[Point]:
        """The value that each series of a stored gauge had, now or so many seconds ago."""
        points = self.keep_for_now(gauge, lambda: self.points(gauge, _GAUGE_REPEATS + 2 * SUSTAINED))
        latest = {
            tuple(point.labels.items()): point
            for point in points
            if point.time <= self.ago(ago) and labels.items() <= point.labels.items()
        }
        return [point for point in latest.values() if point.level is not None]

    def level(self, gauge: str, ago: float = 0, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return sum(point.level or 0.0 for point in self.levels(gauge, ago, **labels))

    def keep_for_now(self, question: Any, answer: Callable[[], T]) -> T:
        return self.evidence.remember(("window", question), answer)

    @functools.cached_property
    def processes(self) -> list[Process]:
        """Living drivers and workers, each with the rows of the last `SUSTAINED` seconds."""
        found = usage.processes(self.evidence, self.ago(SUSTAINED))
        found = [each for each in found if each.last.worker_id and each.last.time > self.ago(LATELY)]
        return [each for each in found if each.last.worker_id not in self.dead_workers]

    @functools.cached_property
    def dead_workers(self) -> set[str]:
        """Those that ended so lately that they still have rows."""
        return set(self.event_table(["entity_id"], "worker.dead", SUSTAINED)["entity_id"].to_pylist())

    @functools.cached_property
    def stuck_threads(self) -> list[Thread]:
        """Those that had not run for some seconds when they were last seen."""
        stuck = Test(["stuck_seconds"], lambda rows: pc.greater(rows["stuck_seconds"], 0))
        workers = self.rows("samples", LATELY, ["worker_id"], stuck)["worker_id"].unique().to_pylist()
        return [
            thread
            for thread in self.threads(workers)
            if thread.stuck_seconds and thread.worker_id not in self.dead_workers
        ]

    def threads(self, worker_ids: Collection[str]) -> list[Thread]:
        """Each thread of these processes once for every call that it has served lately."""
        if not worker_ids:
            return []
        columns = [*_THREAD, "time", "stuck_seconds", "stack_id"]
        rows = self.rows("samples", LATELY, columns, one_of("worker_id", worker_ids)).sort_by("time")
        latest = {}
        for row in zip(*(column.to_pylist() for column in rows.columns), strict=True):
            # The coroutines of an event loop that are no calls differ only in their stacks.
            latest[row[: len(_THREAD)], row[-1] if row[7] == "event loop" and not row[4] else 0] = row
        known = self._stacks({row[-1] for row in latest.values()})
        return [Thread._make((*row[:-2], row[-2] or 0.0, known.get(row[-1], ()))) for row in latest.values()]

    def spent(self, seconds: float, column: str, values: Collection[str]) -> list[Spent]:
        """Sampled time by whole stack, where a column of `samples` has one of these values."""
        times = ["seconds", "cpu_seconds", "waiting_seconds"]
        rows = self.rows("samples", seconds, ["stack_id", *times], one_of(column, values))
        sums = rows.group_by("stack_id", use_threads=False).aggregate([(name, "sum") for name in times])
        known = self._stacks(set(sums["stack_id"].to_pylist()))
        return [
            Spent(known.get(row["stack_id"], ()), *(row[f"{name}_sum"] for name in times))
            for row in sums.to_pylist()
        ]

    def _stacks(self, stack_ids: set[int]) -> dict[int, Stack]:
        known: dict[int, Stack] = self.keep("stacks", dict)
        if missing := list(stack_ids - known.keys()):
            known.update(load_stacks(self.evidence.history.snapshot, pa.array(missing, pa.int64())))
        return known

    @functools.cached_property
    def waiters(self) -> list[Waiter]:
        """Those that have waited for busy resources for about `SUSTAINED` seconds."""
        return self.waiting("RESOURCES_BUSY", SUSTAINED - 2)

    def waiting(self, reason: str, seconds: float) -> list[Waiter]:
        """Those that have waited so long for one of `_LASTING`, the longest first."""
        old = [
            key for key, (why, since) in self._waits.items() if why == reason and since <= self.ago(seconds)
        ]
        found = []
        for record in self.evidence.several(old[:_MOST_WAITERS]).values():
            if record.transitions and (wait := self.evidence.wait_of(record.entity_id)):
                found.append(Waiter(record, wait, record.transitions[-1].time))
        return sorted(found, key=lambda waiter: waiter.since)

    @functools.cached_property
    def _waits(self) -> dict[str, tuple[str, int]]:
        """Why each waits, and since when. The watcher reads only what is new."""
        kinds = [f"{entity}.*" for entity in _WAITERS if self.evidence.has(f"{entity}.waiting")]
        history, kept = self.evidence.history, self._kept if self._until is None else {}
        cursor, waits = kept.get("waits", (0, {}))
        if kinds:
            after = max(cursor, history.snapshot.expired("events"))
            rows = history.event_table(
                ["entity_id", "reason", "time"], name=kinds, after=after, until=self._until
            )
            for key, reason, time in zip(*(column.to_pylist() for column in rows.columns), strict=True):
                if reason not in _LASTING:
                    waits.pop(key, None)
                elif key not in waits or waits[key][0] != reason:
                    waits[key] = reason, time
        kept["waits"] = history.cursor, waits
        return dict(waits)

    def records(self, entity: str, state: str | None = None) -> list[Record]:
        """The latest of a kind that has few events, such as jobs."""
        if self._until is not None:
            found = self.keep_for_now(entity, lambda: self.evidence.records(entity))
        else:
            counts = self.evidence.history.name_counts().items()
            count = sum(number for name, number in counts if name.startswith(f"{entity}."))
            if self._kept.get(entity, (None,))[0] != count:
                self._kept[entity] = count, self.evidence.records(entity)
            found = self._kept[entity][1]
        return [record for record in found if state in (None, record.state)]

    def has_watched(self, process: Process, seconds: float = SUSTAINED - 2) -> bool:
        """Whether its rows reach back so far."""
        return process.rows[0].time - process.rows[0].seconds * SECOND <= self.ago(seconds)


def where(spent: Sequence[Spent]) -> str:
    """Such as "82% in `normalise` (etl.py:41), on CPU". Empty without samples."""
    return Profile("", added_up(each._replace(stack=stacks.folded(each.stack)) for each in spent)).summary()


def is_importing(spent: Sequence[Spent], seconds: float) -> bool:
    """Whether more than so many of these seconds went into `import`."""
    return (
        sum(each.seconds for each in spent if any("importlib" in frame.file for frame in each.stack))
        > seconds
    )


class Culprit(NamedTuple):
    """The first fields of a finding, for whoever a process or a thread works for."""

    entity: str
    entity_id: str
    label: str | None
    job_id: str | None
    node_id: str | None

    @classmethod
    def of(cls, record: Record | Event) -> "Culprit":
        return cls(record.entity, record.entity_id or "", record.label, record.job_id, record.node_id)

    @classmethod
    def of_process(cls, process: Process, window: Window) -> "Culprit":
        row = process.last
        if row.role == "driver":
            name = next((job.label for job in window.records("job") if job.entity_id == row.job_id), None)
            return cls("job", row.job_id or "", name, row.job_id, process.node_id)
        label = next((each.label for each in reversed(process.rows) if each.label), None)
        if row.actor_id:
            return cls("actor", row.actor_id, label, row.job_id, process.node_id)
        entity, entity_id = ("task", row.task_id) if row.task_id else ("worker", row.worker_id or "")
        return cls(entity, entity_id, label, row.job_id, process.node_id)

    def __str__(self) -> str:
        """As the start of a sentence."""
        if self.entity == "job":
            return f"The driver of job {wording.named(self)}"
        if self.entity == "worker" and self.label:
            return (
                f"The worker that runs {wording.first_line(self.label, 80)} ({wording.short(self.entity_id)})"
            )
        return wording.titled(self)
