"""Ray's task events as ours. No I/O.

Ray tells an attempt's story in pieces, from its owner and from its worker, in any order and sometimes twice.
Our final event must stand alone, so it is held until the pieces are there, or are not going to come.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from obsray.base.tables import Recent
from obsray.bridge import meanings
from obsray.bridge.envelopes import Payload
from obsray.bridge.meanings import Failure, Ids, Node
from obsray.bridge.memory import Deadlines
from obsray.history.merge import TASK_ENDINGS
from obsray.history.model import Event
from obsray.telemetry.records import EventRecord
from obsray.telemetry.tracing import MAX_CHILDREN

MOST_OPEN, MOST_ENDED = 250_000, 50_000

_MOMENTS = {
    "PENDING_ARGS_AVAIL": "submitted", "PENDING_NODE_ASSIGNMENT": "ready", "SUBMITTED_TO_WORKER": "sent",
    "RUNNING": "started",
}  # fmt: skip

Key = tuple[str, int]


@dataclass(slots=True)
class Attempt:
    """What Ray has told of one attempt so far, and which of its events have been written."""

    task_id: str
    number: int
    first_heard: int
    label: str | None = None
    details: dict[str, Any] | None = None
    """The attributes of its `task.submitted`; `None` until Ray has defined it."""
    job_id: str | None = None
    node_id: str | None = None
    worker_id: str | None = None
    times: dict[str, int] = field(default_factory=dict)
    ending: tuple[int, Failure | None] | None = None
    written: tuple[str, ...] = ()
    """Of submitted, running, ended and inferred, and the reasons that it was said to wait for."""
    trace: tuple[str, list[str] | None] | None = None
    """Its trace, and the span that it was split from, if it was."""
    children: int = 0


class Tasks:
    """Gathers the pieces of each attempt, and writes each of its events once."""

    def __init__(
        self, observed: list[EventRecord], inferred: list[EventRecord], nodes: Mapping[str, Node]
    ) -> None:
        self._observed, self._inferred, self._nodes = observed, inferred, nodes
        self._open: Recent[Key, Attempt] = Recent(MOST_OPEN)
        self._ended: Recent[Key, Attempt] = Recent(MOST_ENDED)
        self._touched: dict[Key, Attempt] = {}
        self._deadlines: Deadlines[Key] = Deadlines()
        self._alive: Recent[str, list[EventRecord]] = Recent(MOST_ENDED)

    def unfinished(self, job_id: str) -> int:
        return sum(attempt.job_id == job_id and attempt.ending is None for attempt in self._open.values())

    def find(self, task_id: str, number: int = 0) -> Attempt | None:
        return self._open.get((task_id, number)) or self._ended.get((task_id, number))

    def take(self, payload: Payload, is_definition: bool, time: int, ids: Ids) -> None:
        if (task_id := ids.task(payload.task_id)) is None:
            return
        attempt = self._touch(task_id, payload.task_attempt, time)
        attempt.job_id = attempt.job_id or ids.derived(payload.job_id)
        if is_definition:
            self._define(attempt, payload, ids)
            if earlier := self._open.get((task_id, attempt.number - 1)):
                self._touched[task_id, earlier.number] = earlier
        attempt.node_id = ids.random(payload.node_id) or attempt.node_id
        attempt.worker_id = ids.random(payload.worker_id) or attempt.worker_id
        for step in payload.state_transitions:
            if moment := _MOMENTS.get(step.state):
                attempt.times.setdefault(moment, int(step.timestamp))
            elif step.state in ("FINISHED", "FAILED") and attempt.ending is None:
                failure = meanings.task_failure(payload.ray_error_info) if step.state == "FAILED" else None
                attempt.ending = int(step.timestamp), failure

    def actor_alive(self, event: EventRecord) -> None:
        """Ray does not say where a constructor ran, nor that a restart's has returned. This does."""
        actor_id = event.entity_id or ""
        self._alive.put(actor_id, [*self._alive.get(actor_id, ())[-9:], event])
        for attempt in self._attempts(meanings.constructor_of(actor_id)):
            self._touched[attempt.task_id, attempt.number] = attempt

    def release(self, now: float, until: float) -> None:
        """Write what is complete, and what has been incomplete since `until`."""
        touched, self._touched = self._touched, {}
        for key, attempt in touched.items():
            self._write(attempt, overdue=False)
            if "ended" in attempt.written and "submitted" in attempt.written and "running" in attempt.written:
                self._deadlines.clear(key)
            else:
                self._deadlines.set(key, now)
        for key in self._deadlines.take_due(until):
            if overdue := self.find(*key):
                self._write(overdue, overdue=True)

    def end_job(self, job_id: str, time: int) -> None:
        for attempt in [attempt for attempt in self._open.values() if attempt.job_id == job_id]:
            self._write(attempt, overdue=True)
            if attempt.ending is None and "inferred" not in attempt.written:
                why = Failure("JOB_ENDED", "its job ended, and Ray sent no ending for it", {})
                self._end(attempt, max(time, *attempt.times.values(), attempt.first_heard), why, "inferred")

    def recall(self, event: Event) -> None:
        """Take in an event that an earlier run wrote."""
        key = event.entity_id or "", event.attempt or 0
        attempt = self.find(*key) or self._open.put(key, Attempt(*key, event.time))
        attempt.label, attempt.job_id = event.label or attempt.label, event.job_id or attempt.job_id
        attempt.node_id, attempt.worker_id = (
            event.node_id or attempt.node_id,
            event.worker_id or attempt.worker_id,
        )
        if event.name == "task.submitted":
            attempt.details, attempt.times["submitted"] = event.attributes, event.time
            attempt.written += ("submitted",)
        elif event.name == "task.running":
            attempt.times["started"] = event.time
            attempt.written += ("running",)
        elif event.name in TASK_ENDINGS:
            self._close(attempt, "inferred" if event.inferred else "ended")
        elif event.reason:
            attempt.written += (event.reason,)

    def _touch(self, task_id: str, number: int, time: int) -> Attempt:
        attempt = self.find(task_id, number) or self._open.put(
            (task_id, number), Attempt(task_id, number, time)
        )
        attempt.first_heard = min(attempt.first_heard, time)
        self._touched[task_id, number] = attempt
        return attempt

    def _attempts(self, task_id: str) -> Iterator[Attempt]:
        number = 0
        while attempt := self.find(task_id, number):
            yield attempt
            number += 1

    def _define(self, attempt: Attempt, payload: Payload, ids: Ids) -> None:
        constructed = meanings.constructs(attempt.task_id)
        name = payload.task_name or payload.actor_task_name
        actor = constructed or ids.derived(payload.actor_id)
        # Ray puts an actor's name before its constructor's.
        attempt.label = (name.rpartition(":")[2] if constructed else name)[:1000] or None
        details = {
            "actor": actor,
            "parent": ids.task(payload.parent_task_id),
            "resources": None if actor else meanings.resources(payload.required_resources),
            "label_selector": payload.label_selector,
            "placement_group": ids.derived(payload.placement_group_id),
        }
        attempt.details = {key: value for key, value in details.items() if value}

    def _write(self, attempt: Attempt, overdue: bool) -> None:
        if attempt.details is None and overdue and (first := self.find(attempt.task_id)):
            attempt.label, attempt.details = first.label, first.details
        defined, times, alive = attempt.details is not None, attempt.times, self._result_of(attempt)
        if alive is not None and attempt.worker_id is None:
            attempt.node_id, attempt.worker_id = alive.node_id, alive.worker_id
        if defined and "submitted" not in attempt.written:
            submitted = times.setdefault("submitted", min([attempt.first_heard, *times.values()]))
            self._add(attempt, "submitted", submitted, "task.submitted", attributes=attempt.details)
        if (
            "started" in times
            and "running" not in attempt.written
            and (overdue or (defined and attempt.worker_id))
        ):
            where = {"node_id": attempt.node_id, "worker_id": attempt.worker_id}
            self._add(attempt, "running", times["started"], "task.running", **where)
        if "ended" in attempt.written:
            return
        if attempt.ending is not None:
            if overdue or self._is_complete(attempt):
                self._end(attempt, *attempt.ending, "ended")
        elif overdue and "inferred" not in attempt.written:
            if alive is not None:
                self._end(attempt, alive.time, None, "inferred")
            elif defined and "started" not in times:
                self._say_why_it_waits(attempt)

    def _result_of(self, attempt: Attempt) -> EventRecord | None:
        """For a constructor that has begun, the `actor.alive` that followed."""
        started, actor_id = attempt.times.get("started"), meanings.constructs(attempt.task_id)
        later = (event for event in self._alive.get(actor_id or "", ()) if started and event.time >= started)
        return min(later, key=lambda event: event.time, default=None)

    def _is_complete(self, attempt: Attempt) -> bool:
        """A failure is complete once its retry is known of. That none follows shows only with time."""
        failed = attempt.ending is not None and attempt.ending[1] is not None
        retry_known = not failed or self.find(attempt.task_id, attempt.number + 1) is not None
        return "running" in attempt.written and retry_known and self._trace(attempt, guess=False) is not None

    def _say_why_it_waits(self, attempt: Attempt) -> None:
        details, times = attempt.details or {}, attempt.times
        if "ready" not in times and "sent" not in times and not attempt.number:
            why = Failure("DEPENDENCY", "an argument is not ready; Ray does not say which", {})
        elif "actor" in details or "sent" in times:
            return  # The actor's own events tell.
        else:
            why = meanings.why_unplaced(details, self._nodes)
        if why.reason is not None and why.reason not in attempt.written:
            time = max(times.values())
            self._add(attempt, why.reason, time, "task.waiting", **why._asdict())

    def _add(self, attempt: Attempt, mark: str, time: int, name: str, **fields: Any) -> None:
        attempt.written += (mark,)
        self._observed.append(
            EventRecord(time, name, attempt.task_id, attempt.label, attempt.number, attempt.job_id, **fields)
        )

    def _close(self, attempt: Attempt, mark: str) -> None:
        key = attempt.task_id, attempt.number
        attempt.written += (mark,)
        self._open.pop(key, None)
        self._ended.put(key, attempt)

    def _end(self, attempt: Attempt, time: int, failure: Failure | None, mark: str) -> None:
        details = attempt.details or {}
        attributes = {key: details[key] for key in ("actor", "parent") if key in details} | attempt.times
        if attempt.number:
            attributes.pop("ready", None)  # A retry has its arguments. What it waited out was a delay.
        trace_id, split_from = self._trace(attempt, guess=True) or (None, None)
        if split_from:
            attributes["links"] = [split_from]
        elif "parent" in details:
            attributes["parent_span"] = self._parent_span(attempt, details["parent"])
        event = EventRecord(
            time, "task.finished", attempt.task_id, attempt.label, attempt.number, attempt.job_id,
            attempt.node_id, attempt.worker_id, trace_id, span_id(attempt.task_id, attempt.number),
            attributes,
        )  # fmt: skip
        if failure is not None:
            event.name = "task.cancelled" if failure.reason in ("CANCELLED", "JOB_ENDED") else "task.failed"
            event.reason, event.message = failure.reason, failure.message
            if event.name == "task.failed":
                will_retry = self.find(attempt.task_id, attempt.number + 1) is not None
                attributes |= {**failure.attributes, "will_retry": will_retry}
                event.severity = "warning" if will_retry else None
        (self._inferred if mark == "inferred" else self._observed).append(event)
        self._close(attempt, mark)

    def _parent_span(self, child: Attempt, parent_id: str) -> str:
        submitted = child.times.get("submitted", 0)
        begun = (
            each.number for each in self._attempts(parent_id) if each.times.get("submitted", 0) <= submitted
        )
        return span_id(parent_id, max(begun, default=0))

    def _trace(self, attempt: Attempt, guess: bool) -> tuple[str, list[str] | None] | None:
        """A task is in its parent's trace. Without `guess`, `None` while an ancestor has not been defined."""
        line: dict[str, Attempt] = {}
        current = self.find(attempt.task_id) or attempt
        while current.trace is None:
            line[current.task_id] = current
            parent_id = (current.details or {}).get("parent")
            parent = self.find(parent_id) if parent_id and parent_id not in line else None
            if not guess and (current.details is None or (parent_id and parent is None)):
                return None
            if parent is None:
                current.trace = meanings.digest(parent_id or current.task_id, 16), None
                del line[current.task_id]
            else:
                current = parent
        trace = current.trace
        for child in reversed(line.values()):
            current.children += 1
            if current.children > MAX_CHILDREN:
                trace = (
                    meanings.digest(child.task_id, 16),
                    [trace[0], self._parent_span(child, current.task_id)],
                )
            else:
                trace = trace[0], None
            child.trace, current = trace, child
        return trace


def span_id(task_id: str, attempt: int) -> str:
    return meanings.digest(f"{task_id}/{attempt}", 8)
