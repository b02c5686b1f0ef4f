"""Decides for one node's object store: who has what open, and what must go to make room. No I/O.

An extent's memory is reused only when nobody has it open. Each writer gets an extent of its own, so one that
stalls holds up nobody. Two copies of one name are the same value, and the first that is sealed stays.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from obsray.base import ids
from obsray.base.tables import Index
from obsray.runtime.objects.allocator import Allocator
from obsray.wire.endpoint import name_of, node_of
from obsray.wire.messages.objects import Extent

Opened = Callable[[Extent | None], None]

_ABANDONED_KEPT = 20_000


class Copy:
    """One object's bytes on this node: in the arena, in a file, or both."""

    def __init__(self, object_id: str, size: int, owner: str, source: str | None, job_id: str | None) -> None:
        self.object_id = object_id
        self.size = size
        self.owner = owner
        self.source = source
        """The node that it was copied from, while that node keeps it. Such a copy may be dropped."""
        self.job_id = job_id
        self.made_here = source is None
        self.offset: int | None = None
        self.path: str | None = None
        self.users = 0
        self.discarded = False
        self.restoring: list[Callable[[], None]] | None = None
        self.readers: set[str] = set()
        self.version = 0
        self.call_site: str | None = None


class Disk(Protocol):
    """What the store needs in order to spill and restore objects."""

    def new_path(self) -> str: ...
    def spill(self, offset: int, size: int, path: str, done: Callable[[str | None], None]) -> None:
        """`done` gets the error, if there was one."""

    def restore(self, path: str, offset: int, size: int, done: Callable[[str | None], None]) -> None: ...
    def delete(self, path: str) -> None: ...


