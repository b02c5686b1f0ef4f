"""A trial's results and configuration as files."""

from obsray.base import pickling
from obsray.train import files
from obsray.tune.logger.logger import LoggerCallback
from obsray.tune.trial import Trial


class JsonLoggerCallback(LoggerCallback):
    """Adds `params.pkl`, the configuration with its objects. Tune itself writes `result.json` and `params.json`."""

    def log_trial_start(self, trial: Trial) -> None:
        files.write(trial.storage.filesystem, trial.storage.file("params.pkl"), pickling.dumps(trial.config))
