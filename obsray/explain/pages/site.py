"""What pages and routes are given: one cluster, and a way to its history.

A library's `routes.py` defines `routes(site)`. Its handlers run in the dashboard's process, behind the token.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from obsray.base import layout
from obsray.base.daemon import DaemonConfig
from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.model import HistoryError
from obsray.history.readers.history import History

T = TypeVar("T")

_CATCH_UP_SECONDS = 1.0
_MOST_OTHERS = 2
_MOST_REMEMBERED = 64


class Site:
    """One cluster, for any of the server's threads. `config` is `None` under `obsray dashboard`."""

    def __init__(self, folder: ClusterFolder, token: str, config: DaemonConfig | None = None) -> None:
        self.folder, self.token, self.config = folder, token, config
        self.behind = False
        """Whether the aggregator failed to store the newest events when it was last asked."""
        self._lock = threading.Lock()
        self._history: History | None = None
        self._others: dict[str, Site] = {}
        self._remembered: dict[object, Any] = {}

    def history(self) -> History:
        self.behind = liveness.catch_up(self.folder, _CATCH_UP_SECONDS) is False
        with self._lock:
            if self._history is None:
                self._history = History.open(self.folder, catch_up=False)
            elif self._history.live:
                self._history = self._history.refreshed()
            return self._history

    def clusters(self) -> list[ClusterFolder]:
        """Those of the home, oldest first. A history that is kept elsewhere stands alone."""
        home = layout.home()
        return (
            layout.clusters(home) if self.folder.history.parent.resolve() == home.resolve() else [self.folder]
        )

    def other(self, name: str) -> "Site":
        """Another of `clusters`, by its folder's name. It is for reading: it has no token and no configuration."""
        folder = next((each for each in self.clusters() if each.history.name == name), None)
        if folder is None:
            raise HistoryError(f"this home has no cluster {name!r}.")
        if name == self.folder.history.name:
            return self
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
