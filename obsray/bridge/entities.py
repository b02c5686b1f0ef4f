"""Ray's events of nodes, workers, actors, jobs and placement groups as ours. No I/O."""

import posixpath
from collections.abc import Callable
from typing import Any, NamedTuple

from obsray.base.tables import Recent
from obsray.bridge import meanings
from obsray.bridge.envelopes import Cause, Payload, Transition, identity
from obsray.bridge.meanings import Failure, Ids, Node
from obsray.bridge.memory import Deadlines
from obsray.history.model import Event
from obsray.telemetry import catalogue
from obsray.telemetry.records import EventRecord

MOST_REMEMBERED = 100_000

_NO_CAUSE = Cause()
_ENTITY = {"driver_job": "job", "submission_job": "job"}
_FIRST = (
    "node.alive",
    "worker.alive",
    "actor.pending",
    "job.pending",
    "job.running",
    "placement_group.pending",
)
"""The events that carry a definition."""

Key = tuple[str, str]


class Definition(NamedTuple):
    label: str | None = None
    job_id: str | None = None
    node_id: str | None = None
    attributes: dict[str, Any] = {}  # noqa: RUF012
    hidden: bool = False


def _define(kind: str, payload: Payload, ids: Ids) -> Definition:
    if kind == "node":
        return Definition(
            payload.hostname, attributes={"labels": payload.labels, "host": payload.node_ip_address}
        )
    if kind == "worker":
        return Definition(
            None, None, ids.random(payload.node_id), {"pid": payload.pid}, payload.worker_type == "DRIVER"
        )
    if kind == "driver_job":
        return Definition(
            _script(payload.entrypoint), None, ids.random(payload.driver_node_id), {"pid": payload.driver_pid}
        )
    if kind == "submission_job":
        return Definition(payload.submission_id, attributes={"submission_id": payload.submission_id})
    if kind == "placement_group":
        bundles = [bundle.unit_resources for bundle in payload.bundles]
        details = {"bundles": bundles, "strategy": payload.strategy, "detached": payload.is_detached}
        return Definition(payload.name, ids.derived(payload.creator_job_id), attributes=details)
    details = {
        "class": payload.class_name, "name": payload.name, "namespace": payload.ray_namespace,
        "resources": meanings.resources(payload.required_resources),
        "label_selector": payload.label_selector, "placement_group": ids.derived(payload.placement_group_id),
    }  # fmt: skip
    given = {key: value for key, value in details.items() if value} | {"detached": payload.is_detached}
    return Definition(payload.name or payload.class_name, ids.derived(payload.job_id), attributes=given)


def _script(entrypoint: str) -> str | None:
    """Only the program's name is kept, since its arguments can be secrets."""
    words = entrypoint.split(maxsplit=20)[:20]
    if "-m" in words[:-1][:3]:
        return words[words.index("-m") + 1][:200]
    name = next((word for word in words[:4] if word.endswith(".py")), words[0] if words else "")
    return posixpath.basename(name)[:200] or None


def _explain(event: EventRecord, name: str, failure: Failure) -> None:
    event.name, event.reason, event.message = name, failure.reason, failure.message
    event.attributes = (event.attributes or {}) | failure.attributes


def _node(event: EventRecord, step: Transition) -> None:
    event.node_id = event.entity_id
    if step.state == "DEAD":
        death = step.death_info or _NO_CAUSE
        _explain(
            event,
            "node.dead",
            Failure(meanings.NODE_DEATHS.get(death.reason), meanings.plain(death.reason_message), {}),
        )
        event.severity = None if event.reason in meanings.INTENDED else "error"
    elif step.alive_sub_state == "DRAINING":
        event.name = "node.draining"
    elif step.state in ("ALIVE", ""):
        head = "node:__internal_head__" in step.resources
        event.name, event.attributes = "node.alive", {"resources": step.resources, "head": head}


