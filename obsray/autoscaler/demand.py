"""The cluster's state as the planner wants it."""

from collections.abc import Collection

import msgspec

from obsray.autoscaler.packing import Shape
from obsray.autoscaler.scheduler import Demand, Group, Kind
from obsray.base import resources
from obsray.wire.messages.control import Backlog, ClusterState


class Request(msgspec.Struct):
    """One line of `request_resources`, as the key-value store holds it."""

    resources: dict[str, float]
    selector: dict[str, str]
    count: int


def waiting(state: ClusterState, kinds: Collection[Kind]) -> list[Demand]:
    return [_demand(backlog, kinds) for backlog in state.backlog if _a_node_would_help(backlog)]


def groups(state: ClusterState) -> list[Group]:
    found = []
    for group in state.pending_groups:
        selectors = group.selectors or [{}] * len(group.bundles)
        shapes = [Shape(bundle, selector) for bundle, selector in zip(group.bundles, selectors, strict=True)]
        views = (node.view for node in state.nodes)
        occupied = frozenset(v.node_id for v in views if any(b.group == group.group_id for b in v.bundles))
        found.append(Group(shapes, group.strategy, group.group_id, occupied=occupied))
    return found


def requested(stored: bytes | None) -> list[Demand]:
    requests = msgspec.json.decode(stored or b"[]", type=list[Request])
    return [
        Demand(Shape(resources.to_units(each.resources), each.selector), each.count, "request_resources")
        for each in requests
    ]


def describe(demand: Demand) -> str:
    needs = resources.describe(demand.shape.resources)
    if demand.shape.selector:
        needs += "; " + ", ".join(f"{key}={value}" for key, value in demand.shape.selector.items())
    if demand.source == "min_workers":
        return f"min_workers of {demand.label}"
    if demand.source == "placement_group":
        return f"placement group {(demand.entity_id or '')[:8]} ({demand.count} x {needs})"
    return f"{demand.count} x {demand.label or demand.source} ({needs})"


def combined(demands: Collection[Demand]) -> list[Demand]:
    """Equal demands as one, the most numerous first."""
    totals: dict[str, Demand] = {}
    for demand in demands:
        key = repr((demand.shape, demand.source, demand.label, demand.entity_id))
        before = totals[key].count if key in totals else 0
        totals[key] = msgspec.structs.replace(demand, count=before + demand.count)
    return sorted(totals.values(), key=lambda demand: -demand.count)


def as_attributes(demand: Demand) -> dict[str, object]:
    optional = {"selector": demand.shape.selector, "label": demand.label, "entity_id": demand.entity_id}
    fixed = {
        "source": demand.source,
        "resources": resources.to_floats(demand.shape.resources),
        "count": demand.count,
    }
    return fixed | {key: value for key, value in optional.items() if value}


def _a_node_would_help(backlog: Backlog) -> bool:
    tied = backlog.demand.strategy == "GROUP" or (
        backlog.demand.strategy == "NODE" and not backlog.demand.soft
    )
    return not tied and backlog.reason in ("INFEASIBLE", "RESOURCES_BUSY")


def _demand(backlog: Backlog, kinds: Collection[Kind]) -> Demand:
    asked = backlog.demand
    needs = {name: amount for name, amount in (asked.capacity | asked.resources).items() if amount}
    choices = [Shape(needs, selector) for selector in asked.selectors or [{}]]
    possible = (shape for shape in choices if any(shape.fits(kind.resources, kind.labels) for kind in kinds))
    # Any number of actors that take nothing fit on one node.
    count = backlog.count if any(asked.resources.values()) else 1
    return Demand(next(possible, choices[0]), count, "work", backlog.label)
