"""Keeps a second driver out of an experiment's folder.

On this disk that takes a lock. Object stores have none, so there the driver keeps changing a file, and a newcomer
watches it for a while. No two machines' clocks are compared.
"""

import contextlib
import fcntl
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator

from obsray.base import ids
from obsray.train import files
from obsray.train.storage import StorageError
from obsray.tune.experiment import Experiment

RENEW_SECONDS = 3.0
_RENEWALS_MISSED = 5


def taken(experiment: Experiment) -> StorageError:
    return StorageError(f"Another process is running the experiment in {experiment.path}")


@contextlib.contextmanager
def claim(experiment: Experiment) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether the folder is still this driver's."""
    experiment.filesystem.create_dir(experiment.path)
    with contextlib.ExitStack() as stack:
        if files.is_on_this_disk(experiment.filesystem) and _lock(experiment, stack):
            yield lambda: True
        else:
            lease = _Lease(experiment)
            stack.callback(lease.release)
            yield lease.holds


def _lock(experiment: Experiment, stack: contextlib.ExitStack) -> bool:
    """False on a network file system that has no locks."""
    lock = stack.enter_context(open(os.path.join(experiment.path, ".lock"), "w"))  # noqa: SIM115
    try:
        # A POSIX lock, which forked children do not inherit.
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise taken(experiment) from None
    except OSError:
        return False
    return True


class _Lease:
    """A file with its holder's id and the time, which a thread writes again and again."""

    def __init__(self, experiment: Experiment) -> None:
        self._filesystem, self._path = experiment.filesystem, posixpath.join(experiment.path, ".driver")
        self._id, self._is_lost = ids.random_id().encode(), False
        self._renewing, self._released = threading.Lock(), threading.Event()
        if self._is_being_renewed():
            raise taken(experiment)
        self._write()
        self._thread = threading.Thread(target=self._keep, name="obsray-tune-claim", daemon=True)
        self._thread.start()

    def holds(self) -> bool:
        if time.time() - self._renewed_at > 2 * RENEW_SECONDS:  # This process was paused, or cut off.
            self._renew()
        return not self._is_lost

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            if self._is_ours():
                self._filesystem.delete_file(self._path)

    def _is_being_renewed(self) -> bool:
        deadline = time.monotonic() + _RENEWALS_MISSED * RENEW_SECONDS
        seen = first = files.read(self._filesystem, self._path)
        while seen is not None and seen == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 6)
            seen = files.read(self._filesystem, self._path)
        return seen not in (None, first)

    def _is_ours(self) -> bool:
        return (files.read(self._filesystem, self._path) or b"").startswith(self._id)

    def _write(self) -> None:
        began = time.time()
        files.write(self._filesystem, self._path, b"%s %f" % (self._id, began))
        self._renewed_at = began

    def _renew(self) -> None:
        with self._renewing:
            self._is_lost = self._is_lost or not self._is_ours()
            if not self._is_lost:
                self._write()

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                self._renew()
