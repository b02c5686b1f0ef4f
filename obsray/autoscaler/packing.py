"""Free room on a set of nodes, indexed so that finding a place rarely looks at more than a few."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import msgspec

from obsray.base.resources import Amounts
from obsray.runtime.scheduling.labels import unmet


class Shape(msgspec.Struct, frozen=True):
    """What one task, actor or bundle needs of one node."""

    resources: Amounts
    selector: dict[str, str] = {}

    def fits(self, room: Mapping[str, int], labels: Mapping[str, str]) -> bool:
        return self.times_in(room) > 0 and self.accepts(labels)

    def accepts(self, labels: Mapping[str, str]) -> bool:
        return not self.selector or unmet(self.selector, labels) is None

    def times_in(self, room: Mapping[str, int]) -> int:
        fewest = 1 << 40
        for name, amount in self.resources.items():
            times = room.get(name, 0) // amount
            if times <= 0:
                return 0
            if times < fewest:
                fewest = times
        return fewest


class Bin:
    """One node, with the resources that are still free on it."""

    def __init__(self, name: str, room: Mapping[str, int], labels: Mapping[str, str]) -> None:
        self.name = name
        self.room = dict(room)
        self.labels = labels
        self.bit = 0


class Pool:
    """First fit, which leaves the nodes that were added last whole, or idle.

    Sets of nodes are integers with a bit for each. For every resource the nodes are kept in such sets by
    how much they have left, so a few ANDs give those that have about enough of everything.
    """

    def __init__(self) -> None:
        self._bins: list[Bin] = []
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)
        self._unselected: defaultdict[tuple[tuple[str, str], ...], int] = defaultdict(int)

    def add(self, new: Bin) -> Bin:
        new.bit = 1 << len(self._bins)
        self._bins.append(new)
        for name, amount in new.room.items():
            self._columns[name].toggle(amount, new.bit)
        return new

    def pop(self) -> None:
        """Undo the last `add`."""
        last = self._bins.pop()
        for name, amount in last.room.items():
            self._columns[name].toggle(amount, last.bit)
        for selector in self._unselected:
            self._unselected[selector] &= ~last.bit

    def find(self, shape: Shape, avoiding: Collection[str] = ()) -> Bin | None:
        selector = tuple(shape.selector.items())
        candidates = ((1 << len(self._bins)) - 1) ^ self._unselected[selector]
        for name, amount in shape.resources.items():
            candidates &= self._columns[name].about_at_least(amount)
        while candidates:
            candidate = self._bins[(candidates & -candidates).bit_length() - 1]
            candidates ^= candidate.bit
            if not shape.accepts(candidate.labels):
                self._unselected[selector] |= candidate.bit
            elif shape.times_in(candidate.room) and candidate.name not in avoiding:
                return candidate
        return None

    def take(self, place: Bin, shape: Shape, count: int) -> None:
        """A negative count gives the room back."""
        for name, amount in shape.resources.items():
            column = self._columns[name]
            column.toggle(place.room[name], place.bit)
            place.room[name] -= amount * count
            column.toggle(place.room[name], place.bit)


class _Column:
    """Nodes by their amount of one resource: by its power of two, then by its next five bits."""

    def __init__(self) -> None:
        self._coarse: dict[int, int] = {}
        self._fine: defaultdict[int, list[int]] = defaultdict(lambda: [0] * 32)

    def toggle(self, amount: int, bit: int) -> None:
        if amount > 0:
            power = amount.bit_length()
            self._coarse[power] = self._coarse.get(power, 0) ^ bit
            self._fine[power][(amount << 6 >> power) - 32] ^= bit

    def about_at_least(self, amount: int) -> int:
        """Every node that has this much, and perhaps some that lack up to a thirty-second of it."""
        power = amount.bit_length()
        found = 0
        for nodes in self._fine[power][(amount << 6 >> power) - 32 :]:
            if nodes:
                found |= nodes
        for larger, nodes in self._coarse.items():
            if larger > power:
                found |= nodes
        return found