def _worker(event: EventRecord, step: Transition) -> None:
    event.worker_id = event.entity_id
    if step.state == "DEAD":
        death = step.death_info or _NO_CAUSE
        memory = {"memory": death.memory_used_bytes} if death.memory_used_bytes else {}
        crash = meanings.WORKER_CRASHES.get(death.exit_type)
        _explain(event, "worker.dead", Failure(crash, meanings.plain(death.exit_detail), memory))
        event.severity = "error" if crash else None
    elif step.state in ("ALIVE", ""):
        event.name = "worker.alive"


def _actor(event: EventRecord, step: Transition) -> None:
    # Ray's GCS gives no number to an actor's changes, but dates them all by one clock.
    event.attributes = {"version": event.time}
    if step.state in ("DEPENDENCIES_UNREADY", "PENDING_CREATION", ""):
        event.name = "actor.pending"
    elif step.state == "ALIVE":
        event.name, event.node_id, event.worker_id = (
            "actor.alive",
            Ids.random(step.node_id),
            Ids.random(step.worker_id),
        )
        event.attributes["pid"] = step.pid
    elif step.state == "RESTARTING":
        cause = step.restart_reason[:100] or "ACTOR_FAILURE"
        _explain(
            event, "actor.restarting", Failure(meanings.ACTOR_RESTARTS.get(cause), f"Ray reports {cause}", {})
        )
    elif step.state == "DEAD":
        _explain(event, "actor.dead", meanings.actor_failure(step.death_cause))
        event.severity = None if event.reason in meanings.INTENDED else "error"


def _driver_job(event: EventRecord, step: Transition) -> None:
    event.job_id = event.entity_id
    if step.state == "CREATED":
        event.name = "job.running"
    elif step.state == "FINISHED":
        event.name, event.message = "job.succeeded", "its driver ended; Ray does not say how"
    elif step.state == "SUCCEEDED":  # These two come from `obsray run`, which does know.
        event.name = "job.succeeded"
    elif step.state == "FAILED":
        _, message, details = meanings.raised(step.message)
        _explain(event, "job.failed", Failure("EXCEPTION", message, {"traceback": details["traceback"]}))


def _submission_job(event: EventRecord, step: Transition) -> None:
    event.job_id = event.entity_id
    if step.state in ("PENDING", "RUNNING", "STOPPED", "SUCCEEDED", "FAILED"):
        reason = "EXIT_CODE" if step.state == "FAILED" and step.driver_exit_code else None
        _explain(event, f"job.{step.state.lower()}", Failure(reason, meanings.plain(step.message), {}))


def _placement_group(event: EventRecord, step: Transition) -> None:
    event.attributes = {"version": event.time}
    stuck = {"INFEASIBLE": "INFEASIBLE", "NO_RESOURCES": "RESOURCES_BUSY"}.get(step.scheduling_state)
    if stuck and step.state in ("PENDING", "RESCHEDULING", ""):
        _explain(event, "placement_group.waiting", Failure(stuck, f"Ray reports {step.scheduling_state}", {}))
    elif step.state in ("PENDING", "CREATED", "RESCHEDULING", "REMOVED", ""):
        event.name = f"placement_group.{step.state.lower() or 'pending'}"
        if step.state == "CREATED":
            event.attributes["bundle_nodes"] = [
                Ids.random(placed.node_id) for placed in step.bundle_placements
            ]


_FILL: dict[str, Callable[[EventRecord, Transition], None]] = {
    "node": _node, "worker": _worker, "actor": _actor, "driver_job": _driver_job,
    "submission_job": _submission_job, "placement_group": _placement_group,
}  # fmt: skip


