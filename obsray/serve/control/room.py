"""Whether a new version fits on the cluster, and which old replica must give way for it."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from obsray.serve.control.records import Replica
from obsray.serve.control.scheduling import Demand, Node, Planner, Resources, covers
from obsray.serve.spec import DeploymentSpec

_ANYWHERE = "anywhere"


def demand_of(name: str, spec: DeploymentSpec) -> Demand:
    options = spec.options
    selector = dict(options.ray_actor_options.get("label_selector") or {})
    if accelerator := options.ray_actor_options.get("accelerator_type"):
        selector["ray.io/accelerator-type"] = accelerator
    return Demand(name, options.resources(), selector, options.max_replicas_per_node)


def _sum(parts: Iterable[Resources]) -> dict[str, float]:
    whole: dict[str, float] = collections.defaultdict(float)
    for name, amount in (pair for part in parts for pair in part.items()):
        whole[name] += amount
    return dict(whole)


def _held(spec: DeploymentSpec) -> Resources:
    return _sum(spec.options.placement_group_bundles or [spec.options.resources()])


class Room:
    """The nodes and one application's placed replicas, at one moment.

    The controller does not know which nodes hold a placement group's bundles. For an application that has
    any, the whole cluster therefore counts as one node.
    """

    def __init__(
        self, nodes: Mapping[str, Node], replicas: Sequence[Replica], specs: Iterable[DeploymentSpec]
    ) -> None:
        self._nodes = [node for node in nodes.values() if not node.draining]
        usable = {node.id for node in self._nodes}
        self._replicas = [replica for replica in replicas if replica.node_id in usable]
        every = (*specs, *(replica.spec for replica in replicas))
        self._pooled = any(spec.options.placement_group_bundles for spec in every)
        if self._pooled:
            total, free = _sum(n.total for n in self._nodes), _sum(n.free for n in self._nodes)
            self._nodes = [Node(_ANYWHERE, total, free)]

    def _demand(self, spec: DeploymentSpec) -> Demand:
        return Demand(spec.name, _held(spec)) if self._pooled else demand_of(spec.name, spec)

    def _on(self, node: Node) -> list[Replica]:
        return [replica for replica in self._replicas if self._pooled or replica.node_id == node.id]

    def lacking(self, needed: Sequence[DeploymentSpec], leaving: Iterable[Replica]) -> str:
        """Which of the needed replicas would have no node even once `leaving` have gone. Empty if all fit."""
        gone, nodes, staying = {replica.id for replica in leaving}, [], []
        for node in self._nodes:
            here = self._on(node)
            freed = [_held(replica.spec) for replica in here if replica.id in gone]
            nodes.append(dataclasses.replace(node, free=_sum([node.free, *freed])))
            staying += [(replica.spec.name, node.id) for replica in here if replica.id not in gone]
        planner = Planner(nodes, pack=True)
        for name, node_id in staying:
            planner.count(name, node_id, {})
        chosen = planner.place([self._demand(spec) for spec in needed])
        left = [spec for spec, node_id in zip(needed, chosen, strict=True) if node_id is None]
        needs = {s.name: ", ".join(f"{name}: {amount:g}" for name, amount in _held(s).items()) for s in left}
        return " and ".join(
            f"{count} more of the replicas of {name} ({needs[name] or 'no resources'} each)"
            for name, count in collections.Counter(spec.name for spec in left).items()
        )

    def has_room_for(self, spec: DeploymentSpec) -> bool:
        return not self.lacking([spec], ())

    def in_the_way(self, spec: DeploymentSpec, candidates: Sequence[Replica]) -> Replica | None:
        """The first of `candidates` that holds what a replica lacks, on a node where they hold enough."""
        demand = self._demand(spec)
        helpful = set()
        for node in filter(demand.suits, self._nodes):
            here, ids = self._on(node), {replica.id for replica in candidates}
            if self._too_full(node, demand, [replica for replica in here if replica.id in ids]):
                continue
            short = [name for name, need in demand.resources.items() if not covers(node.free, {name: need})]
            crowded = sum(r.spec.name == spec.name for r in here) >= (demand.max_per_node or math.inf)
            helpful |= {
                replica.id
                for replica in here
                if any(_held(replica.spec).get(name) for name in short)
                or (crowded and replica.spec.name == spec.name)
            }
        return next((replica for replica in candidates if replica.id in helpful), None)

    def _too_full(self, node: Node, demand: Demand, leaving: Sequence[Replica]) -> bool:
        siblings = sum(r.spec.name == demand.deployment for r in self._on(node))
        siblings -= sum(r.spec.name == demand.deployment for r in leaving)
        free = _sum([node.free, *(_held(replica.spec) for replica in leaving)])
        return not covers(free, demand.resources) or siblings >= (demand.max_per_node or math.inf)
