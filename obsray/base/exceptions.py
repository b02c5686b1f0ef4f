"""What obsray raises. The names and the hierarchy are Ray's, so `except` clauses written for Ray hold."""

import contextlib
from typing import Any

from obsray.base import stored

_PUBLIC_MODULE = "obsray.exceptions"
"""Where tracebacks and events say that these classes are."""


class RayError(Exception):
    """The base of every error from the runtime."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


class UnserializableException(RayError):
    """Stands in for a task's exception that could not be pickled or unpickled, and keeps its text."""


class RayTaskError(RayError):
    """A task raised `cause`. What `get` raises is also an instance of the cause's class, where that can be."""

    def __init__(
        self,
        function_name: str,
        traceback_str: str,
        cause: BaseException,
        proctitle: str | None = None,
        pid: int | None = None,
        ip: str | None = None,
    ) -> None:
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.pid = pid
        self.ip = ip
        self.args = (function_name, traceback_str, cause)

    def __str__(self) -> str:
        where = f" (pid={self.pid}, ip={self.ip})" if self.pid else ""
        return f"{self.function_name}() failed{where}\n{self.traceback_str.rstrip()}"

    def __reduce__(self) -> tuple[Any, ...]:
        from obsray.base import pickling

        try:
            cause = pickling.dumps(self.cause)
        except Exception:
            cause = b""
        dual = type(self) is not RayTaskError
        return _load_task_error, (self.function_name, self.traceback_str, cause, self.pid, self.ip, dual)

    def as_instanceof_cause(self) -> BaseException:
        cause = self.cause
        if isinstance(self, type(cause)) or isinstance(cause, SystemExit | KeyboardInterrupt | GeneratorExit):
            return self
        try:
            both: Any = type(f"RayTaskError({type(cause).__name__})", (RayTaskError, type(cause)), _AS_RAISED)
            error = _blank(both, cause)
            error.args = cause.args
            # What built-in exceptions keep outside their __dict__.
            for name in ("errno", "strerror", "filename", "name", "path", "value", "msg", "lineno", "reason"):
                with contextlib.suppress(Exception):
                    setattr(error, name, getattr(cause, name))
            error.__dict__.update(cause.__dict__, **self.__dict__)
        except Exception:
            return self
        return error


def outline_of(error: RayTaskError, traceback_str: str, summary: str) -> RayTaskError:
    """The same error, whose cause keeps its class and nothing but `summary`."""
    cause: Any = _Outline(type(error.cause), summary)
    return RayTaskError(error.function_name, traceback_str, cause, pid=error.pid, ip=error.ip)


class _Outline:
    """Pickles as an exception of the given class that has only a message."""

    def __init__(self, kind: type[BaseException], summary: str) -> None:
        self._args = (kind, (summary,))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._args


def _blank(kind: Any, cause: BaseException) -> BaseException:
    """An instance made without running any `__init__` or `__new__` of the user's."""
    if isinstance(cause, BaseExceptionGroup):
        group: BaseException = BaseExceptionGroup.__new__(kind, cause.message, cause.exceptions)
        return group
    base = next(each for each in type(cause).__mro__ if each.__module__ == "builtins")
    made: BaseException = base.__new__(kind)  # type: ignore[call-overload]
    return made


def _from_cause(error: RayTaskError, name: str) -> Any:
    if name == "cause":
        raise AttributeError(name)
    try:
        return getattr(error.cause, name)
    except Exception:
        raise AttributeError(name) from None


# Whatever the cause's class does, Python must be able to raise this, and futures must not take it for no error.
_AS_RAISED = {
    "__getattr__": _from_cause,
    "__setattr__": BaseException.__setattr__,
    "__bool__": lambda _: True,
    "__str__": RayTaskError.__str__,
    "__module__": _PUBLIC_MODULE,
}


def _load_task_error(
    name: str, text: str, pickled: bytes, pid: int | None, ip: str | None, dual: bool
) -> BaseException:
    try:
        cause = stored.loads(pickled)
    except Exception:
        cause = UnserializableException(f"the exception could not be carried between processes:\n{text}")
    error = RayTaskError(name, text, cause, pid=pid, ip=ip)
    return error.as_instanceof_cause() if dual else error


