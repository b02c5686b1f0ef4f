"""A trainer whose workers are joined by torch.distributed."""

from collections.abc import Callable
from typing import Any

from obsray.train.data_parallel_trainer import DataParallelTrainer
from obsray.train.torch.config import TorchConfig


class TorchTrainer(DataParallelTrainer):
    """Runs a training function on several workers that torch.distributed joins into one group."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        torch_config: TorchConfig | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `DataParallelTrainer`."""
        super().__init__(train_loop_per_worker, backend_config=torch_config or TorchConfig(), **options)
