"""One process's records, in mapped files that outlive it.

Format 1, in the node's journal folder:

    <writer>.writer         the `Writer`, as JSON. Its process holds a POSIX lock on it for as long as
                            it writes. Such a lock is not inherited by `fork`, and is dropped if the
                            process closes any descriptor of the file: ask `is_live`, never open it first.
    <writer>.<index>.seg    `HEADER`, then records, then zeros. Indexes count from 0.

A record is `FRAME` (the payload's length and CRC-32) and a MessagePack payload.

Invariants:

- A record's sequence number is its position: the header's `first` plus the records before it. One
  `mmap.write` copies the record and moves the offset, so no thread or signal can part the two.
- A segment appears whole, by rename, and its space is allocated before it is mapped. Once the next one
  exists it never changes.
- Records that found no room take the numbers after the segment's last record; `dropped` counts them.
- `closed` is set when the writer has ended in good order.
"""

import contextlib
import fcntl
import mmap
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from zlib import crc32

import msgspec

from obsray.base import hosts
from obsray.telemetry.records import Record, Writer

MAGIC = b"OBSJ"
VERSION = 1
HEADER = struct.Struct("<4sIQQQ")  # magic, version, first, dropped, closed
FRAME = struct.Struct("<II")
MAX_RECORD = 1 << 20

_FIRST_SEGMENT = 32 << 10
_LARGEST_SEGMENT = 4 << 20
_RETRY_SECONDS = 0.5
_PATIENCE_SECONDS = 1.0

_encode = msgspec.msgpack.Encoder().encode
_frame = FRAME.pack
_open_here: set[str] = set()


def writer_path(folder: Path, writer_id: str) -> Path:
    return folder / f"{writer_id}.writer"


def segment_path(folder: Path, writer_id: str, index: int) -> Path:
    return folder / f"{writer_id}.{index:08d}.seg"


def is_open_here(writer_id: str) -> bool:
    """Whether this very process holds the writer's lock, and so must not open its `.writer` file."""
    return writer_id in _open_here


def is_live(folder: Path, writer_id: str) -> bool:
    """Whether the writer may still append."""
    return is_open_here(writer_id) or hosts.is_held(writer_path(folder, writer_id))


def framed(record: Record) -> bytes:
    try:
        payload = _encode(record)
    except (TypeError, ValueError, OverflowError):
        payload = _encode(_plain([record.__struct_config__.tag, *msgspec.structs.astuple(record)]))
    return _frame(len(payload), crc32(payload)) + payload


