"""PyTorch Lightning inside a `TorchTrainer`, whose workers are already joined in a process group."""

import os
import tempfile
from typing import Any

import torch

from obsray.train.checkpoint import Checkpoint
from obsray.train.loop_api import get_context, report
from obsray.train.messages import CheckpointUploadMode
from obsray.train.torch.devices import get_device

try:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
except ModuleNotFoundError:  # The same library is also published under its older name.
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment

Callback: Any = pl.Callback


class RayLightningEnvironment(LightningEnvironment):  # type: ignore[misc]
    """Tells Lightning this worker's ranks, and that it must start no process of its own."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """The trainer's ScalingConfig decides that, and each rank."""

    def set_global_rank(self, rank: int) -> None:
        pass

    def teardown(self) -> None:
        """The process group outlasts one `fit` or `test` of Lightning's."""


class RayDDPStrategy(pl.strategies.DDPStrategy):  # type: ignore[misc]
    """Lightning's DDP on the device that this worker was given, with the data divided among all the workers."""

    @property
    def root_device(self) -> torch.device:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}


def prepare_trainer(trainer: Any) -> Any:
    """Check that a Lightning trainer will use the workers, and not start processes or train alone."""
    if not isinstance(trainer.strategy, RayDDPStrategy):
        raise RuntimeError(
            f"Give the Trainer strategy=RayDDPStrategy(), and not {type(trainer.strategy).__name__}"
        )
    if not isinstance(trainer.strategy.cluster_environment, RayLightningEnvironment):
        raise RuntimeError("Give the Trainer plugins=[RayLightningEnvironment()]")
    return trainer


def metrics_of(trainer: Any) -> dict[str, Any]:
    return {
        name: value.item() if torch.is_tensor(value) else value
        for name, value in trainer.callback_metrics.items()
    }


def report_with_checkpoint(trainer: Any, metrics: dict[str, Any], filename: str, **options: Any) -> None:
    """Every rank must save, and Lightning decides which of them write."""
    folder = tempfile.mkdtemp(prefix="checkpoint_")
    trainer.save_checkpoint(os.path.join(folder, filename), weights_only=False)
    if not (wrote := bool(os.listdir(folder))):
        os.rmdir(folder)
    checkpoint = Checkpoint.from_directory(folder) if wrote else None
    report(metrics, checkpoint, delete_local_checkpoint_after_upload=True, **options)


class RayTrainReportCallback(Callback):  # type: ignore[misc]
    """Reports the logged metrics after each epoch, with a checkpoint that `fit(ckpt_path=...)` can resume from."""

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: Any = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        if validation:
            raise ValueError("`validation` is not supported: validate in Lightning's own loop")
        if checkpoint_frequency < 1:
            raise ValueError(f"`checkpoint_frequency` must be at least 1; got {checkpoint_frequency}")
        self._mode, self._frequency = (
            checkpoint_upload_mode or CheckpointUploadMode.SYNC,
            checkpoint_frequency,
        )

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        metrics = metrics_of(trainer) | {"epoch": trainer.current_epoch, "step": trainer.global_step}
        if (trainer.current_epoch + 1) % self._frequency:
            report(metrics)
        else:
            report_with_checkpoint(trainer, metrics, self.CHECKPOINT_NAME, checkpoint_upload_mode=self._mode)
