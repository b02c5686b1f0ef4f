"""A remote driver's large values, which travel in pieces between it and the head's object store."""

import collections
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from obsray.runtime.owner.refs import Finalizer, Ref
from obsray.runtime.remote.proxy_objects import ELSEWHERE, PIECE_BYTES
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.objects import Objects, Opened, raised_by
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.serialization import INLINE_LIMIT, Packed
from obsray.telemetry.profiling import frames
from obsray.wire.messages import remote
from obsray.wire.messages.calls import Fetched, Value
from obsray.wire.requests import OnAnswer

if TYPE_CHECKING:
    from obsray.runtime.remote.session import RemoteSession

_WINDOW_BYTES = 16 << 20
"""How much may be on its way in each direction."""
_CACHE_BYTES = 256 << 20

_OnRead = Callable[[Ref, memoryview | OSError | None], None]


class _Download:
    """One value on its way here."""

    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.waiters: list[_OnRead] = []
        self.buffer: mmap.mmap | None = None
        self.missing = 0


class Downloads:
    """The values that are being read, and the latest that were. It belongs to the I/O thread."""

    def __init__(self, session: "RemoteSession") -> None:
        self._link, self._references = session.link, session.references
        self._running: dict[Ref, _Download] = {}
        self._wanted: collections.deque[tuple[_Download, int]] = collections.deque()
        self._in_flight = 0
        self._cache: weakref.WeakKeyDictionary[Ref, memoryview] = weakref.WeakKeyDictionary()
        self._cached_bytes = 0
        """At most: a value leaves the cache unnoticed when its reference is dropped."""

    def read(self, ref: Ref, done: _OnRead) -> None:
        """`done` gets `None` if the value has turned into an error."""
        if (view := self._cache.get(ref)) is not None:
            done(ref, view)
            return
        if ref not in self._running:
            self._running[ref] = _Download(ref)
            self._wanted.append((self._running[ref], 0))
        self._running[ref].waiters.append(done)
        self._ask()

    def _ask(self) -> None:
        while self._wanted and self._in_flight < _WINDOW_BYTES:
            download, offset = self._wanted.popleft()
            if self._running.get(download.ref) is download and (value := download.ref._value) is not None:
                self._in_flight += (size := min(value.size, PIECE_BYTES))
                request = remote.Read(self._references.share(download.ref), offset)
                self._link.ask(request, partial(self._arrived, download, offset, size))

    def _arrived(self, download: _Download, offset: int, size: int, piece: remote.Piece | None) -> None:
        self._in_flight -= size
        if piece is None:
            return  # The session has ended, and has woken whoever waited.
        if self._running.get(download.ref) is download:
            try:
                self._take(download, offset, piece)
            except OSError as error:
                why = f"this machine has no room for a value of {piece.size} bytes: {error.strerror}"
                self._finish(download, OSError(error.errno, why))
        self._ask()

    def _take(self, download: _Download, offset: int, piece: remote.Piece) -> None:
        if piece.error is not None:
            download.ref._value = piece.error
            self._finish(download, None)
        elif len(piece.data) == piece.size:
            self._finish(download, memoryview(piece.data))
        else:
            if download.buffer is None:
                download.buffer, download.missing = mmap.mmap(-1, piece.size, mmap.MAP_PRIVATE), piece.size
                self._wanted += [(download, start) for start in range(PIECE_BYTES, piece.size, PIECE_BYTES)]
            download.buffer[offset : offset + len(piece.data)] = piece.data
            download.missing -= len(piece.data)
            if not download.missing:
                self._finish(download, memoryview(download.buffer).toreadonly())

    def _finish(self, download: _Download, view: memoryview | OSError | None) -> None:
        del self._running[download.ref]
        if isinstance(view, memoryview):
            self._make_room(len(view))
            self._cache[download.ref] = view
        for done in download.waiters:
            done(download.ref, view)

    def _make_room(self, size: int) -> None:
        if self._cached_bytes + size > _CACHE_BYTES:
            self._cached_bytes = sum(map(len, self._cache.values()))
            for ref in list(self._cache):
                if self._cached_bytes + size > _CACHE_BYTES // 2:
                    self._cached_bytes -= len(self._cache.pop(ref))
        self._cached_bytes += size


