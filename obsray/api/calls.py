"""`get`, `put`, `wait`, `cancel`, `kill` and `get_actor`."""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from obsray.api.actor import find_actor
from obsray.api.actor_handle import ActorHandle
from obsray.api.lifecycle import ensure_session
from obsray.base import current, ids
from obsray.runtime.session import session as sessions, waitables
from obsray.runtime.session.generators import ObjectRefGenerator
from obsray.runtime.session.refs import ObjectRef
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Cancel
from obsray.wire.messages.control import KillActor

T = TypeVar("T")
Waitable = TypeVar("Waitable", bound=ObjectRef[Any] | ObjectRefGenerator[Any])


def _session_of(refs: Sequence[ObjectRef[Any]]) -> sessions.Session:
    session = refs[0]._session
    for ref in refs:
        if ref._session is not session or session.ended is not None:
            ref._session.check_alive(ref)
    return session


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout}")


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None, _use_object_store: bool = False) -> T: ...
@overload
def get(
    object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None, _use_object_store: bool = False
) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None, _use_object_store: bool = False) -> Any:
    """The value of a reference, or the values of a list of them. Raises what their tasks raised.

    Large numpy arrays and Arrow tables are read-only views of shared memory. With `_use_object_store`,
    tensors that have a transport of their own come through the object store instead.
    """
    if _use_object_store:
        from obsray.api.tensors.receiving import through_object_store

        with through_object_store():
            return get(object_refs, timeout=timeout)
    if timeout is not None:
        timeout = None if timeout == -1 else timeout
        _check_timeout(timeout)
    if type(object_refs) is ObjectRef:
        session = object_refs._session
        if session.ended is not None:
            session.check_alive(object_refs)
        return session.objects.get_one(object_refs, timeout)
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    if not isinstance(object_refs, list):
        raise ValueError(f"get takes an ObjectRef or a list of them, not a {type(object_refs).__name__}")
    for ref in object_refs:
        if type(ref) is not ObjectRef:
            raise TypeError(f"get takes ObjectRefs, and the list holds a {type(ref).__name__}")
    return _session_of(object_refs).objects.get(object_refs, timeout) if object_refs else []


def put(value: T, *, _owner: object = None, _tensor_transport: str | None = None) -> ObjectRef[T]:
    """Store a value once, to pass to many tasks. It is freed when no reference to it is left."""
    if type(value) is ObjectRef:
        raise TypeError(
            "put takes a value, not an ObjectRef. To store the reference itself, put it in a list"
        )
    if _owner is not None:
        raise ValueError(
            "obsray does not support the option '_owner': an object belongs to the process that made it"
        )
    session = current.session or ensure_session()
    if session.ended is not None:
        session.check_alive()
    if _tensor_transport is None:
        return session.objects.put(value)
    if session.remote_address:
        raise ValueError("a remote driver cannot put with _tensor_transport, since no worker can reach it")
    from obsray.api.tensors.packing import pack_for_put

    ref = session.objects.new_ref()
    return session.objects.put_packed(pack_for_put(_tensor_transport, value, ref._id), ref)


def wait(
    ray_waitables: list[Waitable],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[Waitable], list[Waitable]]:
    """Wait until `num_returns` are ready or the time is up. Returns those, and the rest, in the order given.

    A generator is ready when its next item is, or it has ended. Values are copied to this node by `get`,
    so `fetch_local` changes nothing.
    """
    refs = waitables.references_of(ray_waitables)
    _check_timeout(timeout)
    if not refs:
        return [], []
    if not 0 < num_returns <= len(refs):
        raise ValueError(
            f"num_returns must be from 1 to the length of the list ({len(refs)}), not {num_returns}"
        )
    refs[0]._session.check_alive(refs[0])
    ready = waitables.first_ready(refs, num_returns)
    if len(ready) < num_returns:
        _session_of(refs).objects.wait(refs, num_returns, timeout)
        ready = waitables.first_ready(refs, num_returns)
    rest = waitables.without(ray_waitables, ready, only_references=id(refs) == id(ray_waitables))
    return [ray_waitables[index] for index in ready], rest


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any], *, force: bool = False, recursive: bool = True
) -> None:
    """Stop a task. One that is running gets a `KeyboardInterrupt`, or with `force` its worker is killed.

    An async method is cancelled as an asyncio task. Another method that has begun runs on, and can ask
    `get_runtime_context().is_canceled()`.
    """
    ref = ray_waitable.completed() if isinstance(ray_waitable, ObjectRefGenerator) else ray_waitable
    if not isinstance(ref, ObjectRef):
        raise TypeError(
            f"cancel takes an ObjectRef or a generator, not a {type(ref).__name__}. For an actor, use kill"
        )
    session, task_id = _session_of([ref]), ids.maker_of(ref._id)
    if not session.work.cancel(Cancel(task_id, force, recursive), ref._owner):
        raise ValueError("force=True cannot be used on an actor's call. To stop the actor, use kill")


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """End an actor at once. With `no_restart=False` it is restarted, if it has restarts left."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill takes an actor's handle, not a {type(actor).__name__}. For a task, use cancel"
        )
    kill_because(actor, "obsray.kill was called", restart=not no_restart)


def kill_because(actor: ActorHandle[Any], why: str, *, restart: bool = False) -> None:
    """For libraries: `why` stands in the actor's last event, and in the errors of its unanswered calls."""
    session, actor_id = actor._obsray_target.session, actor._actor_id.hex()
    session.check_alive(actor)
    request = KillActor(actor_id, Failure("KILLED", why), restart, request_id=ids.random_id())
    (session.post if session.loop.in_step else session.request)(session.work.kill_actor, request)


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """A handle to the living actor of that name. The namespace defaults to this job's."""
    if not name:
        raise ValueError("get_actor needs a name")
    session = ensure_session()
    if (found := find_actor(session, name, namespace)) is None:
        raise ValueError(
            f"Failed to look up actor with name {name!r} in namespace {namespace or session.job.namespace!r}: "
            "it was never created, has died, or is in another namespace"
        )
    return found
