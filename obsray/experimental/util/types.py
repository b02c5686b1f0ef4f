"""The collective operations that a graph can hold. Each is applied to every actor's tensor, for one rank."""

import enum
import functools
from dataclasses import dataclass
from typing import Any


class ReduceOp(enum.Enum):
    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3
    AVG = 4


@dataclass
class AllGatherOp:
    def apply(self, tensors: list[Any], rank: int) -> Any:
        import torch

        return torch.cat(tensors)


@dataclass
class AllReduceOp:
    reduceOp: ReduceOp = ReduceOp.SUM

    def apply(self, tensors: list[Any], rank: int) -> Any:
        import torch

        if len({tensor.shape for tensor in tensors}) > 1:
            raise ValueError(
                f"The tensors must have one shape; got {[tuple(each.shape) for each in tensors]}"
            )
        combine: Any = {"PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}.get(
            self.reduceOp.name, torch.add
        )
        total = functools.reduce(combine, tensors)
        return total / len(tensors) if self.reduceOp is ReduceOp.AVG else total


@dataclass
class ReduceScatterOp(AllReduceOp):
    def apply(self, tensors: list[Any], rank: int) -> Any:
        if len(total := super().apply(tensors, rank)) % len(tensors):
            raise ValueError(f"A tensor of {len(total)} rows cannot be divided among {len(tensors)} actors")
        return total.chunk(len(tensors))[rank].clone()
