"""How to search."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass

from obsray.train.config import require_count
from obsray.tune.schedulers.base import TrialScheduler
from obsray.tune.search.searcher import Searcher
from obsray.tune.trial import Trial


@dataclass
class TuneConfig:
    """The metric to optimise, the searcher, the scheduler and the number of trials."""

    mode: str | None = None
    metric: str | None = None
    search_alg: Searcher | None = None
    scheduler: TrialScheduler | None = None
    num_samples: int = 1
    """How many configurations to try, or how many times to go through a grid. -1 for no limit."""
    max_concurrent_trials: int | None = None
    time_budget_s: float | datetime.timedelta | None = None
    reuse_actors: bool = False
    """Run one trial after another in the same process, so that imports are paid for once."""
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: Callable[[Trial], str] | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, "min", "max"):
            raise ValueError(f"`mode` must be 'min' or 'max'; got {self.mode!r}")
        if self.metric is not None and not isinstance(self.metric, str):
            raise ValueError(f"`metric` must be one name; got {self.metric!r}")
        require_count("num_samples", self.num_samples, -1)
        if self.max_concurrent_trials is not None:
            require_count("max_concurrent_trials", self.max_concurrent_trials, 0)
        for name, kind in (("search_alg", Searcher), ("scheduler", TrialScheduler)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"`{name}` must be an instance of {kind.__name__}; got {value!r}")
