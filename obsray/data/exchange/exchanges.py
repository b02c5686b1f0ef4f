"""Each exchange, as rounds of work on all the blocks of its inputs."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from obsray.data import seeds
from obsray.data.blocks import keys, provenance, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.exchange import key_filter, rounds
from obsray.data.exchange.combiner import Combiner
from obsray.data.exchange.join import Join
from obsray.data.exchange.partitioners import AtRandom, ByRange
from obsray.data.exchange.rounds import Step
from obsray.data.execution.feeds import Gate, Rounds
from obsray.data.work.pieces import Piece, PieceQueue, Sizing, Work
from obsray.data.work.stages import Needed

_WORTH_A_TASK = 8
"""How many of the smallest blocks a task must get for its work to cost more than the task itself."""
_FEW_BLOCKS = 8


class Exchange:
    """An operation that needs all the blocks of its inputs before it gives any."""

    name: str
    keeps_rows = True
    """Its rows and columns are its input's, rearranged."""
    repeatable = True
    """It runs no code of the user's, so the same input gives the same blocks."""
    frugal = False
    """No function of the user's gets its blocks, so it makes no more of them than its own work is worth."""

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        raise NotImplementedError

    def needs(self, needed: Needed) -> Needed:
        return needed if self.keeps_rows else None

    def details(self) -> str:
        """Its arguments, for `explain()`."""
        return ""


def _for_tasks(sizing: Sizing, frugal: bool) -> Sizing:
    """The sizing from which to work out a number of tasks."""
    return replace(sizing, min_block_bytes=_WORTH_A_TASK * sizing.min_block_bytes) if frugal else sizing


def _by_range(
    pieces: list[Piece],
    schema: pa.Schema,
    order: keys.Order,
    partitions: int,
    sizing: Sizing,
    of_rows: bool = True,
) -> Step[list[list[Piece]]]:
    names = [name for name, _ in order]
    if len(schema):
        keys.of(tables.empty(schema), names)
    if partitions == 1:
        return [pieces]
    samples = yield from rounds.sample_keys(pieces, schema, names, partitions, sizing)
    if of_rows:
        yield from rounds.note_skew(samples, pieces, partitions)
    edges = rounds.boundaries(samples, order, partitions)
    parts = yield from rounds.scatter(pieces, schema, ByRange(edges, order), len(edges) + 1, sizing)
    return [part for part in parts if part]


def _sorted(schema: pa.Schema, order: keys.Order, chunks: list[Chunk]) -> Iterator[Chunk]:
    table, files, _ = rounds.merged(chunks, schema)
    yield Chunk(keys.sort(table, order), files)


@dataclass
class Sort(Exchange):
    """Sends rows to partitions by ranges of their keys, and sorts each partition."""

    order: keys.Order
    boundaries: Sequence[Any] | None = None
    partitions: int | None = None
    whole: bool = False
    """Rows of one key must stay in one block."""
    name: str = "Sort"

    def needs(self, needed: Needed) -> Needed:
        return None if needed is None else needed.union(name for name, _ in self.order)

    def details(self) -> str:
        return keys.describe(self.order)

    def _least(self, pieces: list[Piece], sizing: Sizing) -> int:
        return 2 * sizing.parallelism if self.whole else min(len(pieces), 2 * sizing.parallelism)

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        (pieces,) = inputs
        schema = rounds.schema_of(pieces)
        if not self.order:
            parts = [pieces]
        elif self.boundaries and len(schema):
            first = self.order[0][0]
            given = pa.table({first: list(self.boundaries)})
            wide = tables.common_schema([keys.of(tables.empty(schema), [first]).schema, given.schema])
            edges = keys.sort(tables.conform(given, wide), self.order[:1])
            parts = yield from rounds.scatter(
                pieces, schema, ByRange(edges, self.order[:1]), len(edges) + 1, sizing
            )
        else:
            count = rounds.partition_count(
                pieces, sizing, 1 if self.partitions else self._least(pieces, sizing)
            )
            count = max(count, min(self.partitions or 1, sum(piece.rows for piece in pieces)))
            parts = yield from _by_range(pieces, schema, self.order, count, sizing)
        return [Work(functools.partial(_sorted, schema, self.order), part, self.whole) for part in parts]


class SortCandidates(Sort):
    """Sorts the few rows that `TopK` left."""

    def _least(self, pieces: list[Piece], sizing: Sizing) -> int:
        return 1


def _aggregated(combiner: Combiner, schema: pa.Schema, chunks: list[Chunk]) -> Iterator[Chunk]:
    yield Chunk(combiner.finish(rounds.merged(chunks, schema).table))


