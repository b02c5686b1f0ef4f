"""Moving an object's bytes between two stores, inside the kernel.

A reader has one connection for this to each node that it reads from, so that no other message waits behind the
bytes. It sends `ReadRange`s, and gets the bytes of each in turn, with nothing between them. Without TLS, they go from
the store's file to the socket by `sendfile`, and from the socket to the store's file by `splice`. Each step moves
little enough that the raylet's loop is never held up for long.
"""

import contextlib
import fcntl
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from obsray.runtime.objects.writing import write_at
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Message
from obsray.wire.messages.objects import Extent, ReadRange

_STEP_BYTES = 1 << 20

OnRange = Callable[[bool, OSError | None], object]
"""Gets whether all the bytes came, and the error if they could not be written."""


@contextlib.contextmanager
def opened(arena_fd: int, extent: Extent, flags: int = os.O_RDONLY) -> Iterator[int]:
    """The file in which an extent lies, at `extent.offset`."""
    if extent.path is None:
        yield arena_fd
        return
    fd = os.open(extent.path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def write_into(arena_fd: int, extent: Extent, offset: int, data: bytes | memoryview) -> None:
    with opened(arena_fd, extent, os.O_WRONLY | os.O_CREAT) as fd:
        write_at(fd, extent.offset + offset, data)


class Loans(Protocol):
    """What an `Upload` may read."""

    arena_fd: int

    def extent_of(self, loan: int) -> Extent | None: ...
    def cannot_read(self, loan: int, why: str) -> None: ...


class Upload:
    """Answers one reader's `ReadRange`s. If it cannot, it hangs up. Only the raylet's loop touches it."""

    def __init__(self, loop: Loop, connection: Connection, loans: Loans) -> None:
        self._loop, self._connection, self._loans = loop, connection, loans
        self._wanted: deque[ReadRange] = deque()
        connection.on_message = self._asked

    def _asked(self, wanted: Message) -> None:
        if not isinstance(wanted, ReadRange):
            self._connection.close("only ranges of objects are served here")
            return
        self._wanted.append(wanted)
        if len(self._wanted) == 1:
            self._step()

    def _step(self) -> None:
        connection, wanted = self._connection, self._wanted[0]
        extent = self._loans.extent_of(wanted.loan)
        if connection.closed or extent is None or not 0 <= wanted.start < wanted.end <= extent.size:
            connection.close("that range is not on loan")
            return
        try:
            with opened(self._loans.arena_fd, extent) as fd:
                sent = self._send(
                    fd, extent.offset + wanted.start, min(wanted.end - wanted.start, _STEP_BYTES)
                )
            if not sent:
                raise OSError(f"{extent.path} is shorter than the object")
        except OSError as error:
            self._loans.cannot_read(wanted.loan, str(error))
            connection.close(str(error))
            return
        wanted.start += sent
        connection.when_sent(lambda: self._loop.soon(self._next))

    def _next(self) -> None:
        if self._wanted[0].start == self._wanted[0].end:
            self._wanted.popleft()
        if self._wanted:
            self._step()

    def _send(self, fd: int, offset: int, count: int) -> int:
        """Raises only if the file cannot be read."""
        if self._connection.idle:
            try:
                return os.sendfile(self._connection.fd, fd, offset, count)
            except BlockingIOError:
                count = 1  # The connection then has something to send, and so waits for room.
            except OSError:
                pass  # The plain way shows whether it was the file or the socket.
        self._connection.send_frame(data := os.pread(fd, count, offset))
        return len(data)


@functools.cache
def _pipe() -> tuple[int, int]:
    """`splice` needs one between a socket and a file. It is empty between steps."""
    reader, writer = os.pipe()
    with contextlib.suppress(PermissionError):  # Over this user's allowance. A smaller one takes more steps.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _STEP_BYTES)
    return reader, writer


class _Due(NamedTuple):
    rest: ReadRange
    arena_fd: int
    extent: Extent
    done: OnRange


class Download:
    """Asks one other node for ranges, and writes them into this node's store. Only the raylet's loop touches it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._due: deque[_Due] = deque()
        self._error: OSError | None = None
        """Why the range that is arriving cannot be written. It is read all the same, since others follow it."""
        connection.on_open = lambda *_: connection.read_unframed(self._splice, self._take)
        connection.on_close = self._closed

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def read(self, wanted: ReadRange, arena_fd: int, extent: Extent, done: OnRange) -> None:
        """The extent may be written until `done` is called."""
        self._due.append(_Due(wanted, arena_fd, extent, done))
        self._connection.send(wanted)
        if self.closed:
            self._connection.loop.soon(self._closed)

    def _splice(self) -> None:
        most = min(self._due[0].rest.end - self._due[0].rest.start, _STEP_BYTES) if self._due else 1
        try:
            reader, writer = _pipe()
            left = os.splice(self._connection.fd, writer, most, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return
        except OSError as error:
            self._connection.close(str(error))
            return
        if not left:
            self._connection.close()
            return
        moved = 0
        if self._due and self._error is None:
            rest, arena_fd, extent, _ = self._due[0]
            with contextlib.suppress(OSError), opened(arena_fd, extent, os.O_WRONLY | os.O_CREAT) as fd:
                while moved < left:
                    moved += os.splice(
                        reader, fd, left - moved, offset_dst=extent.offset + rest.start + moved
                    )
        # What could not be spliced is written the plain way, which notes the error.
        unwritten = os.read(reader, left - moved) if moved < left else b""
        if moved:
            self._advance(moved)
        self._take(unwritten)

    def _take(self, data: bytes) -> None:
        view = memoryview(data)
        while view and not self.closed:
            if not self._due:
                self._connection.close("it sent more than was asked for")
                return
            rest, arena_fd, extent, _ = self._due[0]
            piece, view = view[: rest.end - rest.start], view[rest.end - rest.start :]
            if self._error is None:
                try:
                    write_into(arena_fd, extent, rest.start, piece)
                except OSError as error:
                    self._error = error
            self._advance(len(piece))

    def _advance(self, count: int) -> None:
        rest = self._due[0].rest
        rest.start += count
        if rest.start == rest.end:
            error, self._error = self._error, None
            self._due.popleft().done(True, error)

    def _closed(self) -> None:
        while self._due:
            self._due.popleft().done(False, None)
