"""Recording trials and training runs in MLflow."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

import mlflow
from mlflow.entities import Metric, Param

from obsray.air.integrations.surroundings import Silent, surroundings
from obsray.train.checkpoint import Checkpoint
from obsray.train.storage import flatten
from obsray.tune.logger.logger import LoggerCallback, numbers, step_of
from obsray.tune.trial import Trial


def _key(name: str) -> str:
    """MLflow refuses a name with any other character."""
    return re.sub(r"[^\w.:/ -]", "_", name)


def _use_token(token: str | None) -> None:
    if token is not None:
        os.environ["MLFLOW_TRACKING_TOKEN"] = token  # MLflow takes it in no other way.


def _experiment_id(client: Any, name: str, create: bool, artifact_location: str | None = None) -> str:
    if (found := client.get_experiment_by_name(name)) is not None:
        return str(found.experiment_id)
    if not create:
        raise ValueError(
            f"MLflow has no experiment named {name!r}. Create it, or pass create_experiment_if_not_exists=True"
        )
    try:
        return str(client.create_experiment(name, artifact_location))
    except mlflow.MlflowException:  # Another trial has just made it.
        if (found := client.get_experiment_by_name(name)) is None:
            raise
        return str(found.experiment_id)


def setup_mlflow(
    config: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    experiment_id: str | None = None,
    experiment_name: str | None = None,
    tracking_token: str | None = None,
    artifact_location: str | None = None,
    run_name: str | None = None,
    create_experiment_if_not_exists: bool = False,
    tags: Mapping[str, Any] | None = None,
    rank_zero_only: bool = True,
) -> Any:
    """Start a run in a trial or a training function, with `config` as its parameters. Returns the `mlflow` module.

    With `rank_zero_only`, the other ranks get an object whose methods do nothing.
    """
    where = surroundings()
    if rank_zero_only and where.rank:
        return Silent()
    _use_token(tracking_token)
    if tracking_uri is not None:
        mlflow.set_tracking_uri(tracking_uri)
    if registry_uri is not None:
        mlflow.set_registry_uri(registry_uri)
    name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if experiment_id is None and not (name is None and "MLFLOW_EXPERIMENT_ID" in os.environ):
        create = create_experiment_if_not_exists or name is None
        experiment_id = _experiment_id(
            mlflow.MlflowClient(), name or where.experiment_name or "Default", create, artifact_location
        )
    mlflow.end_run()  # With `reuse_actors`, that of the trial before.
    mlflow.start_run(
        experiment_id=experiment_id, run_name=run_name or where.trial_name, tags=dict(tags or {})
    )
    mlflow.log_params({_key(name): value for name, value in flatten(config or {}).items()})
    return mlflow


class MLflowLoggerCallback(LoggerCallback):
    """Gives each trial an MLflow run, with its configuration and numbers. A restored search keeps its runs."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        _use_token(tracking_token)  # It is not kept, since callbacks are stored in the search's folder.
        self._uris = (tracking_uri, registry_uri)
        self._name, self._tags = experiment_name, dict(tags or {})
        self._saves, self._params_at_end = save_artifact, log_params_on_trial_end
        self._runs: dict[str, str] = {}
        self._unfinished: set[str] = set()
        self._client: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def setup(self, **info: Any) -> None:
        self._client = mlflow.MlflowClient(*self._uris)
        name = self._name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        given = None if name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_id = given or _experiment_id(self._client, name or "Default", create=True)

    def _log_params(self, trial: Trial) -> None:
        params = [Param(_key(name), str(value)) for name, value in flatten(trial.config).items()]
        self._client.log_batch(self._runs[trial.trial_id], params=params)

    def log_trial_start(self, trial: Trial) -> None:
        if trial.trial_id not in self._runs:
            tags = {**self._tags, "trial_name": trial.name, "trial_id": trial.trial_id}
            run = self._client.create_run(self._experiment_id, tags=tags, run_name=trial.name)
            self._runs[trial.trial_id] = run.info.run_id
            if not self._params_at_end:
                self._log_params(trial)
        elif trial.trial_id not in self._unfinished:
            self._client.update_run(self._runs[trial.trial_id], "RUNNING")
        self._unfinished.add(trial.trial_id)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        now, step = int(time.time() * 1000), step_of(result)
        metrics = [Metric(_key(name), value, now, step) for name, value in numbers(result).items()]
        self._client.log_batch(self._runs[trial.trial_id], metrics)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if (run := self._runs.get(trial.trial_id)) is None:
            return
        if self._params_at_end:
            self._log_params(trial)
        if self._saves:
            with Checkpoint(trial.path, trial.storage.filesystem).as_directory() as folder:
                self._client.log_artifacts(run, folder)
        self._unfinished.discard(trial.trial_id)
        self._client.set_terminated(run, "FAILED" if failed else "FINISHED")

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        while self._unfinished:
            self._client.set_terminated(self._runs[self._unfinished.pop()], "KILLED")
