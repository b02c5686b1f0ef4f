"""Bringing a loaded experiment to where a controller can carry on with it."""

from typing import Any

from obsray.base import ids
from obsray.train import files
from obsray.train.storage import flatten
from obsray.tune.experiment import Experiment
from obsray.tune.persistence import Seen
from obsray.tune.schedulers.base import Decision
from obsray.tune.search import space as spaces
from obsray.tune.search.basic_variant import BasicVariantGenerator
from obsray.tune.search.sample import Categorical, Normal, Range
from obsray.tune.trial import Trial


class _Past:
    """The controller that a scheduler is given for what has happened already, and been acted on."""

    expects_more_trials = True
    has_waiting_trials = False

    def __init__(self, experiment: Experiment) -> None:
        self._trials = {trial.trial_id: trial for trial in experiment.trials}

    def get_trials(self) -> list[Trial]:
        return list(self._trials.values())

    def get_live_trials(self) -> list[Trial]:
        return [trial for trial in self._trials.values() if not trial.is_finished()]

    def get_trial(self, trial_id: str) -> Trial:
        return self._trials[trial_id]

    def can_resume(self, trial: Trial) -> bool:
        return False

    def stop_trial(self, trial: Trial, decision: Decision | None = None) -> None:
        """Nothing."""

    pause_trial = stop_trial

    def clone_trial(self, trial: Trial, donor: Trial, config: dict[str, Any], decision: Decision) -> None:
        """Nothing."""

    def explain(self, trial: Trial, decision: Decision) -> None:
        """Nothing."""


def catch_up(experiment: Experiment, seen: Seen) -> None:
    """Tell the searcher and the scheduler of all that happened after their state was saved."""
    past, searcher, scheduler = _Past(experiment), experiment.searcher, experiment.scheduler
    for trial in experiment.trials:
        count, ended = seen.get(trial.trial_id, (0, False))
        if trial.trial_id not in seen:
            _suggest_again(experiment, trial)
            scheduler.on_trial_add(past, trial)
        if ended:
            continue
        for result in trial.storage.read_results()[count:]:
            scheduler.on_trial_result(past, trial, result)
            searcher.on_trial_result(trial.trial_id, flatten(result))
        if trial.is_finished():
            if trial.status == Trial.ERROR:
                scheduler.on_trial_error(past, trial)
            else:
                scheduler.on_trial_complete(past, trial, trial.last_result)
            experiment.conclude(trial)
        elif trial.status == Trial.PAUSED:
            searcher.on_pause(trial.trial_id)


def _suggest_again(experiment: Experiment, trial: Trial) -> None:
    """Moves the searcher past this trial, so that it is not suggested twice."""
    exhausted, searcher = experiment.exhausted, experiment.searcher
    again = experiment.suggest(trial.trial_id)
    if again is None and (inner := getattr(searcher, "searcher", None)) is not None:
        # A limiter may be full now, though it was not when this trial was made.
        inner.suggest(trial.trial_id)
    experiment.exhausted = exhausted
    if files.plain(again) != files.plain(trial.config) and not isinstance(searcher, BasicVariantGenerator):
        searcher.on_trial_complete(trial.trial_id, result=None, error=True)
        trial.adopted = True


def reopen(experiment: Experiment, trial: Trial, *, from_scratch: bool) -> None:
    """Give a failed trial another go."""
    if from_scratch:
        trial.storage.clear()
        trial.last_result, trial.num_results = {}, 0
    trial.storage.set_error(None)
    trial.status, trial.error, trial.num_failures, trial.note = Trial.PENDING, None, 0, ""
    trial.entity_id, trial.adopted = ids.random_id(6), True
    experiment.scheduler.on_trial_add(_Past(experiment), trial)


def _outline(value: Any) -> Any:
    """The numbers and texts in a part of a space. Other objects may be given anew."""
    if isinstance(value, Range):
        value = [value.lower, value.last, value.integer, value.log, value.q]
    elif isinstance(value, Normal | Categorical):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_outline(item) for item in value]
    return value if isinstance(value, str | int | float) and value == value else None


def replace_constants(experiment: Experiment, space: dict[str, Any]) -> None:
    """Object references and datasets die with their cluster, so a restore may be given the space again."""
    old, new = spaces.dimensions(experiment.space), spaces.dimensions(space)
    if set(flatten(space)) != set(flatten(experiment.space)) or set(old) != set(new):
        raise ValueError(
            "`param_space` must have the same keys as when the experiment began: a restore cannot change it"
        )
    before, now = flatten(experiment.space), flatten(space)
    if changed := [name for name in now if _outline(before[name]) != _outline(now[name])]:
        raise ValueError(
            f"`param_space` has other values for {changed} than when the experiment began: a restore cannot "
            "change them. Start a new search instead"
        )
    fixed = spaces.constants(space)
    for trial in experiment.trials:
        if trial.status != Trial.TERMINATED:
            trial.config = spaces.refreshed(trial.config, fixed)
    experiment.space, experiment.space_replaced = space, True
