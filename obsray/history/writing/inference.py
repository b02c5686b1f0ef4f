"""What dead processes left open, when to close it, and why. No I/O and no clock."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from obsray.base import ids
from obsray.history import merge
from obsray.history.model import Event, Record
from obsray.telemetry import catalogue
from obsray.telemetry.records import EventRecord, Writer

SHIPPING_GRACE = 2.0
"""Seconds that a dead node's journals get to begin arriving, before its tasks are closed."""
_REMEMBERED_ENDINGS = 2000
_ORDERLY = ("SHUTDOWN", "JOB_ENDED")
_CARRIED_OVER = ("parent", "actor", "arguments", "parent_span", "links", "sampled")


class Cause(NamedTuple):
    reason: str
    message: str
    event_id: str | None = None


SHUTDOWN = Cause("SHUTDOWN", "the cluster was shut down")
CLUSTER_LOST = Cause("CLUSTER_LOST", "the cluster ended without recording how this ended")


class OpenEntities:
    """Everything but tasks: the event that decides each open entity's state, and recent endings."""

    def __init__(self, explanation_grace: float) -> None:
        self.open: defaultdict[str, dict[str, Event]] = defaultdict(dict)
        self.dead_nodes: dict[str, float] = {}
        """When each was first known to be dead."""
        self.states: Counter[tuple[str, str]] = Counter()
        self.shut_down = False
        self.has_backlog: Callable[[str], bool] = lambda node_id: False
        """Whether more of a dead node's records are on their way."""
        self._grace = explanation_grace
        self._ended: defaultdict[str, OrderedDict[str, Event]] = defaultdict(OrderedDict)
        self._unexplained: dict[str, float] = {}
        self._held: dict[str, Event] = {}
        """Objects that are tensors in their writer's memory, and so end with it."""

    def keys(self) -> list[tuple[str, str]]:
        return [(entity, entity_id) for entity, events in self.open.items() for entity_id in events]

    def observe(self, events: Iterable[Event], now: float) -> None:
        for event in events:
            if event.entity_id is None or event.state is None:
                continue
            old = self.discard(event.entity, event.entity_id) or self._ended[event.entity].pop(
                event.entity_id, None
            )
            latest = merge.in_life_order([old, event])[-1] if old else event
            if merge.leaves_open(latest):
                self.open[event.entity][event.entity_id] = latest
                self.states[latest.entity, latest.state or ""] += 1
                self.shut_down &= not (old is None and _is_head(latest))
                if latest.entity == "object" and "transport" in latest.attributes:
                    self._held[event.entity_id] = latest
            else:
                self._remember(event.entity_id, latest, now)
                self.shut_down |= _is_head(old) and latest.reason == "SHUTDOWN"

    def _remember(self, entity_id: str, ending: Event, now: float) -> None:
        ended = self._ended[ending.entity]
        ended[entity_id] = merge.outline(ending)
        if ending.entity == "node":
            self.dead_nodes.setdefault(entity_id, now)
        elif len(ended) > _REMEMBERED_ENDINGS:
            ended.popitem(last=False)

    def discard(self, entity: str, entity_id: str) -> Event | None:
        if old := self.open[entity].pop(entity_id, None):
            self.states[old.entity, old.state or ""] -= 1
            self._held.pop(entity_id, None)
        return old

    def node_is_gone(self, node_id: str | None, now: float, grace: float = SHIPPING_GRACE) -> bool:
        if node_id is None or node_id not in self.dead_nodes:
            return False
        return now - self.dead_nodes[node_id] >= grace and not self.has_backlog(node_id)

    def fate_of(self, writer: Writer, sealed: bool, now: float) -> Cause | None:
        """Why what this writer kept has ended. `None` while it lives, or the reason may still arrive."""
        if not sealed and not self.node_is_gone(writer.node_id, now):
            return None
        cause = self._explain(writer)
        if cause is None:
            if now - self._unexplained.setdefault(writer.id, now) < self._grace:
                return None
            reason = "DRIVER_DIED" if writer.source == "driver" else "OWNER_DIED"
            cause = Cause(reason, f"its owner, {writer.source} {ids.short(writer.id)}, has gone")
        self._unexplained.pop(writer.id, None)
        return cause

    def _explain(self, writer: Writer) -> Cause | None:
        is_driver = writer.source == "driver"
        own = (
            self._ended["job"].get(writer.job_id or "") if is_driver else self._ended["worker"].get(writer.id)
        )
        node = self._ended["node"].get(writer.node_id)
        if node and (own is None or own.inferred or own.reason in ("NODE_DIED", "DRIVER_DIED", "PREEMPTED")):
            return self._node_cause(node)
        if own is None:
            return None
        if own.reason == "SHUTDOWN":
            return SHUTDOWN._replace(event_id=own.id)
        if own.reason == "NODE_DIED":
            return Cause("NODE_DIED", f"its owner's node {ids.short(writer.node_id)} died", own.id)
        if own.reason == "DRIVER_DIED":
            return Cause("DRIVER_DIED", "its job's driver died", own.id)
        if own.entity == "job" or own.reason == "JOB_ENDED":
            return Cause("JOB_ENDED", "its job ended", own.id)
        detail = f": {own.message}" if own.message else ""
        return Cause("OWNER_DIED", f"its owner, worker {ids.short(writer.id)}, ended{detail}", own.id)

    @staticmethod
    def _node_cause(death: Event) -> Cause:
        node = f"node {ids.short(death.entity_id or '')}"
        if death.reason == "SHUTDOWN":
            return Cause("SHUTDOWN", f"{node} was shut down", death.id)
        if death.reason in ("PREEMPTED", "DRAINED"):
            return Cause(death.reason, f"{node} was drained", death.id)
        return Cause("NODE_DIED", f"{node} died", death.id)

    def abandoned(self, is_sealed: Callable[[str], bool], now: float) -> dict[tuple[str, str], Cause]:
        """Open entities that nobody is left to end."""
        found = {
            ("worker", worker_id): self._node_cause(self._ended["node"][event.node_id])
            for worker_id, event in (self.open["worker"].items() if self.dead_nodes else ())
            if event.node_id and self.node_is_gone(event.node_id, now)
        }
        for object_id, event in self._held.items():
            writer = Writer(event.writer, event.source, event.node_id or "", 0, event.job_id)
            if cause := self.fate_of(writer, is_sealed(event.writer), now):
                found["object", object_id] = cause
        for entity in self.open.keys() - catalogue.listed("LASTING_ENTITIES"):
            for entity_id, event in self.open[entity].items():
                # A library may go on from a new process, but not once its job has ended.
                job_has_ended = event.job_id in self._ended["job"]
                if job_has_ended or entity == "queue":
                    source = "driver" if job_has_ended else event.source
                    writer = Writer(event.writer, source, event.node_id or "", 0, event.job_id)
                    if cause := self.fate_of(writer, is_sealed(event.writer), now):
                        found[entity, entity_id] = cause
        return found


