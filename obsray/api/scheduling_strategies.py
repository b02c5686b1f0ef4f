"""Values for the `scheduling_strategy` option."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from obsray.base import resources
from obsray.runtime.scheduling import labels
from obsray.wire.messages.base import Demand

if TYPE_CHECKING:
    from obsray.util.placement_group import PlacementGroup


class PlacementGroupSchedulingStrategy:
    """Run inside a placement group: in one bundle, or with the index -1 in any."""

    def __init__(
        self,
        placement_group: "PlacementGroup | None",
        placement_group_bundle_index: int = -1,
        placement_group_capture_child_tasks: bool | None = None,
    ) -> None:
        self.placement_group = placement_group
        self.placement_group_bundle_index = placement_group_bundle_index
        self.placement_group_capture_child_tasks = placement_group_capture_child_tasks

    def constrain(self, demand: Demand, label: str) -> None:
        group, index = self.placement_group, self.placement_group_bundle_index
        if group is None or group.is_empty:
            return
        if not -1 <= index < group.bundle_count:
            raise ValueError(
                f"bundle index {index} is not in a placement group of {group.bundle_count} bundles"
            )
        bundles = group.bundle_specs if index < 0 else [group.bundle_specs[index]]
        if all(resources.lacking(resources.to_units(bundle), demand.resources) for bundle in bundles):
            raise ValueError(
                f"{label} needs {resources.describe(demand.resources)}, which fits none of the bundles {bundles}"
            )
        demand.strategy, demand.target, demand.bundle = "GROUP", group.id.hex(), index


class NodeAffinitySchedulingStrategy:
    """Run on one node, waiting while it is busy. If it has gone or is too small: fail, or if `soft` go elsewhere."""

    def __init__(
        self,
        node_id: str,
        soft: bool,
        _spill_on_unavailable: bool = False,
        _fail_on_unavailable: bool = False,
    ) -> None:
        self.node_id = node_id if isinstance(node_id, str) else node_id.hex()
        if not self.node_id or self.node_id.lower().strip("0123456789abcdef"):
            raise ValueError(f"node_id must be a node's id in hex, not {node_id!r}")
        if (_spill_on_unavailable and not soft) or (_fail_on_unavailable and soft):
            raise ValueError(
                "_spill_on_unavailable needs soft=True, and _fail_on_unavailable needs soft=False"
            )
        self.soft = soft
        self._spill, self._fail = _spill_on_unavailable, _fail_on_unavailable

    def constrain(self, demand: Demand, label: str) -> None:
        demand.strategy, demand.target, demand.soft = "NODE", self.node_id.lower(), self.soft
        demand.if_busy = "spill" if self._spill else "fail" if self._fail else "wait"


class In:
    """Matches a node whose label has one of these values."""

    condition: str

    def __init__(self, *values: str) -> None:
        self.condition = f"in({','.join(values)})"


class NotIn(In):
    """Matches a node whose label has none of these values."""

    def __init__(self, *values: str) -> None:
        self.condition = f"!in({','.join(values)})"


class Exists(In):
    """Matches a node that has the label."""

    def __init__(self) -> None:
        self.condition = labels.ANY


class DoesNotExist(In):
    """Matches a node that does not have the label."""

    def __init__(self) -> None:
        self.condition = f"!{labels.ANY}"


class NodeLabelSchedulingStrategy:
    """The older form of `label_selector`. Nodes that also meet `soft` are preferred."""

    def __init__(self, hard: Mapping[str, In], *, soft: Mapping[str, In] | None = None) -> None:
        self.hard, self.soft = hard, soft

    def constrain(self, demand: Demand, label: str) -> None:
        hard, soft = (
            {key: each.condition for key, each in (part or {}).items()} for part in (self.hard, self.soft)
        )
        demand.selectors = [{**soft, **hard}, hard] if soft else [hard]
