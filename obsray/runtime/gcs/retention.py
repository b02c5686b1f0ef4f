"""How long the GCS remembers jobs and nodes that have ended. The history has them for longer."""

import collections
from collections.abc import Callable, Iterator

KEPT = 100
LONGEST_SECONDS = 3600.0


class Retention:
    """The latest hundred are kept for an hour, and each for long enough that every live node has heard."""

    def __init__(self, now: Callable[[], float], node_timeout: float) -> None:
        self._now = now
        self._shortest = max(4 * node_timeout, 1.0)
        self._ended: collections.OrderedDict[str, float] = collections.OrderedDict()

    def ended(self, key: str) -> None:
        self._ended[key] = self._now()

    def due(self) -> Iterator[str]:
        """Those that are to be forgotten now."""
        while self._ended:
            age = self._now() - next(iter(self._ended.values()))
            if age < self._shortest or (age < LONGEST_SECONDS and len(self._ended) <= KEPT):
                return
            yield self._ended.popitem(last=False)[0]
