"""Sampling, learning and sending out weights, in turns."""

import dataclasses
import statistics
import time
from collections import defaultdict
from typing import Any, ClassVar, Self

import torch

from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig
from obsray.rllib.algorithms.recording import Recorder
from obsray.rllib.callbacks.callbacks import Callbacks
from obsray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID, batches, checkpoints
from obsray.rllib.core.batches import Array, Batch
from obsray.rllib.core.learner.learner_group import LearnerGroup
from obsray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from obsray.rllib.env import making
from obsray.rllib.env.env_context import EnvContext
from obsray.rllib.env.env_runner import EnvRunner
from obsray.rllib.env.env_runner_group import EnvRunnerGroup
from obsray.rllib.env.episode_stats import EpisodeStats
from obsray.tune.progress import Progress
from obsray.tune.resources import PlacementGroupFactory
from obsray.tune.trainable import Trainable

_TIMERS = {
    "sampling": "env_runner_sampling_timer",
    "learning": "learner_update_timer",
    "weight_sync": "synch_weights",
    "evaluation": "evaluation_iteration",
}


class Algorithm(Trainable):
    """A subclass defines `get_default_config`, and `training_step` from `sample`, `learn` and
    `sync_weights`.
    """

    config: Any
    many_short_steps: ClassVar[bool] = False

    def __init__(self, config: AlgorithmConfig | dict[str, Any] | None = None, env: Any = None) -> None:
        super().__init__(self._configured(config).environment(env))

    @classmethod
    def get_default_config(cls) -> AlgorithmConfig:
        raise NotImplementedError(f"{cls.__name__} must define `get_default_config`")

    @classmethod
    def _configured(cls, config: AlgorithmConfig | dict[str, Any] | None) -> AlgorithmConfig:
        if isinstance(config, AlgorithmConfig):
            return config.copy()
        return cls.get_default_config().update_from_dict(config or {})

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
        own = cls._configured(config)
        main = {
            "CPU": own.num_cpus_for_main_process,
            "GPU": 0 if own.num_learners else own.num_gpus_per_learner,
        }
        bundles = [main, *[own.learner_resources] * own.num_learners]
        for group in (own, *([own.get_evaluation_config_object()] if own.evaluation_interval else [])):
            bundles += [
                {"CPU": group.num_cpus_per_env_runner, **group.custom_resources_per_env_runner}
            ] * group.num_env_runners
        return PlacementGroupFactory(bundles, own.placement_strategy)

    def setup(self, config: AlgorithmConfig) -> None:
        config.validate()
        self._creator = making.resolve(config.env)
        self._callbacks = Callbacks(config.callbacks_class, config.callback_functions)
        self._recorder = Recorder(type(self).__name__, config, many_short_steps=self.many_short_steps)
        self._stats, self._evaluation_stats = (
            EpisodeStats(config.metrics_num_episodes_for_smoothing),
            EpisodeStats(None),
        )
        self._learned: defaultdict[str, list[float]] = defaultdict(list)
        self._trained = self._lifetime_trained = self._weights_version = 0
        self.eval_env_runner_group: EnvRunnerGroup | None = None
        try:
            self._build(config)
        except BaseException as error:
            self._recorder.close(error=error)
            self.cleanup()
            raise
        self._recorder.event("algorithm.running")
        self._callbacks("on_algorithm_init", algorithm=self)

    def _build(self, config: AlgorithmConfig) -> None:
        spaces = config.observation_space, config.action_space
        if None in spaces:
            with making.make(
                self._creator, EnvContext(config.env_config, num_workers=config.num_env_runners)
            ) as env:
                spaces = env.observation_space, env.action_space
        spec = config.get_rl_module_spec(*spaces)
        self.check_spec(spec)
        if config.seed is not None:
            torch.manual_seed(config.seed)
        self._module = spec.build().eval()
        self._spec = dataclasses.replace(spec, load_state_path=None)
        # Actors import torch meanwhile, which takes longer than all the rest.
        self.env_runner_group = EnvRunnerGroup(config, self._creator, self._spec, self._recorder)
        self.learner_group = LearnerGroup(config, self._spec, self._module.get_state())
        if (local := self.learner_group.local) is not None and local.device.type == "cpu":
            self._module = local.module
        self.env_runner_group.wait_until_ready(self._module)
        self._send_weights()

    def check_spec(self, spec: RLModuleSpec) -> None:
        """Refuse a module or spaces that this algorithm cannot train."""

    # What `training_step` is made of.

    def training_step(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define `training_step`")

    @property
    def timesteps(self) -> int:
        """Environment steps sampled in this algorithm's whole life."""
        return self._stats.lifetime_steps

    def sample(self, steps: int) -> Batch:
        """At least so many steps. The share of a runner that fails is made up by the others."""
        length, parts, missing = self.config.rollout_fragment_length, [], steps
        fragment = None if length == "auto" else length * self.config.num_envs_per_env_runner
        with self._recorder.phase("sampling"):
            while missing > 0:

                def share(_: int, runners: int, missing: int = missing) -> tuple[int, int]:
                    return fragment or -(-missing // runners), self.timesteps

                for batch, episodes in self.env_runner_group.call("sample", share):
                    parts.append(batch)
                    missing -= batches.size(batch)
                    self._stats.add(episodes, batches.size(batch))
            return batches.concatenate(parts)

    def learn(self, batch: Batch) -> dict[str, Any]:
        with self._recorder.phase("learning"):
            metrics = self.learner_group.update(batch, self.timesteps)
        self._trained += batches.size(batch) * self.config.num_epochs
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self._learned[name].append(value)
        return metrics

    def sync_weights(self) -> None:
        with self._recorder.phase("weight_sync"):
            self._weights_version += 1
            self._send_weights()

    def _send_weights(self) -> None:
        local = self.learner_group.local
        shared = local is not None and local.module is self._module
        if not shared or self.config.num_env_runners:
            weights = self.learner_group.get_weights()
            if not shared:
                self._module.set_state(weights)
            self.env_runner_group.sync_weights(weights)

    # Iterations.

    def step(self) -> dict[str, Any]:
        config, started, calls = self.config, time.perf_counter(), 0
        self._learned.clear()
        self._trained = 0
        with self._recorder.iteration(self.iteration + 1):
            while (
                not calls
                or self._stats.steps < config.min_sample_timesteps_per_iteration
                or self._trained < config.min_train_timesteps_per_iteration
                or time.perf_counter() - started < (config.min_time_s_per_iteration or 0)
            ):
                self.training_step()
                calls += 1
            self._recorder.progress = {"iteration": self.iteration + 1, "env_steps": self.timesteps}
            result = self._result(calls, time.perf_counter() - started)
            if config.evaluation_interval and (self.iteration + 1) % config.evaluation_interval == 0:
                result["evaluation"] = self.evaluate()
            result["timers"] |= {_TIMERS[phase]: seconds for phase, seconds in self._recorder.seconds.items()}
            self._recorder.iterated(result["env_runners"], result["learners"][DEFAULT_MODULE_ID])
        return result

    def _result(self, calls: int, seconds: float) -> dict[str, Any]:
        self._lifetime_trained += self._trained
        counts = {"steps_trained": self._trained, "steps_trained_lifetime": self._lifetime_trained}
        trained = {f"num_module_{name}": count for name, count in counts.items()}
        # Counters and time stamps are whole numbers, of which the latest counts.
        learner = {
            k: v[-1] if isinstance(v[-1], int) else statistics.fmean(v) for k, v in self._learned.items()
        }
        group, version = self.env_runner_group, {"weights_seq_no": self._weights_version}
        return {
            "env_runners": self._stats.end_iteration() | version,
            "learners": {
                DEFAULT_MODULE_ID: learner | trained | version,
                ALL_MODULES: trained
                | {f"num_env_{name}": count for name, count in counts.items()}
                | {
                    "num_trainable_parameters": sum(
                        parameter.numel() for parameter in self._module.parameters()
                    )
                },
            },
            "num_env_steps_sampled_lifetime": self.timesteps,
            "num_training_step_calls_per_iteration": calls,
            "timers": {"training_iteration": seconds, "training_step": seconds / calls},
            "fault_tolerance": {
                "num_healthy_workers": group.num_healthy_remote_env_runners(),
                "num_remote_worker_restarts": group.restarts,
            },
        }

    def log_result(self, result: dict[str, Any]) -> None:
        self._callbacks("on_train_result", algorithm=self, result=result)

    def evaluate(self) -> dict[str, Any]:
        """Run `evaluation_duration` episodes or steps with the present weights, on environments of their
        own.
        """
        config = self.config
        self._callbacks("on_evaluate_start", algorithm=self)
        with self._recorder.phase("evaluation"):
            group, stats = self._evaluation_group(), self._evaluation_stats
            group.sync_weights(self._module.get_state())
            in_episodes = config.evaluation_duration_unit == "episodes"
            while (
                missing := config.evaluation_duration - (stats.episodes if in_episodes else stats.steps)
            ) > 0:

                def share(
                    position: int, runners: int, missing: int = missing
                ) -> tuple[int, bool, int] | None:
                    count = missing // runners + (position < missing % runners)
                    return (count, in_episodes, self.timesteps) if count else None

                for episodes, steps in group.call("evaluate", share):
                    stats.add(episodes, steps)
            result = {"env_runners": stats.end_iteration()}
        self._recorder.evaluated(result["env_runners"])
        self._callbacks("on_evaluate_end", algorithm=self, evaluation_metrics=result)
        return result

    def _evaluation_group(self) -> EnvRunnerGroup:
        if self.eval_env_runner_group is None:
            config = self.config.get_evaluation_config_object()
            self.eval_env_runner_group = EnvRunnerGroup(
                config, making.resolve(config.env), self._spec, self._recorder
            )
            self.eval_env_runner_group.wait_until_ready(self._module)
        return self.eval_env_runner_group

    # Weights and checkpoints.

    @property
    def env_runner(self) -> EnvRunner | None:
        return self.env_runner_group.local_env_runner

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> RLModule | None:
        """In this process and on the CPU, with the latest weights."""
        return self._module if module_id == DEFAULT_MODULE_ID else None

    def get_weights(self) -> dict[str, dict[str, Array]]:
        return {DEFAULT_MODULE_ID: self.learner_group.get_weights()}

    def set_weights(self, weights: dict[str, dict[str, Array]]) -> None:
        self.learner_group.set_weights(weights[DEFAULT_MODULE_ID])
        self._send_weights()

    def get_state(self) -> dict[str, Any]:
        return {
            "learner": self.learner_group.get_state(), "progress": self._progress.state(),
            "steps": self.timesteps, "episodes": self._stats.lifetime_episodes,
            "trained": self._lifetime_trained, "weights_version": self._weights_version,
        }  # fmt: skip

    def set_state(self, state: dict[str, Any]) -> None:
        self.learner_group.set_state(state["learner"])
        self._progress = Progress(self.trial_id, state["progress"])
        self._stats.lifetime_steps, self._stats.lifetime_episodes = state["steps"], state["episodes"]
        self._lifetime_trained, self._weights_version = state["trained"], state["weights_version"]
        self._recorder.progress = {"iteration": self.iteration, "env_steps": self.timesteps}
        self._send_weights()

    def save_to_path(self, path: checkpoints.Place | None = None, *, filesystem: Any = None) -> str:
        place = checkpoints.locate(path, filesystem)
        self._module.save_to_path(checkpoints.inside(place, checkpoints.MODULE_FOLDER))
        saved = {"class": type(self), "config": self.config.to_dict(), "state": self.get_state()}
        checkpoints.write(place, "algorithm", saved)
        self._recorder.event("algorithm.checkpointed", None, None, path=place.path, **self._recorder.progress)
        return checkpoints.as_given(path, place)

    def restore_from_path(self, path: checkpoints.Place, *, filesystem: Any = None) -> None:
        """Weights, optimizer and counters come from the checkpoint. The configuration stays this one's."""
        place = checkpoints.locate(path, filesystem)
        saved = checkpoints.read(place, "algorithm")
        if (
            saved["config"].keys() != self.config.to_dict().keys()
            and saved["class"].__name__ != type(self).__name__
        ):
            raise ValueError(
                f"{place.path} is a checkpoint of {saved['class'].__name__}, and not of {type(self).__name__}"
            )
        self._restore(saved["state"], place.path)

    def _restore(self, state: dict[str, Any], path: str) -> None:
        ours = {name: array.shape for name, array in self._module.get_state().items()}
        theirs = {name: array.shape for name, array in state["learner"]["weights"].items()}
        if ours != theirs:
            raise ValueError(
                f"The module in {path} has other layers than this one: "
                f"{sorted(ours.items() ^ theirs.items())[:4]}"
            )
        self.set_state(state)
        self._recorder.event("algorithm.restored", None, None, path=path, **self._recorder.progress)
        self._callbacks("on_checkpoint_loaded", algorithm=self)

    @classmethod
    def from_checkpoint(cls, path: checkpoints.Place, filesystem: Any = None) -> Self:
        """The folder holds a pickle, so it must be one that you trust."""
        place = checkpoints.locate(path, filesystem)
        saved = checkpoints.read(place, "algorithm")
        if spec := saved["config"].get("rl_module_spec"):
            saved["config"]["rl_module_spec"] = dataclasses.replace(spec, load_state_path=None)
        algorithm: Self = saved["class"](saved["config"])
        algorithm._restore(saved["state"], place.path)
        return algorithm

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.save_to_path(checkpoint_dir)

    def load_checkpoint(self, checkpoint: str) -> None:
        self.restore_from_path(checkpoint)

    def cleanup(self) -> None:
        self._recorder.close()
        for group in (getattr(self, "env_runner_group", None), self.eval_env_runner_group):
            if group is not None:
                group.stop()
        if hasattr(self, "learner_group"):
            self.learner_group.shutdown()
