from obsray.train import collective as collective, torch as torch
from obsray.train.backend import BackendConfig as BackendConfig
from obsray.train.callbacks import TrainRunContext as TrainRunContext, UserCallback as UserCallback
from obsray.train.checkpoint import Checkpoint as Checkpoint
from obsray.train.config import (
    CheckpointConfig as CheckpointConfig,
    FailureConfig as FailureConfig,
    RunConfig as RunConfig,
    ScalingConfig as ScalingConfig,
    SyncConfig as SyncConfig,
)
from obsray.train.context import TrainContext as TrainContext
from obsray.train.data_config import TRAIN_DATASET_KEY as TRAIN_DATASET_KEY, DataConfig as DataConfig
from obsray.train.data_parallel_trainer import DataParallelTrainer as DataParallelTrainer
from obsray.train.errors import (
    ControllerError as ControllerError,
    TrainingFailedError as TrainingFailedError,
    WorkerGroupError as WorkerGroupError,
)
from obsray.train.loop_api import (
    get_all_reported_checkpoints as get_all_reported_checkpoints,
    get_checkpoint as get_checkpoint,
    get_context as get_context,
    get_dataset_shard as get_dataset_shard,
    report as report,
)
from obsray.train.messages import (
    CheckpointConsistencyMode as CheckpointConsistencyMode,
    CheckpointUploadMode as CheckpointUploadMode,
    ReportedCheckpoint as ReportedCheckpoint,
    ReportedCheckpointStatus as ReportedCheckpointStatus,
)
from obsray.train.result import Result as Result
