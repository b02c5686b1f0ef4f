"""Advantages, targets and distributions, against cases worked out here."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from obsray.rllib.algorithms import DQNConfig, PPOConfig
from obsray.rllib.algorithms.ppo.advantages import advantages, run_ends
from obsray.rllib.core import distributions
from obsray.rllib.core.rl_module import RLModuleSpec
from obsray.rllib.core.rl_module.apis import ValueFunctionAPI
from obsray.rllib.core.rl_module.torch import TorchRLModule
from tests.rllib.environments import Counter


def test_advantages_match_a_case_worked_out_by_hand():
    """gamma = 0.5 and lambda = 0.5, so each error counts a quarter for the step before.

    terminated:  errors 1 + 0.5*4 - 2 = 1,  3 + 0 - 4 = -1         advantages 1 - 1/4,  -1
    truncated:   errors 0 + 0.5*2 - 1 = 0,  1 + 0.5*10 - 2 = 4     advantages 0 + 4/4,  4
    cut off:     error  2 + 0.5*6 - 3 = 2                          advantage 2
    """
    got = advantages(
        rewards=np.array([1.0, 3, 0, 1, 2]),
        values=np.array([2.0, 4, 1, 2, 3]),
        next_values=np.array([4.0, 99, 2, 10, 6]),
        terminateds=np.array([False, True, False, False, False]),
        ends=run_ends(np.array([7, 7, 8, 8, 9])),
        gamma=0.5,
        lambda_=0.5,
    )
    assert got.tolist() == [0.75, -1, 1, 4, 2]


class TenTimes(TorchRLModule, ValueFunctionAPI):
    """Values each observation, and each action in it, at ten times its number."""

    def setup(self):
        self.logits = torch.nn.Parameter(torch.zeros(2))

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.logits.expand(len(batch["obs"]), 2)}

    def compute_values(self, batch, embeddings=None):
        return 10 * batch["obs"][:, 0]

    def compute_q_values(self, batch):
        return {"qf_preds": 10 * batch["obs"].expand(-1, 2)}


def built(config, truncates):
    config.environment(Counter, env_config={"truncates": truncates}).training(gamma=0.5)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    return config.rl_module(rl_module_spec=RLModuleSpec(TenTimes)).build_algo()


@pytest.mark.parametrize(("truncates", "episode"), [(False, [1.75, 1.5, 1]), (True, [5.5, 9, 16])])
def test_ppo_bootstraps_from_the_last_observation_after_truncation_only(truncates, episode):
    algorithm = built(PPOConfig(), truncates)
    batch = algorithm.sample(8)
    assert batch["obs"].ravel().tolist() == [0, 1, 2, 0] * 2
    assert batch["new_obs"].ravel().tolist() == [1, 2, 3, 1] * 2
    prepared = algorithm.learner_group.local.prepare(
        {key: torch.tensor(column) for key, column in batch.items()}
    )
    assert prepared["value_targets"].tolist() == [*episode, 1 + 0.5 * 10] * 2
    algorithm.stop()


@pytest.mark.parametrize(("truncates", "last"), [(False, 1), (True, 1 + 0.5 * 30)])
def test_dqn_bootstraps_after_truncation_only(truncates, last):
    algorithm = built(DQNConfig(), truncates)
    batch = algorithm.sample(6) | {"n_step": np.ones(6, int)}
    targets = algorithm.learner_group.local.targets(
        {key: torch.tensor(column) for key, column in batch.items()}
    )
    assert targets.tolist() == [6, 11, last] * 2
    algorithm.stop()


def reference(space, inputs):
    if isinstance(space, spaces.Box):
        normal = torch.distributions.Normal(inputs[:, :2], inputs[:, 2:].exp())
        return torch.distributions.Independent(normal, 1)
    if isinstance(space, spaces.MultiDiscrete):
        return torch.distributions.Independent(
            torch.distributions.Categorical(logits=inputs.view(-1, 2, 2)), 1
        )
    return torch.distributions.Categorical(logits=inputs)


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 2])])
def test_distributions_agree_with_torchs(space):
    torch.manual_seed(0)
    kind, width = distributions.for_space(space)
    first, second = torch.randn(2, 6, width)
    ours, theirs = kind.from_logits(first), reference(space, first)
    actions = ours.sample()
    torch.testing.assert_close(ours.logp(actions), theirs.log_prob(actions))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(
        ours.kl(kind(second)), torch.distributions.kl_divergence(theirs, reference(space, second))
    )
    many = kind.from_logits(first[:1].expand(20_000, -1))
    assert -many.logp(many.sample()).mean() == pytest.approx(theirs.entropy()[0].item(), abs=0.03)


def test_a_masked_action_is_never_taken_and_spoils_no_loss():
    masked = distributions.TorchCategorical(torch.tensor([[0.0, -torch.inf]]).expand(100, -1))
    assert (masked.sample().max(), masked.entropy().max(), masked.kl(masked).max()) == (0, 0, 0)
