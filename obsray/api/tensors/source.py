"""The source's side: the tensors that this process holds for others, and what it is asked to do with them."""

import threading
import traceback
from collections import deque
from dataclasses import dataclass, field
from typing import Any, cast

from obsray.api.tensors import buffers
from obsray.api.tensors.registry import Transport
from obsray.base import current, ids
from obsray.runtime.executor.running import NONE
from obsray.runtime.owner.refs import Finalizer
from obsray.runtime.session import serialization, session as sessions
from obsray.runtime.session.refs import ObjectRef
from obsray.telemetry import context, metrics, recorder
from obsray.wire.messages.calls import TensorAnswer, TensorRequest
from obsray.wire.requests import Respond

_held_bytes = metrics.instrument("obsray_tensor_held_bytes")


@dataclass
class Held:
    """One value's tensors, and how many uses keep them."""

    object_id: str
    transport: Transport
    tensors: list[Any]
    metadata: Any
    size: int
    uses: int = 1
    """One for the value's references, and one for each request that is being served."""
    copies: dict[str, ObjectRef[Any]] = field(default_factory=dict)
    """In the object store, each until its reader has it."""


class TensorSource:
    """The tensors that this process holds for readers. Any thread may use it, since `changed` guards it."""

    def __init__(self, session: sessions.Session) -> None:
        self.held: dict[str, Held] = {}
        """By the id of the reference that keeps each, since a retried call makes its object a second time."""
        self.changed = threading.Condition()
        self._session = session
        self._transports: dict[str, Transport] = {}
        self._sizes: dict[str, int] = {}
        self._unused: deque[str] = deque()
        self._freeing: threading.Thread | None = None

    def hold(self, object_id: str, transport: Transport, tensors: list[Any]) -> tuple[Held, ObjectRef[Any]]:
        """The tensors are held until the reference that this returns has been dropped everywhere."""
        metadata = transport.manager.extract_tensor_transport_metadata(object_id, tensors)
        held = Held(object_id, transport, tensors, metadata, sum(getattr(t, "nbytes", 0) for t in tensors))
        anchor = self._session.objects.new_ref()
        anchor._value, anchor._finalizer = NONE, Finalizer(self._session, self._release, anchor._id)
        with self.changed:
            self.held[anchor._id], self._transports[transport.name] = held, transport
            self._count(held, 1)
        task = context.current()
        attributes = {
            "size": held.size,
            "task": ids.maker_of(object_id),
            "transport": transport.name.lower(),
            "tensors": len(tensors),
            "actor": task and task.actor_id,
        }
        recorder.record(
            "object.created", object_id, label=task.label if task else None, attributes=attributes
        )
        return held, anchor

    def asked(self, request: TensorRequest, answer: Respond) -> None:
        """On the I/O thread, which must not block."""
        with self.changed:
            if (held := self.held.get(request.key)) is None or not held.uses:
                answer(TensorAnswer(error="its source had already freed them"))
                return
            if request.action == "copied":
                held.copies.pop(request.payload.decode(), None)
                answer(TensorAnswer())
                return
            held.uses += 1
        serve = threading.Thread(
            None, self._serve, "obsray-tensor-send", (held, request, answer), daemon=True
        )
        serve.start()

    def close(self) -> None:
        if freeing := self._freeing:
            freeing.join()
        for key in list(self.held):
            self._free(key)
        for transport in self._transports.values():
            if not transport.job_id and (close := getattr(transport.manager, "close", None)):
                close()

    def _serve(self, held: Held, request: TensorRequest, answer: Respond) -> None:
        try:
            reply = self._send(held, request.payload) if request.action == "send" else self._copy(held)
        except Exception as error:
            reply = TensorAnswer(error=f"its source failed with {type(error).__name__}: {error}")
        self._session.loop.soon(answer, reply)
        self._release(request.key)

    def _send(self, held: Held, payload: bytes) -> TensorAnswer:
        manager, route = held.transport.manager, serialization.loads(payload)
        try:
            manager.send_multiple_tensors(held.tensors, held.metadata, route)
        except Exception:
            if manager.can_abort_transport():
                manager.abort_transport(held.object_id, route)
            raise
        return TensorAnswer()

    def _copy(self, held: Held) -> TensorAnswer:
        as_bytes = held.transport.data_type is None
        values = (
            [(buffers.spec_of(t), buffers.flat_array(t)) for t in held.tensors] if as_bytes else held.tensors
        )
        ref = self._session.objects.put(values)
        self._session.owner.references.export(ref, [])
        held.copies[ref._id] = ref
        return TensorAnswer(copy=ref._id)

    def _release(self, key: str) -> None:
        """A transport's `garbage_collect` may block, so it gets a thread, which ends when it has nothing to do."""
        with self.changed:
            if (held := self.held.get(key)) is None:
                return
            held.uses -= 1
            if not held.uses:
                self._unused.append(key)
                if self._freeing is None:
                    self._freeing = threading.Thread(
                        None, self._free_unused, "obsray-tensor-free", daemon=True
                    )
                    self._freeing.start()

    def _free_unused(self) -> None:
        while True:
            with self.changed:
                if not self._unused:
                    self._freeing = None
                    return
                key = self._unused.popleft()
            self._free(key)

    def _free(self, key: str) -> None:
        held = self.held[key]
        try:
            held.transport.manager.garbage_collect(held.object_id, held.metadata, held.tensors)
        except Exception:
            traceback.print_exc()
        with self.changed:
            del self.held[key]
            self._count(held, -1)
            self.changed.notify_all()
        recorder.record("object.freed", held.object_id, reason="OUT_OF_SCOPE")

    def _count(self, held: Held, sign: int) -> None:
        name = held.transport.name.lower()
        self._sizes[name] = self._sizes.get(name, 0) + sign * held.size
        _held_bytes.set(self._sizes[name], {"transport": name})


def own_source() -> TensorSource:
    session = current.require_session()
    if not session.tensors:
        session.tensors.append(TensorSource(session))
    return cast("TensorSource", session.tensors[0])


def wait_tensor_freed(tensor: Any, timeout: float | None = None) -> None:
    """Wait until no value of this process's holds `tensor`, after which it is safe to change."""
    own = own_source()
    with own.changed:

        def is_free() -> bool:
            return not any(each is tensor for held in own.held.values() for each in held.tensors)

        if not own.changed.wait_for(is_free, timeout):
            raise TimeoutError(
                f"The tensor is still held after {timeout:g} s: some process still has a reference to its value"
            )
