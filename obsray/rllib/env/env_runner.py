"""Steps a vector of environments with a module."""

import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import vector

from obsray.rllib.core.batches import Array, Batch
from obsray.rllib.core.columns import Columns
from obsray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from obsray.rllib.env import making
from obsray.rllib.env.env_context import EnvContext

if TYPE_CHECKING:
    from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig


class Episode(NamedTuple):
    """The return, length and duration of an episode that has ended."""

    total: float
    """Its return: the sum of its rewards, before any clipping."""
    length: int
    seconds: float


class Rollout(NamedTuple):
    """The steps that a runner has sampled, and the episodes that ended among them."""

    batch: Batch
    episodes: list[Episode]
    """Those that ended in it."""


class EnvRunner:
    """`module` is the learner's own where both are in one process, so that no weights need copying."""

    def __init__(
        self,
        config: "AlgorithmConfig",
        creator: making.Creator,
        spec: RLModuleSpec,
        worker_index: int = 0,
        seed: int | None = None,
        module: RLModule | None = None,
    ) -> None:
        self.config, self.worker_index = config, worker_index
        if worker_index:
            torch.set_num_threads(max(int(config.num_cpus_per_env_runner), 1))
            if seed is not None:
                torch.manual_seed(seed)
                np.random.seed(seed % (1 << 32))
        self.module = module or spec.build().eval()
        self.num_envs = config.num_envs_per_env_runner
        contexts = [
            EnvContext(config.env_config, worker_index, i, config.num_env_runners)
            for i in range(self.num_envs)
        ]
        kind: Any = vector.AsyncVectorEnv if config.vectorizes_in_processes else vector.SyncVectorEnv
        # An ended environment is reset within the same step, so that every row of a batch is a real
        # transition.
        self.env = kind(
            [functools.partial(making.make, creator, context) for context in contexts],
            autoreset_mode=vector.AutoresetMode.SAME_STEP,
        )
        self._next_id = int.from_bytes(os.urandom(7))
        self._reset(seed)

    def _reset(self, seed: int | None = None) -> None:
        self._obs, _ = self.env.reset(seed=seed)
        self._totals, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, dtype=np.int64)
        self._began = np.full(self.num_envs, time.monotonic())
        self._ids = self._next_id + np.arange(self.num_envs)
        self._next_id += self.num_envs

    def set_weights(self, weights: dict[str, Array]) -> None:
        self.module.set_state(weights)

    def apply(self, function: Callable[["EnvRunner"], Any]) -> Any:
        return function(self)

    def _act(self, obs: Array, explore: bool, timesteps: int) -> Batch:
        module, batch = self.module, {Columns.OBS: torch.from_numpy(obs)}
        outputs = (
            module.forward_exploration(batch, t=timesteps) if explore else module.forward_inference(batch)
        )
        chosen = {key: outputs[key] for key in _KEPT if key in outputs}
        if Columns.ACTIONS not in chosen:
            if Columns.ACTION_DIST_INPUTS not in chosen:
                raise KeyError(
                    f"{type(module).__name__} must return 'actions' or 'action_dist_inputs'; got "
                    f"{list(outputs)}"
                )
            kind = (
                module.get_exploration_action_dist_cls()
                if explore
                else module.get_inference_action_dist_cls()
            )
            distribution = kind.from_logits(chosen[Columns.ACTION_DIST_INPUTS])
            chosen[Columns.ACTIONS] = (distribution if explore else distribution.to_deterministic()).sample()
        return {key: tensor.detach().numpy() for key, tensor in chosen.items()}

    def _step(self, explore: bool, timesteps: int) -> tuple[Batch, dict[int, Episode]]:
        """One row for each environment, and the episodes that ended, by environment."""
        config, obs = self.config, _narrowed(self._obs)
        row = self._act(obs, explore, timesteps)
        space = self.env.single_action_space
        actions = making.for_env(row[Columns.ACTIONS], space, config.normalize_actions, config.clip_actions)
        self._obs, rewards, terminated, truncated, infos = self.env.step(actions)
        self._totals += rewards
        self._lengths += 1
        if config.clip_rewards:
            limit = config.clip_rewards
            rewards = np.sign(rewards) if limit is True else np.clip(rewards, -limit, limit)
        following = _narrowed(self._obs).copy()
        row |= {
            Columns.OBS: obs, Columns.NEXT_OBS: following, Columns.REWARDS: rewards.astype(np.float32),
            Columns.TERMINATEDS: terminated, Columns.TRUNCATEDS: truncated, Columns.EPS_ID: self._ids.copy(),
        }  # fmt: skip
        ended = {}
        for index in (terminated | truncated).nonzero()[0].tolist():
            following[index], now = infos["final_obs"][index], time.monotonic()
            ended[index] = Episode(
                float(self._totals[index]), int(self._lengths[index]), float(now - self._began[index])
            )
            self._totals[index], self._lengths[index], self._began[index] = 0, 0, now
            self._ids[index], self._next_id = self._next_id, self._next_id + 1
        return row, ended

    def sample(self, num_timesteps: int, timesteps: int = 0, explore: bool | None = None) -> Rollout:
        """At least so many steps, shared equally among the environments.

        Episodes carry on in the next call.
        """
        explore = self.config.explore if explore is None else explore
        rows = []
        episodes: list[Episode] = []
        for step in range(-(-num_timesteps // self.num_envs)):
            row, ended = self._step(explore, timesteps + step * self.num_envs)
            rows.append(row)
            episodes += ended.values()
        by_env = {key: np.array([row[key] for row in rows]).swapaxes(0, 1) for key in rows[0]}
        batch = {key: column.reshape(-1, *column.shape[2:]) for key, column in by_env.items()}
        if Columns.ACTION_DIST_INPUTS in batch and Columns.ACTION_LOGP not in batch:
            inputs, actions = (
                torch.from_numpy(batch[key]) for key in (Columns.ACTION_DIST_INPUTS, Columns.ACTIONS)
            )
            logp = self.module.get_exploration_action_dist_cls().from_logits(inputs).logp(actions)
            batch[Columns.ACTION_LOGP] = logp.detach().numpy()
        return Rollout(batch, episodes)

    def evaluate(self, count: int, in_episodes: bool, timesteps: int) -> tuple[list[Episode], int]:
        """Whole episodes from the start, and the steps that they took."""
        self._reset()
        # Each environment has a quota. Taking the first to end would favour short episodes.
        quotas = [len(share) for share in np.array_split(range(count), self.num_envs)]
        episodes, steps = [], 0
        while any(quotas) if in_episodes else steps < count:
            steps += self.num_envs
            for index, episode in self._step(self.config.explore, timesteps)[1].items():
                if quotas[index]:
                    quotas[index] -= 1
                    episodes.append(episode)
        return episodes, steps

    def stop(self) -> None:
        self.env.close()


_KEPT = (Columns.ACTIONS, Columns.ACTION_DIST_INPUTS, Columns.ACTION_LOGP)


def _narrowed(obs: Array) -> Array:
    """Networks are float32, and many environments are not."""
    return obs.astype(np.float32) if obs.dtype == np.float64 else obs
