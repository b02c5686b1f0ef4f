"""Whole algorithms, with their runner and learner in this process."""

import contextlib
import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from obsray import tune
from obsray.rllib.algorithms import DQN, Algorithm, DQNConfig, PPOConfig
from obsray.rllib.callbacks.callbacks import RLlibCallback
from obsray.rllib.core.rl_module import RLModule, RLModuleSpec
from obsray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from obsray.rllib.core.rl_module.torch import TorchRLModule
from obsray.train.storage import StorageError
from tests.rllib.environments import Aim, Counter, Echo

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-format-1"


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def ppo(env, **training):
    return (
        PPOConfig()
        .environment(env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(**{"lr": 0.01, "train_batch_size_per_learner": 256, "num_epochs": 4, **training})
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[16], vf_share_layers=False))
        .debugging(seed=0)
    )


def dqn(env, **training):
    return (
        DQNConfig()
        .environment(env)
        .env_runners(num_envs_per_env_runner=4)
        .training(
            lr=0.01, hiddens=[], num_steps_sampled_before_learning_starts=40, target_network_update_freq=40
        )
        .training(**training)
        .rl_module(model_config={"fcnet_hiddens": [16]})
        .reporting(min_sample_timesteps_per_iteration=200)
        .debugging(seed=0)
    )


@contextlib.contextmanager
def running(source):
    algorithm = source if isinstance(source, Algorithm) else source.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def returns(algorithm, iterations):
    return [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(iterations)]


def same_weights(left, right):
    ours, theirs = left.get_state(), right.get_state()
    return all(np.array_equal(ours[name], theirs[name]) for name in ours)


def test_ppo_learns_cartpole():
    with running(
        ppo("CartPole-v1", train_batch_size_per_learner=1024, lambda_=0.9, vf_clip_param=1e6)
    ) as algorithm:
        curve = returns(algorithm, 12)
    assert curve[0] < 40
    assert max(curve) > 120


def test_ppo_learns_a_continuous_action_within_its_bounds():
    with running(ppo(Aim).evaluation(evaluation_config=PPOConfig.overrides(explore=False))) as algorithm:
        returns(algorithm, 10)
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] > -0.4


def test_dqn_learns_to_act_on_nested_observations():
    with running(dqn(Echo)) as algorithm:
        assert returns(algorithm, 2)[0] < 0.5
        assert algorithm.evaluate()["env_runners"]["episode_return_min"] == 1
        assert algorithm.get_module().forward_inference({"obs": torch.eye(3)})["actions"].tolist() == [
            0,
            1,
            2,
        ]


@pytest.mark.parametrize("n_step", [1, 2])
def test_dqn_finds_the_true_values(n_step):
    with running(dqn(Counter, gamma=0.5, n_step=n_step, training_intensity=8)) as algorithm:
        returns(algorithm, 4)
        values = algorithm.get_module().compute_q_values({"obs": torch.tensor([[0.0], [1], [2]])})["qf_preds"]
    assert values.detach().numpy() == pytest.approx(np.array([[1.75] * 2, [1.5] * 2, [1] * 2]), abs=0.1)


def test_a_seed_repeats_a_run():
    def curve(seed):
        with running(ppo("CartPole-v1").debugging(seed=seed)) as algorithm:
            return returns(algorithm, 2)

    assert curve(3) == curve(3) != curve(4)


