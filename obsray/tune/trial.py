"""One configuration, and all that is known of its runs."""

import statistics
from typing import Any

from obsray.train.checkpoint import Checkpoint
from obsray.train.storage import RunStorage, flatten, number


class Trial:
    """One configuration of a search, with its status, results and checkpoints."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    storage: RunStorage

    def __init__(self, trial_id: str, index: int, trainable_name: str, config: dict[str, Any]) -> None:
        self.trial_id = trial_id
        self.index = index
        self.trainable_name = trainable_name
        self.config = config
        self.name = f"{trainable_name}_{index:05d}"
        self.status = self.PENDING
        self.last_result: dict[str, Any] = {}
        self.num_results = 0
        self.num_failures = 0
        self.error: BaseException | None = None
        self.note = ""
        """The last decision about it, in words."""
        self.entity_id = trial_id
        """Its id in the history.

        A failure there is final, so a failed trial that is taken up again gets another.
        """
        self.version = 0
        self.adopted = False
        """The searcher has forgotten that it suggested this trial, because the driver was killed just
        after.
        """

    @property
    def path(self) -> str:
        return self.storage.path

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.storage.latest.checkpoint if self.storage.latest else None

    @property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        """Figures of each metric over all the results in its folder, which this reads."""
        series: dict[str, list[float]] = {}
        for result in map(flatten, self.storage.read_results()):
            for name in result:
                if (value := number(result, name)) is not None:
                    series.setdefault(name, []).append(value)
        return {
            name: {
                "max": max(values), "min": min(values), "avg": statistics.mean(values), "last": values[-1],
                "last-5-avg": statistics.mean(values[-5:]), "last-10-avg": statistics.mean(values[-10:]),
            }
            for name, values in series.items()
        }  # fmt: skip

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__
