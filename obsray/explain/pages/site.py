"""What pages and routes are given: one cluster, and a way to its history.

A library's `routes.py` defines `routes(site)`. Its handlers run in the dashboard's process, behind the token.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from obsray.base import layout
from obsray.base.daemon import DaemonConfig
from obsray.base.layout import ClusterFolder
from obsray.history import clusters, liveness
from obsray.history.clusters import Kept
from obsray.history.model import HistoryError
from obsray.history.readers import locate
from obsray.history.readers.history import History

T = TypeVar("T")

_CATCH_UP_SECONDS = 1.0
_MOST_OTHERS = 2
_MOST_REMEMBERED = 64


class Site:
    """One cluster, for any of the server's threads. `config` is `None` under `obsray dashboard`."""

    def __init__(self, folder: Kept, token: str, config: DaemonConfig | None = None) -> None:
        self.folder, self.token, self.config = folder, token, config
        self.behind = False
        """Whether the aggregator failed to store the newest events when it was last asked."""
        self._lock = threading.Lock()
        self._history: History | None = None
        self._others: dict[str, Site] = {}
        self._remembered: dict[object, Any] = {}

    def history(self) -> History:
        self.behind = locate.catch_up(self.folder, _CATCH_UP_SECONDS) is False
        with self._lock:
            if self._history is None:
                self._history = History.open(self.folder, catch_up=False)
            elif self._history.live:
                self._history = self._history.refreshed()
            return self._history

    def is_live(self) -> bool:
        """It reads no history, so a page can ask often."""
        if isinstance(self.folder, ClusterFolder):
            return liveness.is_running(self.folder) or liveness.is_being_written(self.folder)
        return self.folder.is_running()

    def clusters(
        self, archived: bool = True, when_away: Callable[[str], object] = lambda _: None
    ) -> list[Kept]:
        """Those of the home and the archive, oldest first. A history that is kept elsewhere stands alone."""
        if not isinstance(self.folder, ClusterFolder):
            return clusters.known(when_away)
        if self.folder.history.parent.resolve() != layout.home().resolve():
            return [self.folder]
        return clusters.known(when_away) if archived else [*layout.clusters()]

    def other(self, name: str) -> "Site":
        """Another of `clusters`, by its folder's name. It is for reading: it has no token and no configuration."""
        if name == self.folder.name:
            return self
        with self._lock:
            known = self._others.get(name)
        if known and not isinstance(known.folder, ClusterFolder):
            return known
        places = (each for archived in (False, True) for each in self.clusters(archived))
        if (folder := next((each for each in places if each.name == name), None)) is None:
            raise HistoryError(f"this home has no cluster {name!r}.")
        with self._lock:
            return _keep(self._others, name, self._others.get(name) or Site(folder, ""), _MOST_OTHERS)

    def remember(self, question: object, answer: Callable[[], T]) -> T:
        """For an answer that is slow to find and can no longer change."""
        with self._lock:
            known = [self._remembered[question]] if question in self._remembered else []
        found: T = known[0] if known else answer()
        with self._lock:
            _keep(self._remembered, question, found, _MOST_REMEMBERED)
        return found


def _keep(latest: dict[Any, T], key: object, value: T, most: int) -> T:
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > most:
        del latest[next(iter(latest))]
    return value
