"""This process's use of its node's object store."""

import contextlib
import fcntl
import math
import mmap
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from obsray.base import exceptions, ids, system
from obsray.base.backoff import Backoff
from obsray.runtime.objects.mapping import Mapping
from obsray.runtime.objects.writing import NO_ROOM, ROOM_SECONDS
from obsray.runtime.owner.refs import Finalizer
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.serialization import Packed
from obsray.telemetry.profiling import frames
from obsray.wire.messages import objects
from obsray.wire.messages.base import Done, Message, Refused
from obsray.wire.messages.calls import Value

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

_FORK_SECONDS = 10.0
_PAUSE = Backoff(0.1, 2.0)


class StoreClient:
    """The extents that this process has open. `open` and `close` are for the I/O thread, the rest for any other."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._mappings: list[Mapping] = []
        self._viewed: set[int] = set()
        self._kept_for_good: set[int] = set()
        self._forking: dict[int, mmap.mmap] = {}
        """For each thread that is about to fork, the mapping of a locked file. The lock lasts as the child's views
        do: through further forks and the closing of every descriptor, until it exits or runs another program."""

    @property
    def _mapping(self) -> Mapping:
        # Not `cached_property`, which takes a lock in Python 3.11.
        if not self._mappings:
            self._mappings.append(Mapping(self._session.node.store_path, self._session.node.store_size))
        return self._mappings[0]

    def write(
        self,
        packed: Packed,
        object_id: str,
        owner: str,
        run: int = 0,
        made_by: object = None,
        site: str | None = None,
    ) -> Value:
        """Blocks until the value is in the store. `made_by` is the function or generator whose result it is."""
        session, failures, deadline = self._session, 0, math.inf
        site = site or (frames.call_site() if made_by is None else frames.place_of(made_by))
        request = objects.CreateObject(ids.stored_name(object_id, run), packed.size, owner, site)
        waits = {"reason": "OBJECT_STORE_FULL", "message": f"waits for room for {packed.size} bytes"}
        while (trouble := self._try_to_write(request, packed, waits)) is not None:
            failures, deadline = failures + 1, min(deadline, time.monotonic() + ROOM_SECONDS)
            if (left := deadline - time.monotonic()) <= 0:
                raise exceptions.OutOfDiskError(
                    f"there is no room for an object of {packed.size} bytes in the store or on disk ({trouble}). "
                    "Drop references, raise object_store_memory, or point OBSRAY_SPILL_DIR at a larger disk."
                )
            session.blocking.wait(Signal(), min(_PAUSE.delay(failures), left), lambda: waits)
        return Value(None, packed.inner(), packed.size, session.node.node_id, direct=packed.direct, run=run)

    def _try_to_write(
        self, request: objects.CreateObject, packed: Packed, waits: dict[str, str]
    ) -> str | None:
        """Why there is no room, if there is none."""
        session, created = self._session, Signal()
        session.post(self._create, request, created)
        session.blocking.wait(created, None, lambda: waits)
        if isinstance(created.result, Exception):
            raise created.result
        extent, _ = created.result
        try:
            self._mapping.write(extent, packed.pieces)
            session.tell_raylet(objects.SealObject(extent.handle))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            return str(error.strerror)
        finally:
            created.result = _ = None  # At once, and not when somebody drops the traceback.
        return None

    def open(
        self, wanted: list[tuple[str, str]], done: Callable[[list[memoryview | None] | Exception], object]
    ) -> None:
        """`done` gets a view of each object, or `None` for one that no node has. Views close themselves."""

        def opened(answer: Message | None) -> None:
            if not isinstance(answer, objects.Extents):
                done(_unanswered(answer))
                return
            self._viewed.update(extent.handle for extent in answer.extents if extent is not None)
            tokens = [extent and self._token(extent.handle) for extent in answer.extents]
            try:
                views = list(map(self._view, answer.extents, tokens))
            except OSError as error:
                done(
                    OSError(error.errno, f"a stored object cannot be read: {error.strerror}", error.filename)
                )
            else:
                done(views)

        self._session.raylet.ask(objects.OpenObjects(wanted), opened)

    def prepare_for_child(self) -> None:
        """Before a fork. The child will have this process's views, and may outlive them, or this process."""
        session, kept = self._session, Signal()
        if not self._viewed or session.ended is not None:
            return
        with (
            contextlib.suppress(OSError, exceptions.RayError),
            open(system.memory_file("obsray-fork"), "r+b", buffering=0) as file,
        ):
            file.truncate(1)
            fcntl.flock(file, fcntl.LOCK_EX)
            self._forking[threading.get_ident()] = mmap.mmap(file.fileno(), 1)
            request = objects.KeepForChild(system.path_of_descriptor(file.fileno()))
            session.post(session.raylet.ask, request, kept.set)
            session.blocking.wait(kept, _FORK_SECONDS, lend_cpu=False)
        if not isinstance(kept.result, Done):
            self._kept_for_good.update(self._viewed.copy())

    def child_started(self) -> None:
        if (mapping := self._forking.pop(threading.get_ident(), None)) is not None:
            mapping.close()

    def close(self) -> None:
        """Views may outlive the session. The raylet keeps their memory for as long as the socket stays open."""
        if self._mappings and self._viewed and not self._session.raylet.closed:
            self._mapping.keep_alive = self._session.raylet.detach()
        self._mappings = []

    def _create(self, request: objects.CreateObject, created: Signal) -> None:
        def answered(answer: Message | None) -> None:
            if isinstance(answer, objects.Extents) and (extent := answer.extents[0]) is not None:
                # However the writer stops, the token goes, and an extent that was not sealed is given up.
                created.set((extent, self._token(extent.handle)))
            else:
                created.set(_unanswered(answer))

        # What has just been dropped may be the room that this needs, and its pages are warm.
        self._session.owner.results.send_frees()
        self._session.raylet.ask(request, answered)

    def _view(self, extent: objects.Extent | None, token: object) -> memoryview | None:
        try:
            return None if extent is None else self._mapping.read(extent, token)
        except FileNotFoundError:
            return None

    def _token(self, handle: int) -> Finalizer:
        return Finalizer(self._session, self._close_extent, handle)

    def _close_extent(self, handle: int) -> None:
        if handle not in self._kept_for_good:
            self._viewed.discard(handle)
            self._session.raylet.post(objects.CloseExtents([handle]))


def _unanswered(answer: Message | None) -> Exception:
    if isinstance(answer, Refused):
        return exceptions.RaySystemError(answer.why)
    return exceptions.LocalRayletDiedError("this node's raylet has gone")
