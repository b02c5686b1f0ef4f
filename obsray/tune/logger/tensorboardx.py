"""TensorBoard's event files, in each trial's folder."""

import shutil
import tempfile
from typing import Any

from obsray.train import files
from obsray.train.storage import flatten, number
from obsray.tune.logger.logger import LoggerCallback, measured, numbers, step_of
from obsray.tune.search.adapter import require
from obsray.tune.trial import Trial

_PREFIX = "ray/tune/"
"""Ray's own, so that saved views and scripts find the same charts."""


def _text(value: Any) -> str:
    """Event files hold only UTF-8, which a name from the file system may not be."""
    return str(value).encode(errors="backslashreplace").decode()


def _setting(value: Any) -> str | float:
    """The HParams table keeps numbers as floats, so a whole number that a float would change is text."""
    exact = isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
    return value if exact else _text(value)


class TBXLoggerCallback(LoggerCallback):
    """Numbers become scalars, lists of numbers histograms, and the configuration a row of the HParams table."""

    def __init__(self) -> None:
        require("tensorboardX", "tensorboard", "TBXLoggerCallback")
        self._writers: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writers": {}}

    def _writer(self, trial: Trial) -> Any:
        from tensorboardX import SummaryWriter

        if trial.trial_id not in self._writers:
            folder = trial.path if trial.storage.remote is None else tempfile.mkdtemp(prefix="tensorboard_")
            # The name of a file has only the second in it, and a trial may start twice in one.
            self._writers[trial.trial_id] = SummaryWriter(
                folder, flush_secs=10, filename_suffix=f".{trial.num_results}"
            )
        return self._writers[trial.trial_id]

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        import numpy

        writer, step, values = self._writer(trial), step_of(result), measured(result)
        for name, value in values.items():
            if (scalar := number(values, name)) is not None:
                writer.add_scalar(_PREFIX + _text(name), scalar, step)
            elif isinstance(value, list | numpy.ndarray):
                try:
                    writer.add_histogram(_PREFIX + _text(name), numpy.asarray(value, float), step)
                except (TypeError, ValueError, OverflowError):
                    continue  # It is empty, or holds something other than finite numbers.

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        from tensorboardX.summary import hparams

        if trial.last_result:
            plain = flatten(files.plain(trial.config))
            config = {_text(name): _setting(value) for name, value in plain.items()}
            metrics = {_PREFIX + _text(name): 0 for name in numbers(trial.last_result)}
            for summary in hparams(config, metrics):
                self._writer(trial).file_writer.add_summary(summary)
        self._close(trial)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Each writer has a thread and a file, and a scheduler may keep thousands of trials paused."""
        if len(self._writers) > 32:
            for trial in trials:
                if trial.status != Trial.RUNNING:
                    self._close(trial)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in trials:
            self._close(trial)

    def _close(self, trial: Trial) -> None:
        if (writer := self._writers.pop(trial.trial_id, None)) is None:
            return
        writer.close()
        if trial.storage.remote is not None:
            files.copy_folder(None, writer.logdir, trial.storage.remote, trial.path)
            shutil.rmtree(writer.logdir)
