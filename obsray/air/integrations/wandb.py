"""Recording trials and training runs in Weights & Biases."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from obsray.air.integrations.surroundings import Silent, surroundings
from obsray.base import signatures
from obsray.train import files
from obsray.train.storage import flatten
from obsray.tune.logger.logger import LoggerCallback, measured
from obsray.tune.trial import Trial


def _use_key(api_key: str | None, api_key_file: str | None) -> None:
    if api_key and api_key_file:
        raise ValueError("Give `api_key` or `api_key_file`, and not both")
    if key := api_key or (api_key_file and Path(api_key_file).expanduser().read_text().strip()):
        os.environ["WANDB_API_KEY"] = key


def setup_wandb(
    config: Mapping[str, Any] | None = None,
    api_key: str | None = None,
    api_key_file: str | None = None,
    rank_zero_only: bool = True,
    **options: Any,
) -> Any:
    """Start a run in a trial or a training function, and return it. `options` go to `wandb.init`.

    With `rank_zero_only`, the other ranks get an object whose methods do nothing.
    """
    where = surroundings()
    if rank_zero_only and where.rank:
        return Silent()
    _use_key(api_key, api_key_file)
    own = {
        "id": where.trial_id, "name": where.trial_name, "resume": "allow" if where.trial_id else None,
        "group": os.environ.get("WANDB_GROUP_NAME", where.experiment_name),
        "project": os.environ.get("WANDB_PROJECT_NAME"), "reinit": "finish_previous",
    }  # fmt: skip
    return wandb.init(config=files.plain(config or {}), **{**own, **options})


class WandbLoggerCallback(LoggerCallback):
    """Gives each trial a run, whose id is the trial's. `options` go to `wandb.init`.

    Arrays of three dimensions are logged as images, and of four or five as videos.
    """

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: Sequence[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        video_kwargs: Mapping[str, Any] | None = None,
        image_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        _use_key(api_key, api_key_file)  # It is not kept, since callbacks are stored in the search's folder.
        self._project = project or os.environ.get("WANDB_PROJECT_NAME")
        if not self._project:
            raise ValueError("WandbLoggerCallback needs a `project`, or the variable WANDB_PROJECT_NAME")
        if unknown := options.keys() - signatures.signature(wandb.init).parameters.keys():
            raise TypeError(f"Neither WandbLoggerCallback nor wandb.init supports {sorted(unknown)}")
        self._group, self._options = group or os.environ.get("WANDB_GROUP_NAME"), options
        self._excluded, self._logs_config, self._uploads = (
            list(excludes or ()),
            log_config,
            upload_checkpoints,
        )
        self._video, self._image = dict(video_kwargs or {}), dict(image_kwargs or {})
        self._runs: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runs": {}}

    def _included(self, values: Mapping[str, Any]) -> dict[str, Any]:
        prefixes = tuple(f"{name}/" for name in self._excluded)
        return {name: value for name, value in values.items() if not f"{name}/".startswith(prefixes)}

    def log_trial_start(self, trial: Trial) -> None:
        config = self._included(files.plain(trial.config))
        if (run := self._runs.get(trial.trial_id)) is not None:
            run.config.update(config, allow_val_change=True)
            return
        own = {
            "id": trial.trial_id, "name": trial.name, "project": self._project, "resume": "allow",
            "group": self._group or posixpath.basename(posixpath.dirname(trial.path)),
            "dir": trial.path if trial.storage.remote is None else None,
        }  # fmt: skip
        config |= self._options.get("config") or {}
        self._runs[trial.trial_id] = wandb.init(
            **{**own, **self._options, "config": config, "reinit": "create_new"}
        )

    def _loggable(self, value: Any) -> Any:
        if type(value).__module__.startswith("wandb"):
            return value
        if getattr(value, "ndim", 0) >= 3:
            return wandb.Image(value, **self._image) if value.ndim == 3 else wandb.Video(value, **self._video)
        return files.plain(value)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        values = measured(result) | {"training_iteration": result["training_iteration"]}
        values |= flatten(trial.config, "config/") if self._logs_config else {}
        self._runs[trial.trial_id].log(
            {name: self._loggable(v) for name, v in self._included(values).items()}
        )

    def log_trial_save(self, trial: Trial) -> None:
        if self._uploads and trial.checkpoint is not None:
            artifact = wandb.Artifact(f"checkpoint_{trial.trial_id}", type="model")
            with trial.checkpoint.as_directory() as folder:
                artifact.add_dir(folder)
                self._runs[trial.trial_id].log_artifact(artifact)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if (run := self._runs.pop(trial.trial_id, None)) is not None:
            run.finish(exit_code=int(failed))

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in trials:
            self.log_trial_end(trial, failed=not trial.is_finished())
