"""What the GCS stores of its head, and what it does about the head before it. No I/O."""

from collections.abc import Callable, Iterator
from typing import Any

from obsray.base import formatting
from obsray.base.layout import HeadInfo
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.nodes import NodeTable
from obsray.runtime.gcs.succession import Cause, Succession
from obsray.telemetry.catalogue import heads
from obsray.telemetry.recorder import event
from obsray.telemetry.records import EventRecord
from obsray.wire.messages.base import Failure, NodeView, Part

_TABLE = "tenure"
_FATES: dict[Cause, str] = {
    "LEASE_EXPIRED": "stopped renewing its lease",
    "HANDED_OVER": "was stopped",
    "REBOOTED": "ended when its machine went down",
    "HEAD_DIED": "lost its processes",
}


class Tenure(Part):
    """The stored record of the newest head."""

    epoch: int
    ended: bool = False


def has_ended(load: Callable[[str, Any], Iterator[Any]]) -> bool:
    """Whether the stored cluster was shut down. One that could not be resumed when it began has no `Tenure`."""
    if (tenure := next(load(_TABLE, Tenure), None)) is not None:
        return bool(tenure.ended)
    return all(view.state == "DEAD" for view in load("nodes", NodeView))


def head_event(
    name: str, head: HeadInfo, wall_ns: int, attributes: dict[str, Any], **fields: Any
) -> EventRecord:
    version = head.epoch * 10**13 + wall_ns // 10**6  # Two heads' clocks may differ.
    attributes = {"epoch": head.epoch, "address": head.address, **attributes, "version": version}
    return event(name, heads.entity_id(head.cluster_id), label=head.address, attributes=attributes, **fields)


def begin(effects: Effects, nodes: NodeTable, head: HeadInfo, succession: Succession | None) -> float | None:
    """As a GCS starts. If it is its head's first, returns the seconds for which the cluster had no head."""
    stored = next(effects.load(_TABLE, Tenure), None)
    is_first, now = stored is None or stored.epoch != head.epoch, effects.wall_ns()
    if head.resumable and is_first:
        effects.save(_TABLE, "", Tenure(head.epoch))
    if succession is None or not is_first:
        if head.shared:  # After a restart too, since the last GCS may have died waiting.
            effects.record(head_event("head.active", head, now, {}))
        return None
    seconds, previous = max(now - succession.since, 0) / 1e9, succession.previous
    fate = f"the head{f' at {previous.address}' if previous else ''} {_FATES[succession.cause]}"
    attributes = {
        "cause": succession.cause, "seconds": round(seconds, 3),
        "previous_address": previous and previous.address, "previous_node": previous and previous.node_id,
    }  # fmt: skip
    change = head_event(
        "head.took_over" if head.shared else "head.resumed", head, now, attributes,
        message=f"{fate}, and the next carried on {formatting.seconds(seconds)} later",
        severity="info" if succession.cause == "HANDED_OVER" else "warning",
    )  # fmt: skip
    failure = Failure("NODE_DIED", fate, effects.record(change))
    earlier = [view.node_id for view in nodes.views.live.values() if view.head]
    for node_id in succession.dead_nodes:
        if node_id not in earlier:
            nodes.end(
                node_id,
                Failure("NODE_DIED", "its processes ended while there was no head", failure.caused_by),
            )
    for node_id in earlier:
        nodes.end(node_id, failure)
    return seconds


def end(effects: Effects, head: HeadInfo) -> None:
    if head.resumable:
        effects.save(_TABLE, "", Tenure(head.epoch, ended=True))
    if head.shared or head.epoch > 1:  # Otherwise the history has no event of the head.
        effects.record(head_event("head.stopped", head, effects.wall_ns(), {}, reason="SHUTDOWN"))
