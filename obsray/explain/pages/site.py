"""What pages and routes are given: one cluster, and a way to its history.

A module of routes defines `routes(site)`. It may also define `OWN_AUTH`, the path prefixes whose handlers check
their own secret, not the token.
"""

import threading
from typing import TYPE_CHECKING

from obsray.base.layout import ClusterFolder

if TYPE_CHECKING:
    from obsray.aggregator.component import Context
    from obsray.history.readers.history import History

_CATCH_UP_SECONDS = 1.0


class Site:
    """`context` and `config` are the aggregator's, and `None` under `obsray dashboard`."""

    def __init__(self, folder: ClusterFolder, token: str, context: "Context | None" = None) -> None:
        self.folder = folder
        self.token = token
        self.context = context
        self.config = context.config if context else None
        self._lock = threading.Lock()
        self._history: History | None = None

    def history(self) -> "History":
        from obsray.history.readers.history import History

        if self.context is not None:
            self.context.catch_up(_CATCH_UP_SECONDS)
            return History(self.context.snapshot())
        with self._lock:
            if self._history is None:
                self._history = History.open(self.folder)
            elif self._history.live:
                self._history = self._history.refreshed(catch_up=True)
            return self._history
