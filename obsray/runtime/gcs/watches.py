"""Requests that are answered when something changes, or after a while in any case."""

import collections
from collections.abc import Callable

from obsray.runtime.gcs.effects import Effects


class Watches:
    """The time limit keeps the watches of processes that have gone from piling up."""

    def __init__(self, effects: Effects, seconds: float) -> None:
        self._effects = effects
        self._seconds = seconds
        self._waiting = collections.OrderedDict[str, list[tuple[float, Callable[[], object]]]]()
        """The one that expires first is first."""

    def add(self, key: str, answer: Callable[[], object]) -> None:
        self._waiting.setdefault(key, []).append((self._effects.now() + self._seconds, answer))

    def fire(self, key: str) -> None:
        for _, answer in self._waiting.pop(key, ()):
            answer()

    def expire(self) -> None:
        now = self._effects.now()
        while self._waiting and next(iter(self._waiting.values()))[0][0] <= now:
            self.fire(next(iter(self._waiting)))