def _plain(value: object) -> object:
    """The nearest value that MessagePack can hold: lone surrogates are escaped, the unknown is text."""
    if isinstance(value, dict):
        return {_plain(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 63):
        return value
    return str(value).encode(errors="backslashreplace").decode()


def _no_room(data: bytes) -> int:
    raise ValueError("no segment is open")


class Journal:
    """The files to which one process writes its records. Any thread, finalizer or signal handler may append."""

    is_local = True
    """False if its files are on another machine."""

    def __init__(self, folder: Path, writer: Writer, first: int = 1) -> None:
        self.folder = folder
        self.writer = writer
        self._lock = threading.RLock()
        self._occupied = False
        self._left_over: deque[bytes] = deque()
        """Records that the lock's holder writes for others: for a finalizer or a signal's handler that has stopped
        it midway, and for the threads that such code may be waiting for."""
        self._lock_fd: int | None = None
        self._map: mmap.mmap | None = None
        self._write: Callable[[bytes], int] = _no_room
        self._index = 0
        self._size = _FIRST_SEGMENT
        self._first = first
        self._counted = (HEADER.size, 0)  # an offset in the segment, and the records before it
        self._dropped = 0
        self._retry_at = 0.0
        self._closed = False
        self._next_segment(0)

    def append(self, record: Record) -> None:
        """Write a record. Never raises and never waits: what finds no room is counted as dropped."""
        try:
            payload = _encode(record)
            self._write(_frame(len(payload), crc32(payload)) + payload)
        except (TypeError, ValueError, OverflowError):
            self.append_framed(framed(record))

    def append_framed(self, data: bytes) -> None:
        """The same, for a record that another process has `framed`."""
        try:
            self._write(data)
        except ValueError:
            self._append_slowly(data)

    def append_at_once(self, records: list[bytes], written: list[int]) -> None:
        """Write `framed` records and note each in `written`, in one step that no thread or signal comes between.

        If the segment is full, this writes nothing more and counts nothing as dropped.
        """
        try:  # noqa: SIM105
            written.extend(map(self._write, records))
        except ValueError:
            pass

    def append_named(self, record: Record) -> str | None:
        """Write a record and return its id, or `None` if it was dropped or has been left to another thread."""
        return self._append_slowly(framed(record))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._write = _no_room
                self._write_header()
                self.abandon()

    def abandon(self) -> None:
        """Let go of the files without a word, as a forked child must."""
        self._closed, self._write, self._map = True, _no_room, None
        self._lock = threading.RLock()
        _open_here.discard(self.writer.id)
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _append_slowly(self, data: bytes) -> str | None:
        named = None
        if threading.current_thread() is threading.main_thread():
            with self._lock:  # The only way to take a lock that a signal cannot come between.
                named = self._append_locked(data)
        elif self._lock.acquire(timeout=0 if self._left_over else _PATIENCE_SECONDS):
            try:
                named = self._append_locked(data)
            finally:
                self._lock.release()
        else:
            self._left_over.append(data)
        while self._left_over and not self._occupied:
            with self._lock:
                if self._left_over:
                    self._append_locked(self._left_over.popleft())
        return named

    def _append_locked(self, data: bytes) -> str | None:
        if self._occupied:
            self._left_over.append(data)
            return None
        try:
            self._occupied = True
            while not self._closed:
                try:
                    self._count()
                    self._write(data)
                    return f"{self.writer.id}:{self._first + self._count(through=data) - 1}"
                except ValueError:
                    if len(data) > MAX_RECORD or not self._next_segment(len(data)):
                        self._end_segment()
                        self._dropped += 1
                        self._write_header()
                        break
            return None
        finally:
            self._occupied = False

    def _count(self, through: bytes | None = None) -> int:
        """The records in this segment: all, or those up to and including `through`."""
        offset, count = self._counted
        segment = self._map
        while segment is not None and offset + FRAME.size <= len(segment):
            length = FRAME.unpack_from(segment, offset)[0]
            if not length:
                break
            start, offset, count = offset, offset + FRAME.size + length, count + 1
            if through is not None and segment[start:offset] == through:
                break
        self._counted = (offset, count)
        return count

    def _end_segment(self) -> None:
        """Keep smaller records out of what is left, since the numbers after this point are given away."""
        if self._map is not None:
            self._map.seek(0, os.SEEK_END)

    def _write_header(self) -> None:
        if self._map is not None:
            HEADER.pack_into(self._map, 0, MAGIC, VERSION, self._first, self._dropped, self._closed)

    def _next_segment(self, needed: int) -> bool:
        if time.monotonic() < self._retry_at:
            return False
        self._end_segment()
        first = self._first + self._count() + self._dropped
        try:
            self._register()
            segment = self._allocate(max(self._size, HEADER.size + needed), first)
        except OSError:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return False
        write, size = segment.write, min(self._size * 4, _LARGEST_SEGMENT)
        # No call is made from here on, so no signal handler runs until all of these agree.
        self._map, self._first, self._counted, self._dropped = segment, first, (HEADER.size, 0), 0
        self._index, self._size, self._write = self._index + 1, size, write
        return True

    def _register(self) -> None:
        if self._lock_fd is None:
            path = writer_path(self.folder, self.writer.id)
            with _draft(path) as fd:
                fcntl.lockf(fd, fcntl.LOCK_EX)
                os.write(fd, msgspec.json.encode(self.writer))
                _open_here.add(self.writer.id)
            self._lock_fd = fd

    def _allocate(self, size: int, first: int) -> mmap.mmap:
        with _draft(segment_path(self.folder, self.writer.id, self._index)) as fd:
            os.posix_fallocate(fd, 0, size)
            segment = mmap.mmap(fd, size)
            segment.write(HEADER.pack(MAGIC, VERSION, first, 0, 0))
        os.close(fd)
        return segment


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[int]:
    """A file that takes its name once it is ready. The descriptor stays open unless that fails."""
    draft = path.with_name(f"{path.name}.new")
    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        yield fd
        draft.replace(path)
    except BaseException:
        os.close(fd)
        draft.unlink(missing_ok=True)
        raise


os.register_at_fork(after_in_child=_open_here.clear)
