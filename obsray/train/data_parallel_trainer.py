"""Runs one function on several workers at once."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import obsray
from obsray.base import ids, signatures
from obsray.train import files
from obsray.train.backend import BackendConfig
from obsray.train.callbacks import TrainRunContext, UserCallback
from obsray.train.checkpoint import Checkpoint
from obsray.train.claims import Claim
from obsray.train.config import RunConfig, ScalingConfig
from obsray.train.controller import Controller
from obsray.train.data_config import DataConfig
from obsray.train.result import Result
from obsray.train.tuning import TrialSession

_TUNABLE = ("train_loop_config", "scaling_config", "datasets")


class DataParallelTrainer:
    """A training function with its settings. `fit()` runs it on a group of workers."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
        metadata: dict[str, Any] | None = None,
        validation_config: Any = None,
    ) -> None:
        """`resume_from_checkpoint` is used only while the run's own folder has no checkpoint."""
        if validation_config is not None:
            raise ValueError("`validation_config` is not supported: validate in the training function")
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.backend_config = backend_config or BackendConfig()
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()
        self.datasets = datasets or {}
        self.data_config = dataset_config or DataConfig()
        self.resume_from_checkpoint = resume_from_checkpoint
        self.metadata = metadata or {}
        self._takes_config = _takes_config(train_loop_per_worker)
        self._check()

    def _check(self) -> None:
        for name, kind in (("scaling_config", ScalingConfig), ("run_config", RunConfig), ("datasets", dict)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"`{name}` must be a {kind.__name__}; got {getattr(self, name)!r}")
        for name, dataset in self.datasets.items():
            if not (callable(dataset) or hasattr(dataset, "streaming_split")):
                raise TypeError(f"`datasets[{name!r}]` must be a Dataset; got a {type(dataset).__name__}")
        for callback in self.run_config.callbacks or ():
            if not isinstance(callback, UserCallback):
                raise TypeError(f"A trainer's callbacks must be `train.UserCallback`s; got {callback!r}")
        if self.run_config.stop is not None:
            raise ValueError("`stop` is for Tune: to end a run, return from its function")

    def fit(self) -> Result:
        """Train until every worker returns. Raises `TrainingFailedError` once `max_failures` is passed."""
        _refuse_options_of_tune(self.run_config)
        return self._fit()

    def _fit(self, *, in_trial: bool = False) -> Result:
        if not obsray.is_initialized():
            obsray.init()
        run_id = ids.random_id(8)
        name = self.run_config.name or f"train_run-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{run_id[:6]}"
        run = TrainRunContext(
            run_id,
            dataclasses.replace(self.run_config, name=name),
            self.train_loop_config,
            self.scaling_config,
            self.backend_config,
            self.datasets,
            self.data_config,
        )
        args = (self.train_loop_config or {},) if self._takes_config else ()
        function = self.train_loop_per_worker
        (filesystem, path), sync = self.run_config.locate(name), self.run_config.sync_config
        if sync is not None and sync.sync_artifacts and not files.is_on_this_disk(filesystem):
            raise ValueError(
                "`sync_artifacts` is not supported in an object store: put the files in a checkpoint"
            )
        claim = Claim(filesystem, path)
        with contextlib.nullcontext() if in_trial else claim:  # A trial's run has a folder of its own.
            return Controller(
                run, name, claim, function, args, self.resume_from_checkpoint, self.metadata
            ).fit()

    def trial_resources(self, config: dict[str, Any]) -> dict[str, float]:
        return self._tuned(config).scaling_config.total_resources

    def run_trial(self, config: dict[str, Any], trial: TrialSession) -> None:
        trainer = self._tuned(config)
        scratch = trial.scratch_run_config(self.run_config)
        trainer.run_config = dataclasses.replace(
            scratch, callbacks=[*(scratch.callbacks or ()), _ToTrial(trial)]
        )
        trainer.resume_from_checkpoint = trial.get_checkpoint() or self.resume_from_checkpoint
        trainer._fit(in_trial=True)

    def _tuned(self, config: dict[str, Any]) -> "DataParallelTrainer":
        if unknown := sorted(config.keys() - _TUNABLE):
            raise ValueError(f"A trainer's `param_space` may hold {_TUNABLE}; put {unknown} under the first")
        trainer = copy.copy(self)
        trainer.train_loop_config = _merged(self.train_loop_config or {}, config.get("train_loop_config", {}))
        trainer.datasets = self.datasets | config.get("datasets", {})
        scaling = config.get("scaling_config", {})
        is_whole = isinstance(scaling, ScalingConfig)
        trainer.scaling_config = scaling if is_whole else dataclasses.replace(self.scaling_config, **scaling)
        return trainer


class _ToTrial(UserCallback):
    """Passes a run's reports on to the Tune trial that it runs in."""

    def __init__(self, trial: TrialSession) -> None:
        self._trial = trial

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        self._trial.report(metrics[0], checkpoint)


def _refuse_options_of_tune(run: RunConfig) -> None:
    """A trainer may hold them for a Tuner, which takes its RunConfig."""
    given = {
        "progress_reporter": run.progress_reporter,
        "fail_fast": run.failure_config.fail_fast,
        "checkpoint_frequency": run.checkpoint_config.checkpoint_frequency,
        "checkpoint_at_end": run.checkpoint_config.checkpoint_at_end,
    }
    if named := [name for name, value in given.items() if value]:
        raise ValueError(
            f"{named} can be used only with Tune. A trainer keeps the checkpoints that it is given"
        )


def _takes_config(function: Callable[..., Any]) -> bool:
    if not callable(function):
        raise TypeError(f"`train_loop_per_worker` must be a function; got {function!r}")
    signature = signatures.signature(function)
    calls: list[tuple[object, ...]] = [({},), ()]
    for args in calls:
        try:
            signature.bind(*args)
        except TypeError:
            continue
        return bool(args)
    raise ValueError(
        f"`train_loop_per_worker` must take no argument, or one, its config; it takes {signature}"
    )


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = _merged(result[key], value) if both else value
    return result
