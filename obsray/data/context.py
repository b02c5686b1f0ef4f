"""Settings of datasets. A dataset takes a copy when it is created."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from obsray.data.checkpoint import CheckpointConfig

_PASSING_IO_ERRORS = tuple(
    f"AWS Error {name}"
    for name in (
        "INTERNAL_FAILURE", "NETWORK_CONNECTION", "SLOW_DOWN", "SERVICE_UNAVAILABLE", "UNKNOWN (HTTP status 503)",
    )
)  # fmt: skip
_COUNTS = ("max_bad_rows", "max_errored_blocks", "max_map_retries", "actor_init_max_retries")
_ERROR_LISTS = {
    "retried_map_errors": str,
    "retried_io_errors": str,
    "write_file_retry_on_errors": str,
    "actor_task_retry_on_errors": type,
}


@dataclass
class ExecutionResources:
    """Upper limits on what one execution uses."""

    cpu: float | None = None
    gpu: float | None = None
    object_store_memory: float | None = None

    @classmethod
    def for_limits(
        cls, cpu: float | None = None, gpu: float | None = None, object_store_memory: float | None = None
    ) -> "ExecutionResources":
        return cls(cpu, gpu, object_store_memory)


@dataclass
class ExecutionOptions:
    """Limits on the resources of an execution, and whether it keeps the order of blocks."""

    resource_limits: ExecutionResources = field(default_factory=ExecutionResources)
    preserve_order: bool = False
    """Whether iterators give blocks in order, rather than as they are ready."""
    locality_with_output: bool = False
    actor_locality_enabled: bool = True
    verbose_progress: bool = True


@dataclass
class DataContext:
    """The settings that new datasets start from. `get_current()` gives this process's."""

    target_max_block_size: int | None = 128 << 20
    """Blocks are cut at this many bytes, or at fewer where the object store is small."""
    target_min_block_size: int = 1 << 20
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    enable_progress_bars: bool = True
    optimize_plans: bool = True
    """If false, a plan runs as it was written."""
    borrow_cpus: bool = True
    """When every CPU is held and no task can start, run a few without reserving one."""
    wait_for_min_actors_s: float = 600
    """How long an actor pool may have no actor before the dataset fails. Negative: for ever."""
    max_actor_restarts: int = 10
    bad_rows_path: str | os.PathLike[str] | None = None
    """A folder. If set, rows on which a function fails go there as Parquet, and the others go on."""
    max_bad_rows: int | None = 1000
    """With one more, the dataset fails. `None` or negative: no limit."""
    max_errored_blocks: int = 0
    """How many tasks may fail in a function or a file, which drops their remaining rows. Negative: any."""
    retried_map_errors: bool | Sequence[str] = False
    """Which errors of a function are retried: all, or those whose type or message has one of these texts."""
    max_map_retries: int = 0
    actor_task_retry_on_errors: bool | Sequence[type[BaseException]] = False
    """`retry_exceptions` for the pools that do not set it."""
    retried_io_errors: Sequence[str] = _PASSING_IO_ERRORS
    """A read or write whose error has one of these texts is retried."""
    write_file_retry_on_errors: Sequence[str] = ()
    """More such texts, for writes only."""
    actor_init_retry_on_errors: bool = False
    """Whether an actor whose constructor raises is replaced."""
    actor_init_max_retries: int = 3
    """How often, for a whole pool. Negative: without end."""
    checkpoint_config: CheckpointConfig | None = None
    """If set, writes have `resume=True`."""

    _current: ClassVar["DataContext | None"] = None

    @staticmethod
    def get_current() -> "DataContext":
        if DataContext._current is None:
            DataContext._current = DataContext()
        return DataContext._current

    @property
    def preserve_order(self) -> bool:
        return self.execution_options.preserve_order

    @preserve_order.setter
    def preserve_order(self, value: bool) -> None:
        self.execution_options.preserve_order = value

    @property
    def may_drop_rows(self) -> bool:
        return self.bad_rows_path is not None or self.max_errored_blocks != 0

    def copy(self) -> "DataContext":
        return copy.deepcopy(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _COUNTS and not isinstance(value, int) and (name, value) != ("max_bad_rows", None):
            raise TypeError(f"DataContext.{name} must be a whole number, not {value!r}")
        kind = None if isinstance(value, bool) else _ERROR_LISTS.get(name)
        if kind and (isinstance(value, str | type) or not all(isinstance(item, kind) for item in value)):
            wanted = "texts" if kind is str else "exception classes"
            raise TypeError(f"DataContext.{name} must be a list of {wanted}, not {value!r}")
        if name == "checkpoint_config" and isinstance(value, dict):
            value = CheckpointConfig(**value)
        if name == "target_max_block_size" and value is not None and value < 1:
            raise ValueError(f"target_max_block_size must be a positive number of bytes, not {value!r}")
        super().__setattr__(name, value)