@dataclass
class Aggregate(Exchange):
    """Its input is the states that `Combine` made."""

    combiner: Combiner
    partitions: int | None = None
    name = "Aggregate"
    keeps_rows = repeatable = False

    def details(self) -> str:
        by = f" by {', '.join(self.combiner.by)}" if self.combiner.by else ""
        return (", ".join(self.combiner.names) + by).strip()

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        (pieces,) = inputs
        schema, order = rounds.schema_of(pieces), keys.ascending(self.combiner.key_names)
        worth = _for_tasks(sizing, self.frugal)
        count = rounds.partition_count(pieces, worth, self.partitions or 1) if order else 1
        parts = yield from _by_range(pieces, schema, order, count, sizing, of_rows=False)
        return [Work(functools.partial(_aggregated, self.combiner, schema), part) for part in parts]


class FrugalAggregate(Aggregate):
    frugal = True


def _shuffled(schema: pa.Schema, seed: Sequence[int], chunks: list[Chunk]) -> Iterator[Chunk]:
    table, files, _ = rounds.merged(chunks, schema)
    order = np.random.default_rng(seed).permutation(len(table))
    yield Chunk(tables.take(table.combine_chunks(), order) if len(table) else table, files)


@dataclass
class Shuffle(Exchange):
    """Puts all rows in a random order."""

    seed: seeds.Seed
    blocks: int | None = None
    name: str = "RandomShuffle"

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        (pieces,) = inputs
        seed = seeds.for_execution(self.seed, seed)
        schema = rounds.schema_of(pieces)
        count = self.blocks or rounds.partition_count(
            pieces, sizing, min(len(pieces), 2 * sizing.parallelism)
        )
        parts = yield from rounds.scatter(pieces, schema, AtRandom(seed), count, sizing)
        return [
            Work(functools.partial(_shuffled, schema, (seed, 0, index)), part, whole=self.blocks is not None)
            for index, part in enumerate(parts)
        ]


def _joined_up(schema: pa.Schema, chunks: list[Chunk]) -> Iterator[Chunk]:
    yield Chunk(rounds.merged(chunks, schema).table, provenance.files_of(chunks))


@dataclass
class Repartition(Exchange):
    """Keeps the order of rows."""

    blocks: int | None
    rows_per_block: int | None = None
    name = "Repartition"

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        yield from ()
        source = functools.partial(_joined_up, rounds.schema_of(inputs[0]))
        queue = PieceQueue(inputs[0])
        if self.rows_per_block:
            cuts = [*range(0, max(1, queue.rows), self.rows_per_block), queue.rows]
        else:
            cuts = tables.even_cuts(queue.rows, self.blocks or 1)
        return [
            Work(source, queue.take(stop - start), whole=True) for start, stop in itertools.pairwise(cuts)
        ]


class Gather(Exchange):
    """Passes its input's blocks on, once all are known."""

    name = "Gather"

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        yield from ()
        return [Work(iter, [piece], whole=True) for piece in inputs[0]]


@dataclass
class ShuffleBlocks(Exchange):
    """Puts whole blocks in a random order."""

    seed: seeds.Seed
    name = "RandomizeBlockOrder"

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        yield from ()
        random.Random(seeds.for_execution(self.seed, seed)).shuffle(inputs[0])
        return [Work(iter, [piece], whole=True) for piece in inputs[0]]


def _zipped(schemas: Sequence[pa.Schema], chunks: list[Chunk]) -> Iterator[Chunk]:
    left, right = rounds.merged(chunks[:1], schemas[0]), rounds.merged(chunks[1:], schemas[1])
    table = left.table
    for name, column in zip(right.table.column_names, right.table.columns, strict=True):
        others = set(right.table.column_names) - {name}
        candidates = itertools.chain([name], (f"{name}_{copy}" for copy in itertools.count(1)))
        table = table.append_column(
            next(c for c in candidates if c not in {*table.column_names, *others}), column
        )
    yield Chunk(table, (*left.files, *right.files)[: tables.MAX_FILES])


