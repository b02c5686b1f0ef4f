"""Passing large arguments to an idle actor on this node, without the object store.

Storing a value, opening it and freeing it takes a dozen messages between three processes, which for a megabyte cost
several times the copying. So the caller lays the arguments on a *tray*, a file in memory that it uses again and again,
and the call only says where that is. The actor copies them from there. To the owner they are inline arguments: if the
call has to be sent again, they go inside the message.

A tray begins with a stamp, which the caller changes before it writes anything else, and which the actor reads last.
So an actor that comes too late, as after a cancelled call, gets an error and never another call's bytes.
"""

import collections
import mmap
import os
import struct
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self

from obsray.base import exceptions, system
from obsray.base.tables import Recent
from obsray.runtime.owner.task import Queue, Task
from obsray.wire.endpoint import node_of
from obsray.wire.messages.base import Message
from obsray.wire.messages.calls import TryTray
from obsray.wire.messages.control import Flag

if TYPE_CHECKING:
    from obsray.runtime.session.serialization import Packed
    from obsray.runtime.session.session import Session

MARK = b"T"
"""The first byte of a call's `data`, if that only says where its tray is."""
_LARGEST = (2 << 20) + (64 << 10)
_MOST = 4
_KEPT_SECONDS = 2.0
_READERS_KEPT = 10_000
_POINTER = struct.Struct("<c32sIIQ")
_START = 64


class _Tray(mmap.mmap):
    """It lasts as long as any view of it does."""

    # With `__del__` in a slot no Python code runs at the drop, so Ctrl-C cannot be lost in it.
    __slots__ = ("__del__", "fd", "user")

    __del__: Callable[[], None]
    fd: int
    user: "weakref.ref[Task] | None"

    def __new__(cls) -> Self:
        fd = system.memory_file("obsray-arguments")
        try:
            os.ftruncate(fd, _START + _LARGEST)
            tray = super().__new__(cls, fd, _START + _LARGEST)
        except BaseException:
            os.close(fd)
            raise
        tray.__del__, tray.fd, tray.user = partial(os.close, fd), fd, None
        return tray

    @property
    def in_use_for(self) -> Queue | None:
        task = None if self.user is None else self.user()
        return None if task is None or task.done else task.queue

    def stamp(self, task_id: str, size: int) -> bytes:
        """Returns what tells a reader where to look."""
        self[: _POINTER.size] = pointer = _POINTER.pack(MARK, task_id.encode(), os.getpid(), self.fd, size)
        return pointer


def read(pointer: bytes | memoryview) -> bytes:
    _, _, pid, fd, size = _POINTER.unpack(pointer)
    why = "its caller no longer waits for it"
    try:
        # The caller may have ended, and its pid may be another process's now.
        opened = os.open(system.path_of_descriptor(fd, pid), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            data = os.pread(opened, size, _START)
            if len(data) == size and os.pread(opened, len(pointer), 0) == pointer:
                return data
        finally:
            os.close(opened)
    except FileNotFoundError:
        pass
    except OSError as error:
        why = str(error)
    raise exceptions.RaySystemError(f"the arguments of this call cannot be read: {why}")


def can_read(request: TryTray) -> Flag:
    """Not if the caller is another user's, or sees other pids."""
    try:
        read(request.pointer)
    except exceptions.RaySystemError:
        return Flag(False)
    return Flag(True)


class Trays:
    """This process's trays, and which actors can read them. Any thread may call `lay`."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._trays: collections.deque[_Tray] = collections.deque(maxlen=_MOST)
        """A thread takes one out while it looks at it or writes to it."""
        self._readers: Recent[str, bool] = Recent(_READERS_KEPT)
        self._clearing = False

    def lay(self, task: Task, packed: "Packed") -> tuple[str, bytes] | None:
        """Put a new task's arguments on a tray, if that suits. Returns who may be sent which `data` for them."""
        largest = min(_LARGEST, self._session.inline_limit)
        if task.queue.actor_id is None or task.recipe.retries or packed.size > largest:
            return None
        # The I/O thread may not have seen the last call yet, so that the actor only seems idle.
        idle = task.queue.idle_link(task)
        if idle is None or any(tray.in_use_for is task.queue for tray in self._trays.copy()):
            return None
        address = idle[0].address
        if (able := self._readers.get(address)) is None and node_of(address) == self._session.node.node_id:
            self._session.post(self._try, address)
        if not able or (tray := self._take()) is None:
            return None
        pointer, end = tray.stamp(task.task_id, packed.size), _START
        for offset, piece in packed.pieces:
            tray[end : _START + offset] = bytes(_START + offset - end)
            tray[_START + offset : (end := _START + offset + len(piece))] = piece
        task.data, task.held = memoryview(tray)[_START:end], packed.refs or None  # type: ignore[assignment]
        tray.user = weakref.ref(task)
        self._trays.append(tray)
        if not self._clearing:
            self._clearing = True
            self._session.loop.later(_KEPT_SECONDS, self._clear)
        return address, pointer

    def _take(self) -> _Tray | None:
        try:
            for _ in range(len(self._trays)):
                if (tray := self._trays.pop()).in_use_for is None:
                    return tray
                self._trays.appendleft(tray)
            return _Tray() if len(self._trays) < _MOST else None
        except (IndexError, OSError):  # Another thread has taken the last one, or no descriptor is left.
            return None

    def _clear(self) -> None:
        """So that an idle process holds none. Those that are in use go with their tasks."""
        self._clearing = False
        self._trays.clear()

    def _try(self, address: str) -> None:
        if address in self._readers:
            return
        self._readers.put(address, False)
        try:
            tray = _Tray()
        except OSError:
            return

        def answered(answer: Message | None, kept: _Tray = tray) -> None:
            self._readers.put(address, answer == Flag(True))

        request = TryTray(tray.stamp(self._session.task_ids.next(), 0))
        self._session.owner.peers.to(address).ask(request, answered)
