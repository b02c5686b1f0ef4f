"""One-sided transport between the processes of one node.

The source copies a value's tensors into a file that has no name, so nothing outlasts a crash. Readers map it
copy-on-write. A mapping holds a shared lock on the file, which is how the source knows whether it may reuse the
file: writing to pages that exist is several times faster than making new ones.
"""

import fcntl
import mmap
import os
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from obsray.api.tensors import buffers
from obsray.api.tensors.tensor_transport_manager import TensorTransportManager, TensorTransportMetadata
from obsray.base import current, system
from obsray.runtime.objects.writing import write_at

_ALIGNMENT = 64
_MAPPED_FROM = 1 << 20
"""Smaller values are copied out, since each mapping holds a file descriptor."""
_SPARES = 4
_SPARE_SECONDS = 2.0


@dataclass
class _Placed(TensorTransportMetadata):
    node_id: str = ""
    path: str = ""
    inode: int = 0
    offsets: list[int] = field(default_factory=list)
    size: int = 0


class _Segment(NamedTuple):
    fd: int
    size: int


class SharedMemory(TensorTransportManager):
    """The `shm` transport, with the files that are in use and a few kept for reuse. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_use: dict[str, _Segment] = {}
        self._spares: dict[object, _Segment] = {}

    def tensor_transport_backend(self) -> str:
        return "SHM"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Placed:
        specs = [buffers.spec_of(each) for each in rdt_object]
        offsets, size = [], 0
        for spec in specs:
            offsets.append(size)
            size += -(-buffers.size_of(spec) // _ALIGNMENT) * _ALIGNMENT
        segment = self._segment(size)
        try:
            for offset, each in zip(offsets, rdt_object, strict=True):
                write_at(segment.fd, offset, memoryview(buffers.flat_array(each)))
        except BaseException:
            os.close(segment.fd)
            raise
        path = system.path_of_descriptor(segment.fd)
        node_id = current.require_session().node.node_id
        self._in_use[path] = segment
        return _Placed(list(specs), "cpu", node_id, path, os.fstat(segment.fd).st_ino, offsets, size)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Placed,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        placed = tensor_transport_metadata
        if placed.node_id != current.require_session().node.node_id:
            raise ValueError(
                "The shm transport works within one node, and this value was made on another. "
                "Use gloo, or read it with obsray.get(ref, _use_object_store=True)."
            )
        memory = _read(placed)
        values = [
            buffers.from_bytes(spec, memory[offset : offset + buffers.size_of(spec)])
            for spec, offset in zip(placed.tensor_meta, placed.offsets, strict=True)
        ]
        return values if target_buffers is None else buffers.copy_into(target_buffers, values)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: _Placed, tensors: list[Any]) -> None:
        segment, session, key = self._in_use.pop(tensor_transport_meta.path), current.session, object()
        with self._lock:
            if session and not session.ended and segment.size >= _MAPPED_FROM and len(self._spares) < _SPARES:
                self._spares[key] = segment
                session.loop.later(_SPARE_SECONDS, lambda: self._drop(key))
                return
        os.close(segment.fd)

    def close(self) -> None:
        for key in list(self._spares):
            self._drop(key)

    def _drop(self, key: object) -> None:
        with self._lock:
            segment = self._spares.pop(key, None)
        if segment is not None:
            os.close(segment.fd)

    def _segment(self, size: int) -> _Segment:
        with self._lock:
            for key, spare in self._spares.items():
                if size <= spare.size <= 2 * size and _is_unread(spare.fd):
                    return self._spares.pop(key)
        fd = system.memory_file("obsray-tensors")
        os.ftruncate(fd, size)
        return _Segment(fd, size)


def _is_unread(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(fd, fcntl.LOCK_UN)
    return True


def _read(placed: _Placed) -> memoryview:
    try:
        if os.stat(placed.path).st_ino != placed.inode:  # Another process has the source's pid by now.
            raise FileNotFoundError
        fd = os.open(placed.path, os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        raise ConnectionError("the process that held them has gone") from None
    try:
        if placed.size < _MAPPED_FROM:
            return memoryview(bytearray(os.pread(fd, placed.size, 0)))
        fcntl.flock(fd, fcntl.LOCK_SH)
        return memoryview(mmap.mmap(fd, placed.size, access=mmap.ACCESS_COPY))
    finally:
        os.close(fd)
