"""Repeating the changes of configuration that population based training found for one trial."""

import json
import os
from pathlib import Path
from typing import Any

from obsray.tune.schedulers.base import Controller, Decision, FIFOScheduler
from obsray.tune.trial import Trial


class PopulationBasedTrainingReplay(FIFOScheduler):
    """`policy_file` is a `pbt_policy_<trial id>.txt` in the folder of a search that used PopulationBasedTraining.

    Each line is a JSON list: the donor, the trial, the trial's iteration, the donor's iteration, the donor's
    configuration, and the configuration that followed. The file is read once, here.
    """

    def __init__(self, policy_file: str | os.PathLike[str]) -> None:
        try:
            lines = Path(policy_file).expanduser().read_bytes().splitlines()
            rows = [json.loads(line) for line in lines if line.strip()]
            self.config: dict[str, Any] = rows[0][4]
            self._changes: list[tuple[int, dict[str, Any]]] = [(row[3], row[5]) for row in rows]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{policy_file} is not a policy file of population based training: {error}"
            ) from error
        self._trial_id: str | None = None

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        if self._trial_id not in (None, trial.trial_id):
            raise ValueError("A replay has one trial: leave out `num_samples` and any grid_search")
        if self._trial_id is None:
            self._trial_id, trial.config = trial.trial_id, _laid_over(trial.config, self.config)

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        due = [change for change in self._changes if change[0] <= result["training_iteration"]]
        if not due or not tune_controller.can_resume(trial):
            return self.CONTINUE
        self._changes, trial.config = self._changes[len(due) :], _laid_over(trial.config, due[-1][1])
        return Decision(self.PAUSE, f"paused, to take the configuration that followed iteration {due[-1][0]}")


def _laid_over(config: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    """The file has only the text of an object that is not JSON, so one that the new search gives is kept."""
    result = dict(config)
    for key, value in recorded.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            result[key] = _laid_over(config[key], value)
        elif not isinstance(value, str) or isinstance(config.get(key), str | int | float | None):
            result[key] = value
    return result
