"""The workers of one attempt: a placement group, and an actor in each of its bundles."""

import contextlib
from collections.abc import Callable
from typing import Any

import obsray
from obsray import ObjectRef
from obsray.api.scheduling_strategies import PlacementGroupSchedulingStrategy
from obsray.base import ids
from obsray.base.exceptions import RayError
from obsray.train.checkpoint import Checkpoint
from obsray.train.config import ScalingConfig
from obsray.train.context import TrainContext, assign_ranks
from obsray.train.failures import Failure
from obsray.train.storage import RunStorage
from obsray.train.worker import CONCURRENCY, Location, TrainWorker
from obsray.util.placement_group import placement_group, remove_placement_group

_KILL_SECONDS = 10


class WorkersFailed(Exception):
    """Some ranks failed, so the attempt ends."""

    def __init__(self, failures: list[Failure]) -> None:
        self.failures = failures


class WorkerGroup:
    """`actors`, `locations` and `contexts` are in rank order."""

    def __init__(self, scaling: ScalingConfig) -> None:
        self.scaling = scaling
        self.actors: list[Any] = []
        self.locations: list[Location] = []
        self.contexts: list[TrainContext] = []
        self.running: list[ObjectRef[Any]] = []
        selector = scaling.label_selector
        self.placement = placement_group(
            [scaling.bundle or {"bundle": 0.001}] * scaling.num_workers,
            scaling.placement_strategy,
            bundle_label_selector=[selector] * scaling.num_workers
            if isinstance(selector, dict)
            else selector,
        )

    def __len__(self) -> int:
        return len(self.actors)

    def start(
        self,
        name: str,
        storage: RunStorage,
        checkpoint: Checkpoint | None,
        runtime_env: dict[str, Any] | None,
        metadata: dict[str, Any],
    ) -> None:
        """Wait for room for all the workers, start them, and give them their ranks."""
        obsray.get(self.placement.ready())
        resources = self.scaling.additional_resources_per_worker
        worker: Any = obsray.remote(TrainWorker)
        options = {
            "num_cpus": self.scaling.num_cpus_per_worker,
            "num_gpus": self.scaling.num_gpus_per_worker,
            "memory": resources.pop("memory", None),
            "resources": resources,
            "max_concurrency": CONCURRENCY,
            "runtime_env": runtime_env,
        }
        for index in range(self.scaling.num_workers):
            strategy = PlacementGroupSchedulingStrategy(self.placement, index)
            self.actors.append(worker.options(scheduling_strategy=strategy, **options).remote())
        locations = self.gather([actor.locate.remote() for actor in self.actors])
        contexts = assign_ranks(name, [location.node_id for location in locations], metadata)
        order = sorted(range(len(self)), key=lambda index: contexts[index].world_rank)
        self.actors = [self.actors[index] for index in order]
        self.locations = [locations[index] for index in order]
        self.contexts = [contexts[index] for index in order]
        attempt_id = ids.random_id(4)
        self.gather([
            actor.join.remote(context, storage, attempt_id, checkpoint)
            for actor, context in zip(self.actors, self.contexts, strict=True)
        ])  # fmt: skip

    def actor_id(self, rank: int) -> str:
        return str(self.actors[rank]._actor_id.hex())

    def gather(self, refs: list[ObjectRef[Any]]) -> list[Any]:
        """Each rank's answer. Raises at the first failure, since the others may be waiting for that rank."""
        values, pending = {}, refs
        while pending:
            (ref,), pending = obsray.wait(pending)
            try:
                values[ref] = obsray.get(ref)
            except RayError as error:
                raise WorkersFailed([Failure(refs.index(ref), error)]) from None
        return [values[ref] for ref in refs]

    def execute_single_async(
        self, rank: int, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> ObjectRef[Any]:
        ref: ObjectRef[Any] = self.actors[rank].execute.remote(function, args, kwargs)
        return ref

    def execute_single(self, rank: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return obsray.get(self.execute_single_async(rank, function, *args, **kwargs))
        except RayError as error:
            raise WorkersFailed([Failure(rank, error)]) from None

    def execute_async(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[ObjectRef[Any]]:
        return [self.execute_single_async(rank, function, *args, **kwargs) for rank in range(len(self))]

    def execute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        return self.gather(self.execute_async(function, *args, **kwargs))

    def draining_nodes(self) -> list[str]:
        """Those of the group's nodes that are being drained, or have gone because they were."""
        ours = {location.node_id for location in self.locations}
        return [node["NodeID"] for node in obsray.nodes() if node["NodeID"] in ours and _is_drained(node)]

    def close(self) -> None:
        """Returns once the workers have stopped, so that none of them still writes a checkpoint."""
        with contextlib.suppress(RayError):
            for actor in self.actors:
                obsray.kill(actor)
            remove_placement_group(self.placement)
            if self.running:
                obsray.wait(self.running, num_returns=len(self.running), timeout=_KILL_SECONDS)


def _is_drained(node: dict[str, Any]) -> bool:
    return bool(node["State"] == "DRAINING" or (not node["Alive"] and node["DrainDeadline"]))
