"""Keeps a second driver out of the folder of a training run or a search.

The driver keeps changing a file there, its mark, and a newcomer watches that for a while. No two machines' clocks are
compared. On this disk the driver also takes a lock, which spares the next one on the same machine that wait. A lock
alone would not do: others may reach the folder by a URI, or through a mount whose locks hold on one machine only.
"""

import contextlib
import fcntl
import io
import os
import posixpath
import socket
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from obsray.base import ids
from obsray.train import files
from obsray.train.storage import StorageError

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

RENEW_SECONDS = 3.0
_RENEWALS_MISSED = 5
_LOOKS_PER_RENEWAL = 6
_locks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_locks() -> None:
    """Or a forked child would keep them after the driver's death."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


class Mark(NamedTuple):
    """The file that names a folder's driver, and one driver's name. Its trials are given it."""

    path: str
    driver: bytes

    def is_in(self, filesystem: "FileSystem") -> bool:
        return (files.read(filesystem, self.path) or b"").startswith(self.driver)


class Claim(contextlib.ExitStack):
    """Holds a folder for the time of a `with` block, or raises `StorageError`. Outside one it checks nothing."""

    def __init__(self, filesystem: "FileSystem", folder: str) -> None:
        super().__init__()
        self.filesystem, self.folder = filesystem, folder
        self.mark: Mark | None = None
        self.is_lost = False
        """As of the last renewal. `holds` makes sure."""
        self._renewed_at = 0.0
        self._renewing, self._released = threading.Lock(), threading.Event()

    def __enter__(self) -> "Claim":
        self.filesystem.create_dir(self.folder)
        try:
            self._leave_mark(is_locked=files.is_on_this_disk(self.filesystem) and self._lock())
        except BaseException:
            self.close()
            raise
        return self

    def holds(self) -> bool:
        if self.mark and time.time() - self._renewed_at > 2 * RENEW_SECONDS:  # This process was paused.
            self._renew(self.mark)
        return not self.is_lost

    def require(self) -> None:
        if not self.holds():
            raise StorageError(
                f"Another `fit` has taken over {self.folder}, or its `.driver` file was removed."
            )

    def _taken(self) -> StorageError:
        return StorageError(
            f"Another `fit` is running in {self.folder}. Let it end, or choose another `name`."
        )

    def _lock(self) -> bool:
        """False on a network file system that has no locks."""
        path = Path(self.folder, ".lock").absolute()
        while True:
            _locks.add(lock := self.enter_context(io.FileIO(path, "w")))
            try:
                # Not a POSIX lock, which lets other threads in, and ends when one of them reads the file.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._taken() from None
            except OSError:
                return False
            if os.fstat(lock.fileno()).st_nlink:  # Otherwise its last holder has removed it meanwhile.
                self.callback(path.unlink, missing_ok=True)
                return True

    def _leave_mark(self, *, is_locked: bool) -> None:
        kind = f"locked on {socket.gethostname()}: ".encode() if is_locked else b""
        mark = Mark(posixpath.join(self.folder, ".driver"), kind + ids.random_id().encode())
        found = files.read(self.filesystem, mark.path)
        if (
            found is not None
            and not (is_locked and found.startswith(kind))
            and self._changes(mark.path, found)
        ):
            raise self._taken()
        self._write(mark)
        self.callback(self._remove, mark)
        if not is_locked:  # Of those that came at the same moment, the last to write has the folder.
            time.sleep(RENEW_SECONDS / _LOOKS_PER_RENEWAL)
            if not mark.is_in(self.filesystem):
                raise self._taken()
        self.mark = mark
        thread = threading.Thread(target=self._keep, args=(mark,), name="obsray-claim", daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._released.set)

    def _changes(self, path: str, first: bytes) -> bool:
        deadline = time.monotonic() + _RENEWALS_MISSED * RENEW_SECONDS
        seen: bytes | None = first
        while seen == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / _LOOKS_PER_RENEWAL)
            seen = files.read(self.filesystem, path)
        return seen not in (None, first)

    def _write(self, mark: Mark) -> None:
        began = time.time()
        files.write(self.filesystem, mark.path, b"%s %f" % (mark.driver, began))
        self._renewed_at = began

    def _renew(self, mark: Mark) -> None:
        with self._renewing:
            self.is_lost = self.is_lost or not mark.is_in(self.filesystem)
            if not self.is_lost:
                self._write(mark)

    def _keep(self, mark: Mark) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                self._renew(mark)

    def _remove(self, mark: Mark) -> None:
        with contextlib.suppress(OSError):
            if mark.is_in(self.filesystem):
                self.filesystem.delete_file(mark.path)
