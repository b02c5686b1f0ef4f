"""`file:///x/events.jsonl`: one JSON object a line. A full file becomes `events.jsonl.1`, and so on."""

import fcntl
import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from obsray.events.exporter import Batch, Exporter, TooLarge, Unavailable
from obsray_exporters import options

_encode_lines = msgspec.json.Encoder().encode_lines


class FileExporter(Exporter):
    """The file is opened and locked for each batch, so clusters can share it and other tools can move it."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if (
            parts.netloc not in ("", "localhost")
            or not parts.path.startswith("/")
            or parts.path.endswith("/")
        ):
            raise ValueError("expected a file's absolute path, as in file:///var/log/events.jsonl")
        chosen = options.parse(parts.query, signals="events", max_bytes=str(256 << 20), keep="5")
        self.signals = options.signals(chosen["signals"])
        self._max_bytes = options.number("max_bytes", chosen["max_bytes"])
        self._keep = options.number("keep", chosen["keep"])
        self._path = Path(unquote(parts.path))

    def export(self, batch: Batch) -> None:
        lines = _encode_lines(batch.records())
        if 0 < self._max_bytes < len(lines) and len(batch) > 1:
            raise TooLarge(f"over {self._max_bytes} bytes")
        path = (
            self._path
            if batch.signal == "events"
            else self._path.with_stem(f"{self._path.stem}.{batch.signal}")
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            while not self._append(path, lines):
                pass
        except OSError as error:
            raise Unavailable(f"{path}: {error.strerror}") from None

    def _append(self, path: Path, lines: bytes) -> bool:
        """False if the path has come to name another file, which is to be tried next."""
        with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab", buffering=0) as file:
            fd = file.fileno()
            fcntl.flock(fd, fcntl.LOCK_EX)
            if not path.exists() or not os.path.samestat(os.fstat(fd), path.stat()):
                return False
            size = _whole_lines(fd)
            if size and 0 < self._max_bytes < size + len(lines):
                self._rotate(path)
                return False
            try:
                rest = memoryview(lines)
                while rest:
                    rest = rest[os.write(fd, rest) :]
            except OSError:
                if path.is_file():
                    os.ftruncate(fd, size)
                raise
        return True

    def _rotate(self, path: Path) -> None:
        names = [path]
        while len(names) <= self._keep and names[-1].exists():
            names.append(path.with_name(f"{path.name}.{len(names)}"))
        names[-1].unlink(missing_ok=True)
        for index in range(len(names) - 1, 0, -1):
            names[index - 1].replace(names[index])


def _whole_lines(fd: int) -> int:
    """Make the file end with a whole line, and return its size.

    A record that a kill cut short is removed, since it is about to be sent again. Other text is kept.
    """
    size = os.fstat(fd).st_size
    if not size or os.pread(fd, 1, size - 1) == b"\n":
        return size
    last = os.pread(fd, 8 << 20, max(0, size - (8 << 20))).rpartition(b"\n")[2]
    if last.startswith(b"{") and not _is_json(last):
        os.ftruncate(fd, size - len(last))
        return size - len(last)
    return size + os.write(fd, b"\n")


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


def create(url: str, env: Mapping[str, str]) -> Exporter:
    return FileExporter(url)
