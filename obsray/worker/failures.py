"""From the reason that something ended to the exception that its `get` raises."""

from typing import Any

from obsray import exceptions
from obsray.common import ids
from obsray.transport.messages.base import Failure
from obsray.transport.messages.calls import Value
from obsray.worker import serialization

_OF_A_TASK: dict[str, type[exceptions.RayError]] = {
    "OUT_OF_MEMORY": exceptions.OutOfMemoryError,
    "NODE_DIED": exceptions.NodeDiedError,
    "PREEMPTED": exceptions.NodeDiedError,
    "DRAINED": exceptions.NodeDiedError,
    "SHUTDOWN": exceptions.NodeDiedError,
    "RUNTIME_ENV": exceptions.RuntimeEnvSetupError,
    "UNSCHEDULABLE": exceptions.TaskUnschedulableError,
    "KILLED": exceptions.TaskPlacementGroupRemoved,
}
_OF_AN_ACTOR: dict[str, type[exceptions.RayError]] = {
    "OUT_OF_MEMORY": exceptions.OutOfMemoryError,
    "RUNTIME_ENV": exceptions.RuntimeEnvSetupError,
    "UNSCHEDULABLE": exceptions.ActorUnschedulableError,
}


def see_why(entity_id: str) -> str:
    return f"See `obsray why {entity_id[:12]}`."


def as_value(error: BaseException, failure: Failure) -> Value:
    return Value(serialization.dumps(error), failure=failure)


def raised_by(value: Value) -> BaseException:
    error: BaseException = serialization.loads(value.data or b"")
    return error.as_instanceof_cause() if isinstance(error, exceptions.RayTaskError) else error


def task_error(label: str, task_id: str, attempts: int, failure: Failure) -> exceptions.RayError:
    if failure.reason == "CANCELLED":
        return exceptions.TaskCancelledError(task_id, f"task {label} ({ids.short(task_id)}) was cancelled")
    tries = f" on each of {attempts} attempts; the last" if attempts > 1 else ""
    kind = _OF_A_TASK.get(failure.reason, exceptions.WorkerCrashedError)
    return kind(f"task {label} failed{tries} ({failure.reason}): {failure.message}. {see_why(task_id)}")


def actor_error(
    label: str, actor_id: str, failure: Failure, init_error: bytes | None, *, final: bool, sent: bool
) -> exceptions.RayError:
    kind = (
        _OF_AN_ACTOR.get(failure.reason, exceptions.ActorDiedError)
        if final
        else exceptions.ActorUnavailableError
    )
    state = "died" if final else "is unavailable"
    text = f"actor {label} {state} ({failure.reason}): {failure.message}. {see_why(actor_id)}"
    details: dict[str, Any] = {
        "actor_id": actor_id,
        "preempted": failure.reason == "PREEMPTED",
        "may_have_run": sent,
    }
    if init_error is not None:
        cause = serialization.loads(init_error)
        text += f"\n{cause}"
        details |= {"cause": cause, "actor_init_failed": True}
    error = kind(text)
    error.__dict__.update(details)
    return error


def object_error(kind: type[exceptions.ObjectLostError], object_id: str, failure: Failure) -> Value:
    error = kind(f"object {object_id} is lost: {failure.message}. {see_why(object_id)}")
    error.object_ref_hex = object_id
    return as_value(error, failure)


def passed_on(label: str, value: Value, failure: Failure) -> Value:
    """The result of a task whose argument is the error `value`. A user's exception goes on as it is."""
    if value.failure is not None and value.failure.reason in ("EXCEPTION", "DEPENDENCY_FAILED"):
        return Value(value.data, failure=failure)
    cause = serialization.loads(value.data or b"")
    text = f"One of its arguments could not be computed:\n{type(cause).__name__}: {cause}"
    return as_value(exceptions.RayTaskError(label, text, cause), failure)
