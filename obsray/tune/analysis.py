"""`tune.run`, the older way in, as a thin layer over `Tuner`."""

from typing import TYPE_CHECKING, Any

from obsray.train.checkpoint import Checkpoint
from obsray.train.config import FailureConfig, RunConfig
from obsray.train.result import Result
from obsray.tune.result_grid import ResultGrid
from obsray.tune.trial import Trial
from obsray.tune.tune_config import TuneConfig
from obsray.tune.tuner import TuneError, Tuner
from obsray.tune.wrappers import with_resources

if TYPE_CHECKING:
    import pandas


class ExperimentAnalysis:
    """The trials of a search, as `tune.run` returns them."""

    def __init__(self, grid: ResultGrid) -> None:
        self._grid = grid
        self.trials = grid._trials
        self.experiment_path = grid.experiment_path

    def get_best_trial(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> Trial:
        best = self._grid.get_best_result(metric, mode, scope)
        return next(trial for trial in self.trials if trial.path == best.path)

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any]:
        return self.get_best_trial(metric, mode, scope).config

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        metric, mode = metric or self._grid._metric or "training_iteration", mode or self._grid._mode or "max"
        result = Result.from_storage(trial.storage, trial.last_result)
        return result.checkpoint and result.get_best_checkpoint(metric, mode)

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> "pandas.DataFrame":
        return self._grid.get_dataframe(metric, mode)

    best_trial = property(get_best_trial)
    best_config = property(get_best_config)

    @property
    def best_result(self) -> dict[str, Any]:
        return self.get_best_trial().last_result

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self.get_best_trial())

    @property
    def results_df(self) -> "pandas.DataFrame":
        return self.dataframe().set_index("trial_id")


def run(
    run_or_experiment: Any,
    *,
    config: Any = None,
    resources_per_trial: Any = None,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    raise_on_failed_trial: bool = True,
    **options: Any,
) -> ExperimentAnalysis:
    """`options` are the fields of TuneConfig and RunConfig."""
    search = {name: options.pop(name) for name in TuneConfig.__dataclass_fields__ if name in options}
    if unknown := set(options) - set(RunConfig.__dataclass_fields__):
        raise TypeError(f"tune.run does not support {sorted(unknown)}: see Tuner and Tuner.restore")
    trainable = (
        with_resources(run_or_experiment, resources_per_trial) if resources_per_trial else run_or_experiment
    )
    settings = RunConfig(**{"failure_config": FailureConfig(max_failures, fail_fast), **options})
    grid = Tuner(trainable, param_space=config, tune_config=TuneConfig(**search), run_config=settings).fit()
    if grid.errors and raise_on_failed_trial:
        raise TuneError(
            f"{grid.num_errors} of {len(grid)} trials failed; the first is above"
        ) from grid.errors[0]
    return ExperimentAnalysis(grid)
