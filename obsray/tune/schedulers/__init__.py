"""Schedulers stop, pause and copy trials by their results so far."""

from typing import Any

from obsray.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from obsray.tune.schedulers.base import Decision, FIFOScheduler, TrialScheduler
from obsray.tune.schedulers.hyperband import HyperBandForBOHB, HyperBandScheduler
from obsray.tune.schedulers.median_stopping_rule import MedianStoppingRule
from obsray.tune.schedulers.pbt import PopulationBasedTraining
from obsray.tune.schedulers.replay import PopulationBasedTrainingReplay

__all__ = [
    "ASHAScheduler", "AsyncHyperBandScheduler", "Decision", "FIFOScheduler", "HyperBandForBOHB",
    "HyperBandScheduler", "MedianStoppingRule", "PopulationBasedTraining", "PopulationBasedTrainingReplay",
    "TrialScheduler", "create_scheduler",
]  # fmt: skip

_BY_NAME: dict[str, type[TrialScheduler]] = {
    "fifo": FIFOScheduler, "async_hyperband": ASHAScheduler, "asynchyperband": ASHAScheduler,
    "median_stopping_rule": MedianStoppingRule, "medianstopping": MedianStoppingRule, "hyperband": HyperBandScheduler,
    "hb_bohb": HyperBandForBOHB, "pbt": PopulationBasedTraining, "pbt_replay": PopulationBasedTrainingReplay,
}  # fmt: skip


def create_scheduler(scheduler: str, **options: Any) -> TrialScheduler:
    """A scheduler by its name. One that has no use for `metric` and `mode` may be given them all the same."""
    if (kind := _BY_NAME.get(scheduler.lower())) is None:
        raise ValueError(f"There is no scheduler named {scheduler!r}. There are {sorted(_BY_NAME)}")
    spare = ("metric", "mode") if kind in (FIFOScheduler, PopulationBasedTrainingReplay) else ()
    return kind(**{key: value for key, value in options.items() if key not in spare})
