"""Two kinds of dictionary that keep themselves from growing without end. Neither takes a lock."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """A dictionary whose `put` forgets the oldest entry once there are more than `size`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def put(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self._size:
            self.popitem(last=False)
        return value


class Index(dict[K, dict[V, None]]):
    """The items that belong to each key, in the order in which they were added. A key goes with its last item."""

    def add(self, key: K, item: V) -> None:
        self.setdefault(key, {})[item] = None

    def discard(self, key: K, item: V) -> None:
        if (items := self.get(key)) is not None:
            items.pop(item, None)
            if not items:
                del self[key]
