"""Where a worker stands in its run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TrainContext:
    """A worker's ranks and its run's name, as `train.get_context()` gives them."""

    experiment_name: str
    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    metadata: dict[str, Any] = field(default_factory=dict)

    def get_experiment_name(self) -> str:
        return self.experiment_name

    def get_world_rank(self) -> int:
        return self.world_rank

    def get_world_size(self) -> int:
        return self.world_size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_local_world_size(self) -> int:
        return self.local_world_size

    def get_node_rank(self) -> int:
        return self.node_rank

    def get_metadata(self) -> dict[str, Any]:
        return self.metadata


def assign_ranks(name: str, node_ids: Sequence[str], metadata: dict[str, Any]) -> list[TrainContext]:
    """A context for each worker, given each one's node. The ranks on one node are consecutive."""
    sizes = Counter(node_ids)
    node_ranks = {node_id: rank for rank, node_id in enumerate(sizes)}
    first, start = {}, 0
    for node_id, size in sizes.items():
        first[node_id], start = start, start + size
    seen: Counter[str] = Counter()
    contexts = []
    for node_id in node_ids:
        local = seen[node_id]
        seen[node_id] += 1
        contexts.append(
            TrainContext(
                name,
                first[node_id] + local,
                len(node_ids),
                local,
                sizes[node_id],
                node_ranks[node_id],
                metadata,
            )
        )
    return contexts
