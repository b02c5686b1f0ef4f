"""Digests of a run's settings, which are the same in every process that is given equal ones."""

import dataclasses
import hashlib
import os
from typing import Any

import numpy as np

import obsray
from obsray.data import Dataset
from obsray.data.blocks import digests
from obsray.data.plan import nodes
from obsray.data.plan.hashing import Hasher
from obsray.data.runs import fingerprint
from obsray.train.checkpoint import Checkpoint

_MOST_BYTES_READ = 64 << 20
_TASKS_AT_ONCE = 4


def _of_dataset(dataset: Dataset) -> Any:
    """Its steps and files. Rows in memory count by their content."""
    plan = dataset._plan
    pieces = [piece for node in nodes.walk(plan) if isinstance(node, nodes.Input) for piece in node.pieces]
    is_large = sum(piece.nbytes for piece in pieces) > _MOST_BYTES_READ
    found = fingerprint.of(plan, None, _of_blocks if is_large else None)
    return found.steps, sorted(found.inputs.items())


def _of_blocks(node: nodes.Input) -> str:
    """Tasks read them, so that no row travels to this process. The same rows in other blocks count as changed."""
    task, found = obsray.remote(_of_block).options(name="checksum a block", num_cpus=0), []
    for start in range(0, len(node.pieces), _TASKS_AT_ONCE):
        some = node.pieces[start : start + _TASKS_AT_ONCE]
        found += obsray.get([task.remote(piece.block.value, piece.offset, piece.rows) for piece in some])
    return str(found)


def _of_block(table: Any, offset: int, rows: int) -> int:
    return digests.of_table(table.slice(offset, rows))


def _stand_in(value: Any) -> Any:
    if isinstance(value, Dataset):
        return _of_dataset(value)
    if isinstance(value, Checkpoint):
        return value.uri
    if isinstance(value, obsray.ObjectRef):
        # Its task may be waiting for the run.
        return value if obsray.wait([value], timeout=0, fetch_local=False)[0] else "not ready"
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.flags.c_contiguous:
        return str(value.dtype), value.shape, hashlib.sha256(value.data).hexdigest()  # Without a copy.
    module = str(type(value).__module__)  # Cython's types have other things there.
    if module.startswith("obsray.") and not (
        dataclasses.is_dataclass(value) or module.startswith("obsray.data.")
    ):
        return type(value).__name__  # Handles have other ids in each cluster.
    return value


class _Hasher(Hasher):
    def add(self, value: Any) -> None:
        try:
            super().add(_stand_in(value))
        except Exception:
            # What cannot be looked into, such as a lost object, is not known to be the same.
            super().add(os.urandom(16))


def of(value: Any) -> str:
    hasher = _Hasher()
    hasher.add(value)
    return hasher.digest()[:16]
