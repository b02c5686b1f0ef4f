"""Class trainables."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from obsray.base import stored
from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.tune import context
from obsray.tune.progress import Progress
from obsray.tune.resources import PlacementGroupFactory

_PROGRESS = ".tune_progress.json"
_DICTIONARY = "dict_checkpoint.pkl"


class Saved(NamedTuple):
    """A checkpoint of a trainable, with its last metrics."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]


class Trainable:
    """Define `setup` and `step`; and `save_checkpoint` and `load_checkpoint`, so that it can pause and
    recover.
    """

    def __init__(self, config: Any = None) -> None:
        self.config = {} if config is None else config
        self._progress = Progress(self.trial_id)
        self._last_result: dict[str, Any] = {}
        self.setup(self.config)

    @classmethod
    def default_resource_request(
        cls, config: dict[str, Any]
    ) -> PlacementGroupFactory | dict[str, float] | None:
        return None

    def setup(self, config: Any) -> None:
        """Build whatever `step` needs."""

    def step(self) -> dict[str, Any]:
        """Train for one iteration, and return its metrics. `done=True` ends the trial."""
        raise NotImplementedError(f"{type(self).__name__} must define `step`")

    def save_checkpoint(self, checkpoint_dir: str) -> Any:
        """Write files to the folder, or return a dictionary."""
        raise NotImplementedError(f"{type(self).__name__} must define `save_checkpoint`")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Given the folder that `save_checkpoint` wrote to, or the dictionary that it returned."""
        raise NotImplementedError(f"{type(self).__name__} must define `load_checkpoint`")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """With `reuse_actors`: become another trial, and return True. Otherwise a new instance is made."""
        return False

    def log_result(self, result: dict[str, Any]) -> None:
        """Called with each whole result."""

    def cleanup(self) -> None:
        """Release what `setup` took."""

    def train(self) -> dict[str, Any]:
        started = time.perf_counter()
        metrics = self.step()
        if not isinstance(metrics, dict):
            raise TypeError(
                f"{type(self).__name__}.step must return a dictionary of metrics; got {metrics!r}"
            )
        self._last_result = self._progress.advance(metrics, time.perf_counter() - started)
        self.log_result(self._last_result)
        return self._last_result

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Saved:
        target = Checkpoint(checkpoint_dir or tempfile.mkdtemp(prefix="checkpoint_"))
        if target.remote is not None:
            with tempfile.TemporaryDirectory(prefix="checkpoint_") as scratch:
                Trainable.save(self, scratch)
                files.copy_folder(None, scratch, target.remote, target.path)
            return Saved(target, self._last_result)
        folder = Path(target.path)
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(returned := self.save_checkpoint(str(folder)), dict):
            from obsray.base import pickling

            (folder / _DICTIONARY).write_bytes(pickling.dumps(returned))
        (folder / _PROGRESS).write_text(json.dumps(self._progress.state()))
        return Saved(Checkpoint.from_directory(folder), self._last_result)

    def restore(self, checkpoint_path: str | os.PathLike[str] | Checkpoint | Saved) -> None:
        source = checkpoint_path.checkpoint if isinstance(checkpoint_path, Saved) else checkpoint_path
        with (source if isinstance(source, Checkpoint) else Checkpoint(source)).as_directory() as name:
            dictionary, progress = Path(name, _DICTIONARY), Path(name, _PROGRESS)
            if progress.exists():
                self._progress = Progress(self.trial_id, json.loads(progress.read_text()))
            self.load_checkpoint(stored.loads(dictionary.read_bytes()) if dictionary.exists() else name)

    def reset(self, new_config: dict[str, Any]) -> bool:
        old, self.config = self.config, new_config
        if not self.reset_config(new_config):
            self.config = old
            return False
        self._progress, self._last_result = Progress(self.trial_id), {}
        return True

    def stop(self) -> None:
        self.cleanup()

    def get_config(self) -> Any:
        return self.config

    @property
    def iteration(self) -> int:
        return self._progress.iteration

    training_iteration = iteration

    @property
    def trial_id(self) -> str:
        return context.current.trial_id if context.current else "default"

    @property
    def trial_name(self) -> str:
        return context.current.trial_name if context.current else "default"

    @property
    def trial_resources(self) -> PlacementGroupFactory | None:
        return context.current.resources if context.current else None

    @property
    def logdir(self) -> str:
        return context.current.folder if context.current else os.getcwd()


def can_save(kind: type[Trainable]) -> bool:
    return kind.save_checkpoint is not Trainable.save_checkpoint
