"""The events that an owner writes about its tasks, queues and objects. Two are written for every call."""

import itertools
from typing import Any

from obsray.base import ids
from obsray.runtime.owner.effects import Effects
from obsray.runtime.owner.links import Link
from obsray.runtime.owner.task import Queue, Task, makers_of, owners_of
from obsray.telemetry.recorder import clip
from obsray.telemetry.records import EventRecord
from obsray.wire.messages.base import Failure, Wait
from obsray.wire.messages.calls import Reply

_MAX_LINKS = 32
_SMALL_INPUT = 1024


class Events:
    """Turns changes of state into records."""

    def __init__(self, effects: Effects) -> None:
        self._record, self._record_cause, self._now = effects.record, effects.record_cause, effects.wall_ns
        self._versions = itertools.count(1)

    def submitted(self, task: Task) -> None:
        recipe, queue = task.recipe, task.queue
        attributes: dict[str, Any] = {"queue": queue.queue_id}
        if queue.actor_id is not None:
            attributes["actor"] = queue.actor_id
        else:
            attributes["resources"] = recipe.resources
            if recipe.callee.placement_group is not None:
                attributes["placement_group"] = recipe.callee.placement_group
        if task.parent is not None:
            attributes["parent"] = task.parent
        if task.inputs and (makers := makers_of(task.inputs)):
            attributes["arguments"] = makers
        trace_id = task.trace.trace_id if task.trace else None
        self._record(
            EventRecord(
                task.submitted, "task.submitted", task.task_id, recipe.label, task.attempt,
                None, None, None, trace_id, None, attributes,
            )
        )  # fmt: skip

    def finished(self, task: Task, reply: Reply | None) -> None:
        self._record(self.final("task.finished", task, reply, task.link))

    def ended(
        self, name: str, task: Task, failure: Failure, reply: Reply | None, extra: dict[str, Any]
    ) -> str | None:
        record = self.final(name, task, reply, task.link, extra)
        record.reason, record.message = failure.reason, clip(failure.message)
        record.caused_by = failure.caused_by
        record.severity = "warning" if extra.get("will_retry") else None
        return self._record_cause(record)

    def waits_for_arguments(self, task: Task, address: str) -> None:
        inputs = task.inputs or []
        attributes = {"arguments": makers_of(inputs, pending_only=True)}
        if owners := owners_of((ref for _, ref in inputs), address):
            attributes["owners"] = owners
        if owners or attributes["arguments"]:
            self.waiting(task, Wait("DEPENDENCY", "waits for its arguments", attributes))

    def waiting(self, task: Task, wait: Wait) -> None:
        self._record(
            EventRecord(
                self._now(), "task.waiting", task.task_id, task.recipe.label, task.attempt,
                None, None, None, None, None, wait.attributes, wait.reason, wait.message,
            )
        )  # fmt: skip

    def queue_waits(self, queue: Queue, wait: Wait | None, first: Task | None, count: int) -> None:
        """The one place where a queue's reason changes."""
        if wait == queue.wait:
            return
        queue.wait = wait
        version = {"version": next(self._versions)}
        if wait is None or first is None:
            self._record(EventRecord(self._now(), "queue.cleared", queue.queue_id, attributes=version))
            return
        self._record(
            EventRecord(
                self._now(), "queue.waiting", queue.queue_id, first.recipe.label,
                reason=wait.reason, message=clip(wait.message),
                severity="warning" if wait.reason == "INFEASIBLE" else None,
                attributes={**wait.attributes, **version, "tasks": count},
            )
        )  # fmt: skip

    def object_lost(self, object_id: str, failure: Failure, will_rebuild: bool, **more: str) -> Failure:
        """Returns the same failure, as the cause of whatever follows from it."""
        event = EventRecord(
            self._now(), "object.lost", object_id, reason=failure.reason, message=clip(failure.message),
            caused_by=failure.caused_by,
            attributes={"task": ids.maker_of(object_id), "will_rebuild": will_rebuild, **more},
        )  # fmt: skip
        return Failure(failure.reason, failure.message, self._record_cause(event))

    def object_freed(self, object_id: str) -> None:
        self._record(EventRecord(self._now(), "object.freed", object_id, reason="OUT_OF_SCOPE"))

    def object_rebuilt(self, object_id: str) -> None:
        attributes = {"task": ids.maker_of(object_id)}
        self._record(EventRecord(self._now(), "object.reconstructed", object_id, attributes=attributes))

    def final(
        self,
        name: str,
        task: Task,
        reply: Reply | None,
        link: Link | None,
        extra: dict[str, Any] | None = None,
    ) -> EventRecord:
        """The event that ends an attempt. This does not write it."""
        attributes: dict[str, Any] = {"submitted": task.submitted}
        if task.ready:
            attributes["ready"] = task.ready
        if task.leased:
            attributes["leased"] = task.leased
        if task.sent:
            attributes["sent"] = task.sent
        if reply is not None and reply.started:
            attributes["started"] = reply.started
            attributes["ended"] = ended = reply.ended
            attributes["run_seconds"] = (
                (ended - reply.started) // 1000 / 1e6 if ended > reply.started else 0.0
            )
            attributes["cpu_seconds"] = reply.cpu_seconds
            if reply.peak_memory:
                attributes["peak_memory_bytes"] = reply.peak_memory
            if reply.blocked_seconds:
                attributes["blocked_seconds"] = round(reply.blocked_seconds, 6)
        if (task.inputs or task.data[_SMALL_INPUT - 1 : _SMALL_INPUT]) and (
            size := _input_bytes(task)
        ) >= _SMALL_INPUT:
            attributes["input_bytes"] = size
        if task.queue.actor_id is not None:
            attributes["actor"] = task.queue.actor_id
        trace_id = task_id = task.task_id
        if task.trace is not None or task.inputs or task.parent is not None:
            trace_id = _add_relations(task, attributes)
        if extra:
            attributes.update(extra)
        attempt = task.attempt
        return EventRecord(
            self._now(), name, task_id, task.recipe.label, attempt, None,
            link.node_id if link else None, link.worker_id if link else None,
            trace_id, ids.span_id(task_id, attempt) if attempt else task_id[16:], attributes,
        )  # fmt: skip


def _input_bytes(task: Task) -> int:
    size = len(task.data)
    for _, ref in task.inputs or ():
        if (value := ref._value) is not None:
            size += value.size or len(value.data or b"")
    return size


def _add_relations(task: Task, attributes: dict[str, Any]) -> str:
    """Returns the task's trace id."""
    links = []
    if task.parent is not None:
        attributes["parent"] = task.parent
    if task.inputs and (makers := makers_of(task.inputs)):
        attributes["arguments"] = makers
        links = list(dict.fromkeys(ref._link for _, ref in task.inputs[:_MAX_LINKS] if ref._link))
    if (trace := task.trace) is not None:
        if trace.span_id:
            attributes["parent_span"] = trace.span_id
        if trace.link:
            links.append(trace.link)
        if not trace.sampled:
            attributes["sampled"] = False
    if links:
        attributes["links"] = links
    return trace.trace_id if trace else task.task_id