class UserCodeException(RayError):
    """A function that the user gave to a library raised an exception."""


class TaskCancelledError(RayError):
    """The task was cancelled before it finished."""

    def __init__(self, task_id: object = None, error_message: str | None = None) -> None:
        super().__init__(error_message or f"task {task_id} was cancelled")
        self.task_id = task_id


class TaskTimeoutError(RayError):
    """The task or call ran for longer than its `timeout_s`, and no retry was left.

    It is no `TimeoutError`, which a caller would take to mean that the result may still come.
    """

    timeout_s = 0.0
    stack = ""
    """Where its code was at that moment, as in a traceback."""


class WorkerCrashedError(RayError):
    """The worker died while it ran the task, and no retry was left."""


class NodeDiedError(RayError):
    """The node died while it ran the task, and no retry was left."""


class LocalRayletDiedError(RayError):
    """This process's own node has gone."""


class OutOfMemoryError(RayError):
    """The worker was killed because its node ran out of memory."""


class RuntimeEnvSetupError(RayError):
    """The runtime environment of the task or actor could not be built."""

    def __init__(self, error_message: str = "") -> None:
        super().__init__(error_message)
        self.error_message = error_message


class TaskUnschedulableError(RayError):
    """No node can run the task, and waiting would not help."""


class TaskPlacementGroupRemoved(RayError):
    """The task's placement group was removed."""


class RayActorError(RayError):
    """A call failed because of its actor, and not because the method raised."""

    actor_id: str | None = None
    preempted = False
    actor_init_failed = False
    may_have_run = True
    """False if the call never left its caller."""

    @property
    def error_msg(self) -> str:
        return str(self)


class ActorDiedError(RayActorError):
    """The actor has gone for good. If its constructor raised, `cause` is that `RayTaskError`."""

    cause: BaseException | None = None


class ActorUnavailableError(RayActorError):
    """The actor is restarting or out of reach. A later call may succeed."""


class ActorUnschedulableError(ActorDiedError):
    """No node can run the actor, and waiting would not help."""


class ActorPlacementGroupRemoved(ActorDiedError):
    """For programs written for Ray. obsray raises `ActorDiedError` when an actor's group is removed."""


class ActorAlreadyExistsError(ValueError, RayError):
    """Another actor in the namespace has this name."""


class PendingCallsLimitExceeded(RayError):
    """This caller already has `max_pending_calls` unfinished calls of the actor."""


class AsyncioActorExit(RayError):
    """An async actor's method may raise this to end the actor, as `exit_actor` does."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` reached its time limit. The message says what the value waits for."""


class ObjectStoreFullError(RayError):
    """The object store has no room for a value."""


class OutOfDiskError(ObjectStoreFullError):
    """Neither the object store nor the disk has room for a value."""


class ObjectLostError(RayError):
    """An object's value has gone."""

    object_ref_hex = ""


class OwnerDiedError(ObjectLostError):
    """The process that created the object has died."""


class ObjectReconstructionFailedError(ObjectLostError):
    """An object was lost, and its task could not make it again."""


class ObjectFetchTimedOutError(ObjectLostError):
    """For programs written for Ray. obsray never raises it."""


class ObjectFreedError(ObjectLostError):
    """The object had been freed before this process got its reference."""


class ReferenceCountingAssertionError(ObjectLostError, AssertionError):
    """For programs written for Ray. obsray never raises it."""


class ObjectRefStreamEndOfStreamError(RayError):
    """For programs written for Ray. obsray never raises it."""


class AuthenticationError(RayError, ConnectionError):
    """The cluster refused this process's token."""


class RaySystemError(RayError):
    """obsray could not do what was asked, for example because it has been shut down."""


class ConnectionLostError(RaySystemError, ConnectionError):
    """A remote driver could not resume its connection to the cluster, and its job has ended."""


class RayDirectTransportError(RaySystemError):
    """A value's tensors could not be fetched from the process that holds them."""


for _name, _kind in list(globals().items()):
    if isinstance(_kind, type) and _kind.__module__ == __name__ and not _name.startswith("_"):
        _kind.__module__ = _PUBLIC_MODULE
