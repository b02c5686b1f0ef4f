"""Algorithms and their configurations."""

from obsray.rllib import installed as installed
from obsray.rllib.algorithms.algorithm import Algorithm
from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig
from obsray.rllib.algorithms.dqn import DQN, DQNConfig
from obsray.rllib.algorithms.ppo import PPO, PPOConfig

__all__ = ["DQN", "PPO", "Algorithm", "AlgorithmConfig", "DQNConfig", "PPOConfig"]
