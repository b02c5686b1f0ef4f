"""Settings of datasets. A dataset takes a copy when it is created."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
_RAY_TUNING = frozenset("""
    accurate_map_phase_timing actor_prefetcher_enabled autoscaling_config batch_to_block_arrow_format
    dataset_logger_id decoding_size_estimation default_hash_shuffle_parallelism default_map_logical_memory_enabled
    downstream_capacity_backpressure_ratio enable_aggregate_shuffle_elimination enable_aggregation_based_preprocessors
    enable_dynamic_output_queue_size_backpressure enable_get_object_locations_for_metrics
    enable_lineage_reconstruction_resource_accounting enable_operator_progress_bars enable_pandas_block
    enable_per_node_metrics enable_progress_bar_name_truncation enable_rich_progress_bars
    enable_stats_summary_collection hash_aggregate_operator_actor_num_cpus_override
    hash_shuffle_aggregator_health_warning_interval_s hash_shuffle_compression
    hash_shuffle_operator_actor_num_cpus_override hash_shuffle_reduce_batch_size hash_shuffle_reduce_get_timeout_s
    issue_detectors_config join_operator_actor_num_cpus_override large_args_threshold log_internal_stack_trace
    log_internal_stack_trace_to_stdout max_hash_shuffle_aggregators max_hash_shuffle_finalization_batch_size
    max_tasks_in_flight_per_actor memory_usage_poll_interval_s min_hash_shuffle_aggregator_wait_time_in_s
    min_parallelism object_store_memory_pressure_fraction object_store_reservation_overshoot_ratio
    op_resource_reservation_enabled op_resource_reservation_ratio output_backpressure_guard_release_interval_s
    override_object_store_memory_limit_fraction pandas_block_ignore_metadata per_stage_map_timing
    pipeline_push_based_shuffle_reduce_tasks print_on_execution_start read_op_min_num_blocks shuffle_compression
    shuffle_input_batch_bytes shuffle_strategy small_shuffle_chunk_size streaming_read_buffer_size trace_allocations
    use_arrow_tensor_v2 use_datasource_v2 use_disk_based_hash_shuffle use_external_hash_shuffle use_polars
    use_polars_sort use_push_based_shuffle use_ray_tqdm verbose_stats_logs warn_on_driver_memory_usage_bytes
""".split())  # fmt: skip  # noqa: SIM905
"""Settings that only tune Ray's own executor and its logs. They may be set, and change nothing."""
_AS_IT_IS: dict[str, tuple[Any, ...]] = {
    "enable_arrow_backed_pandas_conversion": (False,),
    "enable_auto_log_stats": (False,),
    "enable_fallback_to_arrow_object_ext_type": (True, None),
    "enable_tensor_extension_casting": (True,),
    "enforce_schemas": (False,),
    "isolate_read_workers": (False,),
    "raise_original_map_exception": (False,),
    "s3_try_create_dir": (False,),
    "scheduling_strategy": ("DEFAULT", "SPREAD"),
    "scheduling_strategy_large_args": ("DEFAULT", "SPREAD"),
}
"""Settings of Ray's that may have only the values which say what obsray does anyway."""


@dataclass(slots=True)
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

    def copy(
        self, cpu: float | None = None, gpu: float | None = None, object_store_memory: float | None = None
    ) -> "ExecutionResources":
        """The same limits, but for those given."""
        given = {"cpu": cpu, "gpu": gpu, "object_store_memory": object_store_memory}
        return replace(self, **{name: limit for name, limit in given.items() if limit is not None})


@dataclass(slots=True)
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

    _config: dict[str, Any] = field(default_factory=dict, repr=False)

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

    def get_config(self, key: str, default: Any = None) -> Any:
        """A value of the user's own, such as for a `Datasource`."""
        return self._config.get(key, default)

    def set_config(self, key: str, value: Any) -> None:
        self._config[key] = value

    def remove_config(self, key: str) -> None:
        self._config.pop(key, None)

    def __setattr__(self, name: str, value: Any) -> None:
        known = name in self.__dataclass_fields__ or name == "preserve_order" or name in _RAY_TUNING
        if not known and value not in _AS_IT_IS.get(name, ()):
            raise NotImplementedError(f"DataContext does not support {name}={value!r}")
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
