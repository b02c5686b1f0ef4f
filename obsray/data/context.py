"""Settings of datasets. A dataset takes a copy when it is created."""

import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar

# Ray's settings that would change a result or an error. Its others only tune its internals.
_UNSUPPORTED = frozenset({"max_errored_blocks", "checkpoint_config"})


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
    resource_limits: ExecutionResources = field(default_factory=ExecutionResources)
    preserve_order: bool = False
    """Whether iterators give blocks in order, rather than as they are ready."""
    locality_with_output: bool = False
    actor_locality_enabled: bool = True
    verbose_progress: bool = True


@dataclass
class DataContext:
    target_max_block_size: int | None = 128 << 20
    """Blocks are cut at this many bytes, or at fewer where the object store is small."""
    target_min_block_size: int = 1 << 20
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    enable_progress_bars: bool = True
    borrow_cpus: bool = True
    """When every CPU is held and no task can start, run a few without reserving one."""
    wait_for_min_actors_s: float = 600
    """How long an actor pool may have no actor before the dataset fails. Negative: for ever."""
    max_actor_restarts: int = 10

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

    def copy(self) -> "DataContext":
        return copy.deepcopy(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _UNSUPPORTED and value:
            raise NotImplementedError(f"DataContext.{name} is not supported")
        if name == "target_max_block_size" and value is not None and value < 1:
            raise ValueError(f"target_max_block_size must be a positive number of bytes, not {value!r}")
        super().__setattr__(name, value)
