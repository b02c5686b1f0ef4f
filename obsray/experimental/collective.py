"""Groups of actors that may send one another tensors by gloo or NCCL.

A group is only a record in the GCS. Two of its actors connect when the first tensor passes between them, so a
failure costs that one connection, and an actor that restarts is still a member.
"""

import json
import pickle
from dataclasses import dataclass
from typing import Any

from obsray.api.actor_handle import ActorHandle, load_handle
from obsray.api.lifecycle import ensure_session
from obsray.api.tensors.registry import group_of, members
from obsray.base import ids
from obsray.experimental.util.types import AllGatherOp, AllReduceOp, ReduceOp, ReduceScatterOp
from obsray.runtime.session import serialization
from obsray.wire.gcs_kv import GcsKeyValue

_BACKENDS = {"GLOO": "GLOO", "TORCH_GLOO": "GLOO", "NCCL": "NCCL"}


@dataclass(frozen=True)
class CommunicatorHandle:
    """A collective group's actors, name and backend."""

    actors: list[ActorHandle[Any]]
    name: str
    backend: str

    def get_rank(self, actor: ActorHandle[Any]) -> int:
        """-1 for an actor that is not a member."""
        return self.actors.index(actor) if actor in self.actors else -1


def _groups() -> GcsKeyValue:
    """By name: the backend, and what makes a handle to each actor."""
    return GcsKeyValue(ensure_session().call_gcs, "obsray.collective.groups")


def _backend(name: str) -> str:
    if (backend := _BACKENDS.get(str(name).upper())) is None:
        raise ValueError(f"A collective group's backend is 'gloo' or 'nccl'; got {name!r}")
    return backend


def create_collective_group(
    actors: list[ActorHandle[Any]], backend: str, name: str | None = None
) -> CommunicatorHandle:
    """An actor can be in one group of each backend. The group does not keep its actors alive."""
    backend, name, actors = _backend(backend), name or ids.random_id(8), list(actors)
    if not actors or not all(isinstance(actor, ActorHandle) for actor in actors):
        raise ValueError(f"A collective group needs a list of actor handles; got {actors!r}")
    if len(set(actors)) != len(actors):
        raise ValueError(f"The actors of a collective group must differ; got {actors!r}")
    for actor in actors:
        if (other := group_of(actor._actor_id.hex(), backend)) is not None:
            raise ValueError(f"{actor} is already in the {backend} group {other!r}")
    record = serialization.dumps((backend, [actor._obsray_target.info for actor in actors]))
    if _groups().put(name.encode(), record, False):
        raise ValueError(f"There is already a collective group named {name!r}")
    for actor in actors:
        members().put(f"{backend}/{actor._actor_id.hex()}".encode(), json.dumps(name).encode(), True)
    return CommunicatorHandle(actors, name, backend)


def _load(name: str) -> CommunicatorHandle | None:
    if (record := _groups().get(name.encode())) is None:
        return None
    backend, infos = pickle.loads(record)
    return CommunicatorHandle([load_handle(info) for info in infos], name, backend)


def get_collective_groups(
    actors: list[ActorHandle[Any]], backend: str | None = None
) -> list[CommunicatorHandle]:
    """The groups that have all of these actors."""
    groups = filter(None, (_load(name.decode()) for name in _groups().keys(b"")))
    return [
        group
        for group in groups
        if set(actors) <= set(group.actors) and (backend is None or group.backend == _backend(backend))
    ]


def destroy_collective_group(group_or_name: CommunicatorHandle | str) -> None:
    name = group_or_name.name if isinstance(group_or_name, CommunicatorHandle) else group_or_name
    if (group := _load(name)) is None:
        raise ValueError(f"There is no collective group named {name!r}")
    for actor in group.actors:
        members().delete(f"{group.backend}/{actor._actor_id.hex()}".encode(), False)
    _groups().delete(name.encode(), False)


def destroy_all_collective_groups() -> None:
    for group in get_collective_groups([]):
        destroy_collective_group(group)


class _InGraph:
    """A collective as steps of a graph. Each actor reads the others' tensors from the object store."""

    def __init__(self, name: str, kind: Any) -> None:
        self._name, self._kind = name, kind

    def bind(self, input_nodes: list[Any], op: ReduceOp | None = None) -> list[Any]:
        """Takes a call of each actor, and gives a step of each actor."""
        if not input_nodes or not all(hasattr(type(node), "on_same_actor") for node in input_nodes):
            raise ValueError(f"{self._name} takes a list of bound calls of actors; got {input_nodes!r}")
        operation = self._kind() if op is None else self._kind(op)

        def apply(instance: object, rank: int, *tensors: Any) -> Any:
            return operation.apply([tensor.to(tensors[rank].device) for tensor in tensors], rank)

        apply.__name__ = self._name
        return [node.on_same_actor(apply, rank, *input_nodes) for rank, node in enumerate(input_nodes)]


allgather = _InGraph("allgather", AllGatherOp)
allreduce = _InGraph("allreduce", AllReduceOp)
reducescatter = _InGraph("reducescatter", ReduceScatterOp)
