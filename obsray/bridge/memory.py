"""What translation keeps between requests, and for how long."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")

HOLD = 3.0
"""Seconds to wait for the rest of a story. Each of Ray's processes sends its part once a second."""


class Deadlines(Generic[K]):
    """Keys that come due `HOLD` after they were last set. `now` never falls."""

    def __init__(self) -> None:
        self._due: OrderedDict[K, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._due)

    def set(self, key: K, now: float) -> None:
        self._due[key] = now + HOLD
        self._due.move_to_end(key)

    def clear(self, key: K) -> None:
        self._due.pop(key, None)

    def take_due(self, now: float) -> Iterator[K]:
        while self._due and next(iter(self._due.values())) <= now:
            yield self._due.popitem(last=False)[0]
