"""What an attempt to place something comes to, and how that is put into words."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from obsray.common import ids, resources
from obsray.transport.messages.base import Holder, NodeView, Wait

_LISTED = 20


class Placed(NamedTuple):
    node_id: str


class Busy(NamedTuple):
    """These nodes could run it, and none has room now."""

    capable: list[NodeView]
    objections: dict[str, str]


class Infeasible(NamedTuple):
    objections: dict[str, str]


class Impossible(NamedTuple):
    """Waiting cannot help."""

    why: str


def explain(outcome: Busy | Infeasible, wanted: Mapping[str, int], group: str | None = None) -> Wait:
    counts = collections.Counter(outcome.objections.values())
    attributes: dict[str, Any] = {
        "resources": resources.to_floats(wanted),
        "ruled_out": dict(counts.most_common()),
        "nodes": dict(list(outcome.objections.items())[:_LISTED]),
    }
    needs = resources.describe(wanted)
    if group is not None:
        attributes["placement_group"] = group
        needs += f" in placement group {ids.short(group)}"
    nodes = f"{len(outcome.objections)} node{'' if len(outcome.objections) == 1 else 's'}"
    tally = f"Of {nodes}: " + ", ".join(f"{objection} ({count})" for objection, count in counts.most_common())
    if isinstance(outcome, Infeasible):
        if group is not None:
            return Wait("PLACEMENT_GROUP", f"needs {needs}, which is not placed", attributes)
        return Wait("INFEASIBLE", f"needs {needs}, and no node could run it. {tally}", attributes)
    attributes["holders"] = _holders(outcome.capable, wanted, group)
    return Wait("RESOURCES_BUSY", f"needs {needs}, which others hold. {tally}", attributes)


def _holders(nodes: Sequence[NodeView], wanted: Mapping[str, int], group: str | None) -> list[dict[str, Any]]:
    return [
        {**describe_holder(holder), "node_id": node.node_id}
        for node in nodes[:_LISTED]
        for holder in node.holders
        if holder.group == group and not wanted.keys().isdisjoint(holder.resources)
    ][:_LISTED]


def describe_holder(holder: Holder) -> dict[str, Any]:
    return {
        "entity": holder.entity,
        "entity_id": holder.entity_id,
        "label": holder.label,
        "resources": resources.to_floats(holder.resources),
    }
