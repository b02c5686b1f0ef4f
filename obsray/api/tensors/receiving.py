"""The reader's side: pulls a value's tensors from their source, in bounded time."""

import contextlib
import contextvars
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from obsray.api.tensors import buffers, registry
from obsray.api.tensors.source import own_source
from obsray.base import current, ids
from obsray.base.exceptions import RayDirectTransportError, RayError
from obsray.runtime.owner.refs import WeakTable
from obsray.runtime.session import serialization, session as sessions
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.refs import ObjectRef
from obsray.telemetry import context, metrics, spans
from obsray.telemetry.catalogue.tensors import TENSOR_TIMEOUT
from obsray.wire.endpoint import name_of
from obsray.wire.messages.base import Refused
from obsray.wire.messages.calls import TensorAnswer, TensorRequest

_GONE = "the process that held them has gone"

_bytes = metrics.instrument("obsray_tensor_transferred_bytes_total")
_transfers = metrics.instrument("obsray_tensor_transfers_total")

_loading: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("tensors")
_by_store = contextvars.ContextVar("by_store", default=False)
_targets: dict[str, list[Any]] = {}
_target_devices: dict[str, Any] = {}
_turns: WeakTable[threading.Semaphore] = WeakTable()


class Location(NamedTuple):
    """Where a value's tensors are held, and by which transport they come."""

    object_id: str
    key: str
    source: str
    actor: Any
    """The source: its id, or for a user's own transport, a handle that does not keep it alive."""
    transport: str
    job_id: str
    size: int
    tensors: int


def own_actor(as_handle: bool) -> Any:
    """The actor that this process is, as its id or as a handle. `None` in any other process."""
    executor = current.require_session().executor
    if executor is None or (actor := executor.actor) is None:
        return None
    return serialization.loads(actor.spec.handle).handle() if as_handle else actor.actor_id


def set_target_for_ref(ref: ObjectRef[Any], target: list[Any]) -> None:
    """Have this process receive the value's tensors into these, which must match in shape and dtype."""
    _targets[_watched(ref, _targets)] = list(target)


def set_target_device_for_ref(ref: ObjectRef[Any], device: Any) -> None:
    """Have this process move the value's tensors to `device` as it receives them."""
    _target_devices[_watched(ref, _target_devices)] = device


def _watched(ref: ObjectRef[Any], table: dict[str, Any]) -> str:
    if not isinstance(ref, ObjectRef) or (ref._value and not ref._value.direct and not ref._value.failure):
        raise ValueError(f"{ref!r} is not a reference to a value with a tensor transport")
    weakref.finalize(ref, table.pop, ref._id, None)
    return ref._id


@contextlib.contextmanager
def through_object_store() -> Iterator[None]:
    token = _by_store.set(True)
    try:
        yield
    finally:
        _by_store.reset(token)


def _through_store() -> bool:
    """No transport reaches a remote driver."""
    return _by_store.get() or current.is_remote_driver()


def take(index: int, requires_grad: bool) -> Any:
    tensor = _loading.get()[index]
    return tensor.requires_grad_() if requires_grad and not tensor.requires_grad else tensor


def load(location: Location, metadata: bytes, rest: bytes) -> Any:
    session = current.require_session()
    if location.source == session.address:
        tensors = _delivered(location, own_source().held[location.key].tensors)
    else:
        with _recorded(location):
            tensors = _copy(session, location) if _through_store() else _pull(session, location, metadata)
    if (device := _target_devices.get(location.object_id)) is not None:
        tensors = [tensor.to(device) for tensor in tensors]
    token = _loading.set(tensors)
    try:
        return serialization.loads(rest)
    finally:
        _loading.reset(token)
        _forget_sparse(tensors)


def _forget_sparse(tensors: list[Any]) -> None:
    """PyTorch lists every sparse tensor that it unpickles, until the next `torch.load`. That would hold our memory."""
    if listed := getattr(sys.modules.get("torch._utils"), "_sparse_tensors_to_validate", None):
        ours = {each.untyped_storage().data_ptr() for each in tensors if hasattr(each, "untyped_storage")}
        listed[:] = [each for each in listed if _values_of(each).untyped_storage().data_ptr() not in ours]


def _values_of(sparse: Any) -> Any:
    return sparse._values() if sparse.is_sparse else sparse.values()


def _delivered(location: Location, tensors: list[Any]) -> list[Any]:
    if (targets := _targets.get(location.object_id)) is None:
        return tensors
    buffers.check_targets([buffers.spec_of(each) for each in tensors], targets)
    return buffers.copy_into(targets, tensors)


