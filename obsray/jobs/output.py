"""A job's output on disk: segments named by their first offset, of which only the newest are kept."""

import codecs
import contextlib
from pathlib import Path
from typing import BinaryIO

_SEGMENTS = 4


def _segments(folder: Path) -> list[tuple[int, Path]]:
    return sorted((int(path.suffix[1:]), path) for path in folder.glob("output.*"))


class OutputWriter:
    """Appends to a job's output, and deletes the oldest when there is too much."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._segment_size = max(1, limit // _SEGMENTS)
        self._offset = 0
        self._file: BinaryIO | None = None
        self.tail = b""
        """The last few kilobytes."""

    def write(self, data: bytes) -> None:
        """A full disk costs output, which readers are told of, and never the job."""
        self.tail = (self.tail + data[-8192:])[-8192:]
        try:
            if self._file is None or self._file.tell() >= self._segment_size:
                self.close()
                self._file = open(self._folder / f"output.{self._offset}", "wb")  # noqa: SIM115
                for _, path in _segments(self._folder)[:-_SEGMENTS]:
                    path.unlink()
            self._file.write(data)
            self._file.flush()
        except OSError:
            self.close()
        self._offset += len(data)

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
