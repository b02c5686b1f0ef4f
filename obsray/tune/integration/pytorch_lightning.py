"""PyTorch Lightning in a function trainable."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

from obsray.train.boosting import Metrics, selected
from obsray.train.checkpoint import Checkpoint
from obsray.train.lightning import Callback, metrics_of
from obsray.tune.session import report


class TuneReportCheckpointCallback(Callback):  # type: ignore[misc]
    """Reports what the module has logged, with a checkpoint, at each of Lightning's hooks in `on`."""

    def __init__(
        self,
        metrics: Metrics = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        self._metrics, self._filename, self._saves = metrics, filename, save_checkpoints
        for hook in [on] if isinstance(on, str) else on:
            if not hasattr(Callback, f"on_{hook}"):
                raise ValueError(
                    f"`on` must name hooks of Lightning's, such as 'validation_end'; got {hook!r}"
                )
            setattr(self, f"on_{hook}", self._report)

    def _report(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.sanity_checking:
            return
        metrics = selected(metrics_of(trainer), self._metrics)
        if not self._saves:
            report(metrics)
            return
        with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
            trainer.save_checkpoint(os.path.join(folder, self._filename))
            report(metrics, checkpoint=Checkpoint.from_directory(folder))
