"""Hooks into a running search. They are called in the driver, with keyword arguments."""

from typing import Any

from obsray.train.checkpoint import Checkpoint
from obsray.tune.trial import Trial


class Callback:
    """Subclass this to run code on the driver as a search and its trials progress."""

    def setup(self, **info: Any) -> None:
        """Before the first trial. `info` has `stop`, `num_samples` and `total_num_samples`."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Before each turn of the driver's loop."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """After it."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has its process: the first time, and after each pause or failure."""

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """It starts from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """It reported."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """One of its checkpoints was committed."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Called together with `on_checkpoint`."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """It finished, or was stopped."""

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """It failed, and will be tried again."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """It failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """The search is over."""
