"""Distributed training, with Ray Train's API.

Names are imported on first use: every Tune trial imports this package, and needs few of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from obsray.train import collective as collective
    from obsray.train import torch as torch
    from obsray.train.backend import BackendConfig
    from obsray.train.callbacks import TrainRunContext, UserCallback
    from obsray.train.checkpoint import Checkpoint
    from obsray.train.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from obsray.train.context import TrainContext
    from obsray.train.data_config import TRAIN_DATASET_KEY, DataConfig
    from obsray.train.data_parallel_trainer import DataParallelTrainer
    from obsray.train.errors import ControllerError, TrainingFailedError, WorkerGroupError
    from obsray.train.loop_api import (
        get_all_reported_checkpoints,
        get_checkpoint,
        get_context,
        get_dataset_shard,
        report,
    )
    from obsray.train.messages import (
        CheckpointConsistencyMode,
        CheckpointUploadMode,
        ReportedCheckpoint,
        ReportedCheckpointStatus,
    )
    from obsray.train.result import Result

_MODULES = {
    "backend": "BackendConfig",
    "callbacks": "TrainRunContext UserCallback",
    "checkpoint": "Checkpoint",
    "config": "CheckpointConfig FailureConfig RunConfig ScalingConfig",
    "context": "TrainContext",
    "data_config": "TRAIN_DATASET_KEY DataConfig",
    "data_parallel_trainer": "DataParallelTrainer",
    "errors": "ControllerError TrainingFailedError WorkerGroupError",
    "loop_api": "get_all_reported_checkpoints get_checkpoint get_context get_dataset_shard report",
    "messages": "CheckpointConsistencyMode CheckpointUploadMode ReportedCheckpoint ReportedCheckpointStatus",
    "result": "Result",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "TRAIN_DATASET_KEY", "BackendConfig", "Checkpoint", "CheckpointConfig", "CheckpointConsistencyMode",
    "CheckpointUploadMode", "ControllerError", "DataConfig", "DataParallelTrainer", "FailureConfig",
    "ReportedCheckpoint", "ReportedCheckpointStatus", "Result", "RunConfig", "ScalingConfig", "TrainContext",
    "TrainRunContext", "TrainingFailedError", "UserCallback", "WorkerGroupError",
    "get_all_reported_checkpoints", "get_checkpoint", "get_context", "get_dataset_shard", "report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("collective", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"obsray.train has no {name!r}; docs/train.md lists what differs from Ray")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
