"""How far a trainable has come, and the keys that Tune adds to each of its results."""

import os
import time
from collections.abc import Mapping
from typing import Any

AUTOMATIC = frozenset({
    "checkpoint_dir_name", "config", "date", "done", "hostname", "hyperband_info", "iterations_since_restore",
    "pid", "should_checkpoint", "time_since_restore", "time_this_iter_s", "time_total_s", "timestamp",
    "training_iteration", "trial_id",
})  # fmt: skip


class Progress:
    """Counts a trial's iterations and time, across restores."""

    def __init__(self, trial_id: str = "default", state: Mapping[str, Any] | None = None) -> None:
        self.trial_id = trial_id
        self.iteration: int = state["training_iteration"] if state else 0
        self.seconds: float = state["time_total_s"] if state else 0.0
        self._restored = self.iteration, self.seconds

    def state(self) -> dict[str, Any]:
        return {"training_iteration": self.iteration, "time_total_s": self.seconds}

    def advance(self, metrics: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        """Count one step that took so long, and return its whole result."""
        self.iteration += 1
        self.seconds += seconds
        return {
            "done": False,
            "training_iteration": self.iteration,
            **metrics,
            "trial_id": self.trial_id,
            "date": time.strftime("%Y-%m-%d_%H-%M-%S"),
            "timestamp": int(time.time()),
            "time_this_iter_s": seconds,
            "time_total_s": self.seconds,
            "time_since_restore": self.seconds - self._restored[1],
            "iterations_since_restore": self.iteration - self._restored[0],
            "pid": os.getpid(),
            "hostname": os.uname().nodename,
        }
