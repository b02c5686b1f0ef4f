"""The rounds that exchanges are made of: sampling keys, and sending each row to its partition."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from obsray.data.blocks import columns, keys, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.exchange.partitioners import Partitioner, divide
from obsray.data.work.pieces import Piece, Sizing, Work, bundles
from obsray.data.work.stats import Incident

T = TypeVar("T")
Step = Generator[list[Work] | Incident, list[Piece], T]

_SAMPLES_PER_PARTITION = 100
_SKEWED_SHARE = 0.2
_SMALLEST_SHARE = 192 << 10
"""Objects under 100 KiB live in their owner's heap, and cannot spill. Shares must stay above that."""


def schema_of(pieces: Sequence[Piece]) -> pa.Schema:
    return tables.common_schema(piece.schema for piece in [p for p in pieces if p.rows] or pieces)


def merged(chunks: Sequence[Chunk], schema: pa.Schema) -> Chunk:
    """All the rows, for a caller that rearranges them: which row came from which file is forgotten."""
    table, files, _ = tables.merge(chunks)
    return Chunk(
        tables.conform(table, schema) if len(table) else tables.empty(schema), files[: tables.MAX_FILES]
    )


def partition_count(pieces: Sequence[Piece], sizing: Sizing, least: int) -> int:
    size = sum(piece.nbytes for piece in pieces)
    busy = min(sizing.parallelism, size // sizing.min_block_bytes)
    # Three quarters full, since ranges drawn from a sample are uneven.
    wanted = max(least, busy, math.ceil(size / (0.75 * sizing.partition_bytes)))
    return max(1, min(wanted, sum(piece.rows for piece in pieces)))


def _bundled(pieces: Sequence[Piece], sizing: Sizing) -> Iterator[list[Piece]]:
    share = sum(piece.nbytes for piece in pieces) // sizing.parallelism
    return bundles(
        [p for p in pieces if p.rows], min(sizing.partition_bytes, max(share, sizing.min_block_bytes))
    )


def _sample(names: Sequence[str], fraction: float, index: int, chunks: list[Chunk]) -> Iterator[Chunk]:
    random = np.random.default_rng(index)
    for table, _, _ in chunks:
        rows = random.integers(0, len(table), math.ceil(len(table) * fraction))
        present = [name for name in names if name in table.column_names]
        yield Chunk(tables.take(table.select(present or table.column_names[:1]), rows))


def sample_keys(
    pieces: Sequence[Piece], schema: pa.Schema, names: Sequence[str], partitions: int, sizing: Sizing
) -> Step[pa.Table]:
    fraction = min(1.0, _SAMPLES_PER_PARTITION * partitions / max(1, sum(piece.rows for piece in pieces)))
    samples = yield [
        Work(functools.partial(_sample, names, fraction, index), bundle, inline=True)
        for index, bundle in enumerate(_bundled(pieces, sizing))
    ]
    narrow = pa.schema([schema.field(name) for name in names])
    found = [tables.conform(piece.fetch(), narrow) for piece in samples]
    return keys.of(tables.concat(found) if found else tables.empty(narrow), names)


def note_skew(samples: pa.Table, pieces: Sequence[Piece], partitions: int) -> Step[None]:
    """Says so if one key has a large share of the rows, all of which go to one task."""
    names = samples.column_names
    if not len(samples):
        return
    ordered = keys.sort(samples, keys.ascending(names))
    edges = keys.run_edges(ordered, names)
    shares = np.diff(edges) / len(samples)
    second, first = np.sort(np.append(shares, 0))[-2:]
    if first >= _SKEWED_SHARE:
        row = ordered.slice(edges[int(shares.argmax())], 1)
        key = ", ".join(str(columns.to_values(column)[0]) for column in row.columns)[:100]
        figures = {
            "columns": names, "key": key, "share": round(float(first), 3), "next_share": round(float(second), 3),
            "rows": sum(piece.rows for piece in pieces), "partitions": partitions,
        }  # fmt: skip
        yield Incident(
            "skewed", f"About {first:.0%} of the rows have one value of {', '.join(names)}.", None, figures
        )


def boundaries(samples: pa.Table, order: keys.Order, partitions: int) -> pa.Table:
    """Keys that cut the samples into that many equal ranges, without repeats."""
    edges = tables.take(keys.sort(samples, order), np.arange(1, partitions) * len(samples) // partitions)
    return tables.take(edges, np.array(keys.run_edges(edges, edges.column_names)[:-1], np.int64))


def _split(
    partitioner: Partitioner, schema: pa.Schema, cuts: list[int], salt: Sequence[int], chunks: list[Chunk]
) -> Iterator[Chunk]:
    table, files, _ = merged(chunks, schema)
    table = table.combine_chunks()
    shares = divide(table, partitioner.assign(table, cuts, salt), len(cuts) - 1)
    return (Chunk(share, files, part) for part, share in zip(cuts, shares, strict=False) if len(share))


def scatter(
    pieces: list[Piece], schema: pa.Schema, partitioner: Partitioner, partitions: int, sizing: Sizing
) -> Step[list[list[Piece]]]:
    """The pieces of each partition, in the input's order. Empties `pieces`, so that they can be freed.

    A task makes only so many shares. With more partitions than that, rows go to a range of
    partitions first, and the ranges are divided again.
    """
    widest = max(16, min(256, sizing.partition_bytes // _SMALLEST_SHARE))
    levels = math.ceil(math.log(partitions, widest) - 1e-9)
    fan = math.ceil(partitions ** (1 / max(1, levels)) - 1e-9)
    held: dict[int, list[Piece]] = defaultdict(list, {0: pieces[:]})
    pieces.clear()
    edges = [0, partitions]
    while len(edges) <= partitions:
        works: list[Work] = []
        finer = {partitions}
        for low, high in itertools.pairwise(edges):
            cuts = [low + cut for cut in tables.even_cuts(high - low, min(fan, high - low))]
            finer.update(cuts)
            for bundle in _bundled(held.pop(low, []), sizing) if high - low > 1 else ():
                salt = (len(edges), len(works))
                works.append(Work(functools.partial(_split, partitioner, schema, cuts, salt), bundle))
        for piece in (yield _handed_over(works)):
            held[piece.part].append(piece)
        edges = sorted(finer)
    return [held[part] for part in range(partitions)]


def _handed_over(works: list[Work]) -> list[Work]:
    """The work, of which the caller keeps nothing: a task's inputs are freed when it is done."""
    taken = works[:]
    works.clear()
    return taken