@contextlib.contextmanager
def _recorded(location: Location) -> Iterator[None]:
    began, task, failure = time.time_ns(), context.current(), None
    way = "object_store" if _through_store() else location.transport.lower()
    try:
        yield
        _bytes.add(location.size, {"transport": way})
    except Exception as error:
        failure = str(error)
        if isinstance(error, ValueError | RayError):
            raise
        source_name = f"worker {ids.short(name_of(location.source))}"
        raise RayDirectTransportError(
            f"The tensors of object {location.object_id} did not come from {source_name} by {way}: {error}. "
            f"More: obsray why {ids.short(name_of(location.source))}"
        ) from error
    finally:
        _transfers.add(1, {"transport": way, "outcome": "ok" if failure is None else "failed"})
        attributes = {
            "obsray.object": location.object_id,
            "obsray.transport": way,
            "obsray.bytes": location.size,
            "obsray.tensors": location.tensors,
        }
        parent = context.TraceParent(task.trace_id, task.span_id, task.sampled) if task else None
        spans.record_span("transfer tensors", began, parent=parent, attributes=attributes, error=failure)


def _ask(
    session: sessions.Session, location: Location, action: str, payload: bytes, then: Callable[..., Any]
) -> None:
    request = TensorRequest(location.key, action, payload)
    session.post(session.work.ask_peer, location.source, request, then)


def _wait(session: sessions.Session, location: Location, done: Signal) -> Any:
    seconds = TENSOR_TIMEOUT.get()
    message = f"waits for {location.size} bytes of tensors from worker {ids.short(name_of(location.source))}"
    if not session.blocking.wait(done, seconds, lambda: {"reason": "DEPENDENCY", "message": message}):
        raise TimeoutError(f"the transfer did not end in {seconds:g} s ({TENSOR_TIMEOUT.variable})")
    if isinstance(done.result, BaseException):
        raise done.result
    return done.result


def _failure_of(answer: TensorAnswer | Refused | None) -> Exception | None:
    if isinstance(answer, Refused):
        return ConnectionError(answer.why)
    if answer is None or answer.error:
        return ConnectionError(answer.error if answer else _GONE)
    return None


def _copy(session: sessions.Session, location: Location) -> list[Any]:
    answered = Signal()
    _ask(session, location, "copy", b"", lambda answer: answered.set(_failure_of(answer) or answer.copy))
    copy_id = _wait(session, location, answered)
    try:
        values: list[Any] = session.objects.get_one(
            session.references.adopt(copy_id, location.source), TENSOR_TIMEOUT.get()
        )
    finally:
        _ask(session, location, "copied", copy_id.encode(), bool)
    if not location.job_id:
        values = [buffers.from_bytes(spec, memoryview(data.copy())) for spec, data in values]
    return _delivered(location, values)


def _pull(session: sessions.Session, location: Location, pickled_metadata: bytes) -> list[Any]:
    manager: Any
    if location.transport in ("GLOO", "NCCL") or location.job_id:
        manager = registry.find(location.transport, location.job_id).manager
        if manager.is_one_sided():
            return _transfer(session, location, manager, pickle.loads(pickled_metadata))
        with _turns.add((location.transport, location.source), threading.Semaphore()):
            return _transfer(session, location, manager, pickle.loads(pickled_metadata))
    # These read this machine's memory, which cannot stall, so they need no thread to time them.
    manager, metadata = registry.find(location.transport).manager, pickle.loads(pickled_metadata)
    tensors: list[Any] = manager.recv_multiple_tensors(
        location.object_id, metadata, None, _checked(location, metadata)
    )
    return tensors


def _checked(location: Location, metadata: Any) -> list[Any] | None:
    if (targets := _targets.get(location.object_id)) is not None and not location.job_id:
        buffers.check_targets(metadata.tensor_meta, targets)
    return targets


def _transfer(session: sessions.Session, location: Location, manager: Any, metadata: Any) -> list[Any]:
    targets, done, settling = _checked(location, metadata), Signal(), threading.Lock()
    if location.job_id:
        route = manager.get_communicator_metadata(location.actor, own_actor(True), location.transport)
    else:
        route = manager.route(name_of(location.source), location.actor, own_actor(False))

    def settle(outcome: object) -> None:
        if outcome is not None:
            with settling:
                done.set(outcome)

    def receive() -> None:
        try:
            settle(list(manager.recv_multiple_tensors(location.object_id, metadata, route, targets)))
        except Exception as error:
            settle(error)

    if not manager.is_one_sided():
        _ask(
            session, location, "send", serialization.dumps(route), lambda answer: settle(_failure_of(answer))
        )
    threading.Thread(None, receive, "obsray-tensor-receive", daemon=True).start()
    try:
        tensors: list[Any] = _wait(session, location, done)
    except BaseException:
        if manager.can_abort_transport():
            manager.abort_transport(location.object_id, route)
        raise
    if len(tensors) != location.tensors:
        raise RuntimeError(f"recv_multiple_tensors returned {len(tensors)} tensors, not {location.tensors}")
    return tensors
