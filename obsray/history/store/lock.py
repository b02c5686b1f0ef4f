"""Whoever holds this lock is the store's one writer. The kernel frees it when its holder dies."""

import fcntl
import os
from pathlib import Path


class StoreLock:
    """The lock on one history's store, and this process's hold on it."""

    def __init__(self, history: Path) -> None:
        self._path = history / "store.lock"
        self._fd: int | None = None

    def acquire(self, blocking: bool) -> bool:
        """Raises `OSError` if the folder cannot be written."""
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(fd)
            return False
        except BaseException:
            os.close(fd)
            raise
        self._fd = fd
        return True

    def is_held(self) -> bool:
        """Asking creates nothing, and two who ask do not see each other."""
        try:
            with open(self._path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def release(self) -> None:
        if self._fd is not None:
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # A child forked meanwhile shares the descriptor.
            os.close(self._fd)
            self._fd = None
