"""This process's use of its node's object store."""

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from obsray import exceptions
from obsray.object_store.mapping import Mapping
from obsray.transport.messages import objects
from obsray.transport.messages.calls import Value
from obsray.worker.blocking import Signal
from obsray.worker.refs import Finalizer, ObjectRef
from obsray.worker.serialization import INLINE_LIMIT, Packed

if TYPE_CHECKING:
    from obsray.worker.session import Session


class StoreClient:
    def __init__(self, session: "Session") -> None:
        self.open_extents = 0
        self._session = session
        self._mapping: Mapping | None = None
        self._unfreed: list[tuple[str, str]] = []

    @property
    def mapping(self) -> Mapping:
        with self._session.lock:
            if self._mapping is None:
                node = self._session.node
                self._mapping = Mapping(node.store_path, node.store_size, self._unused)
            return self._mapping

    def value_of(
        self, packed: Packed, object_id: str, owner: str, attempt: int = 0, *, inline: bool = True
    ) -> Value:
        """Inline if it is small; otherwise this blocks until the value is in the store."""
        refs = [(ref._id, ref._owner) for ref in packed.refs] or None
        if inline and packed.size <= INLINE_LIMIT:
            return Value(packed.joined(), refs, direct=packed.direct)
        self._write(packed, objects.CreateObject(object_id, packed.size, owner, attempt))
        return Value(None, refs, packed.size, self._session.node.node_id, direct=packed.direct)

    def keep_while_referenced(self, ref: ObjectRef[Any], node_id: str) -> None:
        if ref._finalizer is None:
            ref._finalizer = Finalizer(self._session, self.free, [])
        ref._finalizer.argument.append((ref._id, node_id))

    def free(self, copies: list[tuple[str, str]]) -> None:
        if not self._unfreed:
            self._session.loop.soon(self._send_frees)
        self._unfreed += copies

    def open(
        self, wanted: list[tuple[str, str]], done: Callable[[list[memoryview | None] | None], object]
    ) -> None:
        """`done` gets a view of each object, or `None` for one that no node has. Views close themselves."""

        def view(extent: objects.Extent | None) -> memoryview | None:
            if extent is None:
                return None
            self.open_extents += 1
            try:
                return self.mapping.read(extent)
            except OSError:
                return None

        self._session.raylet.ask(
            objects.OpenObjects(wanted), lambda got: done(got and list(map(view, got.extents)))
        )

    def close(self) -> None:
        """Views may outlive the session. The raylet keeps their memory for as long as the socket stays open."""
        if self._mapping is not None and self.open_extents and not self._session.raylet.closed:
            self._mapping.keep_alive = self._session.raylet.detach()
        self._mapping = None

    def _write(self, packed: Packed, request: objects.CreateObject) -> None:
        session, created, sealed = self._session, Signal(), False
        with session.lock:
            # What has just been dropped may be the room that this needs, and its pages are warm.
            session.run_finalizers()
            self._send_frees()
            session.raylet.ask(request, created.set)
        try:
            waits = {"reason": "OBJECT_STORE_FULL", "message": f"waits for room for {packed.size} bytes"}
            session.blocking.wait(created, None, lambda: waits)
            if created.result is None:
                raise exceptions.LocalRayletDiedError("this node's raylet has gone")
            self.mapping.write(created.result.extents[0], packed.pieces)
            session.raylet.send_through(objects.SealObject(created.result.extents[0].handle))
            sealed = True
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise exceptions.OutOfDiskError(
                f"there is no room for an object of {packed.size} bytes in the store or on disk ({error.strerror}). "
                "Drop references, raise object_store_memory, or point OBSRAY_SPILL_DIR at a larger disk."
            ) from None
        finally:
            if not sealed:
                self._give_up(created)

    def _give_up(self, created: Signal) -> None:
        if not created.is_set and self._session.ended is None:
            self._session.loop.later(0.1, lambda: self._give_up(created))
        elif created.result is not None:
            self._session.raylet.send(objects.CloseExtents([created.result.extents[0].handle]))

    def _unused(self, handle: int) -> None:
        if self._session.ended is None:
            self._session.finalize(self._close_extent, handle)

    def _close_extent(self, handle: int) -> None:
        self.open_extents -= 1
        self._session.raylet.post(objects.CloseExtents([handle]))

    def _send_frees(self) -> None:
        unfreed, self._unfreed = self._unfreed, []
        if unfreed:
            self._session.raylet.send(objects.FreeObjects(unfreed))
