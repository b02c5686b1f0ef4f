"""DQN and its settings."""

import copy
from typing import Any

import gymnasium

from obsray.rllib.algorithms.algorithm import Algorithm
from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig
from obsray.rllib.algorithms.dqn.learner import TD_ERROR, DQNTorchLearner
from obsray.rllib.algorithms.dqn.module import DefaultDQNTorchRLModule
from obsray.rllib.core import batches
from obsray.rllib.core.rl_module.rl_module import RLModuleSpec
from obsray.rllib.core.schedules import Schedule, check_schedule, value_at
from obsray.rllib.utils.replay_buffers.buffers import (
    EpisodeReplayBuffer,
    NStep,
    PrioritizedEpisodeReplayBuffer,
)
from obsray.train.config import require_count

_BUFFERS = {kind.__name__: kind for kind in (EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer)}


class DQNConfig(AlgorithmConfig):
    """The settings of DQN. `build_algo()` makes the algorithm."""

    own_training_options = (
        "target_network_update_freq replay_buffer_config store_buffer_in_checkpoints epsilon "
        "adam_epsilon tau "
        "num_steps_sampled_before_learning_starts dueling hiddens double_q n_step training_intensity "
        "td_error_loss_fn"
    )
    default_module = DefaultDQNTorchRLModule
    default_learner = DQNTorchLearner

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or DQN)
        self.lr, self.grad_clip, self.min_sample_timesteps_per_iteration = 5e-4, 40.0, 1000
        self.evaluation_config = {"explore": False}
        self.epsilon: Schedule = [(0, 1.0), (10_000, 0.05)]
        self.target_network_update_freq, self.tau = 500, 1.0
        self.num_steps_sampled_before_learning_starts = 1000
        self.dueling, self.double_q, self.hiddens, self.n_step = True, True, [256], 1
        self.training_intensity: float | None = None
        self.td_error_loss_fn = "huber"
        self.store_buffer_in_checkpoints = False
        self.replay_buffer_config: dict[str, Any] = {
            "type": "PrioritizedEpisodeReplayBuffer", "capacity": 50_000, "alpha": 0.6, "beta": 0.4,
        }  # fmt: skip

    def default_model_config(self) -> dict[str, Any]:
        return {"dueling": self.dueling, "epsilon": self.epsilon, "head_fcnet_hiddens": self.hiddens}

    def validate(self) -> None:
        super().validate()
        check_schedule("epsilon", self.epsilon)
        require_count("n_step", self.n_step, 1)
        if self.td_error_loss_fn not in ("huber", "mse"):
            raise ValueError(f"`td_error_loss_fn` must be 'huber' or 'mse'; got {self.td_error_loss_fn!r}")
        if self.minibatch_size is not None or self.num_epochs != 1:
            raise ValueError("DQN takes no `minibatch_size` or `num_epochs`: use `training_intensity`")
        if self.total_train_batch_size % max(self.num_learners, 1):
            raise ValueError("`train_batch_size` must be a multiple of `num_learners`")
        if unknown := set(self.replay_buffer_config) - {"type", "capacity", "alpha", "beta"}:
            raise ValueError(f"`replay_buffer_config` does not support {sorted(unknown)}")

    def build_replay_buffer(self) -> EpisodeReplayBuffer:
        options = self.replay_buffer_config
        kind: Any = _BUFFERS.get(options["type"], options["type"])
        if not (isinstance(kind, type) and issubclass(kind, EpisodeReplayBuffer)):
            raise ValueError(f"The replay buffer's `type` must be one of {list(_BUFFERS)}; got {kind!r}")
        alpha = {"alpha": options["alpha"]} if issubclass(kind, PrioritizedEpisodeReplayBuffer) else {}
        return kind(options["capacity"], seed=self.seed, **alpha)


class DQN(Algorithm):
    """Deep Q-learning, from a replay buffer."""

    many_short_steps = True

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig(cls)

    def setup(self, config: Any) -> None:
        self.local_replay_buffer = config.build_replay_buffer()
        self._transitions = NStep(config.n_step, config.gamma)
        self._owed = 0.0
        super().setup(config)

    def check_spec(self, spec: RLModuleSpec) -> None:
        if not isinstance(spec.action_space, gymnasium.spaces.Discrete):
            raise ValueError(f"DQN needs a Discrete action space; got {spec.action_space}. PPO takes others")
        if not hasattr(spec.module_class, "compute_q_values"):
            raise TypeError(f"For DQN, {spec.module_class} must define `compute_q_values`: see QNetAPI")

    def training_step(self) -> None:
        config, buffer = self.config, self.local_replay_buffer
        length = config.n_step if config.rollout_fragment_length == "auto" else config.rollout_fragment_length
        steps = self.sample(length * config.num_envs_per_env_runner * max(config.num_env_runners, 1))
        if transitions := self._transitions(steps):
            buffer.add(transitions)
        # A restored algorithm has sampled enough long ago, but its buffer may be empty again.
        if buffer.added < max(config.num_steps_sampled_before_learning_starts, 1):
            return
        rows = config.total_train_batch_size
        self._owed += (
            batches.size(steps) * config.training_intensity / rows if config.training_intensity else 1
        )
        if self._owed < 1:
            return
        while self._owed >= 1:
            self._owed -= 1
            places, batch = buffer.sample(rows, value_at(config.replay_buffer_config["beta"], self.timesteps))
            buffer.update_priorities(places, self.learn(batch)[TD_ERROR])
        self.sync_weights()

    def step(self) -> dict[str, Any]:
        result, buffer = super().step(), self.local_replay_buffer
        return result | {
            "replay_buffer": {
                "num_env_steps_stored": len(buffer),
                "num_env_steps_added_lifetime": buffer.added,
            }
        }

    def get_state(self) -> dict[str, Any]:
        stored = self.config.store_buffer_in_checkpoints
        return super().get_state() | {"buffer": copy.deepcopy(self.local_replay_buffer) if stored else None}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if state["buffer"] is not None:
            self.local_replay_buffer = state["buffer"]
