"""Ray's way to ask for writes that can be resumed."""

import enum
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

__all__ = ["CheckpointBackend", "CheckpointConfig"]


class CheckpointBackend(enum.Enum):
    CLOUD_OBJECT_STORAGE = "CLOUD_OBJECT_STORAGE"
    FILE_STORAGE = "FILE_STORAGE"


@dataclass(frozen=True)
class CheckpointConfig:
    """As `DataContext.checkpoint_config`, gives every write `resume=True`. `id_column` is not needed."""

    id_column: str | None = None
    checkpoint_path: str | os.PathLike[str] | None = None
    """Where a write records its finished inputs. By default, in its own folder."""
    _: KW_ONLY
    delete_checkpoint_on_success: bool = True
    """If so, running a finished write again writes everything again."""
    override_filesystem: Any = None
    override_backend: CheckpointBackend | None = None
    filter_num_threads: int = 3
    write_num_threads: int = 3
    checkpoint_path_partition_filter: Any = None

    def __post_init__(self) -> None:
        if self.checkpoint_path_partition_filter is not None:
            raise NotImplementedError("CheckpointConfig() does not support checkpoint_path_partition_filter")

    def __deepcopy__(self, memo: Any) -> "CheckpointConfig":
        return self
