"""An experiment's folder, from which `Tuner.restore` carries on.

    experiment.state        settings, searcher and scheduler, and how much of each trial they had seen
    <trial>/trial.state     configuration, status and last result; beside it, the files of `train.storage`

Each `.state` file is one line of JSON, `{"format": 1}`, then a pickle, and is replaced in one step. A
trial's file is written before anything else learns that it ended. The experiment's may be some seconds older,
because a searcher can be slow to pickle: restoring tells it and the scheduler what they have missed.
"""

import json
import pickle
import posixpath
import time
import warnings
from typing import TYPE_CHECKING, Any

from obsray.base import pickling, stored
from obsray.base.terminal import safe
from obsray.train import files
from obsray.train.storage import RunStorage, StorageError
from obsray.tune.experiment import Experiment
from obsray.tune.trial import Trial

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

FORMAT = 1
EXPERIMENT = "experiment.state"
_TRIAL = "trial.state"
_NOT_STORED = ("filesystem", "path", "trials")
_DISPENSABLE: dict[str, Any] = {"callbacks": [], "reporter": None}
_TIME_SHARE = 0.05

Seen = dict[str, tuple[int, bool]]
"""For each trial, how many results it had and whether it had ended."""


def _write(filesystem: "FileSystem", path: str, value: dict[str, Any]) -> None:
    files.write(filesystem, path, json.dumps({"format": FORMAT}).encode() + b"\n" + pickling.dumps(value))


def _read(filesystem: "FileSystem", path: str) -> dict[str, Any] | None:
    if (data := files.read(filesystem, path)) is None:
        return None
    header, _, body = data.partition(b"\n")
    try:
        version = json.loads(header)["format"]
        if version == FORMAT:
            return dict(stored.loads(body))
    except Exception as error:
        raise StorageError(f"{path} cannot be read: {error!r}") from error
    raise StorageError(f"{path} has format {version}; this obsray reads {FORMAT}")


def set_aside_earlier(experiment: Experiment) -> None:
    """A new search under an old name leaves the old one's trials and state in the folder."""
    files.set_aside(experiment.filesystem, posixpath.join(experiment.path, EXPERIMENT))


class Saver:
    """Writes an experiment and its trials to their folder as they change."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._due = 0.0
        self._changed = True
        self._warned: set[str] = set()
        self._unwritten: dict[Trial, list[dict[str, Any]]] = {}
        self._local = files.is_on_this_disk(experiment.filesystem)

    def result(self, trial: Trial, result: dict[str, Any]) -> None:
        self._changed = True
        self._unwritten.setdefault(trial, []).append(result)
        if self._local:
            self.flush(trial)

    def flush(self, trial: Trial) -> None:
        trial.storage.append_results(self._unwritten.pop(trial, []))

    def trial(self, trial: Trial, *, new_config: bool = False) -> None:
        self._changed = True
        self.flush(trial)
        storage = trial.storage
        if new_config:
            storage.filesystem.create_dir(storage.path)
            files.write(storage.filesystem, storage.file("params.json"), files.to_json(trial.config))
        state = {key: value for key, value in vars(trial).items() if key not in ("storage", "error")}
        _write(storage.filesystem, storage.file(_TRIAL), {"experiment": self._experiment.id, "trial": state})

    def policy(self, trial: Trial, donor: Trial, iteration: int, config: dict[str, Any]) -> None:
        """A trial that copies another takes on that one's past changes too. See `schedulers.replay`."""
        filesystem, folder = self._experiment.filesystem, self._experiment.path
        own, donors = (posixpath.join(folder, f"pbt_policy_{each.trial_id}.txt") for each in (trial, donor))
        reached = trial.last_result.get("training_iteration")
        change = files.to_json([donor.name, trial.name, reached, iteration, donor.config, config])
        files.write(filesystem, own, (files.read(filesystem, donors) or b"") + change + b"\n")

    def experiment(self, *, force: bool = False) -> None:
        """Unless forced, as often as a small share of the driver's time allows."""
        started = time.monotonic()
        if not force and not ((self._changed or self._experiment.budget) and started >= self._due):
            return
        for trial in list(self._unwritten):
            self.flush(trial)
        experiment = self._experiment
        parts = {
            name: self._pickled(name, part)
            for name, part in vars(experiment).items()
            if name not in _NOT_STORED
        }
        seen = {trial.trial_id: (trial.num_results, trial.is_finished()) for trial in experiment.trials}
        _write(
            experiment.filesystem, posixpath.join(experiment.path, EXPERIMENT), {"parts": parts, "seen": seen}
        )
        self._changed = False
        self._due = started + max((time.monotonic() - started) / _TIME_SHARE, 0.5 if self._local else 10)

    def _pickled(self, name: str, part: Any) -> bytes | str:
        """The pickle, or why there is none."""
        try:
            return bytes(pickling.dumps(part))
        except Exception as error:
            if name not in self._warned and name not in _DISPENSABLE:
                self._warned.add(name)
                warnings.warn(
                    safe(f"This search cannot be restored: its {name} cannot be pickled ({error})"),
                    stacklevel=2,
                )
            return str(error)


def load(filesystem: "FileSystem", path: str) -> tuple[Experiment, Seen]:
    """Read an experiment and all its trials. Writes nothing."""
    state = _read(filesystem, posixpath.join(path, EXPERIMENT))
    if state is None:
        raise RuntimeError(f"There is no experiment to restore in {path}: it has no {EXPERIMENT}")
    experiment = Experiment.__new__(Experiment)
    experiment.filesystem, experiment.path, experiment.trials = filesystem, path, []
    for name, part in state["parts"].items():
        try:
            if isinstance(part, str):
                raise pickle.PicklingError(part)
            setattr(experiment, name, stored.loads(part))
        except Exception as error:
            if name not in _DISPENSABLE:
                raise StorageError(f"The {name} of {path} cannot be restored: {error!r}") from error
            warnings.warn(safe(f"The search goes on without its {name}: {error}"), stacklevel=3)
            setattr(experiment, name, _DISPENSABLE[name])
    found = (_load_trial(experiment, posixpath.join(path, name)) for name in files.names(filesystem, path))
    for trial in sorted(filter(None, found), key=lambda trial: trial.index):
        experiment.add(trial)
    return experiment, state["seen"]


def _load_trial(experiment: Experiment, path: str) -> Trial | None:
    state = _read(experiment.filesystem, posixpath.join(path, _TRIAL))
    if state is None or state["experiment"] != experiment.id:
        return None
    trial = Trial("", 0, "", {})
    vars(trial).update(state["trial"])
    trial.storage = RunStorage(experiment.filesystem, path, experiment.checkpoints).load()
    trial.error = trial.storage.read_error() if trial.status == Trial.ERROR else None
    if trial.status in (Trial.PENDING, Trial.RUNNING):
        results = trial.storage.read_results()
        trial.status, trial.num_results = Trial.PENDING, len(results)
        if results:
            trial.last_result = results[-1] | {"config": trial.config}
        if (
            trial.storage.latest
            and trial.storage.latest.metrics.get("done")
            and trial.last_result.get("done")
        ):
            trial.status = Trial.TERMINATED
    return trial
