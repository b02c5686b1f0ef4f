"""Which node a task or an actor goes to."""

import random
from collections.abc import Mapping
from typing import NamedTuple

from obsray.base import ids
from obsray.base.resources import lacking, less
from obsray.runtime.scheduling import labels
from obsray.runtime.scheduling.bitsets import slots
from obsray.runtime.scheduling.node_index import NodeIndex, Nodes, Objections
from obsray.runtime.scheduling.outcomes import Busy, Impossible, Infeasible, Placed
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.wire.messages.base import Demand, NodeView

Outcome = Placed | Busy | Infeasible | Impossible

_TOP_SHARE = 0.2


def objection(node: NodeView, wanted: Mapping[str, int], selector: Mapping[str, str]) -> str | None:
    """Why this node could not take the work even if it were idle."""
    if node.state != "ALIVE":
        return "draining"
    if selector and (key := labels.unmet(selector, node.labels)) is not None:
        return f"label {key}"
    if (name := lacking(node.total, wanted)) is not None:
        return f"too little {name}" if node.total.get(name) else f"no {name}"
    return None


class _Sorted(NamedTuple):
    """The masks of the nodes that could run some work and of those with room, and what stands against the rest."""

    capable: int
    free: int
    objections: Objections


class ClusterResourceScheduler:
    """Chooses a node for a demand. The GCS and each raylet have one, which only their loop touches."""

    def __init__(self, nodes: ClusterResourceManager, rng: random.Random) -> None:
        self.nodes = nodes
        self._rng = rng
        self._last_spread = ""

    def place(self, demand: Demand, home: str | None, *, stay: bool = False) -> Outcome:
        """`home` wins ties. With `stay` it wins whenever it has room: somebody has chosen it already."""
        if stay and demand.strategy in ("DEFAULT", "SPREAD") and self._has_room(home, demand):
            return Placed(home or "")
        found = self._search(demand)
        return Placed(self._choose(demand, found, home, stay)) if isinstance(found, int) else found

    def obstacle(self, demand: Demand) -> Busy | Infeasible | Impossible | None:
        """Why `place` would find no node just now."""
        found = self._search(demand)
        return None if isinstance(found, int | Placed) else found

    def where_to_wait(self, demand: Demand, busy: Busy, home: str) -> str:
        """A task waits at home, unless another node is likelier to have room for it."""
        index = self.nodes.index()
        hopeful = _likeliest(index, demand, busy)
        return home if hopeful & index.bit(home) else index.views[next(slots(hopeful))].node_id

    def soonest(self, demand: Demand, busy: Busy) -> str:
        """The busy node that should have room soonest: the one with the most tasks."""
        index = self.nodes.index()
        return index.with_most_tasks(_likeliest(index, demand, busy)).node_id

    def has_node_with_ports(self, demand: Demand) -> bool:
        """Whether the work would now be sent to a node that is not out of ports."""
        if demand.strategy == "GROUP" or (demand.strategy == "NODE" and not demand.soft):
            return False
        index = self.nodes.index()
        masks = (self._sort_nodes(index, demand, each).capable for each in demand.selectors or [{}])
        return bool(index.with_ports(next(filter(None, masks), 0)))

    def chosen_by(self, demand: Demand) -> tuple[int, ...]:
        """Equal for two demands whose selectors choose the same nodes, until a node joins or goes."""
        found = []
        for selector in demand.selectors:
            index = self.nodes.index()
            mask = index.live
            for key, condition in selector.items():
                mask = index.labelled(mask, key, condition)
            found.append(mask)
        return tuple(found)

    def _has_room(self, node_id: str | None, demand: Demand) -> bool:
        node = self.nodes.live.get(node_id or "")
        selector = demand.selectors[0] if demand.selectors else {}
        return (
            node is not None
            and not node.out_of_ports
            and objection(node, {**demand.capacity, **demand.resources}, selector) is None
            and lacking(less(node.available, node.claimed), demand.resources) is None
        )

    def _search(self, demand: Demand) -> int | Outcome:
        """The mask of the nodes with room, if there are any to choose from."""
        if demand.strategy == "NODE" and (pinned := self._on_target(demand)) is not None:
            return pinned
        index = self.nodes.index()
        tried = []
        for selector in demand.selectors or [{}]:
            tried.append(found := self._sort_nodes(index, demand, selector))
            if found.free:
                return found.free
        for capable, _, objections in tried:
            if capable:
                keeping = capable if demand.strategy == "GROUP" else index.keeping(capable, demand.resources)
                return Busy(Nodes(index.views, capable), objections, Nodes(index.views, keeping))
        return Infeasible(tried[0].objections)

    def _on_target(self, demand: Demand) -> Outcome | None:
        """`None` if the work is free to go elsewhere."""
        node = self.nodes.live.get(demand.target or "")
        name = f"node {ids.short(demand.target or '')}"
        if node is None:
            return None if demand.soft else Impossible(f"it is tied to {name}, which is not alive")
        if why := objection(node, demand.resources, demand.selectors[0] if demand.selectors else {}):
            if demand.soft:
                return None
            if node.state == "DRAINING":
                return Infeasible({node.node_id: why})
            return Impossible(f"it is tied to {name}, which cannot run it ({why})")
        if node.out_of_ports and demand.soft:
            return None
        if (short := lacking(less(node.available, node.claimed), demand.resources)) is None:
            return Placed(node.node_id)
        if demand.if_busy == "fail":
            return Impossible(f"it is tied to {name}, whose {short} is in use")
        return None if demand.if_busy == "spill" else Busy([node], {node.node_id: f"{short} busy"})

    def _sort_nodes(self, index: NodeIndex, demand: Demand, selector: Mapping[str, str]) -> _Sorted:
        """What `objection` says of one node, for all of them at once."""
        objections = Objections(index.views)
        narrow = objections.narrow
        capable = narrow(index.live, index.alive, "draining")
        for key, condition in selector.items():
            capable = narrow(capable, index.labelled(capable, key, condition), f"label {key}")
        if demand.strategy == "GROUP":
            return self._sort_bundles(index, demand, capable, objections)
        for name, units in {**demand.capacity, **demand.resources}.items():
            if (enough := index.total.at_least(capable, name, units)) != capable:
                some = narrow(capable, enough | index.total.at_least(capable, name, 1), f"no {name}")
                capable = narrow(some, enough, f"too little {name}")
        # If none has a port, the work goes to one of them all the same, and fails there with that reason.
        capable = narrow(capable, index.with_ports(capable) or capable, "no free port")
        free = capable
        for name, units in demand.resources.items():
            free = narrow(free, index.free.at_least(free, name, units), f"{name} busy")
        return _Sorted(capable, free, objections)

    def _sort_bundles(self, index: NodeIndex, demand: Demand, mask: int, objections: Objections) -> _Sorted:
        """Looks at each node that has a bundle which the work may use."""
        group, capable, free = demand.target or "", 0, 0
        for slot in slots(mask & index.with_bundle(group, demand.bundle)):
            shortages = [
                lacking(less(bundle.available, bundle.claimed), demand.resources)
                for bundle in self.nodes.bundles(index.views[slot].node_id, group)
                if demand.bundle in (-1, bundle.index) and lacking(bundle.total, demand.resources) is None
            ]
            capable |= bool(shortages) << slot
            if None in shortages:
                free |= 1 << slot
            elif shortages:
                objections.narrow(1 << slot, 0, f"{shortages[0]} busy")
        return _Sorted(objections.narrow(mask, capable, "no such bundle"), free, objections)

    def _choose(self, demand: Demand, free: int, home: str | None, stay: bool) -> str:
        index = self.nodes.index()
        if free.bit_count() == 1:
            return index.views[free.bit_length() - 1].node_id
        settled = home if stay else demand.near
        if settled is not None and free & index.bit(settled):
            return settled
        if demand.strategy == "SPREAD":
            self._last_spread = index.next_by_id(free, self._last_spread).node_id
            return self._last_spread
        if not demand.resources and home is None:
            return index.in_joining_order(free, self._rng.randrange(free.bit_count())).node_id
        return self._hybrid(index, demand, free, home)

    def _hybrid(self, index: NodeIndex, demand: Demand, free: int, home: str | None) -> str:
        """Pack nodes up to half full, then level them. Work that needs no GPU keeps off GPU nodes."""
        if "GPU" not in demand.resources:
            free = free ^ index.total.at_least(free, "GPU", 1) or free
        if home and free & index.bit(home) and not index.any_less_loaded(free, self.nodes.live[home]):
            return home
        best = min(max(1, int(len(self.nodes.live) * _TOP_SHARE)), free.bit_count())
        return index.in_order_of_load(free, self._rng.randrange(best)).node_id


def _likeliest(index: NodeIndex, demand: Demand, busy: Busy) -> int:
    """The busy nodes that would have room if their tasks ended, as actors seldom do. Failing that, all."""
    capable = index.mask_of(busy.capable)
    if demand.strategy == "GROUP":
        return capable
    return index.free_of_tasks.covering(capable, demand.resources) or capable
