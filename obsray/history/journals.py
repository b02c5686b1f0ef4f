"""Reading one node's journals, the dead's too.

A reader keeps its place in memory only. A new one starts from the oldest file that is left, and the
store drops the numbers that it has seen; so a file may be deleted only once its records are stored and, if
there is an archive, are in that too.
"""

import contextlib
import math
import os
import re
import threading
import time
from pathlib import Path

import msgspec

from obsray.history import frames
from obsray.telemetry import journal
from obsray.telemetry.catalogue.archive import ARCHIVE_BACKLOG
from obsray.telemetry.journal import HEADER
from obsray.telemetry.records import Writer

_FILE = re.compile(r"([^.]+)\.(?:writer|(\d+)\.seg)")
_READ = 512 << 10
_SHORT_READ = 16 << 10
_UNWRITTEN = bytes(64)
_POLL_BYTES = 3 << 20
_KEPT_DAMAGE = 64 << 10
_PAGE = 4096
_PLAUSIBLE = 1 << 40
"""A header has no checksum. A count above this is damage."""
_MTIME_GRAIN = 2 * 10**9
"""Some file systems date a folder to the second, so a recent date may hide a later change."""

# Closing any descriptor of this process's own `.writer` file would drop its lock, and so declare it dead.
_own_files: dict[str, int] = {}
_own_files_lock = threading.Lock()


class Chunk(msgspec.Struct):
    """Consecutive records of one writer. Numbers that no chunk brings before `first` are lost."""

    writer: Writer
    first: int
    records: list[bytes] = []
    loss: str = ""
    """Why numbers just before `first` are missing, if the reader knows."""
    damage: bytes = b""
    """The bytes that they were."""
    sealed: bool = False
    """The writer has ended, and nothing follows."""
    uncertain: bool = False
    """With `sealed`: damage hides how many records it wrote."""
    as_rows: int = 0
    """How many more records it has: events that a relay has taken out, and sent as rows."""
    numbers: list[int] = []
    """With `as_rows`: the number of each of `records`."""


