"""The questions that explainers may ask of a history."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from obsray.explain import hooks
from obsray.explain.timing import Phases, phases
from obsray.history.model import Event, Record

if TYPE_CHECKING:
    from obsray.history.readers.history import History

__all__ = ["Event", "Evidence", "Record", "Typical"]

T = TypeVar("T")

MEDIAN_OF = 2000
"""A label's median is over its latest finished attempts."""
JOB_WIDE_ENDINGS = ("JOB_ENDED", "DRIVER_DIED", "SHUTDOWN", "CLUSTER_LOST")
"""Endings that come to everything in a job at once, whatever it was doing."""
_LONGEST_ENDING = 60 * 10**9


class Typical(NamedTuple):
    """The median times of the latest finished attempts of a job that share a label."""

    attempts: int
    total: int
    phases: Phases


class Evidence:
    """A history as it stood at one moment. It remembers its answers, so only one thread may use it."""

    def __init__(self, history: "History", now: int | None = None, *, as_of: int | None = None) -> None:
        """`now` defaults to the clock while the cluster runs, and to its last event once it has ended."""
        self.history = history
        self.live = history.live and as_of is None
        self.as_of = as_of
        self.configured_to_grow = False
        """Set by a caller who knows that nodes may be added, though the history does not show it yet."""
        self.now = as_of or now or (time.time_ns() if history.live else _last_time(history))
        self._until = None if as_of is None else as_of + 1
        self._records: dict[str, Record | None] = {}
        self._answers: dict[Any, Any] = {}

    def at(self, moment: int) -> "Evidence":
        """Only what had happened by then."""
        return self.remember(("at", moment), lambda: Evidence(self.history, as_of=moment))

    def once(self, compute: Callable[["Evidence"], T]) -> T:
        return self.remember(compute, lambda: compute(self))

    def remember(self, question: Any, answer: Callable[[], T]) -> T:
        if question not in self._answers:
            self._answers[question] = answer()
        remembered: T = self._answers[question]
        return remembered

    def has(self, prefix: str) -> bool:
        """Whether any event's name begins so. It costs nothing, and saves a scan."""
        return any(name.startswith(prefix) for name in self.history.name_counts())

    def record(self, entity_id: str, entity: str | None = None) -> Record | None:
        """For a task, its last attempt."""
        found = self.several([entity_id]).get(entity_id) if entity_id else None
        return found if found and entity in (None, found.entity) else None

    def several(self, entity_ids: Collection[str]) -> dict[str, Record]:
        if unknown := [key for key in entity_ids if key not in self._records]:
            self._records.update(dict.fromkeys(unknown))
            found = (
                record for record in self.history.lookup(unknown, at=self.as_of) if record.entity != "user"
            )
            by_attempt = sorted(found, key=lambda record: record.attempt or 0)
            self._records.update((record.entity_id, record) for record in by_attempt)
        return {key: record for key in entity_ids if (record := self._records[key])}

    def records(
        self,
        entity: str,
        *,
        states: Sequence[str] | None = None,
        label: str | None = None,
        job_id: str | None = None,
        node_id: str | None = None,
        attributes: Mapping[str, str] | None = None,
        limit: int | None = 1000,
        oldest: bool = False,
    ) -> list[Record]:
        """The latest `limit`, or with `oldest` the first; oldest first either way."""
        if not self.has(f"{entity}."):
            return []
        wanted = {"state": states, "label": label, "job_id": job_id, "node_id": node_id, **(attributes or {})}
        found = list(
            self.history.records(
                entity,
                where={key: value for key, value in wanted.items() if value is not None},
                open=True if entity == "task" and states and set(states) <= {"PENDING", "RUNNING"} else None,
                at=self.as_of,
                limit=limit,
                newest_first=not oldest,
            )
        )
        return found if oldest else found[::-1]

    def events(
        self,
        entity_id: str | None = None,
        *,
        name: str | None = None,
        attributes: Mapping[str, str] | None = None,
        limit: int = 1000,
    ) -> list[Event]:
        """The latest `limit`, oldest first. `name` is a glob."""

        def read() -> list[Event]:
            most = None if attributes else limit
            found = self.history.events(entity_id=entity_id, name=name, until=self._until, limit=most)
            wanted = (attributes or {}).items()
            return [e for e in found if all(e.attributes.get(key) == value for key, value in wanted)][-limit:]

        return list(self.remember((entity_id, name, repr(attributes), limit), read))

    def event(self, event_id: str | None) -> Event | None:
        return self.history.event(event_id) if event_id else None

    def as_left_by(self, event: Event) -> Record | None:
        """An entity just after this event, though it may since have been restarted, retried or rebuilt."""
        found = self.history.lookup(event.entity_id or "", at=event.time)
        same = (each for each in found if each.entity == event.entity)
        return next((each for each in same if each.entity != "task" or each.attempt == event.attempt), None)

    def logs(self, entity_id: str, limit: int = 20) -> list[str]:
        return [log.body for log in self.history.logs(for_id=entity_id, until=self._until, limit=limit)]

    def failed_during(self, record: Record, parent: str | None = None) -> list[Record]:
        """Tasks of its job that failed for good while it lasted; of very many, the last."""
        window = {"since": record.started, "until": (record.ended or self.now) + 1, "limit": 1000}
        job = record.entity_id if record.entity == "job" else record.job_id
        failures = self.history.events(name="task.failed", severity="error", job=job, **window)
        wanted = [
            e.entity_id for e in failures if e.entity_id and parent in (None, e.attributes.get("parent"))
        ]
        return list(self.several(wanted).values())

    def running(self) -> list[Record]:
        return self.remember("running", lambda: self.records("task", states=["RUNNING"], limit=None))

    def running_on(self, worker_id: str) -> Record | None:
        return next((task for task in reversed(self.running()) if task.worker_id == worker_id), None)

    def blocked(self) -> dict[str, Event]:
        """For each task that is inside `get` or `wait`, its `task.blocked`."""
        return self.remember("blocked", self._read_blocked)

    def _read_blocked(self) -> dict[str, Event]:
        attempts = (
            {task.entity_id: task.attempt for task in self.running()} if self.has("task.blocked") else {}
        )
        if not attempts:
            return {}
        names = ["task.blocked", "task.unblocked"]
        changes = self.history.events(entity_id=list(attempts), name=names, until=self._until)
        last = {e.entity_id: e for e in changes if e.entity_id and e.attempt == attempts[e.entity_id]}
        return {key: event for key, event in last.items() if event.name == "task.blocked"}

    def breakpoints(self) -> list[Record]:
        """Those at which code waits now, the oldest first."""

        def read() -> list[Record]:
            found = self.records("breakpoint", states=["WAITING", "ATTACHED"], limit=None)
            workers = self.several([each.worker_id or "" for each in found])
            dead = {key for key, worker in workers.items() if worker.state == "DEAD"}
            return [each for each in found if each.worker_id not in dead]

        return self.remember("breakpoints", read)

    def breakpoint_of(self, task_id: str) -> Record | None:
        return next((each for each in self.breakpoints() if each.attributes.get("task") == task_id), None)

    def wait_of(self, entity_id: str) -> Event | None:
        """The `waiting` event of a queue, actor or placement group, while it holds."""
        events = self.events(entity_id, limit=20) if entity_id else []
        own = [event for event in events if event.entity in ("queue", "actor", "placement_group")]
        if any(event.inferred for event in own):
            return None
        last = max(own, key=lambda event: (event.attributes.get("version", 0), event.cursor), default=None)
        return last if last and last.name.endswith(".waiting") else None

    def living_nodes(self) -> list[Record]:
        return self.remember("nodes", lambda: self.records("node", states=["ALIVE"], limit=None))

    def may_grow(self) -> bool:
        """Whether something may still add a node to the cluster."""
        known = [said for hook in hooks.declared("may_add_nodes") if (said := hook(self)) is not None]
        return any(known) if known else self.configured_to_grow

    def lasted(self, record: Record) -> int:
        """Nanoseconds from its start to its end, or to now."""
        return (record.ended or self.now) - (record.started or self.now)

    def typical(self, label: str | None, job_id: str | None) -> Typical | None:
        """Within one job. Another run may have other code and other data under the same label."""
        if not label:
            return None
        return self.remember(("typical", label, job_id), lambda: self._read_typical(label, job_id))

    def _read_typical(self, label: str, job_id: str | None) -> Typical | None:
        finished = self.history.events(name="task.finished", label=label, job=job_id, limit=MEDIAN_OF)
        spent = [each for event in finished if (each := phases(event.attributes, event.time))]
        if not spent:
            return None
        medians = Phases(*(int(statistics.median(column)) for column in zip(*spent, strict=True)))
        return Typical(len(spent), int(statistics.median(each.total for each in spent)), medians)

    def before_the_end(self, job_id: str | None, ended: int) -> int:
        """The last moment before a job or cluster began to be torn down, which takes a while."""

        def read() -> int:
            window = {"since": ended - _LONGEST_ENDING, "until": ended + 1}
            reasons = [*JOB_WIDE_ENDINGS, "OWNER_DIED"]
            table = self.history.event_table(["time", "job_id"], reason=reasons, **window)
            firsts = table.group_by("job_id").aggregate([("time", "min")]).to_pylist()
            times = [row["time_min"] for row in firsts if job_id is None or row["job_id"] in (job_id, None)]
            return int(min([ended, *times])) - 1

        return self.remember(("end", job_id, ended), read)


def _last_time(history: "History") -> int:
    return max((event.time for event in history.events(limit=50)), default=0)
