"""The archive's clusters as places to read a history from. A file is fetched only when a question needs it."""

import functools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from obsray.base.layout import ClusterInfo
from obsray.history.archive import commits, location
from obsray.history.archive.commits import Commit
from obsray.history.archive.objects import ArchiveAway, Objects
from obsray.history.model import HistoryError
from obsray.history.store import manifest

_CACHE_BYTES = 256 << 20
_AT_ONCE = 16
_SILENT_AFTER = 3 * commits.HEARTBEAT


class ArchivedCluster:
    """One cluster's files in the archive. Any thread may read them."""

    def __init__(self, objects: Objects, commit: Commit) -> None:
        self.objects, self.commit, self.name = objects, commit, commit.cluster.cluster_id
        self._cache: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._is_fresh = True

    def __str__(self) -> str:
        return f"{self.objects.location.root}/{self.name}"

    def info(self) -> ClusterInfo:
        return self.commit.cluster

    def is_running(self) -> bool:
        """As far as its last commit tells."""
        return not self.commit.manifest.ended and time.time() - self.commit.written / 1e9 < _SILENT_AFTER

    def catch_up(self, timeout: float) -> bool:
        """There is nobody to ask: the head uploads at its own pace."""
        return True

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if name != manifest.NAME:
            return self.view(name)[start:end]
        is_fresh, self._is_fresh = self._is_fresh, False
        if not is_fresh:
            if (commit := commits.latest(self.objects, self.name, self.commit)) is None:
                self.objects.folders()  # It raises if the whole archive has gone, which may come back.
                raise HistoryError(f"{self} has been deleted.")
            self.commit = commit
        return msgspec.json.encode(self.commit.manifest)

    def view(self, name: str) -> bytes:
        if (data := self._cache.get(name)) is None:
            data = self.objects.get(f"{self.name}/{name}")
            with self._lock:
                self._cache[name] = data
                excess = sum(map(len, self._cache.values())) - _CACHE_BYTES
                while excess > 0:
                    excess -= len(self._cache.pop(next(iter(self._cache))))
        return data


def configured() -> Objects | None:
    return _objects(found.secret_text()) if (found := location.configured()) else None


@functools.lru_cache(1)
def _objects(text: str) -> Objects:
    return Objects(location.parse(text))


def one(objects: Objects, cluster_id: str) -> ArchivedCluster | None:
    commit = commits.latest(objects, cluster_id)
    return ArchivedCluster(objects, commit) if commit and commit.cluster.cluster_id == cluster_id else None


def several(
    objects: Objects,
    names: Iterable[str] | None = None,
    when_damaged: Callable[[str, HistoryError], object] = lambda name, error: None,
) -> list[ArchivedCluster]:
    """All, if none is named, with the oldest first. One that is damaged does not hide the others."""

    def readable(name: str) -> ArchivedCluster | None:
        try:
            return one(objects, name)
        except ArchiveAway:
            raise
        except HistoryError as error:
            when_damaged(name, error)
            return None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = filter(None, pool.map(readable, objects.folders() if names is None else names))
        return sorted(found, key=lambda each: each.info().started)
