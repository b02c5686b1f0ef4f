"""The scheduler's policy, written as a look at every node. The real one, which has an index, must agree with it."""

import heapq
from collections.abc import Mapping

from obsray.base.resources import lacking, less
from obsray.runtime.scheduling.outcomes import Busy, Impossible, Infeasible, Placed
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler, Outcome, objection
from obsray.wire.messages.base import Demand, NodeView

_SPREAD_THRESHOLD = 0.5
_TOP_SHARE = 0.2


def likeliest(demand: Demand, busy: Busy) -> list[NodeView]:
    """The busy nodes that would have room if their tasks ended, as actors seldom do. Failing that, all."""
    if demand.strategy == "GROUP":
        return busy.capable
    hopeful = [n for n in busy.capable if lacking(less(n.total, n.lasting), demand.resources) is None]
    return hopeful or busy.capable


def _score(node: NodeView) -> float:
    used = max(
        (
            1 - node.available.get(name, 0) / total
            for name in ("CPU", "memory")
            if (total := node.total.get(name))
        ),
        default=0.0,
    )
    return used if used >= _SPREAD_THRESHOLD else 0.0


class PlainScan(ClusterResourceScheduler):
    def place(self, demand: Demand, home: str | None, *, stay: bool = False) -> Outcome:
        """`home` wins ties. With `stay` it wins whenever it has room: somebody has chosen it already."""
        found = self._search(demand)
        return Placed(self._choose(demand, found, home, stay).node_id) if isinstance(found, list) else found

    def obstacle(self, demand: Demand) -> Busy | Infeasible | Impossible | None:
        """Why `place` would find no node just now."""
        found = self._search(demand)
        return None if isinstance(found, list) else found

    def _search(self, demand: Demand) -> list[NodeView] | Busy | Infeasible | Impossible:
        if demand.strategy == "NODE" and (pinned := self._on_target(demand)) is not None:
            return [self.nodes.live[pinned.node_id]] if isinstance(pinned, Placed) else pinned
        first_busy: Busy | None = None
        ruled_out: dict[str, str] = {}
        for selector in demand.selectors or [{}]:
            free, capable, objections = self._sort_nodes(demand, selector)
            if free:
                return free
            if capable and first_busy is None:
                first_busy = Busy(capable, objections)
            ruled_out = ruled_out or objections
        return first_busy or Infeasible(ruled_out)

    def _sort_nodes(
        self, demand: Demand, selector: Mapping[str, str]
    ) -> tuple[list[NodeView], list[NodeView], dict[str, str]]:
        """Nodes with room, nodes that are only busy, and what stands against each that has no room."""
        free, capable, objections = [], [], {}
        in_group = demand.strategy == "GROUP"
        needed = {} if in_group else {**demand.capacity, **demand.resources}
        for node in self.nodes.live.values():
            why = objection(node, needed, selector)
            supplies = [less(node.available, node.claimed)]
            if why is None and in_group:
                supplies = [
                    less(bundle.available, bundle.claimed)
                    for bundle in self.nodes.bundles(node.node_id, demand.target or "")
                    if demand.bundle in (-1, bundle.index) and lacking(bundle.total, demand.resources) is None
                ]
                why = None if supplies else "no such bundle"
            if why is None:
                shortages = [lacking(supply, demand.resources) for supply in supplies]
                if None in shortages:
                    free.append(node)
                    continue
                capable.append(node)
                why = f"{shortages[0]} busy"
            objections[node.node_id] = why
        return free, capable, objections

    def _choose(self, demand: Demand, free: list[NodeView], home: str | None, stay: bool) -> NodeView:
        if len(free) == 1:
            return free[0]
        settled = home if stay else demand.near
        for node in free:
            if node.node_id == settled:
                return node
        if demand.strategy == "SPREAD":
            return self._spread(free)
        if not demand.resources and home is None:
            return self._rng.choice(free)
        return self._hybrid(demand, free, home)

    def _spread(self, free: list[NodeView]) -> NodeView:
        chosen = min(free, key=lambda node: (node.node_id <= self._last_spread, node.node_id))
        self._last_spread = chosen.node_id
        return chosen

    def _hybrid(self, demand: Demand, free: list[NodeView], home: str | None) -> NodeView:
        """Pack nodes up to half full, then level them. Work that needs no GPU keeps off GPU nodes."""
        if "GPU" not in demand.resources:
            free = [node for node in free if not node.total.get("GPU")] or free
        count = max(1, int(len(self.nodes.live) * _TOP_SHARE))
        best = heapq.nsmallest(count, free, key=lambda node: (_score(node), node.node_id))
        for node in free:
            if node.node_id == home and _score(node) <= _score(best[0]):
                return node
        return self._rng.choice(best)
