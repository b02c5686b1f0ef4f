"""What a training run or a trial ended with."""

import functools
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from obsray.train import files
from obsray.train.checkpoint import Checkpoint
from obsray.train.storage import RunStorage, flatten, number

if TYPE_CHECKING:
    import pandas
    from pyarrow.fs import FileSystem


@dataclass
class Result:
    """The last metrics, the checkpoints and the error, if any, of a run or a trial."""

    metrics: dict[str, Any] | None
    """The last that were reported."""
    checkpoint: Checkpoint | None
    """The latest."""
    error: BaseException | None
    path: str
    filesystem: "FileSystem" = field(default=None, repr=False)
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(default_factory=list, repr=False)
    """Every checkpoint that was kept, oldest first, with the metrics reported beside it."""
    return_value: Any = field(default=None, repr=False)

    @classmethod
    def from_storage(
        cls,
        storage: RunStorage,
        metrics: dict[str, Any] | None,
        error: BaseException | None = None,
        return_value: Any = None,
    ) -> "Result":
        kept = [(entry.checkpoint, entry.metrics) for entry in storage.checkpoints]
        return cls(
            metrics,
            kept[-1][0] if kept else None,
            error,
            storage.path,
            storage.filesystem,
            kept,
            return_value,
        )

    @classmethod
    def from_path(
        cls, path: "str | os.PathLike[str]", storage_filesystem: "FileSystem | None" = None
    ) -> "Result":
        """Read the folder of a run or a trial. It may hold a pickle, so it must be one that you trust."""
        storage = RunStorage(*files.locate(path, storage_filesystem)).load()
        results, error = storage.read_results(), storage.read_error()
        if not (results or storage.latest or error):
            raise RuntimeError(f"{storage.path} is not the folder of a run or a trial: it has no results")
        metrics = results[-1] if results else storage.latest.metrics if storage.latest else None
        return cls.from_storage(storage, metrics, error)

    @property
    def config(self) -> dict[str, Any] | None:
        """A trial's configuration."""
        return (self.metrics or {}).get("config")

    @functools.cached_property
    def metrics_dataframe(self) -> "pandas.DataFrame":
        """Every result that was reported, one a row. Nested keys become `a/b`."""
        import pandas

        results = RunStorage(*files.locate(self.path, self.filesystem)).read_results()
        return pandas.DataFrame([flatten(result) for result in results])

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        if mode not in ("max", "min"):
            raise ValueError(f"`mode` must be 'max' or 'min'; got {mode!r}")
        if not self.best_checkpoints:
            raise RuntimeError(f"No checkpoint was reported in {self.path}")
        scores = ((number(metrics, metric), checkpoint) for checkpoint, metrics in self.best_checkpoints)
        scored = [(score, checkpoint) for score, checkpoint in scores if score is not None]
        if not scored:
            known = sorted(flatten(self.best_checkpoints[-1][1]))
            raise RuntimeError(f"No checkpoint has the metric {metric!r}; the latest has {known}")
        return (max if mode == "max" else min)(scored, key=lambda pair: pair[0])[1]
