"""A user's hooks into a run. They are called in the process that called `fit`, while the workers wait."""

from dataclasses import dataclass
from typing import Any

from obsray.train.backend import BackendConfig
from obsray.train.checkpoint import Checkpoint
from obsray.train.config import RunConfig, ScalingConfig
from obsray.train.data_config import DataConfig


@dataclass(frozen=True)
class TrainRunContext:
    """What a callback is told of its run."""

    run_id: str
    """The `train_run`'s id in events, and for `obsray why`."""
    run_config: RunConfig
    train_loop_config: dict[str, Any] | None
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    datasets: dict[str, Any]
    dataset_config: DataConfig

    def get_run_config(self) -> RunConfig:
        return self.run_config


class UserCallback:
    """Subclass this to hear of a run's reports and failures."""

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Every worker has reported. `metrics` is in rank order, and `checkpoint` is already committed."""

    def after_exception(
        self, run_context: TrainRunContext, worker_exceptions: dict[int, BaseException]
    ) -> None:
        """Workers have failed, whether or not another attempt follows."""
