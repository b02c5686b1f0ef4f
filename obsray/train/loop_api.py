"""What a training function calls."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from obsray.train import files, session, tuning
from obsray.train.checkpoint import Checkpoint
from obsray.train.context import TrainContext
from obsray.train.messages import CheckpointConsistencyMode, CheckpointUploadMode, ReportedCheckpoint
from obsray.train.storage import require_checkpoint_name

if TYPE_CHECKING:
    from obsray.data import DataIterator


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: Any = None,
    validation: Any = False,
) -> None:
    """Record rank 0's metrics, and commit every rank's checkpoint files as one checkpoint.

    Every worker must call this the same number of times. It returns once all have, unless the upload is `ASYNC`.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`metrics` must be a dict; got a {type(metrics).__name__}")
    if not isinstance(checkpoint, Checkpoint | None):
        raise TypeError(f"`checkpoint` must be `Checkpoint.from_directory(path)`; got {checkpoint!r}")
    mode = CheckpointUploadMode(checkpoint_upload_mode)
    if mode is CheckpointUploadMode.NO_UPLOAD:
        raise ValueError("`NO_UPLOAD` is not supported: a checkpoint is committed by copying it to the run")
    if checkpoint_upload_fn is not None:
        raise ValueError("`checkpoint_upload_fn` is not supported: give RunConfig a `storage_filesystem`")
    if validation:
        raise ValueError("`validation` is not supported: validate in the training function")
    if checkpoint_dir_name is not None:
        require_checkpoint_name(checkpoint_dir_name)
    if session.current is None and tuning.trial is not None:
        tuning.trial.report(metrics, checkpoint)
        return
    background = mode is CheckpointUploadMode.ASYNC
    delete = delete_local_checkpoint_after_upload
    session.require("report").report(
        files.plain(metrics),
        checkpoint,
        checkpoint_dir_name,
        background=background,
        delete=background if delete is None else delete,
    )


def get_context() -> TrainContext:
    """Tells a training function about its worker and its run, such as its rank."""
    return session.require("get_context").context


def get_checkpoint() -> Checkpoint | None:
    """The latest committed checkpoint. After a restart, this is where to resume from."""
    if session.current is None and tuning.trial is not None:
        return tuning.trial.get_checkpoint()
    return session.require("get_checkpoint").checkpoint


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """Those that are kept, oldest first. Waits up to `timeout_s` for uploads in the background."""
    CheckpointConsistencyMode(consistency_mode)
    current = session.require("get_all_reported_checkpoints")
    with contextlib.suppress(TimeoutError):
        current.settle(timeout=timeout_s)
    return list(current.kept)


def get_dataset_shard(dataset_name: str | None = None) -> "DataIterator":
    """This worker's part of one of the trainer's `datasets`. Each loop over it is one epoch."""
    shards = session.require("get_dataset_shard").shards
    if dataset_name is None and len(shards) == 1:
        dataset_name = next(iter(shards))
    if dataset_name not in shards:
        raise KeyError(f"The trainer has no dataset {dataset_name!r}; its `datasets` are {sorted(shards)}")
    shard: DataIterator = shards[dataset_name]
    return shard
