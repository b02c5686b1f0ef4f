"""Proximal policy optimization (Schulman and others, 2017)."""

from obsray.rllib.algorithms.ppo.learner import PPOTorchLearner
from obsray.rllib.algorithms.ppo.module import DefaultPPOTorchRLModule
from obsray.rllib.algorithms.ppo.ppo import PPO, PPOConfig

__all__ = ["PPO", "DefaultPPOTorchRLModule", "PPOConfig", "PPOTorchLearner"]
