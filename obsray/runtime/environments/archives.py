"""Unpacking an archive that anyone may have made: only files and folders, only inside the target."""

import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO

from obsray.telemetry.catalogue.runtime_env import UNPACKED_LIMIT

MAX_MEMBERS = 200_000

Member = tuple[str, int, IO[bytes] | None]
"""Name, mode and content. A folder has no content."""

_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def unpack(archive: BinaryIO, target: Path) -> None:
    """Bytes are counted as they are written, since an archive's headers can lie."""
    room = limit = UNPACKED_LIMIT.get()
    archive.seek(0)
    is_zip = archive.read(2) == b"PK"
    archive.seek(0)
    try:
        for count, (name, mode, content) in enumerate(_zip(archive) if is_zip else _tar(archive)):
            if count >= MAX_MEMBERS:
                raise ValueError(f"the archive has more than {MAX_MEMBERS:,} entries")
            path = _inside(target, name)
            (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
            if content is None:
                continue
            with content, open(path, "wb") as file:
                while chunk := content.read(1 << 20):
                    if (room := room - len(chunk)) < 0:
                        raise ValueError(
                            f"it unpacks to more than {limit:,} bytes ({UNPACKED_LIMIT.variable})"
                        )
                    file.write(chunk)
            path.chmod(0o755 if mode & 0o100 else 0o644)
    except _DAMAGED as error:
        raise ValueError(f"it is not a readable zip or tar archive: {str(error).splitlines()[0]}") from None


def _inside(target: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"the archive's entry {name!r} lies outside its folder")
    return target / path


def _zip(file: BinaryIO) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            mode = info.external_attr >> 16
            if stat.S_ISLNK(mode):
                raise _not_a_file(info.filename)
            yield info.filename, mode, None if info.is_dir() else archive.open(info)


def _tar(file: BinaryIO) -> Iterator[Member]:
    with tarfile.open(fileobj=file) as archive:
        for info in archive:
            if not info.isfile() and not info.isdir():
                raise _not_a_file(info.name)
            yield info.name, info.mode, archive.extractfile(info)


def _not_a_file(name: str) -> ValueError:
    return ValueError(f"the archive's entry {name!r} is a link or a device; pack the file itself")
