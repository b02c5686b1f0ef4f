"""Process groups of torch.distributed that are separate from any that the user's code makes."""

import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from obsray.base import current
from obsray.base.backoff import Backoff
from obsray.wire.gcs_kv import GcsKeyValue

_POLLING = Backoff(0.001, 0.1)


class Rendezvous(dist.Store):  # type: ignore[name-defined, misc]
    """The members find each other through the GCS, under `prefix`, so no further port is opened for that."""

    def __init__(self, namespace: str, prefix: str, patience: float) -> None:
        super().__init__()
        self._table = GcsKeyValue(current.require_session().call_gcs, namespace)
        self._prefix, self._patience = f"{prefix}/".encode(), patience

    def set(self, key: str, value: Any) -> None:
        self._table.put(
            self._prefix + key.encode(), value.encode() if isinstance(value, str) else value, True
        )

    def peek(self, key: str) -> bytes | None:
        return self._table.get(self._prefix + key.encode())

    def get(self, key: str) -> bytes:
        deadline, misses = time.monotonic() + self._patience, 0
        while (value := self.peek(key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("the other actor did not connect")
            time.sleep(_POLLING.delay(misses := misses + 1))
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def clear(self) -> None:
        self._table.delete(self._prefix, True)


def gloo(store: Rendezvous, rank: int, size: int, timeout: timedelta) -> Any:
    """It listens only on this node's own address."""
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices = [kind.create_device(hostname=current.require_session().node.host)]
    options._timeout, options._threads = timeout, 1
    return kind(store, rank, size, options)


def nccl(store: Rendezvous, rank: int, size: int, timeout: timedelta) -> Any:
    if not dist.is_nccl_available():
        raise ValueError("nccl needs a build of PyTorch with CUDA. On CPUs, use gloo")
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    return kind(store, rank, size, options)
