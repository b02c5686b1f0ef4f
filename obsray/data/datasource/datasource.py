"""The classes from which users make a source of their own, for `read_datasource`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from obsray.data.block import BlockMetadata


class ReadTask:
    """A function that returns or yields blocks, which a task calls. It may be called again after a fault."""

    def __init__(
        self,
        read_fn: Callable[[], Iterable[Any]],
        metadata: BlockMetadata,
        schema: Any = None,
        per_task_row_limit: int | None = None,
    ) -> None:
        self.read_fn = read_fn
        self.metadata = metadata
        self.schema = schema
        self.per_task_row_limit = per_task_row_limit

    def __call__(self) -> Iterator[Any]:
        blocks = self.read_fn()
        if not isinstance(blocks, Iterable) or hasattr(blocks, "columns") or isinstance(blocks, dict):
            raise TypeError(
                f"a ReadTask's function must give a list of blocks or yield them, not {type(blocks).__name__}"
            )
        return iter(blocks)


class Datasource:
    """Subclass it with `get_read_tasks`. That runs in the driver, each time that the dataset does."""

    def get_name(self) -> str:
        return type(self).__name__.removesuffix("Datasource")

    def estimate_inmemory_data_size(self) -> int | None:
        """In bytes. A large source is asked for more tasks."""
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        """About `parallelism` tasks, in the order of their rows. A subclass may leave out the later parameters."""
        raise NotImplementedError(f"{type(self).__name__} must define get_read_tasks(self, parallelism)")

    @property
    def supports_distributed_reads(self) -> bool:
        """If false, its tasks run on the driver's node."""
        return True