class Entities:
    """Holds the events of everything but tasks until Ray has defined their entity, and drops repeats."""

    def __init__(self, out: list[EventRecord]) -> None:
        self.nodes: Recent[str, Node] = Recent(MOST_REMEMBERED)
        """Those that take work."""
        self._out = out
        self._definitions: Recent[Key, Definition] = Recent(MOST_REMEMBERED)
        self._written: Recent[tuple[object, ...], None] = Recent(3 * MOST_REMEMBERED)
        self._held: dict[Key, list[EventRecord]] = {}
        self._touched: dict[Key, None] = {}
        self._deadlines: Deadlines[Key] = Deadlines()
        self._unplaced: dict[str, EventRecord] = {}
        self._placing: Deadlines[str] = Deadlines()

    def take(self, kind: str, payload: Payload, is_definition: bool, ids: Ids) -> None:
        raw = identity(kind, payload)
        if isinstance(raw, str):
            entity_id: str | None = meanings.digest(raw, 8)
        else:
            entity_id = ids.random(raw) if kind in ("node", "worker") else ids.derived(raw)
        if entity_id is None:
            return
        key = _ENTITY.get(kind, kind), entity_id
        if is_definition:
            self._definitions.put(key, _define(kind, payload, ids))
        for step in payload.state_transitions:
            event = EventRecord(int(step.timestamp), "", entity_id, job_id=ids.derived(payload.job_id))
            _FILL[kind](event, step)
            if event.name:
                self._held.setdefault(key, []).append(event)
        self._touched[key] = None

    def release(self, now: float, until: float) -> None:
        """Write the events of what has been defined, and of what has lacked a definition since `until`."""
        touched, self._touched = self._touched, {}
        for key in touched:
            if key in self._definitions:
                self._deadlines.clear(key)
                self._write(key, now)
            else:
                self._deadlines.set(key, now)
        for key in self._deadlines.take_due(until):
            self._write(key, now)
        for actor_id in self._placing.take_due(until):
            pending = self._unplaced.pop(actor_id, None)
            why = pending and meanings.why_unplaced(pending.attributes or {}, self.nodes)
            if pending and why and why.reason == "INFEASIBLE":
                event = EventRecord(pending.time, "", actor_id, pending.label, job_id=pending.job_id)
                _explain(
                    event,
                    "actor.waiting",
                    why._replace(attributes={**why.attributes, "version": pending.time}),
                )
                self._out.append(event)

    def is_new(self, event: EventRecord | Event) -> bool:
        """Ray sends a batch again when its answer is late, and has several states that are one of ours."""
        spec = catalogue.events().get(event.name)
        once = event.name in _FIRST or (spec is not None and spec.final)
        name = spec.entity if spec is not None and spec.final else event.name
        mark = (
            name,
            event.entity_id,
            None if once else event.reason if name.endswith(".waiting") else event.time,
        )
        if mark in self._written:
            return False
        self._written.put(mark, None)
        return True

    def recall(self, event: Event) -> None:
        self.is_new(event)
        self._follow_nodes(event)
        if event.name in _FIRST:
            definition = Definition(event.label, event.job_id, event.node_id, event.attributes)
            self._definitions.put((event.entity, event.entity_id or ""), definition)

    def _write(self, key: Key, now: float) -> None:
        definition = self._definitions.get(key, Definition())
        for event in sorted(self._held.pop(key, ()), key=lambda event: event.time):
            if definition.hidden or not self.is_new(event):
                continue
            event.label = (definition.label or "")[:1000] or None
            event.job_id, event.node_id = (
                event.job_id or definition.job_id,
                event.node_id or definition.node_id,
            )
            if event.name in _FIRST:
                event.attributes = definition.attributes | (event.attributes or {})
            self._follow_nodes(event)
            if event.name == "actor.pending":
                self._unplaced[key[1]] = event
                self._placing.set(key[1], now)
            else:
                self._unplaced.pop(key[1], None)
            self._out.append(event)

    def _follow_nodes(self, event: EventRecord | Event) -> None:
        details, node_id = event.attributes or {}, event.entity_id or ""
        if event.name == "node.alive":
            self.nodes.put(node_id, Node(details.get("resources", {}), details.get("labels", {})))
        elif event.name in ("node.draining", "node.dead"):
            self.nodes.pop(node_id, None)
