"""Transports by name: the four built in, and users' own, which reach other processes through the GCS."""

import importlib
import json
import threading
from dataclasses import dataclass
from typing import Any

from obsray.api.tensors import buffers
from obsray.api.tensors.tensor_transport_manager import TensorTransportManager
from obsray.base import current
from obsray.runtime.session import serialization, session as sessions
from obsray.wire.gcs_kv import GcsKeyValue

_BUILT_IN = {
    "SHM": ("shm", "SharedMemory", "cpu"),
    "GLOO": ("paired", "Gloo", "cpu"),
    "NCCL": ("paired", "Nccl", "cuda"),
    "CUDA_IPC": ("cuda_ipc", "CudaIpc", "cuda"),
}
OFF = "OBJECT_STORE"

Definition = tuple[list[str], type[TensorTransportManager], type]
_registered: dict[str, Definition] = {}
_made: dict[tuple[str, str], "Transport"] = {}
_making = threading.RLock()


@dataclass(frozen=True)
class Transport:
    """A transport that this process has made, and the values that it carries."""

    name: str
    job_id: str
    """Of the job that registered it; empty if it is built in."""
    devices: list[str]
    manager: TensorTransportManager
    data_type: type | None = None

    def carries(self, value: object) -> bool:
        if self.data_type is not None:
            return isinstance(value, self.data_type)
        return buffers.is_dense_tensor(value) or (self.name == "SHM" and buffers.is_plain_array(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.name, self.job_id)


def register_tensor_transport(
    transport_name: str,
    devices: list[str],
    transport_manager_class: type[TensorTransportManager],
    data_type: type,
) -> None:
    """Add a transport for this job. It moves each instance of `data_type` that is in a value."""
    name, kind = transport_name.upper(), transport_manager_class
    if name in _BUILT_IN or name in _registered or name == OFF:
        raise ValueError(f"A tensor transport named {name} is already registered")
    if not (isinstance(kind, type) and issubclass(kind, TensorTransportManager)):
        raise ValueError(
            f"`transport_manager_class` must be a subclass of TensorTransportManager; got {kind!r}"
        )
    if not isinstance(data_type, type) or data_type.__module__ == "builtins":
        raise ValueError(
            f"`data_type` must be a class, and not one of Python's built-in ones; got {data_type!r}"
        )
    _registered[name] = (list(devices), kind, data_type)
    sessions.in_every_session(lambda session: _publish(session, name))


def members() -> GcsKeyValue:
    """By `backend/actor id`: the name of the actor's collective group, which is all that a transfer reads."""
    return GcsKeyValue(current.require_session().call_gcs, "obsray.collective.members")


def group_of(actor_id: str, backend: str) -> str | None:
    name = members().get(f"{backend}/{actor_id}".encode())
    return None if name is None else str(json.loads(name))


def _table(session: sessions.Session) -> GcsKeyValue:
    return GcsKeyValue(session.call_gcs, "obsray.tensor_transports")


def _publish(session: sessions.Session, name: str) -> None:
    _table(session).put(f"{session.job_id}/{name}".encode(), serialization.dumps(_registered[name]), True)


def find(name: str, job_id: str | None = None) -> Transport:
    session, name = current.require_session(), name.upper()
    job_id = "" if name in _BUILT_IN else job_id or session.job_id
    with _making:
        if (name, job_id) not in _made:
            _made[name, job_id] = _make(session, name, job_id)
        return _made[name, job_id]


def _make(session: sessions.Session, name: str, job_id: str) -> Transport:
    if name in _BUILT_IN:
        module, kind, device = _BUILT_IN[name]
        return Transport(
            name, "", [device], getattr(importlib.import_module(f"{__package__}.{module}"), kind)()
        )
    if (data := _table(session).get(f"{job_id}/{name}".encode())) is None:
        known = ", ".join(each.lower() for each in (*_BUILT_IN, *_registered))
        raise ValueError(
            f"There is no tensor transport named {name.lower()!r}. Use one of {known}, "
            "or add your own with obsray.experimental.register_tensor_transport"
        )
    devices, manager, data_type = serialization.loads(data)
    return Transport(name, job_id, devices, manager(), data_type)
