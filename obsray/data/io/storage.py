"""Small operations on a file system, each of which may be repeated."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow.fs as pafs

from obsray.util import driver_files

T = TypeVar("T")
_DISKS = ("local", "py::fsspec+file", "py::fsspec+('file', 'local')")


def _kind(filesystem: pafs.FileSystem) -> str:
    while isinstance(filesystem, pafs.SubTreeFileSystem):
        filesystem = filesystem.base_fs
    return str(filesystem.type_name)


def has_rename(filesystem: pafs.FileSystem) -> bool:
    """Elsewhere a move may be a copy, which is slow, can stop halfway, and on S3 fails above 5 GB."""
    return _kind(filesystem) in (*_DISKS, "hdfs", driver_files.TYPE_NAME)


def make_folder(filesystem: pafs.FileSystem, path: str) -> None:
    if _kind(filesystem) not in ("s3", "gcs"):
        filesystem.create_dir(path, recursive=True)


def entries(filesystem: pafs.FileSystem, folder: str, recursive: bool = False) -> list[pafs.FileInfo]:
    return list(
        filesystem.get_file_info(pafs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    )


def exists(filesystem: pafs.FileSystem, path: str) -> bool:
    return bool(filesystem.get_file_info(path).type != pafs.FileType.NotFound)


def put(filesystem: pafs.FileSystem, path: str, data: Any) -> None:
    """The file appears whole or not at all, on a disk and in an object store."""
    folder, name = posixpath.split(path)
    first = posixpath.join(folder, f".{name}.{os.urandom(4).hex()}") if has_rename(filesystem) else path
    with filesystem.open_output_stream(first, compression=None) as stream:
        stream.write(data)
    if first != path:
        sync(filesystem, [first])
        filesystem.move(first, path)
        sync(filesystem, [folder])


def _on_this_machine(filesystem: pafs.FileSystem, paths: Iterable[str]) -> list[str]:
    """The paths as the operating system knows them. None if the files are elsewhere."""
    root = ""
    while isinstance(filesystem, pafs.SubTreeFileSystem):
        root, filesystem = filesystem.base_path + root, filesystem.base_fs
    kind = _kind(filesystem)
    here = kind in _DISKS or (kind == driver_files.TYPE_NAME and driver_files.are_here())
    return [root + path for path in paths] if here else []


def sync(filesystem: pafs.FileSystem, paths: Iterable[str]) -> None:
    """Make files and folders on this machine outlast a power cut. Those that are gone are passed over."""
    for path in _on_this_machine(filesystem, paths):
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Some mounts cannot sync a folder.
                    raise
            finally:
                os.close(descriptor)


def get(filesystem: pafs.FileSystem, path: str) -> bytes | None:
    try:
        with filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())
    except FileNotFoundError:
        return None
    except OSError:
        if exists(filesystem, path):
            raise
        return None


def delete(filesystem: pafs.FileSystem, path: str) -> None:
    try:
        filesystem.delete_file(path)
    except FileNotFoundError:
        pass
    except OSError:
        if exists(filesystem, path):
            raise


def delete_if_empty(filesystem: pafs.FileSystem, folders: Iterable[str]) -> None:
    """Only on this machine. Elsewhere a folder goes with its contents, which another write may just be adding."""
    for path in _on_this_machine(filesystem, folders):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def delete_folder(filesystem: pafs.FileSystem, path: str) -> None:
    # A task that is being cancelled may add a file meanwhile, and another process may delete one.
    for _ in range(5):
        with contextlib.suppress(OSError):
            filesystem.delete_dir(path)
        if not exists(filesystem, path):
            return
    filesystem.delete_dir(path)


def each(filesystem: pafs.FileSystem, action: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Several at a time, where each takes a round trip."""
    if _kind(filesystem) == "local":
        return list(map(action, items))
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(action, items))
