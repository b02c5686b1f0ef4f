"""A proxy's side of references and values: what it holds for its driver, and the bytes that go each way."""

import collections
import queue
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from obsray.base import exceptions
from obsray.runtime.owner import failures
from obsray.runtime.owner.refs import Ref
from obsray.runtime.remote.link import Link
from obsray.runtime.session.objects import Opened
from obsray.runtime.session.serialization import Packed
from obsray.runtime.session.session import Session
from obsray.telemetry import metrics
from obsray.wire.messages import remote
from obsray.wire.messages.base import Done, Failure
from obsray.wire.messages.calls import Fetched, Value
from obsray.wire.requests import Respond

PIECE_BYTES = 1 << 20
ELSEWHERE = "cluster"
"""What a remote driver is told in place of the node that has a value."""
_UNASKED_BYTES = 16 << 10
"""A larger value is sent only if the driver reads it. Many results are only passed to other tasks."""

_Writes = queue.SimpleQueue[tuple[remote.Write, Respond]]


class ProxyObjects:
    """It belongs to the proxy's I/O thread. Each value that is being stored has another thread."""

    def __init__(self, session: Session, link: Link) -> None:
        self.held: dict[str, Ref] = {}
        self._session, self._link, self._references = session, link, session.references
        self._holds: collections.Counter[str] = collections.Counter()
        self._awaited: dict[str, Ref] = {}
        """What `Ready` will be said of, or has been and is not `Noted` yet."""
        self._unnoted: collections.deque[Ref] = collections.deque()
        self._writes: dict[str, _Writes] = {}
        self._bytes = metrics.instrument("obsray_remote_object_bytes_total", buffered=True)
        link.handlers |= {
            remote.Noted: self._noted,
            remote.Hold: self._hold,
            remote.Drop: self._drop,
            remote.Watch: lambda message: self.watch(self.held[message.object_id]),
        }
        link.servers |= {remote.Read: self._read, remote.Store: self._store, remote.Write: self._write}

    def find(self, object_id: str) -> Ref | None:
        return self._awaited.get(object_id) or self._references.known.get(object_id)

    def hold(self, ref: Ref) -> Ref:
        self.held[ref._id] = self._references.known.add(ref._id, ref)
        self._holds[ref._id] += 1
        return ref

    def watch(self, ref: Ref) -> None:
        self._awaited[ref._id] = ref
        self._references.when_ready(ref, self.announce)

    def announce(self, ref: Ref, item: bool = False) -> None:
        if (value := ref._value) is None:  # An earlier waiter has found it lost.
            self._references.when_ready(ref, self.announce)
        elif self._session.ended is None:
            if value.data is None or (
                len(value.data) > _UNASKED_BYTES and not (value.failure or value.direct)
            ):
                value = replace(value, data=None, size=value.size or len(value.data or b""), node=ELSEWHERE)
            self._awaited[ref._id] = ref
            self._unnoted.append(ref)
            self._link.send(remote.Ready(ref._id, value, ref._link, item))

    def _noted(self, message: remote.Noted) -> None:
        for _ in range(message.count):
            self._awaited.pop(self._unnoted.popleft()._id, None)

    def _hold(self, message: remote.Hold) -> None:
        ref = self.find(message.object_id)
        if ref is None and message.value is not None and message.owner == self._session.address:
            ref = self._session.new_ref(message.object_id, message.owner)
            ref._value, ref._link = message.value, message.link
            ref._inner = self._references.adopt_inner(message.value)
        self.hold(ref or self._references.adopt(message.object_id, message.owner))

    def _drop(self, message: remote.Drop) -> None:
        self._holds[message.object_id] -= 1
        if not self._holds[message.object_id]:
            del self._holds[message.object_id], self.held[message.object_id]

    def _read(self, request: remote.Read, answer: Respond) -> None:
        self._references.when_ready(self.held[request.object_id], partial(self._read_ready, request, answer))

    def _read_ready(self, request: remote.Read, answer: Respond, ref: Ref) -> None:
        """A value that was lost is made again meanwhile. Once a piece is read, it is the same value or an error."""

        def send(content: bytes | memoryview) -> None:
            data = bytes(content[request.offset : request.offset + PIECE_BYTES])
            self._bytes.add(len(data), {"direction": "to_driver"})
            answer(remote.Piece(len(content), data))

        def opened(views: Opened) -> None:
            if isinstance(views, Exception):
                answer(remote.Piece(0, b"", _as_value(views)))
            elif ref in views:
                send(views[ref])
            else:
                self._references.when_ready(ref, partial(self._read_ready, request, answer))

        if (value := ref._value) is not None and value.failure is not None:
            answer(remote.Piece(0, b"", value))
        elif value is not None and value.data is not None:
            send(value.data)
        else:
            self._session.objects.open([ref], opened)

    def _store(self, request: remote.Store, answer: Respond) -> None:
        session = self._session
        ref = self.hold(session.new_ref(request.object_id, session.address))
        ref._inner = [self.held[each] for each in request.refs]
        session.owner.results.free_with(ref, ref._id, session.node.node_id)
        writes = self._writes[ref._id] = _Writes()
        packed = Packed(b"", [], ref._inner)
        packed.size, packed.pieces = request.size, self._arriving(writes)  # type: ignore[assignment]

        def write() -> None:
            try:
                value = session.store.write(packed, ref._id, ref._owner, site=request.call_site)
            except (exceptions.RayError, OSError) as error:
                value = _as_value(error)
            session.post(stored, value)

        def stored(value: Value) -> None:
            del self._writes[ref._id]
            while not writes.empty():
                writes.get()[1](Done())
            self._references.resolve(ref, value)
            answer(Fetched(value))

        session.run_callback(write)

    def _write(self, request: remote.Write, answer: Respond) -> None:
        if (writes := self._writes.get(request.object_id)) is None:
            answer(Done())  # Storing it has failed.
        else:
            self._bytes.add(sum(len(data) for _, data in request.pieces or ()), {"direction": "from_driver"})
            writes.put((request, answer))

    def _arriving(self, writes: _Writes) -> Iterator[tuple[int, bytes]]:
        while True:
            request, answer = writes.get()
            self._session.post(answer, Done())
            if request.pieces is None:
                raise exceptions.RaySystemError("the driver was interrupted while it sent this value")
            yield from request.pieces
            if request.last:
                return


def _as_value(error: Exception) -> Value:
    raised = error if isinstance(error, exceptions.RayError) else exceptions.RaySystemError(str(error))
    return failures.as_value(raised, Failure("EXCEPTION", str(error)))
