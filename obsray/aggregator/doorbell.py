"""How a process on the head's machine asks the aggregator to catch up: it connects, and waits for one byte.

The socket is in the cluster's private folder, and nothing that is sent to it is read.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

from obsray.common import layout
from obsray.common.layout import ClusterFolder

_NAME = "aggregator.sock"
STORED, NOT_STORED = b"+", b"-"


@contextlib.contextmanager
def _short_path(folder: ClusterFolder) -> Iterator[str]:
    """A socket's path may have only 107 bytes."""
    fd = os.open(folder.private, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{_NAME}"
    finally:
        os.close(fd)


def listen(folder: ClusterFolder) -> socket.socket:
    """Only the holder of the store's lock may call this."""
    layout.make_private(folder.private)
    remove(folder)
    listener = socket.socket(socket.AF_UNIX)
    with _short_path(folder) as path:
        listener.bind(path)
    listener.listen(512)
    listener.setblocking(False)
    return listener


def remove(folder: ClusterFolder) -> None:
    (folder.private / _NAME).unlink(missing_ok=True)


def ring(folder: ClusterFolder, timeout: float) -> bool | None:
    """Whether all that was written before the call is now stored; `None` if no aggregator answered."""
    try:
        with socket.socket(socket.AF_UNIX) as bell, _short_path(folder) as path:
            bell.settimeout(timeout)
            bell.connect(path)
            return {STORED: True, NOT_STORED: False}.get(bell.recv(1))
    except OSError:
        return None
