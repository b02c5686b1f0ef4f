"""Gives each worker its share of a DataLoader's batches, on its device."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from obsray.train import session
from obsray.train.torch import model
from obsray.train.torch.devices import get_device

_CARRIED_OVER = (
    "batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn",
    "multiprocessing_context", "generator", "prefetch_factor", "persistent_workers",
)  # fmt: skip


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[Any]:
    """`batch_size` is each worker's. To shuffle anew, call `loader.sampler.set_epoch(epoch)` in each epoch."""
    context = session.require("torch.prepare_data_loader").context
    divided = isinstance(data_loader.sampler, DistributedSampler)
    iterable = isinstance(data_loader.dataset, IterableDataset)
    if add_dist_sampler and context.world_size > 1 and not (divided or iterable):
        data_loader = _divide(data_loader, context.world_rank, context.world_size)
    device = get_device()
    if move_to_device and device.type != "cpu":
        return cast("DataLoader[Any]", _OnDevice(data_loader, device, auto_transfer))
    return data_loader


def _divide(loader: DataLoader[Any], rank: int, world_size: int) -> DataLoader[Any]:
    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    if has_own_batches or type(loader.sampler) not in (SequentialSampler, RandomSampler):
        kind = type(loader.batch_sampler if has_own_batches else loader.sampler).__name__
        raise ValueError(
            f"A DistributedSampler would replace this loader's {kind}. "
            "Divide the data yourself, and pass `add_dist_sampler=False`."
        )
    shuffle = isinstance(loader.sampler, RandomSampler)
    seed = model.seed_for_loaders or 0
    sampler: DistributedSampler[Any] = DistributedSampler(loader.dataset, world_size, rank, shuffle, seed)
    return DataLoader(
        loader.dataset, sampler=sampler, **{name: getattr(loader, name) for name in _CARRIED_OVER}
    )


class _OnDevice:
    """A DataLoader whose batches are moved to this worker's device."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, non_blocking: bool) -> None:
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield _pytree.tree_map_only(torch.Tensor, self._move, batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=self._non_blocking)
