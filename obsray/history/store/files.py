"""Where a store's bytes are: in a folder, or in memory on top of one that cannot be written."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import Protocol

from obsray.base import layout

Bytes = bytes | memoryview


class Readable(Protocol):
    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Raises `FileNotFoundError`. May return less than was asked for, if the file is shorter."""

    def view(self, name: str) -> Bytes:
        """All that a file holds now, which must never change, without reading it where that can be avoided."""


class Folder:
    """The files of one store, by their names within it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with open(self.path / name, "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def view(self, name: str) -> Bytes:
        with open(self.path / name, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return b""
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def write(self, name: str, data: Bytes) -> None:
        """Replace a file in one step."""
        folder, _, base = name.rpartition("/")
        draft = os.path.join(folder, f".{base}.new")
        try:
            self.write_at(draft, 0, data)
            os.replace(self.path / draft, self.path / name)
        except OSError:
            self.delete(draft)
            raise

    def write_at(self, name: str, offset: int, data: Bytes) -> None:
        path = self.path / name
        if not self.path.is_dir():
            raise FileNotFoundError(f"{self.path} has been deleted")
        layout.make_private(path.parent)
        flags = os.O_WRONLY | os.O_CREAT | (0 if offset else os.O_TRUNC)
        with open(os.open(path, flags, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def delete(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path / name)

    def names(self, subfolder: str) -> list[str]:
        try:
            return [f"{subfolder}/{name}" for name in os.listdir(self.path / subfolder)]
        except OSError:
            return []


class HeadsFolder(Folder):
    """As the head's own processes read it. They map open segments, and so share the writer's pages.

    Other readers copy them: a network file system takes a mapped file away once another machine deletes it.
    """


class Overlay(Folder):
    """Reads a folder and never changes it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._changed: dict[str, bytearray] = {}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if name in self._changed:
            return bytes(self._changed[name][start:end])
        return super().read(name, start, end)

    def view(self, name: str) -> Bytes:
        return self.read(name) if name in self._changed else super().view(name)

    def write(self, name: str, data: Bytes) -> None:
        self._changed[name] = bytearray(data)

    def write_at(self, name: str, offset: int, data: Bytes) -> None:
        if name not in self._changed:
            self._changed[name] = bytearray(self.read(name, 0, offset) if offset else b"")
        self._changed[name][offset:] = data

    def delete(self, name: str) -> None:
        self._changed.pop(name, None)
