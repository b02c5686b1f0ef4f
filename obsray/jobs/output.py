"""A job's output on disk: segments named by their first offset, of which only the newest are kept."""

import codecs
import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from obsray.base import layout

_SEGMENTS = 4
_TAIL = 8192


def _segments(folder: Path) -> list[tuple[int, Path]]:
    return sorted((int(path.suffix[1:]), path) for path in folder.glob("output.*"))


def latest(folder: Path, limit: int) -> tuple[int, bytes]:
    """Up to `limit` bytes from the end, with no gap in them, and their offset."""
    first, data = 0, b""
    for start, path in reversed(_segments(folder)):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if data and start + size != first:
                break
            wanted = min(size, limit - len(data))
            first, data = start + size - wanted, os.pread(file.fileno(), wanted, size - wanted) + data
    return first, data


def add(folder: Path, start: int, data: bytes) -> None:
    """Add what the folder lacks of output that another head kept."""
    end = max((first + path.stat().st_size for first, path in _segments(folder)), default=0)
    if new := data[max(0, end - start) :]:
        layout.write_bytes(folder / f"output.{max(start, end)}", new)


class OutputWriter:
    """Appends to a job's output, and deletes the oldest when there is too much."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._segment_size = max(1, limit // _SEGMENTS)
        self._file: BinaryIO | None = None
        start, self.tail = latest(folder, _TAIL)
        """The last few kilobytes."""
        self.offset = start + len(self.tail)

    def skip_to(self, offset: int) -> None:
        """What lies between is lost, and readers are told so."""
        if offset > self.offset:
            self.close()
            self.offset, self.tail = offset, b""

    def write(self, data: bytes) -> None:
        """A full disk costs output, which readers are told of, and never the job."""
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]
        try:
            if self._file is None or self._file.tell() >= self._segment_size:
                self.close()
                self._file = open(self._folder / f"output.{self.offset}", "wb")  # noqa: SIM115
                for _, path in _segments(self._folder)[:-_SEGMENTS]:
                    path.unlink()
            self._file.write(data)
            self._file.flush()
        except OSError:
            self.close()
        self.offset += len(data)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()


def read(folder: Path, offset: int, limit: int, *, final: bool) -> tuple[str, int]:
    """Up to `limit` bytes as text, and the next offset. Unless `final`, half a character has to wait."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = []
    for start, path in _segments(folder):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if start > offset:
                pieces.append(f"[obsray: {start - offset:,} bytes of output were not kept]\n")
                offset = start
            file.seek(offset - start)
            data = file.read(max(0, min(limit, path.stat().st_size - file.tell())))
            pieces.append(decoder.decode(data))
            offset, limit = offset + len(data), limit - len(data)
        if not limit:
            break
    if final and limit:
        pieces.append(decoder.decode(b"", final=True))
    return "".join(pieces), offset - len(decoder.getstate()[0])
