"""Ranges of the arena. The lowest that fits is chosen, so pages that have been used are used again."""

import bisect

ALIGNMENT = 64


def _rounded(size: int) -> int:
    return max(ALIGNMENT, -(-size // ALIGNMENT) * ALIGNMENT)


class Allocator:
    """The free ranges of the arena. Only the raylet's loop touches it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity // ALIGNMENT * ALIGNMENT
        self.used = 0
        self._gaps = [(0, self.capacity)]  # start and end, in order, never touching

    @property
    def top(self) -> int:
        """Nothing is allocated from here on."""
        return self._gaps[-1][0] if self._gaps and self._gaps[-1][1] == self.capacity else self.capacity

    def allocate(self, size: int) -> int | None:
        size = _rounded(size)
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                self.used += size
                return start
        return None

    def free(self, start: int, size: int) -> None:
        end = start + _rounded(size)
        self.used -= end - start
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
