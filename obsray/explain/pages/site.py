"""What pages and routes are given: one cluster, and a way to its history.

A library's `routes.py` defines `routes(site)`. Its handlers run in the dashboard's process, behind the token.
"""

import threading

from obsray.base.daemon import DaemonConfig
from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.readers.history import History

_CATCH_UP_SECONDS = 1.0


class Site:
    """One cluster, for any of the server's threads. `config` is `None` under `obsray dashboard`."""

    def __init__(self, folder: ClusterFolder, token: str, config: DaemonConfig | None = None) -> None:
        self.folder, self.token, self.config = folder, token, config
        self._lock = threading.Lock()
        self._history: History | None = None

    def history(self) -> History:
        liveness.catch_up(self.folder, _CATCH_UP_SECONDS)
        with self._lock:
            if self._history is None:
                self._history = History.open(self.folder, catch_up=False)
            elif self._history.live:
                self._history = self._history.refreshed()
            return self._history
