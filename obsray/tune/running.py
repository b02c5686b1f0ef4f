"""`tune.run` and `tune.run_experiments`, the older ways in, as a thin layer over `Tuner`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from obsray.train.checkpoint import Checkpoint
from obsray.train.config import CheckpointConfig, FailureConfig, RunConfig
from obsray.tune.analysis import ExperimentAnalysis
from obsray.tune.schedulers import create_scheduler
from obsray.tune.search import create_searcher
from obsray.tune.trial import Trial
from obsray.tune.tune_config import TuneConfig
from obsray.tune.tuner import TuneError, Tuner
from obsray.tune.wrappers import with_resources

_RESUME = {
    "": {},
    "ERRORED": {"resume_errored": True},
    "RESTART_ERRORED": {"restart_errored": True},
    "ERRORED_ONLY": {"resume_errored": True, "resume_unfinished": False},
    "RESTART_ERRORED_ONLY": {"restart_errored": True, "resume_unfinished": False},
}


class Experiment:
    """A name, a trainable and the options of `tune.run`, kept together."""

    def __init__(self, name: str, run: Any, **options: Any) -> None:
        self.name, self.trainable, self.options = name, run, options
        _check_names(options.keys() - _OWN_OPTIONS)


def run(
    run_or_experiment: Any,
    *,
    config: Any = None,
    resources_per_trial: Any = None,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    raise_on_failed_trial: bool = True,
    resume: bool | str | None = None,
    restore: str | None = None,
    local_dir: str | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    **options: Any,
) -> ExperimentAnalysis:
    """`options` are the fields of TuneConfig and RunConfig. `local_dir` is an older name for `storage_path`.

    `resume` carries on with the search of that `name`: it must exist, unless `resume` is "AUTO". With
    `restore`, every trial starts from that checkpoint.
    """
    if isinstance(experiment := run_or_experiment, Experiment):
        given = {name: value for name, value in locals().items() if name in _OWN_OPTIONS}
        return run(
            experiment.trainable, **{**given, **options, "name": experiment.name, **experiment.options}
        )
    _check_names(options)
    if local_dir is not None and options.setdefault("storage_path", local_dir) != local_dir:
        raise ValueError("`local_dir` is an older name for `storage_path`: give only one of them")
    for name, create in (("search_alg", create_searcher), ("scheduler", create_scheduler)):
        if isinstance(options.get(name), str):
            options[name] = create(options[name])
    search = TuneConfig(
        **{name: options.pop(name) for name in TuneConfig.__dataclass_fields__ if name in options}
    )
    settings = RunConfig(**{"failure_config": FailureConfig(max_failures, fail_fast), **options})
    settings.checkpoint_config = _with_older_names(
        settings.checkpoint_config,
        keep_checkpoints_num,
        checkpoint_score_attr,
        checkpoint_freq,
        checkpoint_at_end,
    )
    trainable = (
        with_resources(run_or_experiment, resources_per_trial) if resources_per_trial else run_or_experiment
    )
    tuner = _resumed(resume, trainable, settings) if resume else None
    tuner = tuner or Tuner(trainable, param_space=config, tune_config=search, run_config=settings)
    if restore is not None:
        tuner.experiment.first_checkpoint = Checkpoint(restore)
    grid, ran = tuner.fit(), tuner.experiment
    if grid.errors and raise_on_failed_trial:
        raise TuneError(
            f"{grid.num_errors} of {len(grid)} trials failed; the first is above"
        ) from grid.errors[0]
    return ExperimentAnalysis(
        ran.path,
        storage_filesystem=ran.filesystem,
        trials=ran.trials,
        default_metric=ran.metric,
        default_mode=ran.mode,
    )


_OWN_OPTIONS = frozenset(run.__kwdefaults__ or ())


def _check_names(names: Iterable[str]) -> None:
    if unknown := set(names) - {*TuneConfig.__dataclass_fields__, *RunConfig.__dataclass_fields__}:
        raise TypeError(f"tune.run does not support {sorted(unknown)}")


def _with_older_names(
    config: CheckpointConfig, keep: int | None, score: str | None, frequency: int, at_end: bool
) -> CheckpointConfig:
    given: dict[str, Any] = {
        "num_to_keep": keep,
        "checkpoint_frequency": frequency,
        "checkpoint_at_end": at_end,
    }
    if score:
        given["checkpoint_score_attribute"] = score.removeprefix("min-")
        given["checkpoint_score_order"] = "min" if score.startswith("min-") else "max"
    return dataclasses.replace(config, **{name: value for name, value in given.items() if value})


def _resumed(resume: bool | str, trainable: Any, settings: RunConfig) -> Tuner | None:
    when, _, how = ("", "", "") if resume is True else str(resume).partition("+")
    if when not in ("", "AUTO") or how not in _RESUME:
        raise ValueError(
            f"`resume` must be True, 'AUTO', or 'AUTO+' and one of {list(_RESUME)[1:]}; got {resume!r}"
        )
    if settings.name is None:
        raise ValueError("`resume` needs the `name` of the search to carry on with")
    filesystem, path = settings.locate(settings.name)
    if when == "AUTO" and not Tuner.can_restore(path, filesystem):
        return None
    return Tuner.restore(path, trainable, storage_filesystem=filesystem, **_RESUME[how])


def run_experiments(
    experiments: Experiment | Iterable[Experiment] | Mapping[str, Mapping[str, Any]],
    scheduler: Any = None,
    verbose: Any = None,
    progress_reporter: Any = None,
    resume: bool | str | None = None,
    reuse_actors: bool = False,
    raise_on_failed_trial: bool = True,
    concurrent: bool = True,
    callbacks: list[Any] | None = None,
) -> list[Trial]:
    """Run searches one after another, and return all their trials. A dict gives each one's options by its name."""
    if isinstance(experiments, Mapping):
        experiments = [Experiment(name, **options) for name, options in experiments.items()]
    listed = [experiments] if isinstance(experiments, Experiment) else list(experiments)
    if scheduler is not None and len(listed) > 1:
        raise ValueError("One `scheduler` cannot serve several searches: give each Experiment its own")
    shared: dict[str, Any] = {
        "scheduler": scheduler, "verbose": verbose, "progress_reporter": progress_reporter, "resume": resume,
        "reuse_actors": reuse_actors, "raise_on_failed_trial": raise_on_failed_trial, "callbacks": callbacks,
    }  # fmt: skip
    return [trial for each in listed for trial in run(each, **shared).trials]
