"""The store's memory, and its files on disk.

The arena is a file with no name, so it goes when the last process that has it open does, however that
ends. Other processes open it through the raylet's entry in /proc.
"""

import contextlib
import itertools
import mmap
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obsray.base import formatting, system
from obsray.runtime.objects.writing import write_at
from obsray.wire.loop import Loop


def folder_for(capacity: int, shm: Path, fallback: Path) -> tuple[Path, str | None]:
    """Where an arena of this size can live, and a warning if that is on disk."""
    try:
        free = shutil.disk_usage(shm).free
    except OSError:
        free = 0
    if free >= capacity:
        return shm, None
    return fallback, (
        f"{shm} has {formatting.size(free)} free and the object store needs {formatting.size(capacity)}, "
        "so the store is on disk, which is slower. "
        f"Enlarge {shm} (docker run --shm-size) or lower object_store_memory."
    )


class Arena:
    """The store's memory and spill files. The raylet's loop calls it, and two threads of its own use the disk."""

    def __init__(self, loop: Loop, capacity: int, folder: Path, spill_folder: Path) -> None:
        self._loop = loop
        self._file = tempfile.TemporaryFile(dir=folder, prefix="obsray-store", buffering=0)  # noqa: SIM115
        self._file.truncate(capacity)
        self.fd = self._file.fileno()
        self.path = system.path_of_descriptor(self.fd)
        self._map = mmap.mmap(self.fd, capacity)
        self._spill_folder = spill_folder
        self._names = itertools.count()
        self._threads = ThreadPoolExecutor(2, "spill")

    def new_path(self) -> str:
        with contextlib.suppress(OSError):  # whoever writes the file reports it
            self._spill_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return str(self._spill_folder / str(next(self._names)))

    def spill(self, offset: int, size: int, path: str, done: Callable[[str | None], None]) -> None:
        def work() -> None:
            try:
                with open(path, "wb", buffering=0) as file:
                    write_at(file.fileno(), 0, memoryview(self._map)[offset : offset + size])
            except OSError:
                Path(path).unlink(missing_ok=True)
                raise

        self._run(work, done)

    def restore(self, path: str, offset: int, size: int, done: Callable[[str | None], None]) -> None:
        def work() -> None:
            with open(path, "rb") as file:
                if file.readinto(memoryview(self._map)[offset : offset + size]) != size:
                    raise OSError(f"{path} is shorter than the object")

        self._run(work, done)

    def delete(self, path: str) -> None:
        self._threads.submit(Path(path).unlink, missing_ok=True)

    def release_from(self, offset: int) -> None:
        """Give the pages from here on back to the system."""
        start = -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE
        with contextlib.suppress(OSError, ValueError):
            self._map.madvise(system.REMOVE_PAGES, start)

    def _run(self, work: Callable[[], None], done: Callable[[str | None], None]) -> None:
        self._threads.submit(work).add_done_callback(
            lambda future: self._loop.soon(done, str(error) if (error := future.exception()) else None)
        )
