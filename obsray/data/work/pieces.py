"""What the executor knows of a block, and what it gives a task to do."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

import obsray
from obsray.data.blocks import tables
from obsray.data.blocks.tables import Chunk
from obsray.data.work.lineage import Block

INLINE_BYTES = 32 << 10
"""Smaller blocks travel with their description, and are no objects of their own."""
UNIT_BITS = 40
"""In a unit, a task's index has the unit in these low bits, and its number within the unit above them."""
INDEX_BITS = 28
"""A unit has its place among those of its root in these low bits, and the root above them."""

Source = Callable[[list[Chunk]], Iterable[Chunk]]


@dataclass(frozen=True, slots=True)
class Piece:
    """Some consecutive rows of a block. Cutting one moves no data."""

    block: Block
    rows: int
    nbytes: int
    schema: pa.Schema
    files: tuple[str, ...] = ()
    """Of the whole block."""
    part: int = 0
    offset: int = 0
    unit: int | None = None
    """In a write that can be resumed, the input that its rows came from."""
    closes: tuple[int, ...] = ()
    """If set, it has no rows, and says that these units have no more."""

    @staticmethod
    def of(table: pa.Table) -> "Piece":
        size = table.nbytes
        block = Block(table if size <= INLINE_BYTES else obsray.put(table))
        return Piece(block, len(table), size, table.schema)

    @staticmethod
    def closing(units: tuple[int, ...]) -> "Piece":
        return replace(Piece.of(tables.nothing()), unit=units[0], closes=units)

    def cut(self, start: int, stop: int) -> "Piece":
        rows = stop - start
        if rows == self.rows:
            return self
        if not rows:
            return Piece.of(tables.empty(self.schema))
        return replace(self, rows=rows, nbytes=self.nbytes * rows // self.rows, offset=self.offset + start)

    def divided(self, parts: int) -> list["Piece"]:
        cuts = tables.even_cuts(self.rows, max(1, min(parts, self.rows)))
        return [self.cut(start, stop) for start, stop in itertools.pairwise(cuts)]

    def fetch(self) -> pa.Table:
        """Raises if the block is lost. `Execution.fetch` rebuilds it."""
        table = self.block.fetch()
        return table if len(table) == self.rows else table.slice(self.offset, self.rows)


class PieceQueue:
    """Blocks in order, from which any number of rows can be taken."""

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self._pieces: deque[Piece] = deque()
        self.rows = self.nbytes = 0
        self.extend(pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    @property
    def first(self) -> Piece:
        return self._pieces[0]

    def extend(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            self.rows += piece.rows
            self.nbytes += piece.nbytes

    def pop(self, most: int | None = None) -> Piece:
        """The first piece, or its first `most` rows."""
        piece = self._pieces.popleft()
        self.rows -= piece.rows
        self.nbytes -= piece.nbytes
        if most is None or piece.rows <= most:
            return piece
        rest = piece.cut(most, piece.rows)
        self._pieces.appendleft(rest)
        self.rows += rest.rows
        self.nbytes += rest.nbytes
        return piece.cut(0, most)

    def take(self, rows: int) -> list[Piece]:
        """Pieces with that many rows in all, or all that there are."""
        taken = []
        while rows > 0 and self._pieces:
            taken.append(self.pop(rows))
            rows -= taken[-1].rows
        return taken

    def take_closings(self, busy: set[int | None], within: int) -> list[Piece]:
        """Among so many first pieces, those that close a unit which is not `busy` and has no piece before them."""
        found, waiting = {}, set(busy)
        for index, piece in enumerate(itertools.islice(self._pieces, within)):
            if piece.closes and piece.unit not in waiting:
                found[index] = piece
            waiting.add(piece.unit)
        for index in reversed(found):
            self.nbytes -= self._pieces[index].nbytes
            del self._pieces[index]
        return list(found.values())

    def drain(self) -> list[Piece]:
        return [self.pop() for _ in range(len(self))]


def bundles(pieces: Sequence[Piece], limit: int) -> Iterator[list[Piece]]:
    """Consecutive pieces, in lists of about `limit` bytes at most."""
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        if held and size + piece.nbytes > limit:
            yield held
            held, size = [], 0
        held.append(piece)
        size += piece.nbytes
    if held:
        yield held


@dataclass(slots=True)
class Work:
    """One task: `source` turns the input blocks into those that the operator's stages get."""

    source: Source | None = None
    inputs: Sequence[Piece] = field(default_factory=list)
    whole: bool = False
    """The source's blocks must not be joined or cut on their way out."""
    divide: int = 1
    """Into how many pieces to cut each resulting block."""
    inline: bool = False
    """The executor itself reads the result, so it travels with its description and cannot be lost."""
    unit: int | None = None
    closes: tuple[int, ...] = ()
    """If set, there is nothing to run: the operator passes on `Piece.closing` after the unit's blocks."""

    def identity(self) -> list[tuple[int | None, int, int]]:
        return [(piece.block.digest, piece.offset, piece.rows) for piece in self.inputs]


@dataclass(frozen=True)
class Sizing:
    """What the cluster allows one execution."""

    cpus: float
    store_bytes: int
    block_bytes: int
    min_block_bytes: int
    partition_bytes: int
    """The input of one task of an exchange."""

    @property
    def parallelism(self) -> int:
        return max(1, int(self.cpus))
