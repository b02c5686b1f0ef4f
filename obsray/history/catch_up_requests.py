"""How a process on the head's machine asks the aggregator to catch up: with an empty file, in a private folder.

The aggregator answers by deleting it, after setting its date to zero if it could not store everything.
Unlike a socket, this reaches an aggregator that has yet to start, and does not hinder copying the home.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Callable
from pathlib import Path

from obsray.base import ids, layout
from obsray.base.layout import ClusterFolder


def _folder(cluster: ClusterFolder) -> Path:
    return cluster.private / "asks"


class Request(contextlib.AbstractContextManager["Request"]):
    """One process's wish to have everything stored, and its answer."""

    def __init__(self, cluster: ClusterFolder) -> None:
        self._path = layout.make_private(_folder(cluster)) / ids.random_id()
        self._fd = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)

    def answer(self) -> bool | None:
        """Whether all that was written before the request is stored; `None` if there is no answer yet."""
        return None if self._path.exists() else os.fstat(self._fd).st_mtime != 0

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)
        self._path.unlink(missing_ok=True)


class Inbox:
    """The aggregator's side. Make it on the main thread."""

    def __init__(self, cluster: ClusterFolder, on_request: Callable[[], None]) -> None:
        self._folder = layout.make_private(_folder(cluster))
        self._seen: set[str] = set()
        signal.signal(signal.SIGIO, lambda *_: on_request())
        # Where the kernel cannot signal this, requests are still found at the next poll.
        with contextlib.suppress(OSError):
            fcntl.fcntl(
                os.open(self._folder, os.O_RDONLY), fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT
            )

    def new_requests(self) -> list[str]:
        try:
            present = set(os.listdir(self._folder))
        except OSError:
            return []
        fresh, self._seen = present - self._seen, present
        return list(fresh)

    def answer(self, requests: list[str], stored: bool) -> None:
        for name in requests:
            with contextlib.suppress(OSError):
                if not stored:
                    os.utime(self._folder / name, (0, 0))
                os.unlink(self._folder / name)
