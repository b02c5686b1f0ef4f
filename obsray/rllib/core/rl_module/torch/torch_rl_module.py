"""torch is the only framework, so every module is a torch module."""

from obsray.rllib.core.rl_module.rl_module import RLModule

TorchRLModule = RLModule
