"""For a function trainable that calls a trainer's `fit` itself."""

from typing import Any

from obsray.train.callbacks import UserCallback
from obsray.train.checkpoint import Checkpoint
from obsray.tune.session import report

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Put in the trainer's `RunConfig(callbacks=...)`: rank 0's metrics become the trial's results.

    The checkpoint stays in the trainer's folder, and its path is reported as `checkpoint_path`.
    """

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        report(metrics[0] | ({CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {}))
