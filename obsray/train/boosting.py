"""What the callbacks of XGBoost and LightGBM have in common."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from obsray.train import session
from obsray.train.checkpoint import Checkpoint
from obsray.train.loop_api import report

Metrics = str | Sequence[str] | Mapping[str, str] | None


def selected(values: Mapping[str, Any], metrics: Metrics) -> dict[str, Any]:
    """`metrics` is one name, several, or a dict from the name to report to the framework's. Without it, all."""
    names = [metrics] if isinstance(metrics, str) else metrics or list(values)
    renamed = names if isinstance(names, Mapping) else {name: name for name in names}
    if missing := [name for name in renamed.values() if name not in values]:
        raise ValueError(f"`metrics` asks for {missing}, and the model has only {sorted(values)}")
    return {ours: values[theirs] for ours, theirs in renamed.items()}


class BoostingReporter:
    """Reports each round's metrics, with the model every `frequency` rounds and at the end.

    It works in a trainer's workers and in a trial of Tune. Every worker has the whole model, so rank 0 saves it.
    """

    CHECKPOINT_NAME = ""

    def __init__(
        self,
        metrics: Metrics = None,
        filename: str | None = None,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self._metrics, self._filename = metrics, filename or self.CHECKPOINT_NAME
        self._frequency, self._at_end, self._postprocess = (
            frequency,
            checkpoint_at_end,
            results_postprocessing_fn,
        )
        self._values: dict[str, Any] = {}
        self._saved = False

    def _is_due(self, rounds: int) -> bool:
        return self._frequency > 0 and rounds % self._frequency == 0

    def _report(self, values: dict[str, Any], model: Any, save: bool) -> None:
        self._values, self._saved = values, save
        metrics = selected(values, self._metrics)
        metrics = self._postprocess(metrics) if self._postprocess else metrics
        if not save or (session.current is not None and session.current.context.world_rank):
            report(metrics)
            return
        with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
            model.save_model(os.path.join(folder, self._filename))
            report(metrics, Checkpoint.from_directory(folder))
