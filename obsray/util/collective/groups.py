"""The groups that this process belongs to. One thread at a time may use a group."""

import json
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import obsray
from obsray.api.tensors import process_groups
from obsray.api.tensors.process_groups import Rendezvous
from obsray.base import ids
from obsray.util.collective.types import Backend
from obsray.wire.messages.control import JOB_NAMESPACE

_JOIN_SECONDS = 180
_POLL_SECONDS = 0.02


@dataclass
class Group:
    rank: int
    size: int
    backend: Backend
    store: Rendezvous
    connection: Any


_joined: dict[str, Group] = {}


def gloo_available() -> bool:
    return dist.is_gloo_available()


def nccl_available() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def _store(name: str) -> Rendezvous:
    """What is put here is deleted with the job."""
    return Rendezvous(
        JOB_NAMESPACE, f"{obsray.get_runtime_context().get_job_id()}/collective/{name}", _JOIN_SECONDS
    )


def _checked(backend: str, world_size: int, rank: int) -> Backend:
    if (name := str(backend).upper().removeprefix("TORCH_")) not in list(Backend):
        raise ValueError(f"A collective group's backend is 'gloo' or 'nccl'; got {backend!r}")
    if not 0 <= rank < world_size:
        raise ValueError(f"A rank must be from 0 to {world_size - 1} in a group of {world_size}; got {rank}")
    return Backend(name)


def _agree_on_a_meeting(name: str, rank: int, size: int) -> str:
    """A new id that every rank knows. An earlier group of this name may have died and left its keys behind.

    Each rank shows a random token, and believes only an answer that is filed under that token.
    """
    lobby, token, deadline = _store(f"lobby/{name}"), ids.random_id(8), time.monotonic() + _JOIN_SECONDS
    late = f"Not every rank joined the collective group {name!r} within {_JOIN_SECONDS} s"
    if rank:
        lobby.set(f"here/{rank}", token)
        try:
            meeting, expected = lobby.get(f"answer/{token}").decode().split()
        except TimeoutError:
            raise TimeoutError(f"{late}: rank 0 is missing") from None
        if int(expected) != size:
            raise ValueError(f"Rank 0 of {name!r} has world_size={expected}, and rank {rank} has {size}")
        lobby.set(f"{meeting}/{rank}", "joined")
        return meeting
    missing = list(range(1, size))
    while missing := [other for other in missing if lobby.peek(f"{token}/{other}") is None]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{late}: ranks {missing} are missing")
        for shown in filter(None, (lobby.peek(f"here/{other}") for other in missing)):
            lobby.set(f"answer/{shown.decode()}", f"{token} {size}")
        time.sleep(_POLL_SECONDS)
    return token


def init_collective_group(
    world_size: int,
    rank: int,
    backend: str = Backend.NCCL,
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> None:
    """Join a group, and wait for its other ranks. A gloo operation fails after `gloo_timeout` milliseconds."""
    kind = _checked(backend, world_size, rank)
    if group_name in _joined:
        raise RuntimeError(f"This process is already in the collective group {group_name!r}")
    if kind is Backend.NCCL and not nccl_available():
        raise ValueError(
            "The nccl backend needs a GPU and a build of PyTorch with CUDA. On CPUs, use backend='gloo'"
        )
    store = _store(_agree_on_a_meeting(group_name, rank, world_size))
    if kind is Backend.GLOO:
        connection = process_groups.gloo(store, rank, world_size, timedelta(milliseconds=gloo_timeout))
    else:
        connection = process_groups.nccl(store, rank, world_size, timedelta(minutes=30))
    _joined[group_name] = Group(rank, world_size, kind, store, connection)


def create_collective_group(
    actors: list[Any],
    world_size: int,
    ranks: list[int],
    backend: str = Backend.NCCL,
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> None:
    """Give actors their ranks. Each joins at its first operation, and again if it is restarted."""
    if len(actors) != world_size or sorted(ranks) != list(range(world_size)):
        raise ValueError(
            f"A group of {world_size} needs as many actors, with each rank once; got the ranks {ranks}"
        )
    for actor, rank in zip(actors, ranks, strict=True):
        place = [world_size, rank, _checked(backend, world_size, rank), group_name, gloo_timeout]
        _store(f"member/{actor._actor_id.hex()}").set(group_name, json.dumps(place))


def _declared(name: str) -> list[Any] | None:
    """The arguments of `init_collective_group` that this actor was given from outside."""
    actor_id = obsray.get_runtime_context().get_actor_id()
    found = actor_id and _store(f"member/{actor_id}").peek(name)
    return list(json.loads(found)) if found else None


def group_named(name: str) -> Group:
    if name not in _joined:
        if (place := _declared(name)) is None:
            raise RuntimeError(
                f"This process is not in the collective group {name!r}: call init_collective_group"
            )
        init_collective_group(*place)
    return _joined[name]


def is_group_initialized(group_name: str) -> bool:
    return group_name in _joined


def get_rank(group_name: str = "default") -> int:
    """-1 if this process is not in the group."""
    if group_name in _joined:
        return _joined[group_name].rank
    return int(place[1]) if (place := _declared(group_name)) else -1


def get_collective_group_size(group_name: str = "default") -> int:
    """-1 if this process is not in the group."""
    if group_name in _joined:
        return _joined[group_name].size
    return int(place[0]) if (place := _declared(group_name)) else -1


def destroy_collective_group(group_name: str = "default") -> None:
    """Leave the group. Each member calls this for itself."""
    if _declared(group_name):
        _store(f"member/{obsray.get_runtime_context().get_actor_id()}").set(group_name, "")
    if (group := _joined.pop(group_name, None)) is not None and group.backend is Backend.NCCL:
        group.connection.shutdown()
