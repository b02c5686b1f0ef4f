"""A queue that finds its first entry that fits, without looking at those that do not."""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

from obsray.base.resources import UNIT

T = TypeVar("T")
Needs = tuple[int, ...]

_LARGEST_TOLD_APART = 16


def roughly(amounts: Mapping[str, int]) -> dict[str, int]:
    """What the entries of one queue should have in common.

    A search is exact if entries differ in one amount only. So small whole amounts, such as CPUs, get a
    queue each, and those that may take any value, such as memory, share one.
    """
    return {name: min(amounts[name] // UNIT, _LARGEST_TOLD_APART) for name in sorted(amounts)}


class _Node(Generic[T]):
    """One node of the queue's search tree."""

    __slots__ = ("item", "least", "left", "needs", "place", "rank", "right")

    def __init__(self, place: int, needs: Needs, item: T) -> None:
        self.place, self.needs, self.item = place, needs, item
        self.least = needs
        """The least of each amount, over this entry and all below it."""
        self.rank = place * 0x9E3779B97F4A7C15 % (1 << 64)
        self.left: _Node[T] | None = None
        self.right: _Node[T] | None = None

    def with_children(self, left: "_Node[T] | None", right: "_Node[T] | None") -> "_Node[T]":
        self.left, self.right, least = left, right, self.needs
        for child in (left, right):
            if child is not None and child.least != least:
                least = tuple(map(min, least, child.least))
        self.least = least
        return self


class FitQueue(Generic[T]):
    """Entries in the order of their places, each with the amounts that it needs.

    It is a treap, so adding, removing and searching take time in the logarithm of its length.
    """

    def __init__(self) -> None:
        self._root: _Node[T] | None = None

    def __bool__(self) -> bool:
        return self._root is not None

    def __iter__(self) -> Iterator[T]:
        return _in_order(self._root)

    def add(self, place: int, needs: Needs, item: T) -> None:
        before, after = _split(self._root, place)
        self._root = _join(_join(before, _Node(place, needs, item)), after)

    def remove(self, place: int) -> None:
        self._root = _without(self._root, place)

    def first(self, fits: Callable[[Needs], bool], after: int = -1) -> T | None:
        """`fits` must hold for smaller amounts whenever it holds for larger ones."""
        answers: dict[Needs, bool] = {}

        def holds(needs: Needs) -> bool:
            if needs not in answers:
                answers[needs] = fits(needs)
            return answers[needs]

        return _first(self._root, holds, after)


def _first(node: _Node[T] | None, fits: Callable[[Needs], bool], after: int) -> T | None:
    while node is not None and fits(node.least):
        if node.place > after:
            if (found := _first(node.left, fits, after)) is not None:
                return found
            if fits(node.needs):
                return node.item
        node = node.right
    return None


def _in_order(node: _Node[T] | None) -> Iterator[T]:
    while node is not None:
        yield from _in_order(node.left)
        yield node.item
        node = node.right


def _split(node: _Node[T] | None, place: int) -> tuple[_Node[T] | None, _Node[T] | None]:
    if node is None:
        return None, None
    if node.place < place:
        before, after = _split(node.right, place)
        return node.with_children(node.left, before), after
    before, after = _split(node.left, place)
    return before, node.with_children(after, node.right)


def _join(before: _Node[T] | None, after: _Node[T] | None) -> _Node[T] | None:
    if before is None or after is None:
        return before or after
    if before.rank > after.rank:
        return before.with_children(before.left, _join(before.right, after))
    return after.with_children(_join(before, after.left), after.right)


def _without(node: _Node[T] | None, place: int) -> _Node[T] | None:
    if node is None:
        return None
    if place == node.place:
        return _join(node.left, node.right)
    if place < node.place:
        return node.with_children(_without(node.left, place), node.right)
    return node.with_children(node.left, _without(node.right, place))
