"""Two-sided transports on torch.distributed: gloo and NCCL.

Each sender and reader have a process group of their own, made at their first transfer and again after a failed
one. It is separate from any that the user's code makes.
"""

import threading
from abc import abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from obsray.api.tensors import buffers, registry
from obsray.api.tensors.process_groups import Rendezvous, gloo, nccl
from obsray.api.tensors.tensor_transport_manager import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
)
from obsray.base import current, ids
from obsray.telemetry.catalogue.tensors import TENSOR_TIMEOUT

_SENDER, _READER = 0, 1


@dataclass
class _Route(CommunicatorMetadata):
    sender: str
    reader: str
    channel: str


@dataclass
class _Channel:
    """The process group of one sender and one reader."""

    name: str
    store: Rendezvous
    group: Any = None


class _Paired(TensorTransportManager):
    """A two-sided transport's channels, by sender and reader. A lock lets any thread use it."""

    def __init__(self) -> None:
        self._channels: dict[tuple[str, str], _Channel] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def _connect(self, store: Rendezvous, rank: int, timeout: timedelta) -> Any: ...

    def _device(self) -> torch.device:
        return torch.device("cpu")

    def _finish(self, work: Any) -> None:
        work.wait()

    @staticmethod
    def is_one_sided() -> bool:
        return False

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Any]
    ) -> TensorTransportMetadata:
        if rdt_object[0].is_cuda:
            torch.cuda.synchronize()  # They are sent from another thread, and so on another stream.
        return TensorTransportMetadata([buffers.spec_of(each) for each in rdt_object], self._device().type)

    def route(self, sender: str, sender_actor: str | None, reader_actor: str | None) -> _Route:
        """Takes the place of `get_communicator_metadata`, since a restarted sender needs a new channel."""
        backend = self.tensor_transport_backend()
        if reader_actor is None:
            raise ValueError(
                f"{backend} moves tensors only between actors of one collective group. "
                "Elsewhere, read the value with obsray.get(ref, _use_object_store=True)."
            )
        group = registry.group_of(reader_actor, backend)
        if group is None or group != registry.group_of(sender_actor or "", backend):
            raise ValueError(
                f"Actors {ids.short(sender_actor or '')} and {ids.short(reader_actor)} are not in one {backend} "
                "group: call obsray.experimental.collective.create_collective_group with both."
            )
        reader = current.require_session().worker_id
        known = self._channels.get((sender, reader))
        return _Route(sender, reader, known.name if known else ids.random_id(8))

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: _Route
    ) -> None:
        if [buffers.spec_of(each) for each in tensors] != tensor_transport_metadata.tensor_meta:
            raise ValueError("A tensor's shape was changed in place after it was returned")
        channel = self._channel(communicator_metadata, _SENDER)
        for tensor in tensors:
            if tensor.numel():
                self._finish(channel.group.send([buffers.flat_tensor(tensor).to(self._device())], _READER, 0))

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: _Route,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        is_new = (communicator_metadata.sender, communicator_metadata.reader) not in self._channels
        channel, device = self._channel(communicator_metadata, _READER), self._device()
        direct = target_buffers and all(t.is_contiguous() and t.device == device for t in target_buffers)
        specs = tensor_transport_metadata.tensor_meta
        tensors = (direct and target_buffers) or [torch.empty(s, dtype=d, device=device) for s, d in specs]
        for tensor in tensors:
            if tensor.numel():
                self._finish(channel.group.recv([buffers.flat_tensor(tensor)], _SENDER, 0))
        if is_new and any(tensor.numel() for tensor in tensors):
            channel.store.clear()
        return tensors if direct or target_buffers is None else buffers.copy_into(target_buffers, tensors)

    def abort_transport(self, obj_id: str, communicator_metadata: _Route) -> None:
        route = communicator_metadata
        with self._lock:
            channel = self._channels.get((route.sender, route.reader))
            if channel is None or channel.name != route.channel:
                return
            del self._channels[route.sender, route.reader]
        channel.store.clear()
        if channel.group is not None:
            channel.group.abort()

    def _channel(self, route: _Route, rank: int) -> _Channel:
        key = (route.sender, route.reader)
        with self._lock:
            channel = self._channels.pop(key, None)
            if channel is None or channel.name != route.channel:
                channel = _Channel(
                    route.channel, Rendezvous("obsray.tensor_channels", route.channel, TENSOR_TIMEOUT.get())
                )
            self._channels[key] = channel
        if channel.group is None:
            channel.group = self._connect(channel.store, rank, timedelta(seconds=TENSOR_TIMEOUT.get()))
        return channel


class Gloo(_Paired):
    def tensor_transport_backend(self) -> str:
        return "GLOO"

    def _connect(self, store: Rendezvous, rank: int, timeout: timedelta) -> Any:
        return gloo(store, rank, 2, timeout)


class Nccl(_Paired):
    def tensor_transport_backend(self) -> str:
        return "NCCL"

    def _device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def _connect(self, store: Rendezvous, rank: int, timeout: timedelta) -> Any:
        return nccl(store, rank, 2, timeout)

    def _finish(self, work: Any) -> None:
        work.wait()
        torch.cuda.current_stream().synchronize()
