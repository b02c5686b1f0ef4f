"""A node's built folders, shared by its processes and evicted by size, least recently used first.

For each key there is a folder, and beside it: `.use`, locked shared by whoever runs from the folder;
`.build`, locked by whoever fills it; `.ready`, which holds its size and exists only while it is whole.
A process that dies gives up its locks, so nothing stays pinned and a half-built folder is built again.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from obsray.base import layout


class Cache:
    """The folder of built environments. File locks let any thread or process use it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @contextlib.contextmanager
    def use(self, key: str, fill: Callable[[Path], None], check: Callable[[], None]) -> Iterator[Path]:
        """The folder, safe from eviction until the block ends. `check` raises to end a wait for another."""
        folder, ready = self.root / key, self.root / f"{key}.ready"
        layout.make_private(self.root)
        with self._locked(f"{key}.use", fcntl.LOCK_SH, check):
            if not ready.exists():
                with self._locked(f"{key}.build", fcntl.LOCK_EX, check):
                    if not ready.exists():
                        _fill(folder, fill)
                        layout.write_json(ready, _size(folder))
            try:
                yield folder
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.utime(ready, ns=(now := time.time_ns(), now))

    def sizes(self) -> dict[str, int]:
        """Bytes of each whole folder, least recently used first."""
        found = []
        for ready in self.root.glob("*.ready"):
            with contextlib.suppress(FileNotFoundError):
                found.append((ready.stat().st_mtime_ns, ready.stem, int(ready.read_bytes())))
        return {key: size for _, key, size in sorted(found)}

    def evict(self, limit: int) -> dict[str, int]:
        """Remove folders that nobody uses until the rest fit, and return their sizes."""
        sizes, evicted = self.sizes(), {}
        excess = sum(sizes.values()) - limit
        for key, size in sizes.items():
            if excess <= 0:
                break
            with (
                contextlib.suppress(BlockingIOError, FileNotFoundError),
                open(self.root / f"{key}.use") as lock,
            ):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (self.root / f"{key}.ready").unlink()
                shutil.rmtree(self.root / key, ignore_errors=True)
                evicted[key] = size
                excess -= size
        return evicted

    @contextlib.contextmanager
    def _locked(self, name: str, mode: int, check: Callable[[], None]) -> Iterator[None]:
        with open(self.root / name, "a") as lock:
            while True:
                try:
                    fcntl.flock(lock, mode | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    check()
                    time.sleep(0.05)
            yield


def _fill(folder: Path, fill: Callable[[Path], None]) -> None:
    # Built in place, since a virtual environment cannot be moved.
    shutil.rmtree(folder, ignore_errors=True)
    try:
        fill(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _size(folder: Path) -> int:
    return sum(
        os.lstat(os.path.join(root, name)).st_size for root, _, names in os.walk(folder) for name in names
    )