class RemoteObjects(Objects):
    """`put` and `get` through the proxy."""

    def __init__(self, session: "RemoteSession") -> None:
        super().__init__(session)
        self._remote, self._downloads = session, Downloads(session)
        self._unstored = 0
        """Bytes of the values that `put` has not waited for, and that are not stored yet."""
        self._held_back: list[Signal] = []

    def put_packed(self, packed: Packed, ref: ObjectRef[Any] | None = None) -> ObjectRef[Any]:
        """A value of one piece is not waited for, as no call is. If it cannot be stored, reading it raises."""
        if packed.size <= INLINE_LIMIT:
            return super().put_packed(packed, ref)
        session, ref, site = self._remote, ref or self.new_ref(), frames.call_site()
        ref._inner, ref._value = packed.refs, Value(None, packed.inner(), packed.size, ELSEWHERE)
        if packed.size <= PIECE_BYTES:
            if self._unstored > _WINDOW_BYTES:
                session.post(self._when_room, room := Signal())
                session.blocking.wait(room, None)
            session.post(self._store_whole, ref, site, packed.joined())
            return ref
        # However this stops, the proxy hears of it. That does nothing to a value that it has all of.
        giving_up = [Finalizer(session, session.link.ask, remote.Write(ref._id, None, True))]
        try:
            session.post(self._begin, ref, site, (stored := Signal()).set)
            self._send(ref._id, packed)
            session.blocking.wait(stored, None)
        finally:
            giving_up.clear()
        if ref._value.failure is not None:
            raise raised_by(ref._value)
        return ref

    def open(self, refs: Sequence[Ref], done: Callable[[Opened], object]) -> None:
        stored = {ref for ref in refs if ref._value is not None and ref._value.data is None}
        views: dict[Ref, memoryview] = {}
        errors: list[OSError] = []

        def read(ref: Ref, view: memoryview | OSError | None) -> None:
            if isinstance(view, OSError):
                errors.append(view)
            elif view is not None:
                views[ref] = view
            stored.remove(ref)
            if not stored:
                done(errors[0] if errors else views)

        if not stored:
            done(views)
        for ref in list(stored):
            self._downloads.read(ref, read)

    def _when_room(self, room: Signal) -> None:
        if self._unstored > _WINDOW_BYTES:
            self._held_back.append(room)
        else:
            room.set()

    def _store_whole(self, ref: Ref, site: str | None, data: bytes) -> None:
        size = len(data)

        def stored(_: object) -> None:
            self._unstored -= size
            while self._held_back and self._unstored <= _WINDOW_BYTES:
                self._held_back.pop().set()

        self._unstored += size
        self._begin(ref, site, stored)
        self._remote.link.ask(remote.Write(ref._id, [(0, data)], True))

    def _begin(self, ref: Ref, site: str | None, done: OnAnswer) -> None:
        assert ref._value is not None
        references, weak = self._remote.references, weakref.ref(ref)

        def answered(answer: Fetched | None) -> None:
            if answer is not None and answer.value.failure is not None and (alive := weak()) is not None:
                alive._value = answer.value
            done(None)

        inner = references.share_all(ref._inner or ())
        references.mark_held(ref)
        self._remote.link.ask(remote.Store(ref._id, ref._value.size, inner, site), answered)

    def _send(self, object_id: str, packed: Packed) -> None:
        session = self._remote
        unanswered: collections.deque[Signal] = collections.deque()
        for pieces, last in _in_pieces(packed):
            if len(unanswered) * PIECE_BYTES >= _WINDOW_BYTES:
                session.blocking.wait(unanswered.popleft(), None)
            unanswered.append(written := Signal())
            session.post(session.link.ask, remote.Write(object_id, pieces, last), written.set)


def _in_pieces(packed: Packed) -> Iterator[tuple[list[tuple[int, bytes]], bool]]:
    """Copies of a value's parts, about `PIECE_BYTES` at a time, and whether those are the last."""
    batch: list[tuple[int, bytes]] = []
    size = 0
    for offset, part in packed.pieces:
        for start in range(0, len(part), PIECE_BYTES):
            if size >= PIECE_BYTES:
                yield batch, False
                batch, size = [], 0
            batch.append((offset + start, bytes(part[start : start + PIECE_BYTES])))
            size += len(batch[-1][1])
    yield batch, True
