"""From Ray's envelopes to our events. No I/O: the caller says how much time has passed."""

import math
from typing import NamedTuple

from obsray.bridge import meanings
from obsray.bridge.entities import Entities
from obsray.bridge.envelopes import Envelope, Reading, UserEvent
from obsray.bridge.meanings import Ids
from obsray.bridge.memory import Deadlines
from obsray.bridge.tasks import Tasks
from obsray.history.model import Event
from obsray.telemetry.recorder import clip
from obsray.telemetry.records import EventRecord, Writer

WRITER = Writer(meanings.digest("ray", 8), "ray", "", 0)

_JOB_ENDINGS = ("job.succeeded", "job.failed", "job.stopped")


class Output(NamedTuple):
    observed: list[EventRecord]
    inferred: list[EventRecord]


class Translator:
    """Takes Ray's envelopes in any order, and releases our events when they are complete."""

    def __init__(self, first_session: str = "") -> None:
        self.first_session = first_session
        self.now = 0.0
        """In seconds. It keeps up with Ray's timestamps too, so a saved export reads as it did live."""
        self._out = Output([], [])
        self._entities = Entities(self._out.observed)
        self.tasks = Tasks(self._out.observed, self._out.inferred, self._entities.nodes)
        self._session = first_session
        self._ended_jobs: Deadlines[tuple[str, int]] = Deadlines()

    def ids(self, session: str) -> Ids:
        self._session = session or self._session
        self.first_session = self.first_session or self._session
        return Ids("" if self._session == self.first_session else meanings.digest(self._session, 4))

    def take(self, reading: Reading) -> None:
        for envelope in reading.envelopes:
            self.now = max(self.now, envelope.time / 1e9)
            payload, ids = envelope.payload, self.ids(envelope.session)
            if isinstance(payload, UserEvent):
                self._add_user_event(envelope, payload, ids)
            elif envelope.kind == "task":
                self.tasks.take(payload, envelope.is_definition, envelope.time, ids)
            else:
                self._entities.take(envelope.kind, payload, envelope.is_definition, ids)

    def release(self, elapsed: float = 0.0, everything: bool = False) -> Output:
        """The events that are ready, each given once. With `everything`, nothing is held back."""
        self.now += elapsed
        until = math.inf if everything else self.now
        self._entities.release(self.now, until)
        for event in self._out.observed:
            if event.name == "actor.alive":
                self.tasks.actor_alive(event)
            elif event.name in _JOB_ENDINGS:
                self._ended_jobs.set((event.entity_id or "", event.time), self.now)
        self.tasks.release(self.now, until)
        for job_id, time in self._ended_jobs.take_due(until):
            self.tasks.end_job(job_id, time)
        output = Output(sorted(self._out.observed, key=lambda event: event.time), list(self._out.inferred))
        self._out.observed.clear()
        self._out.inferred.clear()
        return output

    def recall(self, event: Event) -> None:
        """Take in what an earlier run stored, so that it is not written again and its stories can go on."""
        if event.entity == "task":
            self.tasks.recall(event)
        else:
            self._entities.recall(event)

    def _add_user_event(self, envelope: Envelope, given: UserEvent, ids: Ids) -> None:
        task_id = ids.task(given.task_id)
        attempt = self.tasks.find(task_id) if task_id else None
        event = EventRecord(
            envelope.time, given.name, task_id, attempt.label if attempt else None, severity=given.severity,
            job_id=ids.derived(given.job_id), node_id=ids.random(given.node_id),
            worker_id=ids.random(given.worker_id),
            attributes=given.attributes, message=given.message and clip(given.message),
        )  # fmt: skip
        if self._entities.is_new(event):
            self._out.observed.append(event)


def gap(bad: int, problem: str, time: int) -> EventRecord:
    return EventRecord(
        time, "telemetry.gap", None, reason="UNREADABLE",
        attributes={"count": bad, "kind": "events", "source": "ray"},
        message=f"{bad} of Ray's events could not be read. The first: {problem}",
    )  # fmt: skip
