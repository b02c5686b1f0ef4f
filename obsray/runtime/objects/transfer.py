"""Copying objects between nodes, a chunk at a time."""

import os
import time
from collections.abc import Callable
from typing import Protocol

from obsray.base import ids
from obsray.runtime.objects.store import Copy, ObjectStore
from obsray.runtime.objects.writing import write_at
from obsray.telemetry import metrics, spans
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Refused
from obsray.wire.messages.objects import Chunk, Extent, ReadChunk
from obsray.wire.requests import Respond

CHUNK_BYTES = 2 << 20
_WINDOW = 3
_RETRY_SECONDS = 0.3
_PATIENCE_SECONDS = 600.0


class OtherRaylets(Protocol):
    """What the store needs in order to reach other nodes."""

    node_id: str

    def others(self) -> list[str]:
        """Every other node that is not dead."""

    def link(self, node_id: str) -> Connection | None:
        """`None` if it is dead."""


class Transfers:
    """The objects that are being copied to this node. Only the raylet's loop touches it."""

    def __init__(self, loop: Loop, store: ObjectStore, arena_fd: int, peers: OtherRaylets) -> None:
        self.loop, self.store, self.arena_fd, self.peers = loop, store, arena_fd, peers
        self._pulls: dict[str, _Pull] = {}

    def pull(self, object_id: str, first_choice: str, then: Callable[[], None]) -> None:
        """Fetch a copy from whichever node has one. `then` is called whether or not one had."""
        if object_id in self._pulls:
            self._pulls[object_id].waiters.append(then)
            return

        def ended() -> None:
            for waiter in self._pulls.pop(object_id).waiters:
                waiter()

        sources = sorted(self.peers.others(), key=lambda node: node != first_choice)
        pull = self._pulls[object_id] = _Pull(self, object_id, sources, ended)
        pull.waiters.append(then)
        pull.begin()

    def freed(self, object_id: str) -> None:
        """The word comes by another connection than a first chunk does, and may have overtaken one."""
        if (pull := self._pulls.get(object_id)) is not None:
            pull.overtaken = True

    def serve(self, request: ReadChunk, answer: Respond) -> None:
        copy = self.store.copies.get(request.object_id)
        if copy is None:
            answer(Refused("no copy here"))
            return
        count = min(CHUNK_BYTES, copy.size - request.offset)
        try:
            if copy.offset is not None:
                data = os.pread(self.arena_fd, count, copy.offset + request.offset)
            else:
                with open(copy.path or "", "rb") as file:
                    data = os.pread(file.fileno(), count, request.offset)
        except OSError as error:
            answer(Refused(str(error)))
            return
        copy.readers.add(request.reader)
        answer(Chunk(copy.size, copy.owner, data))


class _Pull:
    """Tries the nodes in turn. One that cannot be reached is tried again until it is declared dead."""

    def __init__(
        self, transfers: Transfers, object_id: str, sources: list[str], ended: Callable[[], None]
    ) -> None:
        self.waiters: list[Callable[[], None]] = []
        self.overtaken = False
        self._transfers = transfers
        self._object_id = object_id
        self._sources = sources
        self._ended = ended
        self._began = time.time_ns()
        self._round = 0
        self._extent: Extent | None = None
        self._next = self._missing = 0

    def begin(self) -> None:
        self.overtaken = False
        if self._sources and time.time_ns() - self._began < _PATIENCE_SECONDS * 1e9:
            self._ask(0)
        else:
            self._ended()

    def _ask(self, offset: int) -> None:
        peers, asked_in = self._transfers.peers, self._round
        link = peers.link(self._sources[0])
        if link is None:
            self._start_over(Refused("its node is dead"))
        else:
            request = ReadChunk(self._object_id, offset, peers.node_id)
            link.ask(request, lambda answer: asked_in == self._round and self._receive(offset, answer))

    def _receive(self, offset: int, answer: Chunk | Refused | None) -> bool:
        if not isinstance(answer, Chunk):
            self._start_over(answer)
        elif self._extent is None and self.overtaken:
            self.begin()  # Its source decides whether the object is still there.
        elif self._extent is None:
            copy = Copy(self._object_id, answer.size, answer.owner, self._sources[0], None)
            self._transfers.store.create(self, copy, lambda extent: self._write_first(extent, answer))
        else:
            self._write(self._extent, offset, answer.data)
        return True

    def _write_first(self, extent: Extent, chunk: Chunk) -> None:
        self._extent, self._missing, self._next = extent, chunk.size, len(chunk.data)
        self._write(extent, 0, chunk.data, ask_for=_WINDOW)

    def _write(self, extent: Extent, offset: int, data: bytes, ask_for: int = 1) -> None:
        try:
            if extent.path is None:
                write_at(self._transfers.arena_fd, extent.offset + offset, data)
            else:
                with open(os.open(extent.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    write_at(file.fileno(), offset, data)
        except OSError as error:
            self._start_over(Refused(str(error)))
            return
        self._missing -= len(data)
        if not self._missing:
            self._finish(extent)
        for _ in range(ask_for):
            if self._extent is extent and self._next < extent.size:
                self._next += CHUNK_BYTES
                self._ask(self._next - CHUNK_BYTES)

    def _finish(self, extent: Extent) -> None:
        store, node_id = self._transfers.store, self._transfers.peers.node_id
        store.seal(self, extent.handle)
        attributes = {
            "obsray.object_id": ids.object_of(self._object_id),
            "obsray.bytes": extent.size,
            "obsray.from": self._sources[0],
        }
        spans.record_span("transfer object", self._began, attributes=attributes)
        metrics.instrument("obsray_object_transferred_bytes_total").add(extent.size, {"node_id": node_id})
        store.drop_client(self)
        self._ended()

    def _start_over(self, refusal: Refused | None) -> None:
        self._round += 1
        self._extent = None
        self._transfers.store.drop_client(self)
        source = self._sources.pop(0)
        if refusal is None:
            self._sources.append(source)
            self._transfers.loop.later(_RETRY_SECONDS, self.begin)
        else:
            self.begin()
