"""RLlib's name for the only kind of runner here."""

from obsray.rllib.env.env_runner import EnvRunner

SingleAgentEnvRunner = EnvRunner
