"""Agents' networks."""

from obsray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

__all__ = ["RLModule", "RLModuleSpec"]
