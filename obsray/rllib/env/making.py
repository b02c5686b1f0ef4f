"""From whatever names an environment to a function that makes one, in any process."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from obsray.rllib.core.batches import Array
from obsray.rllib.env.env_context import EnvContext
from obsray.tune import registry

Creator = Callable[[EnvContext], Any]


def _from_gymnasium(spec: Any, context: EnvContext) -> Any:
    return gymnasium.make(spec, **context)


def resolve(env: Any) -> Creator:
    """Names are looked up here, since other processes have not seen this one's `gymnasium.register` calls."""
    if env is None:
        raise ValueError("There is no environment: call `config.environment(...)` with a name or a class")
    if isinstance(env, gymnasium.Env):
        raise TypeError(
            "Give the environment's class or name, and not an instance: each runner makes its own"
        )
    if callable(env):
        creator: Creator = env
        return creator
    if registered := registry.find_env(env):
        return registered
    module, _, name = env.rpartition(":")
    if module:
        importlib.import_module(module)
    try:
        return functools.partial(_from_gymnasium, gymnasium.spec(name))
    except gymnasium.error.Error as error:
        raise ValueError(f"{env!r} is known neither to `register_env` nor to gymnasium: {error}") from None


def make(creator: Creator, context: EnvContext) -> Any:
    """Observations that are not one array become one: one-hot if discrete, and joined if nested."""
    env = creator(context)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"An environment must be a gymnasium.Env with one agent; got {env!r}")
    if isinstance(env.observation_space, spaces.Box):
        return env
    return gymnasium.wrappers.DtypeObservation(gymnasium.wrappers.FlattenObservation(env), np.float32)


def for_env(actions: Array, space: Any, normalize: bool, clip: bool) -> Array:
    """A module counts discrete actions from 0, and with `normalize` gives continuous ones from -1 to 1."""
    actions = actions.reshape(len(actions), *space.shape)
    if not isinstance(space, spaces.Box):
        return np.asarray(actions + space.start)
    if normalize and space.is_bounded():
        actions = space.low + (actions + 1) * (space.high - space.low) / 2
    if normalize or clip:
        actions = np.clip(actions, space.low, space.high)
    return (actions.round() if np.issubdtype(space.dtype, np.integer) else actions).astype(space.dtype)
