"""How a write that can be resumed divides its plan. No I/O.

The unit in which such a write is recorded as finished is one input task with everything that is made from it,
up to its files. Units start at the plan's roots: the reads, existing blocks and exchanges that only maps and unions
separate from the write.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from obsray.base import formatting
from obsray.data.blocks import tables
from obsray.data.plan.hashing import Hasher
from obsray.data.work.pieces import INDEX_BITS, Piece, PieceQueue, Sizing, Work
from obsray.data.work.stats import Incident, OperatorStats


@dataclass
class Layout:
    """What decides how the plan is cut into tasks. A resumed run uses the first run's, whatever its cluster."""

    sizing: Sizing
    seed: int
    blocks: dict[int, int] = field(default_factory=dict)
    """For each read, in the order of planning, how many blocks were asked of it."""
    rows: dict[int, list[int]] = field(default_factory=dict)
    """For each set of existing blocks, the rows of each."""


class Units:
    """Numbers the units of one run, and leaves out those that earlier runs finished."""

    def __init__(self, layout: Layout, finished: set[tuple[int, str]]) -> None:
        """`finished` has each finished unit, with the stamp that its root had."""
        self.layout = layout
        self._finished = finished
        self._stamps: dict[int, str] = {}
        self._roots = self._reads = self._inputs = 0

    def new_root(self) -> int:
        self._roots += 1
        return self._roots - 1

    def blocks(self, proposed: int) -> int:
        self._reads += 1
        return self.layout.blocks.setdefault(self._reads, proposed)

    def recut(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The same rows in the blocks that the first run had, which may have depended on its cluster."""
        self._inputs += 1
        counts = self.layout.rows.setdefault(self._inputs, [piece.rows for piece in pieces])
        if counts == [piece.rows for piece in pieces]:
            return list(pieces)
        queue = PieceQueue(pieces)
        return [Piece.of(tables.concat([p.fetch() for p in queue.take(rows)])) for rows in counts if rows]

    def stamp(self, unit: int) -> str:
        return self._stamps[root_of(unit)]

    def divide(self, root: int, works: Sequence[Work], stats: OperatorStats, computed: bool) -> list[Work]:
        """The work that is left, each in its unit and followed by that unit's closing.

        The root's stamp covers what each unit starts from. An exchange's input is computed anew by each run, and
        if it came out differently rows may have moved between units, so no earlier unit of that root counts.
        """
        hasher = Hasher()
        for work in works:
            hasher.add(work.identity() if computed else work.source)
        hasher.add([file.path for file in hasher.files])
        stamp = self._stamps[root] = hasher.digest()
        left: list[Work] = []
        for index, work in enumerate(works):
            unit = (root << INDEX_BITS) + index
            if (unit, stamp) in self._finished:
                stats.resumed_inputs += 1
            else:
                left += [replace(work, unit=unit), Work(unit=unit, closes=(unit,))]
        if stats.resumed_inputs:
            message = (
                f"An earlier run wrote {stats.resumed_inputs:,} of {formatting.count(len(works), 'input')}."
            )
            stats.untold.append(Incident("resumed", message))
        return left


def root_of(unit: int) -> int:
    return unit >> INDEX_BITS
