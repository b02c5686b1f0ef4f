"""From the user's paths to files on a pyarrow file system."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from obsray.base import current, uris
from obsray.data.io.commits import Folder
from obsray.util import driver_files

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]

_COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
}


@dataclass(frozen=True)
class File:
    """One file that was listed, with its size and time at that moment."""

    filesystem: pafs.FileSystem
    path: str
    size: int
    given: str
    """The path in the user's own words. Only folders in it count as partitions."""
    changed: int | None = None
    """When, in nanoseconds, if the file system says."""

    def open(self, compression: str | None = "detect") -> pa.NativeFile:
        if compression == "detect":
            compression = _COMPRESSIONS.get(posixpath.splitext(self.path)[1].lower())
        return self.filesystem.open_input_stream(self.path, compression=compression)


def locate(path: Path, filesystem: Any = None) -> tuple[pafs.FileSystem, str]:
    text = os.fspath(path)
    if not text:
        raise ValueError("a path cannot be empty")
    if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
        filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    scheme = re.match(r"([A-Za-z][\w+.-]*)://", text)
    if scheme and scheme[1] != "local" and filesystem is None:
        found, path = uris.filesystem_of(text)
        return found, path.rstrip("/") or path
    text = text[scheme.end() :] if scheme else text
    if filesystem is None or isinstance(filesystem, pafs.LocalFileSystem):
        # Absolute, since workers have other working directories.
        text = os.path.abspath(os.path.expanduser(text))
        if filesystem is None and current.is_remote_driver():
            return driver_files.offer(text), text
        return filesystem or pafs.LocalFileSystem(), text
    return filesystem, text.rstrip("/")


def is_hidden(relative: str) -> bool:
    """Such as `_SUCCESS`, `.DS_Store` or Excel's `~$book.csv`; not a partition such as `_id=3`."""
    *folders, name = relative.split("/")
    marks = (".", "_", "~$")
    return name.startswith(marks) or any(folder.startswith(marks) and "=" not in folder for folder in folders)


def has_extension(path: str, extensions: Sequence[str]) -> bool:
    stem, last = posixpath.splitext(path.lower())
    endings = tuple(f".{extension.lower().lstrip('.')}" for extension in extensions)
    return path.lower().endswith(endings) or (last in _COMPRESSIONS and stem.endswith(endings))


def find(paths: Paths, filesystem: Any, extensions: Sequence[str] | None, ignore_missing: bool) -> list[File]:
    """Files in the order given, and those of a folder by name. `extensions` chooses among a folder's."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    extensions = [extensions] if isinstance(extensions, str) else extensions
    files = []
    for path in listed:
        system, located = locate(path, filesystem)
        info = system.get_file_info(located)
        given = os.fspath(path).rstrip("/")
        if info.type == pafs.FileType.File:
            files.append(File(system, located, info.size or 0, given, info.mtime_ns))
        elif info.type == pafs.FileType.Directory:
            for name, entry in sorted(Folder(system, located).contents().items()):
                if not is_hidden(name) and (not extensions or has_extension(name, extensions)):
                    files.append(File(system, entry.path, entry.size or 0, f"{given}/{name}", entry.mtime_ns))
        elif not ignore_missing:
            advice = " Patterns are not expanded: give a folder, or a list of files." if "*" in given else ""
            raise FileNotFoundError(f"{given} does not exist.{advice}")
    if not files:
        ending = f" that end in {', '.join(extensions)} (see file_extensions)" if extensions else ""
        raise ValueError(f"there are no files{ending} in {[os.fspath(path) for path in listed[:5]]}")
    return files