class _Tail:
    """The reader's place in one writer's segments."""

    def __init__(self, folder: Path, writer: Writer) -> None:
        self.folder, self.writer = folder, writer
        self.segments: list[int] = []
        self.index = -1
        self.dead = self.sealed = False
        self.served_at = self.drained_at = 0
        self.behind_since: int | None = None
        """While more is waiting, the time of the last record that was read."""
        self.spent: list[Path] = []
        self.held: list[tuple[int, list[Path]]] = []
        """Files that are stored and wait for the archive, with the generation of the commit that stored them."""
        self._fd: int | None = None
        self._offset, self._size = HEADER.size, 0
        self._seq = self._segment_first = 1
        self._dropped = 0
        self._uncertain = False

    def fetch(self) -> bytes:
        """What has been written since the last read; next to no work if that is nothing."""
        if self._fd is None or not os.pread(self._fd, 4, self._offset).strip(b"\0"):
            return b""
        data = os.pread(self._fd, _SHORT_READ, self._offset)
        return data if data.endswith(_UNWRITTEN) else os.pread(self._fd, _READ, self._offset)

    def advance(self, data: bytes, thorough: bool, chunks: list[Chunk]) -> bool:
        """Add to `chunks`, starting with the bytes that `fetch` gave. Returns whether that was all."""
        taken = 0
        while taken < _READ // 2:
            if self._fd is None:
                if not self._open_next(chunks):
                    return True
                data = self.fetch()
            used = self._take(data, chunks)
            taken += used
            finished = self.dead or (bool(self.segments) and self.segments[-1] > self.index)
            at_end = not data or data[used : used + 4] == bytes(4)
            if at_end and not finished:
                if thorough:
                    self._count_dropped(chunks)
                return True
            if taken >= _READ // 2:
                return False
            if not self._pass_obstacle(finished, chunks):
                return True
            data = self.fetch()
        return False

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _take(self, data: bytes, chunks: list[Chunk]) -> int:
        records, used = frames.whole_records(data)
        if records:
            chunks.append(Chunk(self.writer, self._seq, records))
            self._seq += len(records)
            self._offset += used
        return used

    def _rest(self) -> bytes:
        assert self._fd is not None
        return os.pread(self._fd, max(self._size - self._offset, 0), self._offset)

    def _pass_obstacle(self, finished: bool, chunks: list[Chunk]) -> bool:
        """Get past a long record, damage, or the segment's end. False if the writer must go on first."""
        rest = self._rest()
        if self._take(rest, chunks):
            return True
        blank = frames.is_blank(rest)
        if not blank and (resume := frames.next_record(rest)) is not None:
            # The writer had got further than this, so a second look cannot find it half written.
            if not self._take(self._rest(), chunks):
                self._skip(rest[:resume], frames.count_damaged(rest[:resume]), chunks)
            return True
        if not finished:
            return False
        if not blank:
            self._skip(rest.rstrip(b"\0"), None, chunks)
        elif not rest and self._size % _PAGE and self._seq != self._segment_first + 1:
            self._uncertain = True  # Only a segment made for one long record has an odd size.
        self._count_dropped(chunks)
        self.close()
        self.spent.append(journal.segment_path(self.folder, self.writer.id, self.index))
        return True

    def _skip(self, damage: bytes, count: int | None, chunks: list[Chunk]) -> None:
        self._uncertain |= count is None
        self._seq += count or 1
        self._offset += len(damage)
        chunks.append(Chunk(self.writer, self._seq, loss="UNREADABLE", damage=damage[:_KEPT_DAMAGE]))

    def _header(self) -> tuple[int, int] | None:
        assert self._fd is not None
        data = os.pread(self._fd, HEADER.size, 0)
        if len(data) < HEADER.size:
            return None
        magic, version, first, dropped, _ = HEADER.unpack(data)
        if (magic, version) != (journal.MAGIC, journal.VERSION) or max(first, dropped) > _PLAUSIBLE:
            return None
        return first, dropped

    def _count_dropped(self, chunks: list[Chunk]) -> None:
        _, dropped = self._header() or (0, 0)
        # Dropped records come after the segment's last, which may have been written since `fetch`.
        if dropped > self._dropped and not self.fetch():
            self._seq += dropped - self._dropped
            self._dropped = dropped
            chunks.append(Chunk(self.writer, self._seq, loss="NO_ROOM"))

    def _open_next(self, chunks: list[Chunk]) -> bool:
        for index in self.segments:
            if index > self.index:
                self.index = index
                with contextlib.suppress(FileNotFoundError):
                    self._fd = os.open(journal.segment_path(self.folder, self.writer.id, index), os.O_RDONLY)
                    self._begin_segment(os.fstat(self._fd).st_size, chunks)
                    return True
        if self.dead:
            self.sealed = True
            self.spent.append(
                journal.segment_path(self.folder, self.writer.id, self.index + 1).with_suffix(".seg.new")
            )
            self.spent.append(journal.writer_path(self.folder, self.writer.id))
            chunks.append(Chunk(self.writer, self._seq, sealed=True, uncertain=self._uncertain))
        return False

    def _begin_segment(self, size: int, chunks: list[Chunk]) -> None:
        header = self._header()
        if header is not None and header[0] > self._seq:
            self._seq = header[0]
            chunks.append(Chunk(self.writer, self._seq, loss="UNREADABLE"))
        self._uncertain = header is None
        self._offset, self._size, self._segment_first, self._dropped = HEADER.size, size, self._seq, 0


class Mark(msgspec.Struct):
    """How far the journals had been written at one moment."""

    poll: int
    segments: dict[str, int]


