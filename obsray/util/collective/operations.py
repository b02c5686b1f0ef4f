"""The operations. Every rank makes the same ones in the same order, and each writes into the arrays that it gives."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy
import torch
import torch.distributed as dist

from obsray.util.collective.groups import Group, group_named
from obsray.util.collective.types import Backend, ReduceOp

_dist: Any = dist


def _read(value: Any) -> torch.Tensor:
    if isinstance(value, numpy.ndarray):
        return torch.from_numpy(value if value.flags.writeable and value.flags.c_contiguous else value.copy())
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"A collective operation takes PyTorch tensors or numpy arrays, not a {type(value).__name__}"
        )
    return value.detach().contiguous()


@contextlib.contextmanager
def _written(*values: Any) -> Iterator[list[torch.Tensor]]:
    """Contiguous tensors for the backend to write to. Where one is a copy, it is copied back."""
    if any(isinstance(value, numpy.ndarray) and not value.flags.writeable for value in values):
        raise ValueError("The array is read-only, as large arguments of a task are: give a copy of it")
    tensors = [_read(value) for value in values]
    yield tensors
    for value, tensor in zip(values, tensors, strict=True):
        if isinstance(value, numpy.ndarray) and not value.flags.c_contiguous:
            value[...] = tensor.numpy()
        elif isinstance(value, torch.Tensor) and not value.is_contiguous():
            value.detach().copy_(tensor)


def _operator(op: ReduceOp) -> Any:
    return getattr(dist.ReduceOp, op.name)


def _rank(group: Group, rank: int) -> int:
    if not 0 <= rank < group.size:
        raise ValueError(f"A rank must be from 0 to {group.size - 1} in this group; got {rank}")
    return rank


def _other_rank(group: Group, rank: int) -> int:
    if rank == group.rank:
        raise ValueError(f"Rank {rank} cannot send to itself, or receive from itself")
    return _rank(group, rank)


def _one_for_each(group: Group, tensor_list: list[Any]) -> list[Any]:
    if len(tensor_list) != group.size:
        raise ValueError(
            f"tensor_list needs one tensor for each of the {group.size} ranks; got {len(tensor_list)}"
        )
    return tensor_list


def allreduce(tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    options = _dist.AllreduceOptions()
    options.reduceOp = _operator(op)
    with _written(tensor) as own:
        group_named(group_name).connection.allreduce(own, options).wait()


def reduce(tensor: Any, dst_rank: int = 0, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    """Only `dst_rank`'s tensor changes."""
    group, options = group_named(group_name), _dist.ReduceOptions()
    options.reduceOp, options.rootRank = _operator(op), _rank(group, dst_rank)
    with _written(tensor if group.rank == dst_rank else _read(tensor).clone()) as own:
        group.connection.reduce(own, options).wait()


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    group, options = group_named(group_name), _dist.BroadcastOptions()
    options.rootRank = _rank(group, src_rank)
    with _written(_read(tensor) if group.rank == src_rank else tensor) as own:
        group.connection.broadcast(own, options).wait()


def allgather(tensor_list: list[Any], tensor: Any, group_name: str = "default") -> None:
    group = group_named(group_name)
    with _written(*_one_for_each(group, tensor_list)) as gathered:
        group.connection.allgather([gathered], [_read(tensor)]).wait()


def reducescatter(
    tensor: Any, tensor_list: list[Any], group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Each rank's `tensor` becomes the reduction of what every rank has at that position of its list."""
    group = group_named(group_name)
    stacked = torch.stack([_read(each) for each in _one_for_each(group, tensor_list)])
    allreduce(stacked, group_name, op)
    with _written(tensor) as (own,):
        own.copy_(stacked[group.rank])


def barrier(group_name: str = "default") -> None:
    on_gpu = group_named(group_name).backend is Backend.NCCL
    allreduce(token := torch.zeros(1, device="cuda" if on_gpu else "cpu"), group_name)
    token.item()  # A GPU's work is only queued until its result is read.


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    group = group_named(group_name)
    group.connection.send([_read(tensor)], _other_rank(group, dst_rank), 0).wait()


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    group = group_named(group_name)
    with _written(tensor) as own:
        group.connection.recv(own, _other_rank(group, src_rank), 0).wait()
