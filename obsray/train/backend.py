"""How a framework joins the workers of a run."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from obsray.train.group import WorkerGroup


class Backend:
    """Its hooks run in the process that called `fit`, once for each group of workers."""

    def on_start(self, worker_group: "WorkerGroup", backend_config: Any) -> None:
        """The workers exist, and know their ranks."""

    def on_training_start(self, worker_group: "WorkerGroup", backend_config: Any) -> None:
        """The training function is about to start."""

    def on_shutdown(self, worker_group: "WorkerGroup", backend_config: Any) -> None:
        """Every worker's function has returned. After a failure the workers are killed without this."""


@dataclass
class BackendConfig:
    """Chooses how a run's workers are set up to train together."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Entered around the training function, on its thread."""
        return contextlib.nullcontext
