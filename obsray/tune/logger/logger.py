"""What the loggers have in common."""

from typing import Any

from obsray.train import files
from obsray.train.storage import flatten, number
from obsray.tune.callback import Callback
from obsray.tune.trial import Trial

_NOT_MEASURED = ("config", "done", "pid", "timestamp", "trial_id", "training_iteration")


class LoggerCallback(Callback):
    """Subclass this to record trials somewhere else. `log_trial_start` is called again after each pause or failure."""

    def log_trial_start(self, trial: Trial) -> None:
        pass

    def log_trial_restore(self, trial: Trial) -> None:
        pass

    def log_trial_save(self, trial: Trial) -> None:
        pass

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        pass

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """A trial that is stopped before it has started gets this call alone."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


def measured(result: dict[str, Any]) -> dict[str, Any]:
    """The values of a result that are worth a chart, flat."""
    return flatten({key: value for key, value in result.items() if key not in _NOT_MEASURED})


def numbers(result: dict[str, Any]) -> dict[str, float]:
    values = measured(result)
    return {name: value for name in values if (value := number(values, name)) is not None}


def step_of(result: dict[str, Any]) -> int:
    return int(result.get("timesteps_total") or result["training_iteration"])


def pretty_print(result: dict[str, Any], exclude: set[str] | None = None) -> str:
    """A result as YAML, without its configuration."""
    import yaml

    hidden = {"config", "hist_stats", *(exclude or ())}
    return yaml.safe_dump(files.plain({k: v for k, v in result.items() if k not in hidden and v is not None}))
