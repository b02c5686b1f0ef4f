"""What an attempt to place something comes to, and how that is put into words."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from obsray.base import ids, resources
from obsray.runtime.scheduling.node_index import Objections
from obsray.wire.messages.base import Holder, NodeView, Wait

_LISTED = 20
DETAILED = 4
"""Of the waiters of one kind, this many at the front are told who holds what they need."""
CLAIM_AFTER = 1.0
"""How long work waits before resources may be kept for it."""
CLAIM = "claim"
"""As a holder's entity: waiting work, for which these resources are being kept."""


class Placed(NamedTuple):
    node_id: str


class Busy(NamedTuple):
    """These nodes could run it, and none has room now."""

    capable: Sequence[NodeView]
    objections: Mapping[str, str]
    keeping: Sequence[NodeView] | None = None
    """If it is known: the only ones that might have room, but for what they keep for other work."""


class Infeasible(NamedTuple):
    objections: Mapping[str, str]


class Impossible(NamedTuple):
    """Waiting cannot help."""

    why: str


def explain(
    outcome: Busy | Infeasible, wanted: Mapping[str, int], group: str | None = None, *, detailed: bool = True
) -> Wait:
    """Unless it is `detailed`, it says only what stays true while running work comes and goes."""
    counts, listed = _summary(outcome.objections, detailed)
    attributes: dict[str, Any] = {
        "resources": resources.to_floats(wanted),
        "ruled_out": dict(counts.most_common()),
        "nodes": listed,
    }
    needs = resources.describe(wanted)
    if group is not None:
        attributes["placement_group"] = group
        needs += f" in placement group {ids.short(group)}"
    nodes = f"{counts.total()} node{'' if counts.total() == 1 else 's'}"
    tally = f"Of {nodes}: " + ", ".join(f"{objection} ({count})" for objection, count in counts.most_common())
    if isinstance(outcome, Infeasible):
        if group is not None:
            return Wait("PLACEMENT_GROUP", f"needs {needs}, which is not placed", attributes)
        return Wait("INFEASIBLE", f"needs {needs}, and no node could run it. {tally}", attributes)
    if not detailed:
        attributes["in_line"] = True
        return Wait("RESOURCES_BUSY", f"needs {needs}, and waits behind earlier work. {tally}", attributes)
    attributes["holders"] = _holders(outcome.capable, wanted, group, claims=False)
    keeping = outcome.capable if outcome.keeping is None else outcome.keeping
    idle = (node for node in keeping if _would_fit_unclaimed(node, wanted, group))
    if kept_for := _holders(idle, wanted, group, claims=True):
        attributes["kept_for"] = kept_for
        first = kept_for[0]["label"]
        message = f"needs {needs}, which is kept for {first}, whose turn it is. {tally}"
        return Wait("RESOURCES_BUSY", message, attributes)
    return Wait("RESOURCES_BUSY", f"needs {needs}, which others hold. {tally}", attributes)


def _summary(
    objections: Mapping[str, str], detailed: bool
) -> tuple[collections.Counter[str], dict[str, str]]:
    """How many nodes each objection stands against, and the objections to the first few nodes."""
    if isinstance(objections, Objections):
        counts, listed = collections.Counter(objections.counts()), objections.first(_LISTED)
    else:
        counts = collections.Counter(objections.values())
        listed = dict(itertools.islice(objections.items(), _LISTED))
    if detailed:
        return counts, listed
    vague = {why: "busy" if why.endswith(" busy") else why for why in counts}
    joined: collections.Counter[str] = collections.Counter()
    for why, count in counts.items():
        joined[vague[why]] += count
    return joined, {node_id: vague[why] for node_id, why in listed.items()}


def _would_fit_unclaimed(node: NodeView, wanted: Mapping[str, int], group: str | None) -> bool:
    pools = [node] if group is None else [each for each in node.bundles if each.group == group]
    return any(pool.claimed and resources.lacking(pool.available, wanted) is None for pool in pools)


def _holders(
    nodes: Iterable[NodeView], wanted: Mapping[str, int], group: str | None, claims: bool
) -> list[dict[str, Any]]:
    found = (
        {**describe_holder(holder), "node_id": node.node_id}
        for node in itertools.islice(nodes, _LISTED)
        for holder in sorted(node.holders, key=lambda holder: holder.entity_id)
        if holder.group == group
        and (holder.entity == CLAIM) == claims
        and not wanted.keys().isdisjoint(holder.resources)
    )
    return list(itertools.islice(found, _LISTED))


def describe_holder(holder: Holder) -> dict[str, Any]:
    return {
        "entity": holder.entity,
        "entity_id": holder.entity_id,
        "label": holder.label,
        "resources": resources.to_floats(holder.resources),
    }
