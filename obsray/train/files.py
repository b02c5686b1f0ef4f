"""Files on any pyarrow file system. pyarrow is imported on first use, so that workers start quickly."""

import contextlib
import json
import os
import posixpath
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

_COPY_CHUNK = 4 << 20


def locate(
    path: "str | os.PathLike[str]", filesystem: "FileSystem | None" = None
) -> "tuple[FileSystem, str]":
    """The file system of a local path or URI, and the path within it."""
    text = os.fspath(path)
    if filesystem is not None:
        return filesystem, text.rstrip("/") or text
    from pyarrow import fs

    if "://" not in text:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    try:
        found, inner = fs.FileSystem.from_uri(text)
    except ValueError as error:
        raise ValueError(
            f"pyarrow has no file system for {text!r}: pass one as `storage_filesystem` ({error})"
        ) from None
    return found, inner.rstrip("/") or inner


def is_local(filesystem: "FileSystem | None") -> bool:
    return filesystem is None or bool(filesystem.type_name == "local")


class Located:
    """A path on a file system.

    On the local one it is pickled and copied without pyarrow, whose import would be most of what a short
    trial costs.
    """

    def __init__(self, path: "str | os.PathLike[str]", filesystem: "FileSystem | None" = None) -> None:
        if filesystem is None and "://" not in os.fspath(path):
            self.path = os.path.abspath(os.path.expanduser(path))
        else:
            filesystem, self.path = locate(path, filesystem)
        self.remote: FileSystem | None = None if is_local(filesystem) else filesystem

    @property
    def filesystem(self) -> "FileSystem":
        return _actual(self.remote)


def _actual(filesystem: "FileSystem | None") -> "FileSystem":
    from pyarrow.fs import LocalFileSystem

    return LocalFileSystem() if filesystem is None else filesystem


def is_folder(filesystem: "FileSystem | None", path: str) -> bool:
    if filesystem is None:
        return os.path.isdir(path)
    from pyarrow.fs import FileType

    return bool(filesystem.get_file_info(path).type == FileType.Directory)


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


def write(filesystem: "FileSystem", path: str, data: bytes) -> None:
    """Replace a file in one step: a reader sees the old bytes or the new."""
    folder, name = posixpath.split(path)
    draft = posixpath.join(folder, f".{name}.{os.getpid()}")
    with filesystem.open_output_stream(draft, compression=None) as stream:
        stream.write(data)
    filesystem.move(draft, path)


def append(filesystem: "FileSystem", path: str, data: bytes) -> None:
    if is_local(filesystem):
        with open(path, "ab") as file:
            file.write(data)
    else:  # Object stores cannot append.
        write(filesystem, path, (read(filesystem, path) or b"") + data)


def remove_folder(filesystem: "FileSystem", path: str) -> None:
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
        with (
            source_fs.open_input_stream(posixpath.join(source, name), compression=None) as reader,
            target_fs.open_output_stream(posixpath.join(target, name), compression=None) as writer,
        ):
            shutil.copyfileobj(reader, writer, _COPY_CHUNK)


def move_folder(filesystem: "FileSystem", source: str, target: str) -> None:
    """One rename on a local disk. Object stores have no folders to rename, so there each file moves."""
    if is_local(filesystem):
        filesystem.move(source, target)
        return
    folders, files = _contents(filesystem, source)
    for folder in (target, *(posixpath.join(target, name) for name in folders)):
        filesystem.create_dir(folder)
    for name in files:
        filesystem.move(posixpath.join(source, name), posixpath.join(target, name))
    remove_folder(filesystem, source)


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
