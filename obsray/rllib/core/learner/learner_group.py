"""One learner in this process, or several actors that average their gradients at every step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import obsray
from obsray.rllib.core.batches import Array, Batch, shards
from obsray.rllib.core.learner.learner import Learner, Update
from obsray.rllib.core.rl_module.rl_module import RLModuleSpec

if TYPE_CHECKING:
    from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig


@contextlib.contextmanager
def _threads(cpus: float) -> Iterator[None]:
    """PyTorch starts a thread for each core, and they wait for one another whenever the runners have the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(int(cpus), 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


class LearnerActor:
    """One learner of a group, as an actor."""

    def __init__(
        self, config: "AlgorithmConfig", spec: RLModuleSpec, weights: dict[str, Array], rank: int
    ) -> None:
        if config.num_learners:
            torch.set_num_threads(max(int(config.learner_resources.get("CPU", 1)), 1))
            if config.seed is not None:
                torch.manual_seed(config.seed + rank)
        self.learner: Learner = config.get_learner_class()(config, spec, weights, rank)

    def begin(self, batch: Batch, timesteps: int) -> Array | dict[str, Any]:
        self._update: Update = self.learner.update(batch, timesteps)
        return self.advance(None)

    def advance(self, mean: Any) -> Array | dict[str, Any]:
        """The next array to average, or at the end the metrics."""
        try:
            return self._update.send(mean)
        except StopIteration as end:
            return dict(end.value)

    def apply(self, function: Callable[[Learner], Any]) -> Any:
        return function(self.learner)


class LearnerGroup:
    """An algorithm's learners, which all hold the same weights."""

    def __init__(self, config: "AlgorithmConfig", spec: RLModuleSpec, weights: dict[str, Array]) -> None:
        self._local = None if config.num_learners else LearnerActor(config, spec, weights, 0)
        self._actors: list[Any] = []
        self._cpus = config.num_cpus_for_main_process
        if config.num_learners:
            own = dict(config.learner_resources)
            kind = obsray.remote(LearnerActor).options(
                num_cpus=own.pop("CPU", 0), num_gpus=own.pop("GPU", 0), resources=own
            )
            self._actors = [kind.remote(config, spec, weights, rank) for rank in range(config.num_learners)]

    @property
    def local(self) -> Learner | None:
        return self._local.learner if self._local else None

    def update(self, batch: Batch, timesteps: int) -> dict[str, Any]:
        """Numbers in the metrics are the same on every learner.

        Arrays have a row for each step, and are joined.
        """
        replies: list[Any]
        if self._local:
            with _threads(self._cpus):
                replies = [self._local.begin(batch, timesteps)]
        else:
            parts = zip(self._actors, shards(batch, len(self._actors)), strict=True)
            replies = obsray.get([actor.begin.remote(shard, timesteps) for actor, shard in parts])
        while not isinstance(first := replies[0], dict):
            mean = obsray.put(np.mean(np.stack(replies), axis=0))
            replies = obsray.get(
                [actor.advance.options(enable_task_events=False).remote(mean) for actor in self._actors]
            )
        rows = [key for key, value in first.items() if isinstance(value, np.ndarray)]
        return first | {key: np.concatenate([reply[key] for reply in replies]) for key in rows}

    def foreach_learner(self, func: Callable[[Learner], Any]) -> list[Any]:
        if self._local:
            return [self._local.apply(func)]
        return list(obsray.get([actor.apply.remote(func) for actor in self._actors]))

    def _first(self, function: Callable[[Learner], Any]) -> Any:
        return (
            self._local.apply(function) if self._local else obsray.get(self._actors[0].apply.remote(function))
        )

    def get_weights(self) -> dict[str, Array]:
        return dict(self._first(lambda learner: learner.module.get_state()))

    def set_weights(self, weights: dict[str, Array]) -> None:
        self.foreach_learner(lambda learner: learner.module.set_state(weights))

    def get_state(self) -> dict[str, Any]:
        return dict(self._first(lambda learner: learner.get_state()))

    def set_state(self, state: dict[str, Any]) -> None:
        self.foreach_learner(lambda learner: learner.set_state(state))

    def shutdown(self) -> None:
        while self._actors:
            obsray.kill(self._actors.pop())
