"""Which nodes a placement group's bundles go to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from obsray.base import resources
from obsray.runtime.scheduling.outcomes import Busy, Infeasible
from obsray.runtime.scheduling.scheduler import objection
from obsray.wire.messages.base import NodeView
from obsray.wire.messages.control import GroupSpec


class Stuck(NamedTuple):
    bundle: int
    wanted: dict[str, int]
    outcome: Busy | Infeasible


def place_bundles(
    spec: GroupSpec, placed: Sequence[str | None], nodes: Sequence[NodeView]
) -> dict[int, str] | Stuck:
    """A node for each bundle that has none in `placed`."""
    now = fit(spec, placed, nodes, free_for(spec.group_id, nodes))
    if isinstance(now, dict):
        return now
    ever = fit(spec, placed, nodes, unplaced_room(spec, placed, nodes))
    if isinstance(ever, dict):
        busy = [node for node in nodes if now.outcome.objections[node.node_id].endswith(" busy")]
        return now._replace(outcome=Busy(busy, now.outcome.objections))
    objections = {
        node_id: f"too little {why.removesuffix(' busy')} for all its bundles"
        if why.endswith(" busy")
        else why
        for node_id, why in ever.outcome.objections.items()
    }
    return ever._replace(outcome=Infeasible(objections))


def unplaced_room(
    spec: GroupSpec, placed: Sequence[str | None], nodes: Sequence[NodeView]
) -> dict[str, dict[str, int]]:
    """What each node would have free if it held only this group's placed bundles."""
    room = {node.node_id: dict(node.total) for node in nodes}
    for bundle, node_id in zip(spec.bundles, placed, strict=True):
        if node_id in room:
            resources.add(room[node_id], bundle, -1)
    return room


def free_for(group_id: str | None, nodes: Sequence[NodeView]) -> dict[str, Mapping[str, int]]:
    """What each node has free, less what it keeps for others."""
    return {
        node.node_id: resources.less(node.available, {} if node.claimant == group_id else node.claimed)
        for node in nodes
    }


def _size(bundle: Mapping[str, int]) -> tuple[int, ...]:
    custom = sum(units for name, units in bundle.items() if name not in ("GPU", "CPU", "memory"))
    return bundle.get("GPU", 0), custom, bundle.get("memory", 0), bundle.get("CPU", 0)


def fit(
    spec: GroupSpec,
    placed: Sequence[str | None],
    nodes: Sequence[NodeView],
    supply: Mapping[str, Mapping[str, int]],
) -> dict[int, str] | Stuck:
    """As `place_bundles`, given what each node has to offer."""
    missing = [index for index, node_id in enumerate(placed) if node_id is None]
    selectors = spec.selectors or [{}] * len(spec.bundles)
    missing.sort(key=lambda index: (bool(selectors[index]), _size(spec.bundles[index])), reverse=True)
    parts = [missing] if spec.strategy == "STRICT_PACK" else [[index] for index in missing]
    left = {node_id: dict(amounts) for node_id, amounts in supply.items()}
    used = [node_id for node_id in placed if node_id is not None]
    chosen: dict[int, str] = {}
    for part in parts:
        wanted: dict[str, int] = {}
        for index in part:
            resources.add(wanted, spec.bundles[index])
        objections, fitting = {}, []
        for node in nodes:
            why = next(filter(None, (objection(node, wanted, selectors[index]) for index in part)), None)
            if why is None and spec.strategy == "STRICT_SPREAD" and node.node_id in used:
                why = "has another of its bundles"
            if why is None and (name := resources.lacking(left[node.node_id], wanted)):
                why = f"{name} busy"
            if why is None:
                fitting.append(node.node_id)
            else:
                objections[node.node_id] = why
        if not fitting:
            return Stuck(part[0], wanted, Infeasible(objections))
        node_id = _pick(spec.strategy, fitting, used, left, wanted)
        resources.add(left[node_id], wanted, -1)
        used.append(node_id)
        chosen.update(dict.fromkeys(part, node_id))
    return chosen


def _pick(
    strategy: str,
    fitting: list[str],
    used: list[str],
    left: Mapping[str, Mapping[str, int]],
    wanted: Mapping[str, int],
) -> str:
    def room(node_id: str) -> int:
        return min(left[node_id][name] // units for name, units in wanted.items())

    if strategy.endswith("PACK"):
        return max(fitting, key=lambda node_id: (node_id in used, room(node_id)))
    if strategy == "STRICT_SPREAD":
        # Each node takes one bundle, so the tightest fit leaves the most choice for the rest.
        return min(fitting, key=lambda node_id: len(left[node_id]))
    return min(fitting, key=lambda node_id: (used.count(node_id), -room(node_id)))
