"""A summary of one side's keys, by which the reads of a join's other side drop rows that cannot match.

It is one bit for each value of a key's lowest bits. A row that passes may still match nothing: the join decides.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.data.blocks import columns, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.work.pieces import Source

_BITS_PER_KEY = 64
_FEWEST_BITS = 1 << 16
MOST_BITS = 1 << 26
"""Enough to be of use for a quarter as many keys."""
FEW_KEYS = 1 << 18
"""Each read's task summarises this many by itself sooner than it could be sent a summary."""


def _flags(found: Sequence[pa.ChunkedArray]) -> NDArray[np.bool_]:
    if not all(pa.types.is_integer(column.type) for column in found):
        return np.ones(1, np.bool_)
    numbers = [columns.to_numpy(column.drop_null().cast(pa.int64(), safe=False)) for column in found]
    keys = np.concatenate([np.zeros(0, np.int64), *numbers])
    span = int(keys.max()) - int(keys.min()) + 1 if len(keys) else 1
    # Keys within a span that fits have a bit each, so a short span is worth more bits than few keys need.
    wanted = max(_BITS_PER_KEY * len(keys), span if span <= MOST_BITS >> 3 else 0, _FEWEST_BITS)
    size = 1 << (min(wanted, max(span, MOST_BITS >> 3), MOST_BITS) - 1).bit_length()
    seen = np.zeros(size, np.bool_)
    seen[keys & (size - 1)] = True
    return seen


def summarize(names: Sequence[str], chunks: list[Chunk]) -> Iterator[Chunk]:
    """A block of bits for each of these columns."""
    for index, name in enumerate(names):
        flags = _flags([chunk.table[name] for chunk in chunks if len(chunk.table)])
        packed = pa.py_buffer(np.packbits(flags, bitorder="little"))
        bits = pa.Array.from_buffers(pa.bool_(), len(flags), [None, packed])
        yield Chunk(pa.Table.from_arrays([bits], ["bits"]), part=index)


class Given(NamedTuple):
    """What a read's task gets for one of its columns: a summary, or the very blocks that have the keys."""

    column: str
    key: str | None = None
    """The column of those blocks. `None` for a summary."""
    blocks: int = 1


def _table_of(given: Given, chunks: list[Chunk]) -> pa.Array | NDArray[np.bool_]:
    if given.key is not None:
        return _flags([chunk.table[given.key] for chunk in chunks])
    bits = columns.single(chunks[0].table.column(0))
    if len(bits) > MOST_BITS >> 3:
        return bits
    # As bytes they are twice as quick to look up, while they fit in the processor's cache.
    flags = np.unpackbits(np.frombuffer(bits.buffers()[1], np.uint8), bitorder="little")
    return flags[bits.offset : bits.offset + len(bits)].view(np.bool_)


def filtered(read: Source, given: Sequence[Given], inputs: list[Chunk]) -> Iterator[Chunk]:
    """The rows of a read whose values in these columns may be among the keys."""
    rest = iter(inputs)
    known = [_table_of(one, list(itertools.islice(rest, one.blocks))) for one in given]
    for chunk in read([]):
        table = chunk.table
        for one, flags in zip(given, known, strict=True):
            keys = columns.single(table[one.column].cast(pa.int64(), safe=False))
            # A null matches nothing, so it does no harm whether it passes.
            places = columns.to_numpy(keys.fill_null(0) if keys.null_count else keys) & (len(flags) - 1)
            if isinstance(flags, pa.Array):
                rows = pc.indices_nonzero(flags.take(columns.from_numpy(places)))
            else:
                rows = np.flatnonzero(flags.take(places, mode="clip"))
            if len(rows) < len(table):
                table = tables.take(table, rows)
        yield chunk._replace(table=table)
