"""Files on any pyarrow file system. pyarrow is imported on first use, so that workers start quickly."""

import contextlib
import functools
import json
import os
import posixpath
import re
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from obsray.base import current, uris

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

_COPY_CHUNK = 4 << 20
_CHUNKS_IN_FLIGHT = 32
"""pyarrow uploads in the background, and holds in memory whatever the disk gives it faster than that."""
_OBJECT_STORES = {"s3": "s3", "gcs": "gs", "abfs": None}
"""pyarrow's name of each, and its scheme if a path holds all else that its URL needs."""
_FOLDED_URL = re.compile(r"(s3a?|gs|gcs|abfss?|hdfs):/(?!/)")


def _local(path: "str | os.PathLike[str]") -> str:
    text = os.fspath(path)
    if _FOLDED_URL.match(text):
        raise ValueError(f"{text!r} is a URL that has lost a slash, as pathlib does to it: pass it as a str")
    return os.path.abspath(os.path.expanduser(text))


def locate(
    path: "str | os.PathLike[str]", filesystem: "FileSystem | None" = None
) -> "tuple[FileSystem, str]":
    """The file system of a local path or URI, and the path within it."""
    text = os.fspath(path)
    if filesystem is not None:
        text = text.partition("://")[2] or text
        return filesystem, text.rstrip("/") or text
    from pyarrow import fs

    if "://" not in text and current.is_remote_driver():
        from obsray.util import driver_files

        return driver_files.offer(_local(text)), _local(text)
    if "://" not in text:
        return fs.LocalFileSystem(), _local(text)
    try:
        found, inner = uris.filesystem_of(text)
    except ValueError as error:
        raise ValueError(
            f"pyarrow has no file system for {text!r}: pass one as `storage_filesystem` ({error})"
        ) from None
    return found, inner.rstrip("/") or inner


def is_local(filesystem: "FileSystem | None") -> bool:
    return filesystem is None or bool(filesystem.type_name == "local")


def is_on_this_disk(filesystem: "FileSystem") -> bool:
    """Whether this process can open its paths directly."""
    if not current.is_remote_driver() or is_local(filesystem):
        return is_local(filesystem)
    return is_a_drivers_disk(filesystem)


def is_a_drivers_disk(filesystem: "FileSystem | None") -> bool:
    """Whether it is the disk of a remote driver."""
    if filesystem is None:
        return False
    from obsray.util import driver_files

    return bool(filesystem.type_name == driver_files.TYPE_NAME)


def _is_object_store(filesystem: "FileSystem") -> bool:
    while filesystem.type_name == "subtree":
        filesystem = filesystem.base_fs
    return filesystem.type_name in _OBJECT_STORES


class Located:
    """A path on a file system.

    On the local one it is pickled and copied without pyarrow, whose import would be most of what a short
    trial costs.
    """

    def __init__(self, path: "str | os.PathLike[str]", filesystem: "FileSystem | None" = None) -> None:
        if filesystem is None and "://" not in os.fspath(path):
            self.path = _local(path)
        else:
            filesystem, self.path = locate(path, filesystem)
        self.remote: FileSystem | None = None if is_local(filesystem) else filesystem

    @property
    def filesystem(self) -> "FileSystem":
        return _actual(self.remote)

    @property
    def uri(self) -> str:
        """What a user would type for it."""
        scheme = self.remote and _OBJECT_STORES.get(self.remote.type_name)
        if not scheme:
            return self.path
        return f"{scheme}://{quote(self.path) if re.search('[%?]', self.path) else self.path}"


def _actual(filesystem: "FileSystem | None") -> "FileSystem":
    from pyarrow.fs import LocalFileSystem

    return LocalFileSystem() if filesystem is None else filesystem


def is_folder(filesystem: "FileSystem | None", path: str) -> bool:
    if filesystem is None:
        return os.path.isdir(path)
    from pyarrow.fs import FileType

    return bool(filesystem.get_file_info(path).type == FileType.Directory)


def is_file(filesystem: "FileSystem", path: str) -> bool:
    return bool(filesystem.get_file_info(path).is_file)


