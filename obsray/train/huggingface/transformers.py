"""The Trainer of Hugging Face Transformers inside a `TorchTrainer`."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from obsray.train.checkpoint import Checkpoint
from obsray.train.loop_api import get_context, report


class RayTrainReportCallback(TrainerCallback):  # type: ignore[misc]
    """Whenever the Trainer saves, reports what it has logged, and its checkpoint as the folder `checkpoint`."""

    CHECKPOINT_NAME = "checkpoint"

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        saved, rank = (
            os.path.join(args.output_dir, f"checkpoint-{state.global_step}"),
            get_context().get_world_rank(),
        )
        own_state = f"rng_state_{rank}.pth"

        def not_ours(folder: str, names: list[str]) -> list[str]:
            """Ranks on one node share the folder, and the others may still be writing to it."""
            shared = {name for name in names if args.should_save and not name.startswith("rng_state_")}
            return [name for name in names if name != own_state and name not in shared]

        with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
            shutil.copytree(saved, os.path.join(folder, self.CHECKPOINT_NAME), ignore=not_ours)
            report(metrics, Checkpoint.from_directory(folder))


class _Batches(IterableDataset[Any]):
    """Batches that are ready made, as a dataset."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _is_batches(data: Any) -> bool:
    return type(data).__module__.startswith("obsray.")


def prepare_trainer(trainer: Any) -> Any:
    """Let a Trainer take `shard.iter_torch_batches(...)` as a dataset. It must not batch or divide those again."""
    base: Any = type(trainer)

    def get_train_dataloader(self: Any) -> Any:
        if _is_batches(self.train_dataset):
            return DataLoader(_Batches(self.train_dataset), batch_size=None, collate_fn=_unchanged)
        return base.get_train_dataloader(self)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if _is_batches(data):
            return DataLoader(_Batches(data), batch_size=None, collate_fn=_unchanged)
        return base.get_eval_dataloader(self, eval_dataset)

    methods = {"get_train_dataloader": get_train_dataloader, "get_eval_dataloader": get_eval_dataloader}
    trainer.__class__ = type(base.__name__, (base,), methods)
    return trainer


def _unchanged(batch: Any) -> Any:
    return batch
