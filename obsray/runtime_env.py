"""Runtime environments as objects, where Ray keeps them."""

from obsray.api.runtime_env import RuntimeEnv, RuntimeEnvConfig

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]
