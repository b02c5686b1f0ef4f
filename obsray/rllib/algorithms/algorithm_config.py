"""An algorithm's settings, set through builder methods that return the configuration."""

import copy
import dataclasses
import difflib
from typing import TYPE_CHECKING, Any, ClassVar, Self

from obsray.rllib.algorithms.options import ONLY_VALUE, SECTIONS
from obsray.rllib.callbacks.callbacks import check_hooks
from obsray.rllib.core.learner.learner import Learner
from obsray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec, as_dict
from obsray.rllib.core.schedules import Schedule, check_schedule
from obsray.train.config import require_count

if TYPE_CHECKING:
    from obsray.rllib.algorithms.algorithm import Algorithm

_AT_LEAST = {
    "num_env_runners": 0,
    "num_envs_per_env_runner": 1,
    "num_learners": 0,
    "num_epochs": 1,
    "total_train_batch_size": 1,
    "evaluation_duration": 1,
    "evaluation_num_env_runners": 0,
    "metrics_num_episodes_for_smoothing": 1,
}
_CHOICES = {
    "grad_clip_by": ("value", "norm", "global_norm"),
    "evaluation_duration_unit": ("episodes", "timesteps"),
}


class AlgorithmConfig:
    """Values are checked when the algorithm is built, so until then any of them may be a Tune
    distribution.
    """

    own_training_options: ClassVar[str] = ""
    default_module: ClassVar[type[RLModule]]
    default_learner: ClassVar[type[Learner]]

    def __init__(self, algo_class: "type[Algorithm] | None" = None) -> None:
        self.algo_class = algo_class
        self.env: Any = None
        self.env_config: dict[str, Any] = {}
        self.observation_space: Any = None
        self.action_space: Any = None
        self.clip_rewards: bool | float | None = None
        self.normalize_actions, self.clip_actions = True, False

        self.env_runner_cls: Any = None
        self.num_env_runners, self.num_envs_per_env_runner = 0, 1
        self.gym_env_vectorize_mode: Any = "sync"
        self.num_cpus_per_env_runner: float = 1
        self.custom_resources_per_env_runner: dict[str, float] = {}
        self.sample_timeout_s: float | None = 60.0
        self.rollout_fragment_length: int | str = "auto"
        self.explore = True

        self.num_learners = 0
        self.num_cpus_per_learner: float | str = "auto"
        self.num_gpus_per_learner: float = 0
        self.custom_resources_per_learner: dict[str, float] = {}
        self.learner_class: type[Learner] | None = None
        self.learner_config_dict: dict[str, Any] = {}

        self.gamma, self.adam_epsilon = 0.99, 1e-8
        self.lr: Schedule = 0.001
        self.grad_clip: float | None = None
        self.grad_clip_by = "global_norm"
        self.train_batch_size = 32
        self.train_batch_size_per_learner: int | None = None
        self.num_epochs, self.shuffle_batch_per_epoch = 1, False
        self.minibatch_size: int | None = None

        self.model_config: dict[str, Any] = {}
        self.rl_module_spec: RLModuleSpec | None = None

        self.evaluation_interval: int | None = None
        self.evaluation_duration, self.evaluation_duration_unit = 10, "episodes"
        self.evaluation_num_env_runners = 0
        self.evaluation_config: dict[str, Any] = {}
        self.evaluation_sample_timeout_s: float | None = 120.0
        self.in_evaluation = False

        self.seed: int | None = None
        self.restart_failed_env_runners, self.ignore_env_runner_failures = True, False
        self.max_num_env_runner_restarts, self.num_consecutive_env_runner_failures_tolerance = 1000, 100
        self.metrics_num_episodes_for_smoothing = 100
        self.min_time_s_per_iteration: float | None = None
        self.min_sample_timesteps_per_iteration = self.min_train_timesteps_per_iteration = 0
        self.num_cpus_for_main_process, self.placement_strategy = 1, "PACK"
        self.callbacks_class: Any = None
        self.callback_functions: dict[str, Any] = {}

    def _taken(self, section: str) -> list[str]:
        return SECTIONS[section].taken.split() + (
            self.own_training_options.split() if section == "training" else []
        )

    def _set(self, section: str, options: dict[str, Any]) -> Self:
        for name, value in options.items():
            if name in self._taken(section):
                self._assign(name, value)
            elif name not in SECTIONS[section].ignored.split():
                self._refuse(name, value, f"`{section}`")
        return self

    def _assign(self, name: str, value: Any) -> None:
        old = getattr(self, name)
        if name in ("model_config", "evaluation_config") and not hasattr(value, "sample"):
            value = value.to_dict() if isinstance(value, AlgorithmConfig) else as_dict(value)
        merges = (
            isinstance(old, dict)
            and isinstance(value, dict)
            and "grid_search" not in old.keys() | value.keys()
        )
        setattr(self, name, old | value if merges else value)

    def _refuse(self, name: str, value: Any, where: str) -> None:
        if name in ONLY_VALUE:
            if value != ONLY_VALUE[name]:
                raise ValueError(f"{name}={value!r} is not supported; only {ONLY_VALUE[name]!r} is")
            return
        homes = {option: section for section in SECTIONS for option in self._taken(section)}
        hint = "".join(
            f" There is `{homes[near]}({near}=...)`."
            for near in difflib.get_close_matches(name, homes, 1, 0.8)
        )
        raise ValueError(f"{where} of {type(self).__name__} does not support `{name}`.{hint}")

    def environment(self, env: Any = None, **options: Any) -> Self:
        """`env` is a gymnasium id, a name given to `register_env`, or a class that takes the `env_config`."""
        return self._set("environment", options if env is None else options | {"env": env})

    def env_runners(self, **options: Any) -> Self:
        return self._set("env_runners", options)

    def learners(self, **options: Any) -> Self:
        return self._set("learners", options)

    def training(self, **options: Any) -> Self:
        return self._set("training", options)

    def rl_module(self, **options: Any) -> Self:
        return self._set("rl_module", options)

    def evaluation(self, **options: Any) -> Self:
        return self._set("evaluation", options)

    def debugging(self, **options: Any) -> Self:
        return self._set("debugging", options)

    def fault_tolerance(self, **options: Any) -> Self:
        return self._set("fault_tolerance", options)

    def reporting(self, **options: Any) -> Self:
        return self._set("reporting", options)

    def resources(self, **options: Any) -> Self:
        return self._set("resources", options)

    def api_stack(self, **options: Any) -> Self:
        return self._set("api_stack", options)

    def framework(self, framework: str = "torch", **options: Any) -> Self:
        return self._set("framework", options | {"framework": framework})

    def callbacks(self, callbacks_class: Any = None, **functions: Any) -> Self:
        check_hooks(name if name.startswith("on_") else f"on_{name}" for name in functions)
        return self._set(
            "callbacks",
            {"callbacks_class": callbacks_class or self.callbacks_class, "callback_functions": functions},
        )

    def multi_agent(self, **options: Any) -> Self:
        raise NotImplementedError("`multi_agent` is not supported: an algorithm trains one module")

    def offline_data(self, **options: Any) -> Self:
        raise NotImplementedError("`offline_data` is not supported: algorithms learn from their environment")

    @classmethod
    def overrides(cls, **options: Any) -> dict[str, Any]:
        """For `evaluation_config`."""
        return options

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "algo_class"}

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        for name, value in config_dict.items():
            if name in vars(self):
                self._assign(name, value)
            elif not any(name in section.ignored.split() for section in SECTIONS.values()):
                self._refuse(name, value, "The dictionary")
        return self

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> Self:
        return cls().update_from_dict(config_dict)

    def copy(self, copy_frozen: bool | None = None) -> Self:
        duplicate = copy.copy(self)
        vars(duplicate).update(
            {name: dict(value) for name, value in vars(self).items() if type(value) is dict}
        )
        return duplicate

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def build_algo(self, env: Any = None) -> "Algorithm":
        if self.algo_class is None:
            raise ValueError("This configuration belongs to no algorithm: start from PPOConfig or DQNConfig")
        return self.algo_class(self.copy().environment(env))

    build = build_algo

    @property
    def total_train_batch_size(self) -> int:
        if self.train_batch_size_per_learner is None:
            return self.train_batch_size
        return self.train_batch_size_per_learner * max(self.num_learners, 1)

    @property
    def learner_resources(self) -> dict[str, float]:
        cpus = self.num_cpus_per_learner
        cpus = (0 if self.num_gpus_per_learner else 1) if isinstance(cpus, str) else cpus
        asked = {"CPU": cpus, "GPU": self.num_gpus_per_learner, **self.custom_resources_per_learner}
        return {name: amount for name, amount in asked.items() if amount}

    @property
    def vectorizes_in_processes(self) -> bool:
        mode = str(getattr(self.gym_env_vectorize_mode, "value", self.gym_env_vectorize_mode)).lower()
        if mode not in ("sync", "async"):
            raise ValueError(f"`gym_env_vectorize_mode` must be 'sync' or 'async'; got {mode!r}")
        return mode == "async"

    def get_learner_class(self) -> type[Learner]:
        return self.learner_class or self.default_learner

    def default_model_config(self) -> dict[str, Any]:
        """What the algorithm's own settings put into `model_config`."""
        return {}

    def get_rl_module_spec(self, observation_space: Any, action_space: Any) -> RLModuleSpec:
        spec = self.rl_module_spec or RLModuleSpec()
        return dataclasses.replace(
            spec,
            module_class=spec.module_class or self.default_module,
            observation_space=observation_space if spec.observation_space is None else spec.observation_space,
            action_space=action_space if spec.action_space is None else spec.action_space,
            model_config=self.default_model_config() | self.model_config | as_dict(spec.model_config),
        )

    def get_evaluation_config_object(self) -> Self:
        config = self.copy().update_from_dict(self.evaluation_config)
        config.num_env_runners, config.in_evaluation = self.evaluation_num_env_runners, True
        return config

    def validate(self) -> None:
        for name, least in _AT_LEAST.items():
            require_count(name.removeprefix("total_"), getattr(self, name), least)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"`{name}` must be one of {choices}; got {getattr(self, name)!r}")
        if self.rollout_fragment_length != "auto":
            require_count("rollout_fragment_length", self.rollout_fragment_length, 1)
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"`gamma` must be from 0 to 1; got {self.gamma}")
        check_schedule("lr", self.lr)
        each = self.total_train_batch_size // max(self.num_learners, 1)
        if not 1 <= (self.minibatch_size or 1) <= each:
            raise ValueError(
                f"`minibatch_size` must be from 1 to each learner's batch, {each}; got {self.minibatch_size}"
            )
