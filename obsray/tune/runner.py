"""The actor in which a trial runs. Each trial's new process imports this module, so it imports little."""

import contextlib
import dataclasses
import os
import tempfile
from typing import Any

import obsray
from obsray.train.claims import Mark
from obsray.tune import artifacts, context
from obsray.tune.context import TuneContext
from obsray.tune.session import FunctionSession, Report, new_token
from obsray.tune.trainable import Trainable, can_save


class TrialRunner:
    """`begin`, any number of `step` and `save`, then `end`; and with `reuse_actors`, again from `begin`."""

    def __init__(self) -> None:
        self._session: FunctionSession | None = None
        self._instance: Trainable | None = None
        self._artifacts: artifacts.Artifacts | None = None
        self._prepared = False
        os.environ.setdefault("TUNE_ORIG_WORKING_DIR", os.getcwd())

    def begin(
        self,
        trainable: Any,
        config: dict[str, Any],
        trial: TuneContext,
        change_directory: bool,
        mark: Mark | None,
    ) -> tuple[str, str] | None:
        """The node and the working directory, if that is not in the trial's storage."""
        local, self._mark = trial.storage.remote is None, mark
        folder = trial.storage.file(artifacts.FOLDER) if local else tempfile.mkdtemp(prefix="trial_")
        os.makedirs(folder, exist_ok=True)
        self._artifacts = None if local else artifacts.Artifacts(folder, trial.storage)
        if self._artifacts is not None:
            self._artifacts.fetch()
        if change_directory:
            os.chdir(folder)
        self._trial = context.current = dataclasses.replace(trial, folder=folder)
        self._trainable, self._config, self._prepared = trainable, config, False
        self._session = (
            None if isinstance(trainable, type) else FunctionSession(trainable, config, self._trial)
        )
        return None if local else (obsray.get_runtime_context().get_node_id(), folder)

    def step(self) -> Report:
        report = self._step()
        if report.staged is not None and self._artifacts is not None:
            if self._mark is None or self._mark.is_in(self._trial.storage.filesystem):
                self._artifacts.send()
            else:  # Its driver was paused, and another has taken over.
                self._trial.storage.discard(report.staged)
        return report

    def _step(self) -> Report:
        if self._session is not None:
            return self._session.step()
        instance = self._prepare()
        result = instance.train()
        every = self._trial.storage.config.checkpoint_frequency
        if result.get("should_checkpoint") or (every and instance.iteration % every == 0):
            return self.save()._replace(result=result)
        return Report(result)

    def _prepare(self) -> Trainable:
        if self._instance is not None and not self._prepared and not self._instance.reset(self._config):
            self._instance.stop()
            self._instance = None
        instance = self._instance = self._instance or self._trainable(self._config)
        if not self._prepared and self._trial.resume_from:
            instance.restore(self._trial.resume_from.checkpoint)
        self._prepared = True
        return instance

    def save(self) -> Report:
        assert self._instance is not None
        with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
            saved = self._instance.save(folder)
            self._trial.storage.stage(saved.checkpoint, token := new_token(self._instance.iteration))
        return Report(saved.metrics, token, {"training_iteration": self._instance.iteration})

    def end(self, save: bool, reuse: bool) -> tuple[Report | None, bool]:
        """A last checkpoint if one was asked for, and whether this process is fit for another trial."""
        saved, clean = None, True
        if self._session is not None:
            clean = self._session.close()
        elif self._instance is not None:
            if save and self._prepared and can_save(self._trainable):
                saved = self.save()
            if not reuse or type(self._instance).reset_config is Trainable.reset_config:
                self.close()
        if self._artifacts is not None:
            self._artifacts.finish()
        with contextlib.suppress(OSError):
            os.chdir(os.environ["TUNE_ORIG_WORKING_DIR"])
            os.rmdir(self._trial.folder)
        return saved, clean

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.stop()
