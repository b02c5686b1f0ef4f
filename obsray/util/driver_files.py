"""A remote driver's own disk, as a pyarrow file system that its job's workers can use too.

Libraries give it to a plain path on a remote driver, which shares no disk with the cluster. Workers reach it through
the driver's proxy, and only under the paths that the driver has named in that way.
"""

import io
import os
import pickle
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from obsray.base import current
from obsray.runtime.session.blocking import Signal
from obsray.wire.messages.control import Blob
from obsray.wire.messages.remote import FileRequest

TYPE_NAME = "py::remote driver"
_PIECE_BYTES = 4 << 20
_READ_AHEAD = 256 << 10
_local = pafs.LocalFileSystem()
_offered: set[str] = set()


def offer(path: str) -> pafs.FileSystem:
    """On a remote driver: the file system for this absolute path, which workers may now read and write."""
    _offered.add(path)
    return pafs.PyFileSystem(_Handler(""))


def are_here() -> bool:
    """Whether this process is the driver, and not a worker that has to ask it."""
    return current.session is None or current.session.executor is None


def _described(info: pafs.FileInfo) -> tuple[str, int, int | None, int | None]:
    return info.path, int(info.type), info.size, info.mtime_ns


def _info(path: str, kind: int, size: int | None, changed: int | None) -> pafs.FileInfo:
    return pafs.FileInfo(path, pafs.FileType(kind), size=size, mtime_ns=changed)


def _perform(request: FileRequest) -> Any:
    paths = request.paths
    match request.action:
        case "describe":
            return [_described(info) for info in _local.get_file_info(paths)]
        case "list":
            return [
                _described(info) for info in _local.get_file_info(pafs.FileSelector(*paths, *request.options))
            ]
        case "read":
            with open(paths[0], "rb") as file:
                file.seek(request.options[0])
                return file.read(request.options[1])
        case "open":
            with open(paths[0], request.options[0]) as file:
                return os.fstat(file.fileno()).st_size
        case "write":
            with open(paths[0], "r+b") as file:
                file.seek(request.options[0])
                return file.write(request.data)
        case "create_dir":
            return _local.create_dir(paths[0], recursive=request.options[0])
        case "delete_dir_contents":
            return _local.delete_dir_contents(paths[0], missing_dir_ok=request.options[0])
        case "delete_dir" | "delete_file" | "move" | "copy_file":
            return getattr(_local, request.action)(*paths)


def _is_offered(path: str) -> bool:
    path = os.path.abspath(path)
    while path not in _offered and path != (path := os.path.dirname(path)):
        pass
    return path in _offered


def _serve(request: FileRequest) -> Blob:
    try:
        for path in request.paths:
            if not _is_offered(path):
                raise PermissionError(f"the remote driver has not given {path} to a dataset or a run")
        return Blob(pickle.dumps(_perform(request)))
    except Exception as error:
        return Blob(pickle.dumps(error))


class _Handler(pafs.FileSystemHandler):  # type: ignore[misc]
    """On a driver it uses the disk. On a worker it asks the driver that pickled it. Any thread may use it."""

    def __init__(self, driver: str) -> None:
        self._driver = driver

    def __reduce__(self) -> tuple[Any, ...]:
        if (session := current.session) is None or not session.remote_address:
            return _Handler, (self._driver,)
        session.serve_files = _serve
        return _Handler, (session.address,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler)

    def __hash__(self) -> int:
        return hash(TYPE_NAME)

    def ask(self, action: str, paths: list[str], *options: Any, data: bytes = b"") -> Any:
        request, session = FileRequest(action, paths, list(options), data), current.session
        if session is None or session.executor is None:
            return _perform(request)
        session.post(session.work.ask_peer, self._driver, request, (answered := Signal()).set)
        waits = {
            "reason": "DEPENDENCY",
            "message": f"waits for {paths[0] if paths else 'files'} on the remote driver",
        }
        session.blocking.wait(answered, None, lambda: waits)
        if not isinstance(answer := answered.result, Blob) or answer.value is None:
            raise ConnectionError(f"{paths[0]} is on the machine of a remote driver that has gone")
        if isinstance(result := pickle.loads(answer.value), Exception):
            raise result
        return result

    def get_type_name(self) -> str:
        return TYPE_NAME.removeprefix("py::")

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return [_info(*each) for each in self.ask("describe", paths)]

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        found = self.ask("list", [selector.base_dir], selector.allow_not_found, selector.recursive)
        return [_info(*each) for each in found]

    def create_dir(self, path: str, recursive: bool) -> None:
        self.ask("create_dir", [path], recursive)

    def delete_dir(self, path: str) -> None:
        self.ask("delete_dir", [path])

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self.ask("delete_dir_contents", [path], missing_dir_ok)

    def delete_root_dir_contents(self) -> None:
        raise PermissionError("the root of the remote driver's disk cannot be emptied")

    def delete_file(self, path: str) -> None:
        self.ask("delete_file", [path])

    def move(self, source: str, target: str) -> None:
        self.ask("move", [source, target])

    def copy_file(self, source: str, target: str) -> None:
        self.ask("copy_file", [source, target])

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(io.BufferedReader(_File(self, path, "rb"), _READ_AHEAD), "r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(io.BufferedWriter(_File(self, path, "wb"), _PIECE_BYTES), "w")

    def open_append_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(io.BufferedWriter(_File(self, path, "ab"), _PIECE_BYTES), "w")


class _File(io.RawIOBase):
    """A position in one of the driver's files. The driver keeps nothing open for it."""

    def __init__(self, handler: _Handler, path: str, mode: str) -> None:
        self._handler, self._path, self._reads = handler, path, mode == "rb"
        self._size: int = handler.ask("open", [path], mode)
        self._position = 0 if self._reads else self._size

    def readable(self) -> bool:
        return self._reads

    def writable(self) -> bool:
        return not self._reads

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._size:
            return 0
        data = self._handler.ask("read", [self._path], self._position, min(len(buffer), _PIECE_BYTES))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        buffer = bytearray(min(_PIECE_BYTES, self._size + 1))
        return b"".join(bytes(buffer[:count]) for count in iter(lambda: self.readinto(buffer), 0))

    def write(self, data: Any, /) -> int:
        count: int = self._handler.ask("write", [self._path], self._position, data=bytes(data[:_PIECE_BYTES]))
        self._position += count
        return count
