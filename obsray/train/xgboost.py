"""Data-parallel XGBoost. Each worker trains on its own rows, and all end with the same model."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback
from xgboost.collective import CommunicatorContext
from xgboost.tracker import RabitTracker

from obsray.base import current
from obsray.train.backend import Backend, BackendConfig
from obsray.train.boosting import BoostingReporter
from obsray.train.checkpoint import Checkpoint
from obsray.train.data_parallel_trainer import DataParallelTrainer
from obsray.train.group import WorkerGroup

_arguments: dict[str, Any] = {}
"""In a worker: how it reaches the others."""


@dataclass
class XGBoostConfig(BackendConfig):
    xgboost_communicator: str = "rabit"

    def __post_init__(self) -> None:
        if self.xgboost_communicator != "rabit":
            raise ValueError(f"`xgboost_communicator` must be 'rabit'; got {self.xgboost_communicator!r}")

    @property
    def backend_cls(self) -> type[Backend]:
        return _XGBoostBackend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return _joined


def _joined() -> Any:
    return CommunicatorContext(**_arguments) if _arguments else contextlib.nullcontext()


class _XGBoostBackend(Backend):
    """The tracker runs in rank 0, so it ends with its attempt, however that ends."""

    def on_start(self, worker_group: WorkerGroup, backend_config: XGBoostConfig) -> None:
        if (size := len(worker_group)) == 1:
            return
        tracker = worker_group.execute_single(0, _start_tracker, worker_group.locations[0].address, size)
        # The tracker gives ranks in the order of these ids, as text.
        own = [tracker | {"dmlc_task_id": f"{rank:08d}"} for rank in range(size)]
        worker_group.gather(
            [worker_group.execute_single_async(rank, _keep, own[rank]) for rank in range(size)]
        )


def _start_tracker(host: str, size: int) -> dict[str, Any]:
    port = 0
    if (ports := current.require_session().node.ports).first:
        with ports.reserve(host) as free:
            port = free.getsockname()[1]
    tracker = RabitTracker(n_workers=size, host_ip=host, port=port, sortby="task")
    tracker.start()
    arguments = dict(tracker.worker_args())
    threading.Thread(target=tracker.wait_for, name="xgboost-tracker", daemon=True).start()
    return arguments


def _keep(arguments: dict[str, Any]) -> None:
    _arguments.update(arguments)


class XGBoostTrainer(DataParallelTrainer):
    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        xgboost_config: XGBoostConfig | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `DataParallelTrainer`."""
        super().__init__(train_loop_per_worker, backend_config=xgboost_config or XGBoostConfig(), **options)


class RayTrainReportCallback(BoostingReporter, TrainingCallback):  # type: ignore[misc]
    """Give it to `xgboost.train`. Metrics are named `<evaluation set>-<metric>`."""

    CHECKPOINT_NAME = "model.ubj"

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        with checkpoint.as_directory() as folder:
            return xgboost.Booster(model_file=os.path.join(folder, filename))

    def after_iteration(self, model: Any, epoch: int, evals_log: dict[str, dict[str, list[Any]]]) -> bool:
        values: dict[str, Any] = {}
        for data, metrics in evals_log.items():
            for metric, (*_, last) in metrics.items():
                name = f"{data}-{metric}"
                values |= (
                    {f"{name}-mean": last[0], f"{name}-std": last[1]}
                    if isinstance(last, tuple)
                    else {name: last}
                )
        self._report(values, model, self._is_due(epoch + 1) and isinstance(model, xgboost.Booster))
        return False

    def after_training(self, model: Any) -> Any:
        """`xgboost.cv` has a model for each fold, and none to save."""
        if self._at_end and not self._saved and isinstance(model, xgboost.Booster):
            self._report(self._values, model, save=True)
        return model
