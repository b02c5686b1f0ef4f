"""Schedulers stop, pause and copy trials by their results so far."""

from obsray.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from obsray.tune.schedulers.base import Decision, FIFOScheduler, TrialScheduler
from obsray.tune.schedulers.hyperband import HyperBandForBOHB, HyperBandScheduler
from obsray.tune.schedulers.median_stopping_rule import MedianStoppingRule
from obsray.tune.schedulers.pbt import PopulationBasedTraining

__all__ = [
    "ASHAScheduler", "AsyncHyperBandScheduler", "Decision", "FIFOScheduler", "HyperBandForBOHB",
    "HyperBandScheduler", "MedianStoppingRule", "PopulationBasedTraining", "TrialScheduler",
]  # fmt: skip
