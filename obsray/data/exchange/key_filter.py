"""A summary of one side's keys, by which the reads of a join's other side drop rows that cannot match.

It is one bit for each value of a key's lowest bits. A row that passes may still match nothing: the join decides.
"""

from collections.abc import Iterator, Sequence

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


def _bits(found: Sequence[pa.ChunkedArray]) -> pa.Array:
    if not all(pa.types.is_integer(column.type) for column in found):
        return pa.repeat(True, 1)
    numbers = [columns.to_numpy(column.drop_null().cast(pa.int64(), safe=False)) for column in found]
    keys = np.concatenate([np.zeros(0, np.int64), *numbers])
    span = int(keys.max()) - int(keys.min()) + 1 if len(keys) else 1
    # Keys within a span that fits have a bit each, so a short span is worth more bits than few keys need.
    wanted = max(_BITS_PER_KEY * len(keys), span if span <= MOST_BITS >> 3 else 0, _FEWEST_BITS)
    size = 1 << (min(wanted, max(span, MOST_BITS >> 3), MOST_BITS) - 1).bit_length()
    seen = np.zeros(size, np.bool_)
    seen[keys & (size - 1)] = True
    return pa.Array.from_buffers(pa.bool_(), size, [None, pa.py_buffer(np.packbits(seen, bitorder="little"))])


def summarize(names: Sequence[str], chunks: list[Chunk]) -> Iterator[Chunk]:
    """A block of bits for each of these columns."""
    for index, name in enumerate(names):
        bits = _bits([chunk.table[name] for chunk in chunks if len(chunk.table)])
        yield Chunk(pa.Table.from_arrays([bits], ["bits"]), part=index)


def _unpacked(bits: pa.Array) -> NDArray[np.bool_]:
    flags = np.unpackbits(np.frombuffer(bits.buffers()[1], np.uint8), bitorder="little")
    return flags[bits.offset : bits.offset + len(bits)].view(np.bool_)


def filtered(read: Source, names: Sequence[str], summaries: list[Chunk]) -> Iterator[Chunk]:
    """The rows of a read whose values in these columns are in the summaries."""
    bits = [columns.single(summary.table.column(0)) for summary in summaries]
    # As bytes they are twice as quick to look up, while they fit in the processor's cache.
    unpacked = [_unpacked(one) if len(one) <= MOST_BITS >> 3 else None for one in bits]
    for chunk in read([]):
        table = chunk.table
        for name, packed, flags in zip(names, bits, unpacked, strict=True):
            keys = columns.single(table[name].cast(pa.int64(), safe=False))
            if flags is None or keys.null_count:
                rows = pc.indices_nonzero(packed.take(pc.bit_wise_and(keys, len(packed) - 1)))
            else:
                rows = np.flatnonzero(flags.take(columns.to_numpy(keys) & (len(flags) - 1)))
            if len(rows) < len(table):
                table = tables.take(table, rows)
        yield chunk._replace(table=table)