class ObjectStore:
    """The objects on this node, where each lies, and who has it open. Only the raylet's loop touches it."""

    def __init__(
        self, capacity: int, disk: Disk, record: Callable[[str, Copy, dict[str, Any]], None]
    ) -> None:
        self.allocator = Allocator(capacity)
        self.copies: dict[str, Copy] = {}
        """Sealed objects, the least recently used first."""
        self.spilled_bytes = 0
        self.backed = 0
        """The arena's pages exist up to here."""
        self._disk = disk
        self._record = record
        self._handles = itertools.count(1)
        self._open: dict[Hashable, dict[int, Copy]] = {}
        self._freed_but_open: set[Copy] = set()
        self._writing: Index[str, Copy] = Index()
        self._awaiting_seal: dict[str, list[Callable[[], None]]] = {}
        self._needs_room: deque[tuple[int, Callable[[int | None], None]]] = deque()
        self._abandoned: dict[tuple[str, int], int] = {}
        self._spilling = 0
        self._spill_failed = False
        self._making_room = False

    def create(self, client: Hashable, copy: Copy, done: Callable[[Extent], None]) -> None:
        """With no room to be had in the arena, the extent is a file."""
        handle = self._hold(client, copy)
        self._writing.add(copy.object_id, copy)

        def placed(offset: int | None) -> None:
            copy.offset = offset
            if offset is None:
                self._set_path(copy, self._disk.new_path())
            if copy.users:
                done(self._extent(handle, copy))
            else:
                self._reclaim(copy)

        self._find_room(copy.size, placed)

    def seal(self, client: Hashable, handle: int) -> None:
        copy = self._open.get(client, {}).get(handle)
        if copy is None:
            return
        if copy.offset is not None and copy.offset <= self.backed + 64:
            self.backed = max(self.backed, copy.offset + copy.size)
        if copy.object_id in self.copies or self._is_abandoned(copy.object_id):
            copy.discarded = True
        if not copy.discarded:
            self.copies[copy.object_id] = copy
            if copy.made_here:
                self._record("object.created", copy, {})
        self.close(client, [handle])

    def when_sealed(self, object_id: str, then: Callable[[], None]) -> None:
        """News of an object can reach a reader before its writer's seal reaches this store."""
        if object_id not in self.copies and object_id in self._writing:
            self._awaiting_seal.setdefault(object_id, []).append(lambda: self.when_sealed(object_id, then))
        else:
            then()

    def open(self, client: Hashable, object_id: str, done: Opened) -> None:
        copy = self.copies.pop(object_id, None)
        if copy is None:
            done(None)
            return
        self.copies[object_id] = copy
        handle = self._hold(client, copy)
        if copy.restoring is not None:
            copy.restoring.append(lambda: done(self._extent(handle, copy)))
        elif copy.offset is None and copy.users == 1:
            copy.restoring = [lambda: done(self._extent(handle, copy))]
            copy.users += 1
            self._find_room(copy.size, lambda offset: self._restore(copy, offset))
        else:
            done(self._extent(handle, copy))

    def hold(self, client: Hashable, object_id: str) -> Extent:
        """Keep a sealed object where it is now, in the arena or in its file, until the extent is closed."""
        return self._extent(self._hold(client, copy := self.copies[object_id]), copy)

    def close(self, client: Hashable, handles: list[int]) -> None:
        held = self._open.get(client, {})
        for handle in handles:
            if (copy := held.pop(handle, None)) is None:
                continue
            if copy in self._writing.get(copy.object_id, ()):
                self._writing.discard(copy.object_id, copy)
                copy.discarded = self.copies.get(copy.object_id) is not copy
            self._let_go(copy)
            for then in self._awaiting_seal.pop(copy.object_id, ()):
                then()

    def drop_client(self, client: Hashable) -> None:
        self.close(client, list(self._open.get(client, ())))
        self._open.pop(client, None)

    def share(self, client: Hashable, heir: Hashable) -> None:
        """Hold for `heir` all that `client` has open, until `drop_client`."""
        for copy in list(self._open.get(client, {}).values()):
            if copy not in self._writing.get(copy.object_id, ()):
                self._hold(heir, copy)

    def abandon(self, runs: list[tuple[str, int, int]]) -> list[str]:
        """Seal no more results of these runs past the given index. Returns those that are sealed already."""
        for task_id, run, reported in runs:
            self._abandoned[task_id, run] = reported
        tasks = {task_id for task_id, _, _ in runs}
        found = [name for name in self.copies if ids.maker_of(name) in tasks and self._is_abandoned(name)]
        for oldest in list(itertools.islice(self._abandoned, max(0, len(self._abandoned) - _ABANDONED_KEPT))):
            del self._abandoned[oldest]
        return found

    def free(self, object_id: str, reason: str = "OUT_OF_SCOPE") -> set[str]:
        """Returns the nodes that have copied it."""
        for unsealed in self._writing.get(object_id, ()):
            unsealed.discarded = True
        if (copy := self.copies.get(object_id)) is None:
            return set()
        if copy.source is None:
            self._record("object.freed", copy, {"reason": reason})
        self._discard(copy)
        return copy.readers

    def freed_but_open(self) -> dict[Copy, set[Hashable]]:
        """Freed objects whose room cannot be reused yet, with the clients that have them open."""
        found: dict[Copy, set[Hashable]] = {}
        for client, held in self._open.items() if self._freed_but_open else ():
            for copy in self._freed_but_open.intersection(held.values()):
                found.setdefault(copy, set()).add(client)
        return found

    def owner_gone(
        self, *, worker_id: str | None = None, node_id: str | None = None, reason: str = "OWNER_DIED"
    ) -> None:
        for copy in [*self.copies.values(), *itertools.chain(*self._writing.values())]:
            if name_of(copy.owner) == worker_id or node_of(copy.owner) == node_id:
                self.free(copy.object_id, reason)
            elif node_id is not None and copy.source == node_id:
                copy.source = None

    def _is_abandoned(self, name: str) -> bool:
        if not self._abandoned:
            return False
        task_id, index, run = ids.parts_of(name)
        return index > self._abandoned.get((task_id, run), index)

    def _hold(self, client: Hashable, copy: Copy) -> int:
        handle = next(self._handles)
        self._open.setdefault(client, {})[handle] = copy
        copy.users += 1
        return handle

    def _extent(self, handle: int, copy: Copy) -> Extent:
        if copy.offset is None:
            return Extent(handle, copy.size, path=copy.path)
        return Extent(handle, copy.size, copy.offset, backed=copy.offset + copy.size <= self.backed)

    def _let_go(self, copy: Copy) -> None:
        copy.users -= 1
        if copy.discarded and not copy.users:
            self._reclaim(copy)

    def _discard(self, copy: Copy) -> None:
        del self.copies[copy.object_id]
        copy.discarded = True
        if copy.users:
            self._freed_but_open.add(copy)
        else:
            self._reclaim(copy)

    def _reclaim(self, copy: Copy) -> None:
        self._freed_but_open.discard(copy)
        if copy.path is not None:
            self._disk.delete(copy.path)
            self._set_path(copy, None)
        self._leave_arena(copy)

    def _set_path(self, copy: Copy, path: str | None) -> None:
        self.spilled_bytes += copy.size * ((path is not None) - (copy.path is not None))
        copy.path = path

    def _leave_arena(self, copy: Copy) -> None:
        if copy.offset is not None:
            self.allocator.free(copy.offset, copy.size)
            copy.offset = None
            self._make_room()

    def _find_room(self, size: int, done: Callable[[int | None], None]) -> None:
        if size > self.allocator.capacity:
            done(None)
        else:
            self._needs_room.append((size, done))
            self._make_room()

    def _make_room(self) -> None:
        if self._making_room:
            return
        self._making_room = True
        try:
            while self._needs_room:
                size, done = self._needs_room[0]
                offset = self.allocator.allocate(size)
                if offset is None and not self._spilling and self._evict(size):
                    continue
                if offset is None and self._spilling:
                    break
                self._spill_failed = False
                self._needs_room.popleft()
                done(offset)
        finally:
            self._making_room = False

    def _evict(self, wanted: int) -> bool:
        """Start moving about `wanted` bytes out of the arena. False if nothing can move."""
        movable = [copy for copy in self.copies.values() if copy.offset is not None and not copy.users]
        if self.allocator.capacity - self.allocator.used + sum(copy.size for copy in movable) < wanted:
            return False
        moved = 0
        for copy in sorted(movable, key=lambda copy: copy.source is None and copy.path is None):
            if copy.path is not None:
                self._leave_arena(copy)
            elif copy.source is not None:
                self._discard(copy)
            elif self._spill_failed:
                break
            else:
                self._spill(copy)
            moved += copy.size + 1
            if moved > wanted:
                break
        return moved > 0

    def _spill(self, copy: Copy) -> None:
        assert copy.offset is not None
        path = self._disk.new_path()
        copy.users += 1
        self._spilling += 1

        def spilled(error: str | None) -> None:
            if error is None:
                self._set_path(copy, path)
                self._record("object.spilled", copy, {})
            self._spill_failed = error is not None
            self._let_go(copy)
            if error is None and not copy.users:
                self._leave_arena(copy)
            self._spilling -= 1
            self._make_room()

        self._disk.spill(copy.offset, copy.size, path, spilled)

    def _restore(self, copy: Copy, offset: int | None) -> None:
        """Without room, or if reading fails, readers map the file instead."""

        def restored(error: str | None) -> None:
            copy.offset = offset
            if error is not None:
                self._leave_arena(copy)
            elif offset is not None:
                self._record("object.restored", copy, {})
            waiting, copy.restoring = copy.restoring or [], None
            for then in waiting:
                then()
            self._let_go(copy)

        if offset is None or copy.path is None:
            restored(None)
        else:
            self._disk.restore(copy.path, offset, copy.size, restored)
