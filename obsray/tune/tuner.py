"""The way in: a trainable, a space, and how to search it."""

import contextlib
import os
import posixpath
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import obsray
from obsray.train import files
from obsray.train.claims import Claim
from obsray.train.config import RunConfig
from obsray.tune import persistence, registry, restoring
from obsray.tune.controller import Controller
from obsray.tune.experiment import Experiment
from obsray.tune.result_grid import ResultGrid
from obsray.tune.trial import Trial
from obsray.tune.tune_config import TuneConfig
from obsray.tune.updates import TrialUpdates
from obsray.tune.wrappers import Workload, workload

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


class TuneError(Exception):
    """A search did not do what was asked."""


def _as_space(param_space: Any) -> dict[str, Any]:
    space = param_space.to_dict() if hasattr(param_space, "to_dict") else param_space or {}
    if not isinstance(space, dict):
        raise TypeError(f"`param_space` must be a dictionary or an AlgorithmConfig; got {param_space!r}")
    return space


def _check_checkpoints(work: Workload, run: RunConfig) -> None:
    config = run.checkpoint_config
    if (config.checkpoint_frequency or config.checkpoint_at_end) and not work.saves_on_request:
        remedy = "define `save_checkpoint`" if work.is_class else "pass a checkpoint to `tune.report` instead"
        raise ValueError(
            f"`checkpoint_frequency` and `checkpoint_at_end` cannot be used with {work.name}: {remedy}"
        )


@contextlib.contextmanager
def _gentle_interrupt(controller: Controller) -> Iterator[None]:
    """The first Ctrl-C ends the search between two turns, with its state whole.

    The second is an ordinary one.
    """
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return

    def interrupt(*_: Any) -> None:
        controller.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _showing(experiment: Experiment) -> contextlib.AbstractContextManager[Callable[[], None]]:
    if experiment.verbose == 0:
        return contextlib.nullcontext(lambda: None)
    from obsray.tune.progress_reporter import showing

    return showing(experiment)


class Tuner:
    """A hyperparameter search. `fit()` runs it, and `restore()` carries on one that was interrupted."""

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Any = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        self._workload = workload(trainable)
        run = run_config or getattr(trainable, "run_config", None) or RunConfig()
        _check_checkpoints(self._workload, run)
        self.experiment = Experiment(
            self._workload.name, _as_space(param_space), tune_config or TuneConfig(), run
        )
        default_name = f"{self._workload.name}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.experiment.id[:4]}"
        self.experiment.filesystem, self.experiment.path = run.locate(default_name)
        self._prepare: Callable[[], None] = lambda: persistence.set_aside_earlier(self.experiment)
        self._has_results = False

    @classmethod
    def can_restore(
        cls, path: str | os.PathLike[str], storage_filesystem: "FileSystem | None" = None
    ) -> bool:
        filesystem, folder = files.locate(path, storage_filesystem)
        return bool(filesystem.get_file_info(posixpath.join(folder, persistence.EXPERIMENT)).is_file)

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Any = None,
        storage_filesystem: "FileSystem | None" = None,
    ) -> "Tuner":
        """Carry on with the search in a folder. It holds pickles, so it must be one that you trust.

        Finished trials never run again. Unfinished ones resume from their latest checkpoints.
        """
        tuner = cls.__new__(cls)
        tuner._workload, tuner._has_results = workload(trainable), True
        experiment, seen = persistence.load(*files.locate(path, storage_filesystem))
        tuner.experiment = experiment
        if experiment.trainable_name != tuner._workload.name:
            raise ValueError(
                f"{path} is a search of {experiment.trainable_name}, and not of {tuner._workload.name}"
            )
        if param_space is not None:
            restoring.replace_constants(experiment, _as_space(param_space))

        def prepare() -> None:
            for trial in experiment.trials:
                if not trial.is_finished() and not resume_unfinished:
                    trial.status = Trial.TERMINATED
                    persistence.Saver(experiment).trial(trial)
            restoring.catch_up(experiment, seen)
            for trial in experiment.trials:
                if trial.status == Trial.ERROR and (resume_errored or restart_errored):
                    restoring.reopen(experiment, trial, from_scratch=not resume_errored)

        tuner._prepare = prepare
        return tuner

    def fit(self) -> ResultGrid:
        """Run the search. A trial's failure is in its result, and is not raised."""
        experiment = self.experiment
        if not obsray.is_initialized():
            obsray.init()
        registry.publish()
        with Claim(experiment.filesystem, experiment.path) as claim:
            self._prepare()
            self._prepare, self._has_results = lambda: None, True
            updates = TrialUpdates(experiment, claim)
            controller = Controller(experiment, self._workload, updates)
            updates.open()
            try:
                with _gentle_interrupt(controller), _showing(experiment) as each_turn:
                    controller.run(each_turn)
            except BaseException as error:
                updates.close(controller.ending, error)
                raise
            updates.close(controller.ending, None)
        if controller.interrupted:
            uri = files.Located(experiment.path, experiment.filesystem).uri
            print(f"Interrupted. Carry on with Tuner.restore({uri!r}, trainable=...)", file=sys.stderr)
        return ResultGrid(experiment)

    def get_results(self) -> ResultGrid:
        """The results so far, without running anything."""
        if not self._has_results:
            raise RuntimeError("There are no results yet: call `fit`, or make the Tuner with `Tuner.restore`")
        return ResultGrid(self.experiment)
