"""What a trainable can know about its trial."""

from dataclasses import dataclass

from obsray.train.storage import Committed, RunStorage
from obsray.tune.resources import PlacementGroupFactory


@dataclass(frozen=True)
class TuneContext:
    """A trial's id, name, resources and folder, as `tune.get_context()` gives them."""

    trial_id: str
    trial_name: str
    experiment_name: str
    resources: PlacementGroupFactory
    storage: RunStorage
    resume_from: Committed | None
    folder: str = ""

    def get_trial_id(self) -> str:
        return self.trial_id

    def get_trial_name(self) -> str:
        return self.trial_name

    def get_experiment_name(self) -> str:
        return self.experiment_name

    def get_trial_resources(self) -> PlacementGroupFactory:
        return self.resources

    def get_trial_dir(self) -> str:
        """A local folder for this trial's own files, and its working directory."""
        return self.folder


current: TuneContext | None = None
"""The trial that runs in this process."""
