"""What Train and Tune know of each other. Tune imports Train, and never the other way round."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from obsray.train.checkpoint import Checkpoint
from obsray.train.config import RunConfig


class TrialSession(Protocol):
    """The Tune trial whose function runs in this process."""

    trial_id: str
    trial_name: str
    experiment_name: str

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> None:
        """Copy the checkpoint into the trial's folder, and wait for the scheduler's decision.

        Raises `SystemExit` when the trial is stopped or paused.
        """

    def get_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from."""

    def scratch_run_config(self, base: RunConfig | None = None) -> RunConfig:
        """`base`, with a new folder inside the trial's that is removed when this attempt ends."""


@runtime_checkable
class TunableTrainer(Protocol):
    """A trainer that can be given to `Tuner`. The trial's own process then holds no resources."""

    def trial_resources(self, config: dict[str, Any]) -> dict[str, float]:
        """What `run_trial` reserves in all. Tune only counts it, to know how many trials fit."""

    def run_trial(self, config: dict[str, Any], trial: TrialSession) -> None:
        """Train with one point of the search space, and pass each report on to `trial`."""


trial: TrialSession | None = None
"""Set by Tune while a function trainable runs in this process."""
