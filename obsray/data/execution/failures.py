"""Which failures of a task are retried, and how often. No I/O."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass

import cloudpickle

from obsray.base import exceptions
from obsray.base.backoff import Backoff
from obsray.data.compute import Compute
from obsray.data.context import DataContext
from obsray.data.exceptions import ReadError
from obsray.data.work.stages import Stage

_DEFAULT_RETRIES = 3
_IO_RETRIES = 9
_CRASHES = (
    exceptions.WorkerCrashedError, exceptions.NodeDiedError, exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError, exceptions.RayActorError, exceptions.ObjectLostError,
)  # fmt: skip
_NO_CRASHES = (
    exceptions.RayTaskError, exceptions.ActorUnschedulableError, exceptions.ActorPlacementGroupRemoved,
)  # fmt: skip


@dataclass(frozen=True)
class Verdict:
    """What the worker, which has the original exception, found that the settings allow."""

    retries: int
    """Negative: without end."""
    droppable: bool
    """It is the fault of a function or an input file, so `max_errored_blocks` applies."""


@dataclass(frozen=True)
class Tolerance:
    """The settings about failures, for one operator."""

    retries: int = _DEFAULT_RETRIES
    """After a crash, or one of `exceptions`. Negative: without end."""
    exceptions: bool | tuple[type[BaseException], ...] = False
    map_errors: bool | Sequence[str] = False
    map_retries: int = 0
    io_errors: Sequence[str] = ()
    write_errors: Sequence[str] = ()
    sets_rows_aside: bool = False
    max_bad_rows: int | None = None

    @staticmethod
    def of(compute: Compute, context: DataContext) -> "Tolerance":
        options, most = compute.options, context.max_bad_rows
        listed = options.get(
            "retry_exceptions", context.actor_task_retry_on_errors if compute.pool else False
        )
        return Tolerance(
            options.get("max_task_retries" if compute.pool else "max_retries", _DEFAULT_RETRIES),
            listed if isinstance(listed, bool) else tuple(listed),
            context.retried_map_errors,
            context.max_map_retries,
            context.retried_io_errors or (),
            context.write_file_retry_on_errors or (),
            context.bad_rows_path is not None,
            None if most is None or most < 0 else most,
        )

    def lists(self, error: BaseException | None) -> bool:
        """Whether the user named its class, and so expects to get it as it is."""
        return not isinstance(self.exceptions, bool) and isinstance(error, self.exceptions)

    def retries_for(self, error: Exception, stage: Stage | None) -> int:
        """`stage` is `None` for an error of the task's source."""
        cause = error.__cause__ if isinstance(error, ReadError) else None
        allowed = [self.retries if self.exceptions is True or self.lists(error) or self.lists(cause) else 0]
        if stage is not None and stage.calls_user:
            allowed.append(self.map_retries if _matches(error, self.map_errors) else 0)
        elif _matches(error, self.io_errors) or (
            stage and stage.writes and _matches(error, self.write_errors)
        ):
            allowed.append(_IO_RETRIES)
        return -1 if min(allowed) < 0 else max(allowed)

    def mark(self, raised: Exception, original: Exception, stage: Stage | None) -> None:
        """Attach the verdict to the exception that leaves the task."""
        droppable = isinstance(original, ReadError) if stage is None else stage.calls_user
        raised.__dict__["_obsray_verdict"] = Verdict(self.retries_for(original, stage), droppable)


def _matches(error: Exception, texts: bool | Sequence[str]) -> bool:
    return texts if isinstance(texts, bool) else any(t in f"{type(error).__name__}: {error}" for t in texts)


def can_carry_verdict(error: Exception) -> bool:
    """Not every exception survives pickling, or keeps its attributes."""
    error.__dict__["_obsray_verdict"] = Verdict(0, False)
    try:
        return hasattr(pickle.loads(cloudpickle.dumps(error)), "_obsray_verdict")
    except Exception:
        return False


def verdict_on(error: Exception) -> Verdict:
    cause = error.cause if isinstance(error, exceptions.RayTaskError) else None
    return getattr(cause, "_obsray_verdict", Verdict(0, False))


def is_crash(error: Exception) -> bool:
    """Whether a process or a node ended, as opposed to code that raised."""
    return isinstance(error, _CRASHES) and not isinstance(error, _NO_CRASHES)


RETRY = Backoff(0.1, 30.0)
"""The wait before retrying an exception, which may come from an overloaded service."""
