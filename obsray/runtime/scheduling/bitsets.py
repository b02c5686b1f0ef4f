"""Sets of nodes as the bits of one integer, so that one operation looks at all the nodes at once.

Each node has a *slot*, which is the number of its bit. A *mask* is a set of slots.
"""

import bisect
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def slots(mask: int) -> Iterator[int]:
    """The lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def nth_slot(mask: int, rank: int) -> int:
    return bisect.bisect(
        range(mask.bit_length()), rank, key=lambda slot: (mask & (2 << slot) - 1).bit_count()
    )


class Tags(dict[K, int]):
    """The mask of the nodes that have each tag. A tag goes with its last node."""

    def flip(self, tag: K, bit: int) -> None:
        if mask := self.get(tag, 0) ^ bit:
            self[tag] = mask
        else:
            del self[tag]

    def __missing__(self, tag: K) -> int:
        return 0


class Column:
    """A number for each node, at first 0. It keeps one mask for each binary digit: the nodes in which that is 1.

    A comparison therefore takes a step for each digit, however many nodes and different numbers there are.
    """

    def __init__(self) -> None:
        self.digits: list[int] = []

    def change(self, bit: int, old: int, new: int) -> None:
        digits = self.digits
        digits += [0] * (new.bit_length() - len(digits))
        for digit in slots(old ^ new):
            digits[digit] ^= bit
        while digits and not digits[-1]:
            digits.pop()

    def compare(self, mask: int, number: int) -> tuple[int, int]:
        """Those of `mask` whose number is greater, and those whose number is equal."""
        digit, greater, equal = len(self.digits), 0, mask
        if number >> digit:
            return 0, 0
        while equal and digit:
            digit -= 1
            if number >> digit & 1:
                equal &= self.digits[digit]
            elif ones := equal & self.digits[digit]:
                greater |= ones
                equal ^= ones
        return greater, equal

    def select(self, mask: int, rank: int) -> tuple[int, int]:
        """With `mask` sorted by number: all that tie with the one at `rank`, and its rank among them."""
        for nodes in reversed(self.digits):
            if (ones := mask & nodes) and ones != mask:
                zeros = mask ^ ones
                count = zeros.bit_count()
                mask, rank = (zeros, rank) if rank < count else (ones, rank - count)
                if mask.bit_count() == 1:
                    break
        return mask, rank


class AmountColumns:
    """An amount of each resource for each node."""

    def __init__(self) -> None:
        self._columns: dict[str, Column] = {}
        self._overdrawn: Tags[str] = Tags()

    def change(self, bit: int, old: Mapping[str, int], new: Mapping[str, int]) -> None:
        for name in () if old == new else old.keys() | new.keys():
            before, after = old.get(name, 0), new.get(name, 0)
            if before != after:
                if (before < 0) != (after < 0):
                    self._overdrawn.flip(name, bit)
                column = self._columns.get(name) or self._columns.setdefault(name, Column())
                column.change(bit, max(before, 0), max(after, 0))
                if not column.digits:
                    del self._columns[name]

    def at_least(self, mask: int, name: str, units: int) -> int:
        if not units:
            return mask & ~self._overdrawn[name]
        if (column := self._columns.get(name)) is None:
            return 0
        greater, equal = column.compare(mask, units)
        return greater | equal

    def covering(self, mask: int, wanted: Mapping[str, int]) -> int:
        for name, units in wanted.items():
            mask = self.at_least(mask, name, units)
        return mask