class JournalReader:
    """Follows every writer's journal in one node's folder. It is for one thread."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.behind = False
        """Whether the last poll left something for the next."""
        self._tails: dict[str, _Tail] = {}
        self._listed_at: int | None = None
        self._polls = 0
        self._holds_more = False

    def poll(self, thorough: bool = False) -> list[Chunk]:
        """The next few megabytes. A `thorough` poll also finds out who has died, or dropped records."""
        self._polls += 1
        self._list()
        if thorough and self._notice_deaths():
            self._list(force=True)
        # Read everything before parsing anything, so that the writers are seen at nearly one moment.
        fetched, size = [], 0
        # In a backlog the writer furthest behind sets the pace, which keeps a task's events together.
        horizon = min((t.behind_since for t in self._tails.values() if t.behind_since is not None), default=0)
        for tail in sorted(self._tails.values(), key=lambda tail: tail.served_at):
            if size < _POLL_BYTES and not tail.sealed and (tail.behind_since or 0) <= horizon:
                fetched.append((tail, data := tail.fetch()))
                size += len(data)
        chunks: list[Chunk] = []
        for tail, data in fetched:
            before = len(chunks)
            if not data and size >= 2 * _POLL_BYTES:
                continue
            tail.served_at = self._polls
            if tail.advance(data, thorough, chunks):
                tail.drained_at, tail.behind_since = self._polls, None
            else:
                last = next((chunk.records[-1] for chunk in reversed(chunks[before:]) if chunk.records), b"")
                tail.behind_since = frames.time_of(last)
            if not data:
                size += sum(sum(map(len, chunk.records)) for chunk in chunks[before:])
        self.behind = any(t.drained_at < self._polls and not t.sealed for t in self._tails.values())
        return chunks

    def mark(self) -> Mark:
        self._list(force=True)
        if self._notice_deaths():
            self._list(force=True)
        return Mark(self._polls, {key: max(tail.segments, default=-1) for key, tail in self._tails.items()})

    def reached(self, mark: Mark) -> bool:
        """Whether polls have returned all that was written before the mark, however much came after."""
        return all(
            tail is None
            or tail.sealed
            or tail.drained_at > mark.poll
            or (tail.index > last and not tail.dead)
            for tail, last in ((self._tails.get(key), last) for key, last in mark.segments.items())
        )

    def writers(self) -> list[str]:
        """Those that still have files here."""
        return list(self._tails)

    def all_writers(self) -> list[Writer]:
        return [tail.writer for tail in self._tails.values()]

    def live_writers(self) -> list[Writer]:
        """As of the last mark or thorough poll."""
        return [tail.writer for tail in self._tails.values() if not tail.dead]

    def release(self, stored: int = 0, archived: float = math.inf) -> None:
        """Delete the files that polls have finished with. Call this once their chunks are stored.

        `stored` is the generation of the commit that did that. The files stay until `archived` has reached it.
        """
        for tail in [tail for tail in self._tails.values() if tail.spent or tail.held]:
            if tail.spent:
                tail.held.append((stored, tail.spent))
                tail.spent, self._holds_more = [], self._holds_more or stored > archived
            with contextlib.suppress(OSError):
                while tail.held and tail.held[0][0] <= archived:
                    for path in tail.held.pop(0)[1]:
                        path.unlink(missing_ok=True)
                if tail.sealed and not tail.held:
                    del self._tails[tail.writer.id]
        if self._holds_more:
            self._holds_more = False
            self._limit_backlog()

    def waits_for_archive(self) -> bool:
        return any(tail.held for tail in self._tails.values())

    def _limit_backlog(self) -> None:
        """Each writer's last segment stays, and its header then tells a new head how many records it lacks."""
        held = sorted(
            (generation, path)
            for tail in self._tails.values()
            for generation, paths in tail.held
            for path in paths
            if path.suffix == ".seg" and path != journal.segment_path(self.folder, tail.writer.id, tail.index)
        )
        excess = sum(_size_of(path) for _, path in held) - ARCHIVE_BACKLOG.get()
        for _, path in held:
            if excess > 0:
                excess -= _size_of(path)
                with contextlib.suppress(OSError):
                    path.unlink()

    def close(self) -> None:
        for tail in self._tails.values():
            tail.close()

    def _notice_deaths(self) -> bool:
        died = [
            t for t in self._tails.values() if not t.dead and not journal.is_live(self.folder, t.writer.id)
        ]
        for tail in died:
            tail.dead = True
        return bool(died)

    def _list(self, force: bool = False) -> None:
        try:
            changed = os.stat(self.folder).st_mtime_ns
            if changed == self._listed_at and not force:
                return
            self._listed_at = changed if time.time_ns() - changed > _MTIME_GRAIN else None
            names = sorted(os.listdir(self.folder))
        except (FileNotFoundError, NotADirectoryError):
            names = []
        found: dict[str, list[int]] = {}
        for match in filter(None, map(_FILE.fullmatch, names)):
            found.setdefault(match[1], []).extend([int(match[2])] if match[2] else [])
        for gone in self._tails.keys() - found.keys():
            self._tails.pop(gone).close()
        for writer_id, segments in found.items():
            if writer_id not in self._tails:
                self._tails[writer_id] = _Tail(self.folder, _identify(self.folder, writer_id))
            self._tails[writer_id].segments = segments


def _size_of(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def _identify(folder: Path, writer_id: str) -> Writer:
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        writer = msgspec.json.decode(_registration(folder, writer_id), type=Writer)
        if writer.id == writer_id:
            return writer
    return Writer(writer_id, "unknown", folder.name, 0)


def _registration(folder: Path, writer_id: str) -> bytes:
    with _own_files_lock:
        for closed in [key for key in _own_files if not journal.is_open_here(key)]:
            os.close(_own_files.pop(closed))
        if not journal.is_open_here(writer_id):
            return journal.writer_path(folder, writer_id).read_bytes()
        if writer_id not in _own_files:
            _own_files[writer_id] = os.open(journal.writer_path(folder, writer_id), os.O_RDONLY)
        return os.pread(_own_files[writer_id], _PAGE, 0)
