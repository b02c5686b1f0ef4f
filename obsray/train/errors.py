"""What `fit` raises."""

from typing import Any

from obsray.base.exceptions import RayError


class TrainingFailedError(RayError, RuntimeError):
    """A run has failed, and will not be tried again."""


class WorkerGroupError(TrainingFailedError):
    """Workers raised or died. `worker_failures` has each one's error by rank, the first to fail first."""

    def __init__(self, error_message: str, worker_failures: dict[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.worker_failures)


class ControllerError(TrainingFailedError):
    """The process that called `fit` could not go on: a callback raised, or storage failed."""

    def __init__(self, controller_failure: BaseException) -> None:
        super().__init__(f"Training failed outside the workers: {controller_failure!r}")
        self.controller_failure = controller_failure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.controller_failure,)
