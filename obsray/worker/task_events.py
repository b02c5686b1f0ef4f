"""The events that an owner writes about its tasks and queues. The first two are written for every call."""

import itertools
import time
from typing import Any

from obsray.common import ids
from obsray.telemetry import recorder
from obsray.telemetry.journal import Journal
from obsray.telemetry.records import EventRecord
from obsray.transport.messages.base import Failure, Wait
from obsray.transport.messages.calls import Reply
from obsray.worker.task import Queue, Task, makers_of

_MAX_LINKS = 32


class TaskEvents:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._append = journal.append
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
        self._append(
            EventRecord(
                task.submitted, "task.submitted", task.task_id, recipe.label, task.attempt,
                None, None, None, trace_id, None, attributes,
            )
        )  # fmt: skip

    def finished(self, task: Task, reply: Reply) -> tuple[str, str]:
        """Returns the attempt's trace and span."""
        record = self._final("task.finished", task, reply)
        self._append(record)
        return record.trace_id or "", record.span_id or ""

    def ended(self, task: Task, failure: Failure, reply: Reply | None, extra: dict[str, Any]) -> str | None:
        """`task.failed`, or `task.cancelled` if `extra` has no `will_retry`."""
        record = self._final("task.failed" if "will_retry" in extra else "task.cancelled", task, reply, extra)
        record.reason, record.message, record.caused_by = (
            failure.reason,
            recorder.clip(failure.message),
            failure.caused_by,
        )
        record.severity = "warning" if extra.get("will_retry") else None
        return self._journal.append_named(record)

    def waiting(self, task: Task, wait: Wait) -> None:
        self._append(
            EventRecord(
                time.time_ns(), "task.waiting", task.task_id, task.recipe.label, task.attempt,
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
            recorder.append(recorder.event("queue.cleared", queue.queue_id, attributes=version))
            return
        recorder.record(
            "queue.waiting", queue.queue_id, label=first.recipe.label, reason=wait.reason, message=wait.message,
            severity="warning" if wait.reason == "INFEASIBLE" else None,
            attributes={**wait.attributes, **version, "tasks": count},
        )  # fmt: skip

    def _final(
        self, name: str, task: Task, reply: Reply | None, extra: dict[str, Any] | None = None
    ) -> EventRecord:
        attributes: dict[str, Any] = {"submitted": task.submitted}
        if task.ready:
            attributes["ready"] = task.ready
        if task.leased:
            attributes["leased"] = task.leased
        if task.sent:
            attributes["sent"] = task.sent
        if reply is not None and reply.started:
            attributes["started"] = reply.started
            attributes["ended"] = reply.ended
        if task.queue.actor_id is not None:
            attributes["actor"] = task.queue.actor_id
        trace_id = task_id = task.task_id
        if task.trace is not None or task.inputs or task.parent is not None:
            trace_id = _add_relations(task, attributes)
        if extra:
            attributes.update(extra)
        link, attempt = task.link, task.attempt
        return EventRecord(
            time.time_ns(), name, task_id, task.recipe.label, attempt, None,
            link.node_id if link else None, link.worker_id if link else None,
            trace_id, ids.span_id(task_id, attempt) if attempt else task_id[16:], attributes,
        )  # fmt: skip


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
