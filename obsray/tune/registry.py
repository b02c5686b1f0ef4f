"""Trainables and environments by name.

Environments are shared with the whole job, since trials look them up.
"""

import importlib
from collections.abc import Callable
from typing import Any

import cloudpickle

import obsray
from obsray.base import pickling
from obsray.experimental import internal_kv
from obsray.wire.messages.control import JOB_NAMESPACE

_NAMESPACE = JOB_NAMESPACE.encode()
ALGORITHMS = {"PPO": "obsray.rllib.algorithms.ppo", "DQN": "obsray.rllib.algorithms.dqn"}

_environments: dict[str, Callable[[Any], Any]] = {}
_trainables: dict[str, Any] = {}


def register_trainable(name: str, trainable: Any) -> None:
    """Give a trainable a name, by which a `Tuner` can then refer to it."""
    if not callable(trainable):
        raise TypeError(f"A trainable is a function or a subclass of Trainable; got {trainable!r}")
    _trainables[name] = trainable


def register_env(name: str, env_creator: Callable[[Any], Any]) -> None:
    """`env_creator` takes the algorithm's `env_config`, and returns a gymnasium environment."""
    if not callable(env_creator):
        raise TypeError(f"`register_env` needs a function that makes the environment; got {env_creator!r}")
    _environments[name] = env_creator
    publish()


def _key(name: str) -> bytes:
    return f"{obsray.get_runtime_context().get_job_id()}/tune.environment/{name}".encode()


def publish() -> None:
    """Environments that were registered before `init` go out when a Tuner starts."""
    if _environments and obsray.is_initialized():
        for name, creator in _environments.items():
            internal_kv._internal_kv_put(_key(name), pickling.dumps(creator), namespace=_NAMESPACE)


def find_env(name: str) -> Callable[[Any], Any] | None:
    if name in _environments or not obsray.is_initialized():
        return _environments.get(name)
    stored = internal_kv._internal_kv_get(_key(name), namespace=_NAMESPACE)
    return None if stored is None else cloudpickle.loads(stored)


def get_trainable_cls(trainable_name: str) -> Any:
    if trainable_name in _trainables:
        return _trainables[trainable_name]
    if trainable_name in ALGORITHMS:
        return getattr(importlib.import_module(ALGORITHMS[trainable_name]), trainable_name)
    known = sorted([*_trainables, *ALGORITHMS])
    raise ValueError(
        f"There is no trainable named {trainable_name!r}. There are {known}; see `register_trainable`"
    )
