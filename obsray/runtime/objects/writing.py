"""Getting bytes into the store."""

import ctypes
import errno
import os
import threading

from obsray.base import procfs

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
ROOM_SECONDS = 10.0
"""How long a write is tried again while the store and the disk are both full. Tasks that end make room."""

_SPLIT_FROM = 8 << 20
_MAX_THREADS = 4


def write_at(fd: int, offset: int, data: bytes | memoryview) -> None:
    """Faster than faulting in new pages one by one, and a full disk is an error rather than a SIGBUS."""
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


class _Buffer(ctypes.Structure):
    """CPython's `Py_buffer`: the only way to the address of memory that is read-only."""

    _fields_ = (("address", ctypes.c_void_p), ("rest", ctypes.c_void_p * 10))


def copy_to(address: int, data: bytes | memoryview) -> None:
    """Copy into mapped pages that exist. One core cannot fill the memory bus, so large copies use several."""
    buffer = _Buffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), ctypes.byref(buffer), 0)
    size = len(data)
    parts = max(1, min(_MAX_THREADS, procfs.usable_cores(), size // _SPLIT_FROM))
    share = size // parts
    helpers = [
        threading.Thread(target=ctypes.memmove, args=(address + start, buffer.address + start, share))
        for start in range(0, share * (parts - 1), share or 1)
    ]
    try:
        for helper in helpers:
            helper.start()
        start = share * (parts - 1)
        ctypes.memmove(address + start, (buffer.address or 0) + start, size - start)
    finally:
        for helper in helpers:
            if helper.ident is not None:
                helper.join()
        ctypes.pythonapi.PyBuffer_Release(ctypes.byref(buffer))
