"""The settings that Train and Tune share."""

import os
import posixpath
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from obsray.train import files

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

DEFAULT_STORAGE_PATH = "~/ray_results"
"""Ray's own, so that a script which restores from it by name runs unchanged."""

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"`{name}` must be a whole number, at least {least}; got {value!r}")


@dataclass
class ScalingConfig:
    """How many workers train, and what each holds."""

    num_workers: int = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: dict[str, str] | list[dict[str, str]] | None = None
    use_tpu: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.num_workers, tuple):
            raise ValueError("Elastic training is not supported: give `num_workers` as one number")
        if self.use_tpu:
            raise ValueError("`use_tpu` is not supported")
        require_count("num_workers", self.num_workers, 1)
        if self.placement_strategy not in _STRATEGIES:
            raise ValueError(
                f"`placement_strategy` must be one of {_STRATEGIES}; got {self.placement_strategy!r}"
            )
        if self.use_gpu and not self.num_gpus_per_worker:
            raise ValueError("`use_gpu` is True, but `resources_per_worker` asks for no GPU")
        if self.num_gpus_per_worker and not self.use_gpu:
            raise ValueError("`resources_per_worker` asks for a GPU: also set `use_gpu=True`")

    @property
    def bundle(self) -> dict[str, float]:
        """What one worker holds: by default one CPU, or with `use_gpu` one GPU."""
        asked = {"GPU" if self.use_gpu else "CPU": 1.0, **(self.resources_per_worker or {})}
        if self.accelerator_type:
            asked.setdefault(f"accelerator_type:{self.accelerator_type}", 0.001)
        return {name: amount for name, amount in asked.items() if amount}

    @property
    def total_resources(self) -> dict[str, float]:
        return {name: amount * self.num_workers for name, amount in self.bundle.items()}

    @property
    def num_cpus_per_worker(self) -> float:
        return self.bundle.get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        return self.bundle.get("GPU", 0)

    @property
    def additional_resources_per_worker(self) -> dict[str, float]:
        return {name: amount for name, amount in self.bundle.items() if name not in ("CPU", "GPU")}


@dataclass
class CheckpointConfig:
    """Which checkpoints are kept. The latest always is, because a restart needs it."""

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str = "max"
    checkpoint_frequency: int = 0
    """For Tune's class trainables: save after every so many steps."""
    checkpoint_at_end: bool | None = None
    """For Tune's class trainables: save when the trial ends. The default is to, if the class can."""

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            require_count("num_to_keep", self.num_to_keep, 1)
        require_count("checkpoint_frequency", self.checkpoint_frequency, 0)
        if self.checkpoint_score_order not in ("max", "min"):
            raise ValueError(
                f"`checkpoint_score_order` must be 'max' or 'min'; got {self.checkpoint_score_order!r}"
            )


@dataclass
class FailureConfig:
    """How many failures a run or a trial may recover from."""

    max_failures: int = 0
    """How often a run or trial is restarted from its latest checkpoint; -1 for always."""
    fail_fast: bool | str = False
    """For Tune: end the search at the first failed trial. With "raise", `fit` raises its error."""
    controller_failure_limit: int = -1
    """Accepted and unused: there is no separate controller process to restart."""

    def __post_init__(self) -> None:
        require_count("max_failures", self.max_failures, -1)
        if not (isinstance(self.fail_fast, bool) or str(self.fail_fast).lower() == "raise"):
            raise ValueError(f"`fail_fast` must be True, False or 'raise'; got {self.fail_fast!r}")
        if self.fail_fast and self.max_failures:
            raise ValueError("`max_failures` must be 0 when `fail_fast` is set")

    def allows_retry(self, failures: int) -> bool:
        """Whether another attempt follows, after this many failed ones."""
        return self.max_failures < 0 or failures <= self.max_failures


@dataclass
class SyncConfig:
    """Files are written straight to storage, so there is nothing to copy later, and the times are not used."""

    sync_period: float = 300
    sync_timeout: float = 1800
    sync_artifacts: bool = False
    """A trial's own files are always stored. Those of a trainer's workers cannot go to an object store."""
    sync_artifacts_on_checkpoint: bool = True


@dataclass
class RunConfig:
    """Where a run's files go, and what happens on failure."""

    name: str | None = None
    storage_path: "str | os.PathLike[str] | None" = None
    storage_filesystem: "FileSystem | None" = None
    failure_config: FailureConfig = field(default_factory=FailureConfig)
    checkpoint_config: CheckpointConfig = field(default_factory=CheckpointConfig)
    callbacks: list[Any] | None = None
    worker_runtime_env: dict[str, Any] | None = None
    stop: Any = None
    """For Tune: metric thresholds, a function of trial id and result, or a `Stopper`."""
    verbose: int | None = None
    progress_reporter: Any = None
    log_to_file: bool | str | tuple[str, str] = False
    sync_config: SyncConfig | None = None

    def __post_init__(self) -> None:
        self.failure_config = self.failure_config or FailureConfig()
        self.checkpoint_config = self.checkpoint_config or CheckpointConfig()
        if self.name is not None and (
            not self.name or os.path.isabs(self.name) or ".." in self.name.split("/")
        ):
            raise ValueError(f"`name` must name a folder inside `storage_path`; got {self.name!r}")
        if self.storage_filesystem is not None and self.storage_path is None:
            raise ValueError("`storage_filesystem` needs a `storage_path` within it")
        if self.log_to_file:
            raise ValueError(
                "`log_to_file` is not supported: output is always kept, see `obsray logs --for ID`"
            )

    def locate(self, default_name: str) -> "tuple[FileSystem, str]":
        """The run's file system and folder."""
        filesystem, root = files.locate(self.storage_path or DEFAULT_STORAGE_PATH, self.storage_filesystem)
        return filesystem, posixpath.join(root, self.name or default_name)
