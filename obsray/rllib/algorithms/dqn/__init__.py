"""Deep Q-learning (Mnih and others, 2015): double, dueling, with n-step returns and prioritized replay."""

from obsray.rllib.algorithms.dqn.dqn import DQN, DQNConfig
from obsray.rllib.algorithms.dqn.learner import DQNTorchLearner
from obsray.rllib.algorithms.dqn.module import DefaultDQNTorchRLModule

__all__ = ["DQN", "DQNConfig", "DQNTorchLearner", "DefaultDQNTorchRLModule"]
