"""Joins the workers into one process group, which listens only on their nodes' own addresses."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from obsray.base import current
from obsray.base.interfaces import interface_of
from obsray.train import session
from obsray.train.backend import Backend, BackendConfig
from obsray.train.group import WorkerGroup
from obsray.train.torch.devices import get_device

_listener: socket.socket | None = None


@dataclass
class TorchConfig(BackendConfig):
    """The backend and time-out of the workers' PyTorch process group."""

    backend: str | None = None
    """By default NCCL with `use_gpu`, and gloo without."""
    init_method: str = "env"
    timeout_s: float = 1800
    """How long a collective waits for the other ranks."""

    def __post_init__(self) -> None:
        if self.init_method not in ("env", "tcp"):
            raise ValueError(f"`init_method` must be 'env' or 'tcp'; got {self.init_method!r}")

    @property
    def backend_cls(self) -> type[Backend]:
        return _TorchBackend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return _on_own_device


@contextlib.contextmanager
def _on_own_device() -> Iterator[None]:
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # Left alone, Accelerate goes by the local rank.
    yield


class _TorchBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        backend = backend_config.backend or ("nccl" if worker_group.scaling.use_gpu else "gloo")
        places = worker_group.locations
        host = places[0].address
        port = worker_group.execute_single(0, _listen, host)
        joined = []
        for rank, place in enumerate(places):
            # NCCL copies directly between the GPUs of a node only if each process can see them all.
            gpus = sorted(
                {gpu for other in places if other.node_id == place.node_id for gpu in other.gpu_ids}
            )
            arguments = (backend, host, port, place.address, gpus, backend_config.timeout_s)
            joined.append(worker_group.execute_single_async(rank, _join, *arguments))
        worker_group.gather(joined)


def _listen(host: str) -> int:
    global _listener
    _listener = current.require_session().node.ports.listen(host)
    return int(_listener.getsockname()[1])


def _join(backend: str, host: str, port: int, own_address: str, gpus: list[str], timeout_s: float) -> None:
    context = session.require("torch").context
    os.environ.update(
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
        RANK=str(context.world_rank),
        WORLD_SIZE=str(context.world_size),
        LOCAL_RANK=str(context.local_rank),
        LOCAL_WORLD_SIZE=str(context.local_world_size),
        NODE_RANK=str(context.node_rank),
    )
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if interface := interface_of(own_address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    timeout = timedelta(seconds=timeout_s)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        host,
        port,
        context.world_size,
        is_master=_listener is not None,
        timeout=timeout,
        master_listen_fd=_listener.detach() if _listener else None,
    )
    with _on_own_device():
        dist.init_process_group(
            backend, store=store, rank=context.world_rank, world_size=context.world_size, timeout=timeout
        )
