"""Readies a model for data-parallel training."""

import os
import random
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from obsray.train import session
from obsray.train.torch.devices import get_device

T = TypeVar("T")

seed_for_loaders: int | None = None


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    """Move the model to this worker's device and, with more than one worker, wrap it to average gradients."""
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(f"`parallel_strategy` must be 'ddp', 'fsdp' or None; got {parallel_strategy!r}")
    current = session.require("torch.prepare_model")
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if move_to_device:
        model = model.to(device)
    if parallel_strategy is None or current.context.world_size == 1:
        return model
    options = parallel_strategy_kwargs or {}
    if parallel_strategy == "fsdp":
        if device.type != "cuda":
            raise RuntimeError("FSDP needs GPUs: set `use_gpu=True` in the ScalingConfig")
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, **options)
    if device.type == "cuda":
        options = {"device_ids": [device], "output_device": device} | options
    wrapped = DistributedDataParallel(model, **options)
    _time_waits(model, current)
    return wrapped


def _time_waits(model: torch.nn.Module, current: session.Session) -> None:
    """Averaging gradients makes every rank's step as long as the slowest's, which would hide a straggler.

    DDP waits for the other ranks in a callback at the end of the backward pass. Callbacks run in the order they
    were queued, so one queued during the pass runs just before that wait, and one that it queues, just after.
    """
    after_backward = torch.autograd.Variable._execution_engine.queue_callback

    def before_wait() -> None:
        current.begin_wait()
        after_backward(current.end_wait)

    def on_gradient(_: torch.Tensor) -> None:
        after_backward(before_wait)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained[-1].register_hook(unserializable_hook(on_gradient))  # type: ignore[no-untyped-call]


def prepare_optimizer(optimizer: T) -> T:
    return optimizer


def backward(tensor: torch.Tensor) -> None:
    tensor.backward()  # type: ignore[no-untyped-call]


def enable_reproducibility(seed: int = 0) -> None:
    """Seed Python, numpy, torch and prepared loaders, and choose torch's deterministic algorithms."""
    import numpy

    global seed_for_loaders
    seed_for_loaders = seed
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