def _is_head(event: Event | None) -> bool:
    return event is not None and event.entity == "node" and bool(event.attributes.get("head"))


def _ending_name(entity: str, orderly: bool) -> str | None:
    if entity == "queue":
        return "queue.cleared"
    finals = [spec for spec in catalogue.events().values() if spec.entity == entity and spec.final]
    unsuccessful = [spec for spec in finals if spec.state not in ("FINISHED", "SUCCEEDED")]
    fitting = [spec for spec in unsuccessful if ("FAILED" in (spec.state or "")) != orderly]
    return next((spec.name for spec in fitting or unsuccessful), None)


def ending_for(record: Record, cause: Cause, time: int) -> EventRecord | None:
    """The event that closes an open record; `None` if its entity has no way to end."""
    orderly = cause.reason in _ORDERLY
    name = _ending_name(record.entity, orderly)
    if name is None:
        return None
    ending = EventRecord(
        max(time, record.transitions[-1].time), name, record.entity_id, record.label, record.attempt,
        record.job_id, record.node_id, record.worker_id, record.trace_id, record.span_id,
        reason=cause.reason, message=cause.message, caused_by=cause.event_id,
    )  # fmt: skip
    if record.entity == "task":
        _complete_task_ending(ending, record)
    elif "version" in record.attributes:
        ending.attributes = {"version": record.attributes["version"]}
    if record.entity == "node" and not orderly:
        ending.severity = "error"
    return ending


def _complete_task_ending(ending: EventRecord, record: Record) -> None:
    """A task's final event stands alone: its span and its metrics come from nothing else."""
    ending.attributes = {key: record.attributes[key] for key in _CARRIED_OVER if key in record.attributes}
    ending.attributes["submitted"] = record.started
    if started := next((step.time for step in record.transitions if step.state == "RUNNING"), None):
        ending.attributes["started"] = started
    if ending.name == "task.failed":
        ending.attributes["will_retry"] = False
    if ending.reason == "OWNER_DIED" and record.worker_id == record.writer and "actor" in record.attributes:
        # A constructor is recorded by the worker that runs it.
        ending.reason = "WORKER_DIED"
        ending.message = (ending.message or "").replace("its owner, ", "its process, ", 1)
    task_id = record.entity_id or ""
    if len(task_id) == ids.TASK_ID_LENGTH and not task_id.strip("0123456789abcdef"):
        ending.trace_id = record.trace_id or task_id
        ending.span_id = record.span_id or ids.span_id(task_id, record.attempt or 0)
