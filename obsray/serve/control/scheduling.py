"""Which node a replica goes to, and which replicas go first when there are too many."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

Resources = Mapping[str, float]

_FIRST = ("GPU", "CPU", "memory")


@dataclasses.dataclass
class Node:
    """A node's resources and labels, as the controller last read them."""

    id: str
    total: Resources
    free: Resources
    head: bool = False
    host: str = ""
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    draining: bool = False
    deadline: float | None = None


@dataclasses.dataclass(frozen=True)
class Demand:
    """What one replica needs of a node."""

    deployment: str
    resources: Resources
    selector: Mapping[str, str] = dataclasses.field(default_factory=dict)
    max_per_node: int | None = None

    def suits(self, node: Node) -> bool:
        """Whether the node could run it when idle."""
        return (
            not node.draining
            and covers(node.total, self.resources)
            and all(_matches(node.labels.get(key), rule) for key, rule in self.selector.items())
        )


def covers(have: Resources, need: Resources) -> bool:
    return all(have.get(name, 0) + 1e-6 >= amount for name, amount in need.items())


def _matches(value: str | None, rule: str) -> bool:
    wanted = rule.removeprefix("!")
    values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
    return (value in [each.strip() for each in values]) != rule.startswith("!")


def _size(resources: Resources) -> tuple[float, ...]:
    custom = sum(amount for name, amount in resources.items() if name not in _FIRST)
    return (*(resources.get(name, 0) for name in _FIRST), custom)


class Planner:
    """One pass of placement. Free capacity is read once and debited, so a pass is O(replicas x nodes)."""

    def __init__(self, nodes: Iterable[Node], pack: bool) -> None:
        self._nodes = list(nodes)
        self._pack = pack
        self._free = {node.id: dict(node.free) for node in self._nodes}
        self._replicas: collections.Counter[str] = collections.Counter()
        self._siblings: collections.Counter[tuple[str, str]] = collections.Counter()

    def count(self, deployment: str, node_id: str, unaccounted: Resources) -> None:
        """Note a replica on a node. `unaccounted` is what it needs, if the node does not show that yet."""
        self._replicas[node_id] += 1
        self._siblings[deployment, node_id] += 1
        if (free := self._free.get(node_id)) is not None:
            for name, amount in unaccounted.items():
                free[name] = free.get(name, 0) - amount

    def place(self, demands: Sequence[Demand]) -> list[str | None]:
        """A node for each demand, or `None` where none has room. The largest choose first."""
        chosen: list[str | None] = [None] * len(demands)
        for index in sorted(range(len(demands)), key=lambda i: _size(demands[i].resources), reverse=True):
            demand = demands[index]
            fitting = [node for node in self._nodes if self._fits(demand, node)]
            if fitting:
                chosen[index] = best = min((self._rank(demand, node), node.id) for node in fitting)[1]
                self.count(demand.deployment, best, demand.resources)
        return chosen

    def _fits(self, demand: Demand, node: Node) -> bool:
        limit = demand.max_per_node
        return (
            (limit is None or self._siblings[demand.deployment, node.id] < limit)
            and covers(self._free[node.id], demand.resources)
            and demand.suits(node)
        )

    def _rank(self, demand: Demand, node: Node) -> tuple[float, ...]:
        if self._pack:
            free = self._free[node.id]
            return (not self._replicas[node.id], *(free.get(name, 0) for name in _FIRST))
        wastes_gpu = "GPU" in node.total and "GPU" not in demand.resources
        return self._siblings[demand.deployment, node.id], wastes_gpu, self._replicas[node.id], not node.head