def test_a_result_has_rllibs_keys():
    class Marking(RLlibCallback):
        def on_train_result(self, *, algorithm, result, **kwargs):
            result["marked"] = algorithm.iteration

    config = ppo(Counter, lr=[[0, 0.01], [1024, 0.0]]).evaluation(
        evaluation_interval=2, evaluation_duration=11
    )
    with running(config.callbacks(Marking)) as algorithm:
        first, second = algorithm.train(), algorithm.train()
    assert ("evaluation" in first, second["training_iteration"], second["marked"]) == (False, 2, 2)
    assert second["num_env_steps_sampled_lifetime"] == 512
    runners = second["env_runners"]
    assert (runners["episode_return_mean"], runners["episode_len_max"], runners["num_env_steps_sampled"]) == (
        3,
        3,
        256,
    )
    assert runners["num_episodes_lifetime"] == 8 * (64 // 3)
    assert second["evaluation"]["env_runners"]["num_episodes"] == 11
    learner = second["learners"]["default_policy"]
    assert learner["default_optimizer_learning_rate"] == pytest.approx(0.005)
    assert {"policy_loss", "vf_loss", "entropy", "mean_kl_loss", "total_loss", "vf_explained_var"} <= set(
        learner
    )
    assert {"env_runner_sampling_timer", "learner_update_timer", "synch_weights"} <= set(second["timers"])


def test_a_users_module_gets_each_pass_for_its_purpose():
    passes = set()

    class Mine(TorchRLModule):
        def setup(self):
            self.layer = torch.nn.Linear(self.observation_space.shape[0], self.model_config["actions"] + 1)

        def _logits(self, name, batch):
            passes.add((name, torch.is_grad_enabled()))
            return {"action_dist_inputs": self.layer(batch["obs"])[:, 1:]}

        def _forward_inference(self, batch, **kwargs):
            return self._logits("inference", batch)

        def _forward_exploration(self, batch, **kwargs):
            return self._logits("exploration", batch)

        def _forward_train(self, batch, **kwargs):
            return self._logits("train", batch)

        def compute_values(self, batch, embeddings=None):
            return self.layer(batch["obs"])[:, 0]

    tune.register_env("echo", lambda config: Echo(config))
    config = ppo("echo", lr=0.1).rl_module(rl_module_spec=RLModuleSpec(Mine, model_config={"actions": 3}))
    with running(config.evaluation(evaluation_config={"explore": False})) as algorithm:
        returns(algorithm, 3)
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 1
        assert [env.unwrapped.config.vector_index for env in algorithm.env_runner.env.envs] == list(range(8))
    assert passes == {("inference", False), ("exploration", False), ("train", True)}


def test_images_go_through_convolutions():
    class Picture(gymnasium.Env):
        observation_space = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        action_space = spaces.MultiDiscrete([2, 3])

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            assert self.action_space.contains(action)
            return self.observation_space.sample(), 0.0, False, False, {}

    with running(ppo(lambda _: Picture(), train_batch_size_per_learner=16, minibatch_size=8)) as algorithm:
        assert math.isnan(returns(algorithm, 1)[0])
        assert any(isinstance(layer, torch.nn.Conv2d) for layer in algorithm.get_module().modules())


@pytest.mark.parametrize("make", [ppo, dqn])
def test_a_restored_algorithm_learns_exactly_as_the_saved_one_would(make, tmp_path):
    config = make(Echo).training(shuffle_batch_per_epoch=False)
    with running(config) as saved:
        returns(saved, 1)
        path = saved.save_to_path(tmp_path / "saved")
        batch = saved.local_replay_buffer.sample(32)[1] if isinstance(saved, DQN) else saved.sample(256)
        module = RLModule.from_checkpoint(Path(path, "learner_group/learner/rl_module/default_policy"))
        assert same_weights(module, saved.get_module())
        saved.learn(batch)
        with running(Algorithm.from_checkpoint(path)) as loaded, running(config.debugging(seed=9)) as other:
            other.restore_from_path(path)
            for algorithm in (loaded, other):
                algorithm.learn(batch)
                assert same_weights(algorithm.get_module(), saved.get_module())
                assert algorithm.train()["training_iteration"] == 2


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    with running(ppo(Echo)) as saved, running(ppo(Counter)) as other, running(dqn(Echo)) as another:
        saved.save_to_path(tmp_path)
        with pytest.raises(ValueError, match="other layers"):
            other.restore_from_path(tmp_path)
        with pytest.raises(ValueError, match="checkpoint of PPO"):
            another.restore_from_path(tmp_path)
        with pytest.raises(FileNotFoundError, match="not a checkpoint"):
            other.restore_from_path(tmp_path / "nowhere")
        (tmp_path / "rllib_checkpoint.json").write_text(json.dumps({"format": 2}))
        with pytest.raises(StorageError, match="format 2"):
            saved.restore_from_path(tmp_path)


def test_the_first_checkpoint_format_is_read():
    with running(Algorithm.from_checkpoint(FIXTURE)) as algorithm:
        assert algorithm.train()["training_iteration"] == 2


def test_a_loss_that_is_not_a_number_is_raised_before_it_spoils_the_weights():
    config = ppo(lambda config: gymnasium.wrappers.TransformReward(Echo(), lambda _: math.nan))
    with running(config) as algorithm:
        with pytest.raises(FloatingPointError, match="NaN in rewards"):
            algorithm.train()
        assert all(np.isfinite(array).all() for array in algorithm.get_module().get_state().values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PPOConfig().training(num_epoch=3), r"There is `training\(num_epochs=...\)`"),
        (lambda: PPOConfig().env_runners(seed=3), r"`debugging\(seed=...\)`"),
        (lambda: PPOConfig().framework("tf2"), "framework='tf2' is not supported"),
        (lambda: DQNConfig().training(noisy=True), "noisy=True is not supported"),
        (lambda: PPOConfig().callbacks(on_episode_end=print), "on_episode_end"),
        (lambda: PPOConfig().build_algo(), "no environment"),
        (lambda: ppo("CartPoel-v1").build_algo(), "known neither"),
        (lambda: ppo(Echo, minibatch_size=999).build_algo(), "minibatch_size"),
        (lambda: ppo(Echo, lr=[[5, 0.1]]).build_algo(), "`lr` must be"),
        (lambda: ppo(Echo).rl_module(model_config={"use_lstm": True}).build_algo(), "use_lstm"),
        (lambda: dqn(Aim).build_algo(), "Discrete action space"),
    ],
)
def test_a_configuration_that_cannot_work_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make()
