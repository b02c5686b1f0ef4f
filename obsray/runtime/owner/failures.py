"""From the reason that something ended to the exception that its `get` raises.

The owner never unpickles an exception, since that may import and run the user's code. Where one error wraps
another, the wrapping is left to whoever loads it.
"""

import pickle
from collections.abc import Callable
from typing import Any

from obsray.base import exceptions, ids
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Value

_OF_A_TASK: dict[str, type[exceptions.RayError]] = {
    "OUT_OF_MEMORY": exceptions.OutOfMemoryError,
    "NODE_DIED": exceptions.NodeDiedError,
    "PREEMPTED": exceptions.NodeDiedError,
    "DRAINED": exceptions.NodeDiedError,
    "SHUTDOWN": exceptions.NodeDiedError,
    "RUNTIME_ENV": exceptions.RuntimeEnvSetupError,
    "UNSCHEDULABLE": exceptions.TaskUnschedulableError,
    "OUT_OF_DESCRIPTORS": exceptions.TaskUnschedulableError,
    "OUT_OF_PORTS": exceptions.TaskUnschedulableError,
    "KILLED": exceptions.TaskPlacementGroupRemoved,
}
_OF_AN_ACTOR: dict[str, type[exceptions.RayError]] = {
    "OUT_OF_MEMORY": exceptions.OutOfMemoryError,
    "RUNTIME_ENV": exceptions.RuntimeEnvSetupError,
    "UNSCHEDULABLE": exceptions.ActorUnschedulableError,
    "OUT_OF_PORTS": exceptions.ActorUnschedulableError,
}


def see_why(entity_id: str) -> str:
    return f"See `obsray why {entity_id[:12]}`."


class OnLoad:
    """Pickles as the result of `function(*args)`, which is called where it is loaded."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def as_value(error: exceptions.RayError | OnLoad, failure: Failure) -> Value:
    return Value(pickle.dumps(error, 5), failure=failure)


def task_error(label: str, task_id: str, attempts: int, failure: Failure) -> exceptions.RayError:
    if failure.reason == "CANCELLED":
        by = f" by {failure.cancelled_by}" if failure.cancelled_by else ""
        return exceptions.TaskCancelledError(
            task_id, f"task {label} ({ids.short(task_id)}) was cancelled{by}"
        )
    tries = f" on each of {attempts} attempts; the last" if attempts > 1 else ""
    kind = _OF_A_TASK.get(failure.reason, exceptions.WorkerCrashedError)
    return kind(f"task {label} failed{tries} ({failure.reason}): {failure.message}. {see_why(task_id)}")


def timeout_error(
    label: str, task_id: str, attempts: int, failure: Failure, seconds: float, stack: str
) -> exceptions.RayError:
    tries = f" at attempt {attempts}" if attempts > 1 else ""
    where = f"\nIts stack at that moment (most recent call last):\n{stack.rstrip()}" if stack else ""
    error = exceptions.TaskTimeoutError(
        f"task {label} failed{tries} (TIMEOUT): {failure.message}. {see_why(task_id)}{where}"
    )
    error.timeout_s, error.stack = seconds, stack
    return error


def while_running(label: str, cancelled: exceptions.RayError) -> exceptions.RayError:
    """A call that was interrupted has raised, so `get` raises what is both a `RayTaskError` and the cancellation."""
    return exceptions.RayTaskError(label, f"{type(cancelled).__name__}: {cancelled}", cancelled)


def actor_error(
    label: str, actor_id: str, failure: Failure, *, final: bool, sent: bool
) -> exceptions.RayError:
    kind = (
        _OF_AN_ACTOR.get(failure.reason, exceptions.ActorDiedError)
        if final
        else exceptions.ActorUnavailableError
    )
    state = "died" if final else "is unavailable"
    error = kind(f"actor {label} {state} ({failure.reason}): {failure.message}. {see_why(actor_id)}")
    error.__dict__.update(actor_id=actor_id, preempted=failure.reason == "PREEMPTED", may_have_run=sent)
    return error


def with_cause(error: exceptions.RayError, init_error: bytes) -> exceptions.RayError:
    """Adds what an actor's constructor raised. For `OnLoad`."""
    cause = pickle.loads(init_error)
    error.args = (f"{error}\n{cause}",)
    error.__dict__.update(cause=cause, actor_init_failed=True)
    return error


def object_error(kind: type[exceptions.ObjectLostError], object_id: str, failure: Failure) -> Value:
    error = kind(f"object {object_id} is lost: {failure.message}. {see_why(object_id)}")
    error.object_ref_hex = object_id
    return as_value(error, failure)


def passed_on(label: str, value: Value, failure: Failure) -> Value:
    """The result of a task whose argument is the error `value`. A user's exception goes on as it is."""
    if value.failure is not None and value.failure.reason in ("EXCEPTION", "DEPENDENCY_FAILED"):
        return Value(value.data, value.refs, failure=failure)
    return as_value(OnLoad(_of_an_argument, label, value.data), failure)


def _of_an_argument(label: str, pickled: bytes) -> exceptions.RayTaskError:
    cause = pickle.loads(pickled)
    if type(cause) is exceptions.RayTaskError:
        cause = cause.cause
    text = f"One of its arguments could not be computed:\n{type(cause).__name__}: {cause}"
    return exceptions.RayTaskError(label, text, cause)
