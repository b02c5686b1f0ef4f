"""Keeps a second driver out of the folder of a training run or a search.

On this disk that takes a lock. Object stores have none, so there the driver keeps changing a file, and a newcomer
watches it for a while. No two machines' clocks are compared.
"""

import contextlib
import fcntl
import os
import posixpath
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from obsray.base import ids
from obsray.train import files
from obsray.train.storage import StorageError

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

RENEW_SECONDS = 3.0
_RENEWALS_MISSED = 5
_locked: dict[tuple[int, str], "Claim"] = {}
"""By process id and path. A POSIX lock does not keep out the other threads of its process."""


class Mark(NamedTuple):
    """The file that names a folder's driver, and one driver's name. Its trials are given it."""

    path: str
    driver: bytes

    def is_in(self, filesystem: "FileSystem") -> bool:
        return (files.read(filesystem, self.path) or b"").startswith(self.driver)


class Claim(contextlib.ExitStack):
    """Holds a folder for the time of a `with` block, or raises `StorageError`."""

    def __init__(self, filesystem: "FileSystem", folder: str) -> None:
        super().__init__()
        self._filesystem, self._folder = filesystem, folder
        self.mark: Mark | None = None
        """Unless the folder is locked."""
        self._is_lost, self._renewed_at = False, 0.0
        self._renewing, self._released = threading.Lock(), threading.Event()

    def __enter__(self) -> "Claim":
        self._filesystem.create_dir(self._folder)
        try:
            if not (files.is_on_this_disk(self._filesystem) and self._lock()):
                self._leave_mark()
        except BaseException:
            self.close()
            raise
        return self

    def holds(self) -> bool:
        if self.mark and time.time() - self._renewed_at > 2 * RENEW_SECONDS:  # This process was paused.
            self._renew(self.mark)
        return not self._is_lost

    def require(self) -> None:
        if not self.holds():
            raise self._taken()

    def _taken(self) -> StorageError:
        return StorageError(
            f"Another `fit` is running in {self._folder}. Let it end, or choose another `name`."
        )

    def _lock(self) -> bool:
        """False on a network file system that has no locks."""
        path = os.path.join(os.path.realpath(self._folder), ".lock")
        if _locked.setdefault(key := (os.getpid(), path), self) is not self:
            raise self._taken()
        self.callback(_locked.pop, key)
        while True:
            lock = self.enter_context(open(path, "w"))  # noqa: SIM115
            try:
                # A POSIX lock, which forked children do not inherit.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise self._taken() from None
            except OSError:
                return False
            if os.fstat(lock.fileno()).st_nlink:  # Otherwise its last holder has removed it meanwhile.
                self.callback(Path(path).unlink, missing_ok=True)
                return True

    def _leave_mark(self) -> None:
        mark = self.mark = Mark(posixpath.join(self._folder, ".driver"), ids.random_id().encode())
        if self._is_being_renewed(mark.path):
            raise self._taken()
        self._write(mark)
        thread = threading.Thread(target=self._keep, args=(mark,), name="obsray-claim", daemon=True)
        thread.start()
        self.callback(self._release, mark, thread)

    def _is_being_renewed(self, path: str) -> bool:
        deadline = time.monotonic() + _RENEWALS_MISSED * RENEW_SECONDS
        seen = first = files.read(self._filesystem, path)
        while seen is not None and seen == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 6)
            seen = files.read(self._filesystem, path)
        return seen not in (None, first)

    def _write(self, mark: Mark) -> None:
        began = time.time()
        files.write(self._filesystem, mark.path, b"%s %f" % (mark.driver, began))
        self._renewed_at = began

    def _renew(self, mark: Mark) -> None:
        with self._renewing:
            self._is_lost = self._is_lost or not mark.is_in(self._filesystem)
            if not self._is_lost:
                self._write(mark)

    def _keep(self, mark: Mark) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                self._renew(mark)

    def _release(self, mark: Mark, thread: threading.Thread) -> None:
        self._released.set()
        thread.join()
        with contextlib.suppress(OSError):
            if mark.is_in(self._filesystem):
                self._filesystem.delete_file(mark.path)
