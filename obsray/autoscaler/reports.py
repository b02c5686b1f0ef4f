"""The autoscaler's events, in words and attributes."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from obsray.autoscaler import demand
from obsray.autoscaler.config import ClusterConfig, NodeType
from obsray.autoscaler.machines import Machine
from obsray.autoscaler.scheduler import Blocked, Demand
from obsray.base import formatting, ids
from obsray.wire.messages.base import NodeView
from obsray.wire.messages.control import NodeStatus

DRAIN_PREFIX = "autoscaler: "
"""Starts the reason of each drain that the autoscaler asks for."""

_LISTED, _NAMED = 50, 3


class Report(msgspec.Struct, frozen=True):
    """One event for the monitor to write."""

    name: str
    message: str
    attributes: dict[str, Any] = {}
    reason: str | None = None
    node_id: str | None = None
    severity: str | None = None


def scaled_up(kind: NodeType, machine_ids: list[str], causes: Sequence[Demand]) -> Report:
    demands = demand.combined(causes)
    named = _first([demand.describe(each) for each in demands], ", ")
    nodes = "1 node" if len(machine_ids) == 1 else f"{len(machine_ids)} nodes"
    return Report(
        "autoscaler.scaled_up",
        f"launching {nodes} of type {kind.name} for {named}",
        {
            "node_type": kind.name,
            "count": len(machine_ids),
            "machines": machine_ids,
            "node_resources": kind.resources,
            "demand": [demand.as_attributes(each) for each in demands[:_LISTED]],
        },
    )


def scaled_down(kind: str, status: NodeStatus, why: str) -> Report:
    idle = why == "idle"
    state = f"idle for {formatting.seconds(status.idle_seconds)}" if idle else why
    return Report(
        "autoscaler.scaled_down",
        f"draining node {ids.short(status.view.node_id)} of type {kind}: {state}",
        {"node_type": kind, "node": status.view.node_id, "idle_seconds": status.idle_seconds},
        "IDLE" if idle else "MAX_WORKERS",
        status.view.node_id,
    )


def joined(machine: Machine, node_id: str, seconds: float) -> Report:
    message = f"node {ids.short(node_id)} of type {machine.kind} joined after {formatting.seconds(seconds)}"
    attributes = {**_of(machine), "node": node_id, "seconds": seconds}
    return Report("autoscaler.node_joined", message, attributes, node_id=node_id)


def launch_waiting(machine: Machine) -> Report:
    message = f"a node of type {machine.kind} has not started yet: {machine.note}"
    return Report("autoscaler.launch_waiting", message, {**_of(machine), "cause": machine.note})


def launch_failed(machine: Machine, cause: str, failures: int, pause: float) -> Report:
    return Report(
        "autoscaler.launch_failed",
        f"a node of type {machine.kind} failed to launch, and the type rests for {formatting.seconds(pause)}: {cause}",
        {**_of(machine), "cause": cause, "failures": failures, "backoff_seconds": pause},
        machine.reason or "LAUNCH_FAILED",
    )


def lost(machine: Machine, view: NodeView | None) -> Report:
    death = view.death if view else None
    drained = view is not None and view.drain_reason is not None
    node = f"node {ids.short(view.node_id)}" if view else "a node"
    cause = machine.note or (death.message if death else "its machine ended")
    return Report(
        "autoscaler.node_lost",
        f"{node} of type {machine.kind} has gone, and is replaced if it is needed: {cause}",
        {**_of(machine), "node": view and view.node_id, "cause": cause},
        machine.reason or (death.reason if death else "DRAINED" if drained else "NODE_DIED"),
        view.node_id if view else None,
    )


def blocked(entries: Sequence[Blocked], config: ClusterConfig, failures: Mapping[str, str]) -> Report:
    if not entries:
        return Report("autoscaler.unblocked", "no demand is blocked")
    listed = [(each, _obstacle(each, config, failures)) for each in entries[:_LISTED]]
    harmless = all(each.reason in ("UPSCALING_SPEED", "GPU_NODES_ONLY") for each in entries)
    return Report(
        "autoscaler.blocked",
        _first([f"no launch for {demand.describe(each.demand)}: {text}" for each, text in listed], "; "),
        {
            "demand": [
                {**demand.as_attributes(b.demand), "reason": b.reason, "why": text} for b, text in listed
            ]
        },
        entries[0].reason,
        severity="info" if harmless else None,
    )


def _obstacle(entry: Blocked, config: ClusterConfig, failures: Mapping[str, str]) -> str:
    if entry.reason == "MAX_WORKERS":
        limits = ", ".join(f"{config.workers[kind].max_workers} of type {kind}" for kind in entry.kinds)
        return f"max_workers is reached or would be passed ({limits}; {config.max_workers} in all)"
    if entry.reason == "BACKING_OFF":
        kind = next(kind for kind in entry.kinds if kind in failures)
        return f"launches of type {kind} fail and are tried again after a pause ({failures[kind]})"
    names = ", ".join(config.workers) or "it has none"
    return {
        "NO_NODE_TYPE": f"no worker type of the cluster file could hold it ({names})",
        "GPU_NODES_ONLY": "only a GPU node could be added, and it needs no GPU",
        "UPSCALING_SPEED": "upscaling_speed allows no more launches until some have joined",
    }[entry.reason]


def _of(machine: Machine) -> dict[str, Any]:
    return {"node_type": machine.kind, "machine": machine.id}


def _first(texts: Sequence[str], separator: str) -> str:
    more = [f"and {len(texts) - _NAMED} more"] if len(texts) > _NAMED else []
    return separator.join([*texts[:_NAMED], *more])
