"""The classes from which users make a sink of their own, for `write_datasink`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import pyarrow as pa

Returned = TypeVar("Returned")


@dataclass
class TaskContext:
    """Says which task of a write this is. Every attempt of a task has the same index."""

    task_idx: int
    op_name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class WriteResult(Generic[Returned]):
    """What all tasks wrote, with what one successful attempt of each returned, in the order of the rows."""

    num_rows: int
    size_bytes: int
    write_returns: list[Returned]


class Datasink(Generic[Returned]):
    """Subclass it with `write`, which runs in tasks. The other methods run in the driver.

    After a fault `write` may get the same rows again. To write them once, stage them in `write`, return what was
    staged, and publish that in `on_write_complete`.
    """

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        """`schema` is `None` unless it is known without running the dataset."""

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> Returned:
        raise NotImplementedError(f"{type(self).__name__} must define write(self, blocks, ctx)")

    def on_write_complete(self, write_result: WriteResult[Returned]) -> None:
        """Called once, when every task has succeeded."""

    def on_write_failed(self, error: Exception) -> None:
        """Called if a task or `on_write_complete` failed."""

    def get_name(self) -> str:
        return type(self).__name__.lstrip("_").removesuffix("Datasink")

    @property
    def supports_distributed_writes(self) -> bool:
        """If false, its tasks run on the driver's node."""
        return True

    @property
    def min_rows_per_write(self) -> int | None:
        """If set, each call of `write` but the last gets at least this many rows."""
        return None