def names(filesystem: "FileSystem", folder: str) -> list[str]:
    from pyarrow.fs import FileSelector

    return sorted(
        info.base_name for info in filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
    )


def read(filesystem: "FileSystem", path: str) -> bytes | None:
    try:
        with filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.readall())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _put(filesystem: "FileSystem", path: str, data: bytes) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(data)


def write(filesystem: "FileSystem", path: str, data: bytes) -> None:
    """Replace a file in one step: a reader sees the old bytes or the new."""
    if _is_object_store(filesystem):
        # An object appears when its stream is closed. On another thread, Ctrl-C cannot close it early.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_put, filesystem, path, data).result()
        return
    folder, name = posixpath.split(path)
    draft = posixpath.join(folder, f".{name}.{os.getpid()}")
    _put(filesystem, draft, data)
    filesystem.move(draft, path)


def set_aside(filesystem: "FileSystem", path: str) -> None:
    """Give a file, if it is there, a name with the date."""
    if (data := read(filesystem, path)) is not None:
        write(filesystem, f"{path}.before-{time.strftime('%Y-%m-%d_%H-%M-%S')}", data)
        filesystem.delete_file(path)


def append(filesystem: "FileSystem", path: str, data: bytes) -> None:
    if is_on_this_disk(filesystem):
        with open(path, "ab") as file:
            file.write(data)
    else:  # Object stores cannot append.
        write(filesystem, path, (read(filesystem, path) or b"") + data)


def remove_folder(filesystem: "FileSystem", path: str) -> None:
    if is_folder(filesystem, path):
        with contextlib.suppress(FileNotFoundError):
            filesystem.delete_dir(path)


def _contents(filesystem: "FileSystem", folder: str) -> tuple[list[str], list[str]]:
    """The folders and the files under a folder, relative to it."""
    from pyarrow.fs import FileSelector

    folders: list[str] = []
    files: list[str] = []
    for info in filesystem.get_file_info(FileSelector(folder, recursive=True)):
        (files if info.is_file else folders).append(
            posixpath.relpath(info.path.lstrip("/"), folder.lstrip("/"))
        )
    return folders, files


def copy_folder(
    source_fs: "FileSystem | None", source: str, target_fs: "FileSystem | None", target: str
) -> None:
    """Add the source's files to the target, which may exist already."""
    if not is_folder(source_fs, source):
        raise FileNotFoundError(
            f"There is no folder {source!r} on the {_actual(source_fs).type_name} file system"
        )
    if is_local(source_fs) and is_local(target_fs):
        if os.path.commonpath([os.path.realpath(source), os.path.realpath(target)]) == os.path.realpath(
            source
        ):
            raise ValueError(
                f"Cannot copy {source!r} into {target!r}, which is inside it: use a folder of its own"
            )
        shutil.copytree(source, target, dirs_exist_ok=True)
        return
    source_fs, target_fs = _actual(source_fs), _actual(target_fs)
    folders, files = _contents(source_fs, source)
    for folder in (target, *(posixpath.join(target, name) for name in folders)):
        target_fs.create_dir(folder)
    for name in files:
        copy_file(source_fs, posixpath.join(source, name), target_fs, posixpath.join(target, name))


def copy_file(source_fs: "FileSystem | None", source: str, target_fs: "FileSystem", target: str) -> None:
    with (
        _actual(source_fs).open_input_stream(source, compression=None) as reader,
        target_fs.open_output_stream(target, compression=None) as writer,
    ):
        for count, chunk in enumerate(iter(functools.partial(reader.read, _COPY_CHUNK), b""), 1):
            writer.write(chunk)
            if count % _CHUNKS_IN_FLIGHT == 0:
                writer.flush()


def plain(value: Any) -> Any:
    """A value as JSON can hold it: arrays and tensors become numbers and lists, other objects their repr."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if callable(getattr(value, "tolist", None)) and not isinstance(value, type):
        return plain(value.tolist())
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return str(value) if isinstance(value, str | os.PathLike) else repr(value)


def to_json(value: Any) -> bytes:
    return json.dumps(plain(value)).encode()