class Zip(Exchange):
    name = "Zip"
    keeps_rows = False

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        yield from ()
        source = functools.partial(_zipped, [rounds.schema_of(side) for side in inputs])
        left, right = map(PieceQueue, inputs)
        if left.rows != right.rows:
            raise ValueError(
                f"cannot zip datasets with different numbers of rows: {left.rows} and {right.rows}"
            )
        if not left.rows:
            return [Work(source)]
        # The right side's rows may be far wider than the left's.
        most = max(1, sizing.block_bytes * right.rows // max(1, right.nbytes))
        works = []
        while left:
            if (piece := left.pop(most)).rows:
                works.append(Work(source, [piece, *right.take(piece.rows)]))
        return works


def _join(join: Join, schemas: Sequence[pa.Schema], lefts: int, chunks: list[Chunk]) -> Iterator[Chunk]:
    left, right = rounds.merged(chunks[:lefts], schemas[0]), rounds.merged(chunks[lefts:], schemas[1])
    files = (*left.files, *right.files)[: tables.MAX_FILES]
    return (Chunk(table, files) for table in join.run(left.table, right.table))


@dataclass
class JoinSides(Exchange):
    """Sends both sides' rows to partitions by their keys, and joins each partition."""

    join: Join
    partitions: int | None
    name = "Join"
    keeps_rows = False

    def details(self) -> str:
        pairs = (
            a if a == b else f"{a} == {b}" for a, b in zip(self.join.on, self.join.right_on, strict=True)
        )
        return f"{self.join.kind} on {', '.join(pairs)}"

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        return self._by_key(inputs, self.join.agree(*map(rounds.schema_of, inputs)), sizing)

    def _by_key(self, inputs: list[list[Piece]], schemas: Sequence[pa.Schema], sizing: Sizing) -> Rounds:
        join = self.join
        sides = list(zip(inputs, schemas, (join.on, join.right_on), strict=True))
        worth = _for_tasks(sizing, self.frugal)
        count = rounds.partition_count([*inputs[0], *inputs[1]], worth, self.partitions or 1)
        parts = [[inputs[0]], [inputs[1]]]
        if count > 1:
            samples = []
            for pieces, schema, on in sides:
                sample = yield from rounds.sample_keys(pieces, schema, on, count, sizing)
                if pieces is max(inputs, key=lambda side: sum(piece.nbytes for piece in side)):
                    yield from rounds.note_skew(sample, pieces, count)
                samples.append(sample)
            edges = rounds.boundaries(
                tables.concat(join.comparable(*samples)), keys.ascending(join.on), count
            )
            for side, (pieces, schema, on) in enumerate(sides):
                partitioner = ByRange(edges.rename_columns(list(on)), keys.ascending(on))
                parts[side] = yield from rounds.scatter(pieces, schema, partitioner, len(edges) + 1, sizing)
        return [
            Work(functools.partial(_join, join, schemas, len(left)), [*left, *right])
            for left, right in zip(*parts, strict=True)
        ]


@dataclass(eq=False)
class PlannedJoin(JoinSides):
    """Gives each task all of the smaller side if its real size allows, so that the larger one stays where it is."""

    used: tuple[Needed, Needed] = (None, None)
    """The columns of each side that the join or something after it uses."""
    summarized: tuple[int, tuple[str, ...]] | None = None
    """A side and its key columns, for whose `key_filter` the reads of the other side wait."""
    frugal: bool = False

    def details(self) -> str:
        first = f", {('left', 'right')[self.summarized[0]]} side first" if self.summarized else ""
        return super().details() + first

    def summary(self, pieces: list[Piece], gate: Gate, sizing: Sizing) -> list[Work]:
        """No work, if the side turned out too large to be of use, or small enough for the reads to get it."""
        assert self.summarized is not None
        queue = PieceQueue(piece for piece in pieces if piece.rows)
        if queue.nbytes > sizing.partition_bytes or 4 * queue.rows > key_filter.MOST_BITS:
            return []
        small = queue.rows <= key_filter.FEW_KEYS and queue.nbytes <= _WORTH_A_TASK * sizing.min_block_bytes
        if small and 0 < len(queue) <= _FEW_BLOCKS:
            gate.pieces, gate.keys = queue.drain(), self.summarized[1]
            return []
        return [Work(functools.partial(key_filter.summarize, self.summarized[1]), queue.drain())]

    def rounds(self, inputs: list[list[Piece]], sizing: Sizing, seed: int) -> Rounds:
        agreed = self.join.agree(*map(rounds.schema_of, inputs))
        schemas = [
            pa.schema([field for field in schema if used is None or field.name in used])
            for schema, used in zip(agreed, self.used, strict=True)
        ]
        sizes = [sum(piece.nbytes for piece in pieces) for pieces in inputs]
        for side in sorted(filter(self.join.can_divide, (0, 1)), key=lambda side: -sizes[side]):
            whole, room = sizes[1 - side], sizing.partition_bytes
            tasks = rounds.partition_count(
                inputs[side], _for_tasks(sizing, self.frugal), self.partitions or 1
            )
            if 2 * whole <= room and whole <= max(sizes[side], sizing.min_block_bytes):
                tasks = max(tasks, math.ceil(sizes[side] / (room - whole)))
                # Each task hashes the whole side again. That must cost less than moving every row would.
                if whole <= sizing.min_block_bytes or (tasks - 1) * whole <= 2 * sum(sizes):
                    return self._broadcast(inputs, schemas, side, tasks)
        return (yield from self._by_key(inputs, schemas, sizing))

    def _broadcast(
        self, inputs: list[list[Piece]], schemas: list[pa.Schema], side: int, tasks: int
    ) -> list[Work]:
        divided, whole = PieceQueue(inputs[side]), [piece for piece in inputs[1 - side] if piece.rows]
        works: list[Work] = []
        share = max(1, divided.nbytes / tasks)
        while divided.rows or not works:
            part: list[Piece] = []
            room = share if len(works) < tasks - 1 else math.inf
            while divided and room > 0:
                first = divided.first
                fits = first.rows if first.nbytes <= room else math.ceil(first.rows * room / first.nbytes)
                part.append(divided.pop(fits) if first.rows else divided.pop())
                room -= max(1, part[-1].nbytes)
            left, right = (part, whole) if side == 0 else (whole, part)
            works.append(Work(functools.partial(_join, self.join, schemas, len(left)), [*left, *right]))
        return works
