"""Blocks: events that a relay has already made into rows, so that the head only has to number them. No I/O."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.history.journals import Chunk
from obsray.history.store import schema
from obsray.history.writing import columns
from obsray.history.writing.columns import Run
from obsray.telemetry.records import EventRecord


@dataclass(eq=False)
class Block:
    """The events of one shipment."""

    rows: pa.Table
    attempts: bytes
    """What they add to the task metrics."""
    stored_at: Callable[[int, int], None]
    """Is told their first and last cursor before they are committed, if all are stored just as they are."""
    first: int = 0


def separate(chunks: Sequence[Chunk]) -> tuple[list[Chunk], pa.Table | None]:
    """On a relay: the chunks without their events, and those as rows. The head deals with what is damaged."""
    rest, runs = [], []
    for chunk in chunks:
        run = Run(
            chunk.writer, range(chunk.first, chunk.first + len(chunk.records)), columns.decode(chunk.records)
        )
        is_event = [type(record) is EventRecord for record in run.records]
        if count := sum(is_event):
            runs.append(run.only(is_event))
            others = [] if count == len(is_event) else [i for i, taken in enumerate(is_event) if not taken]
            records, numbers = [chunk.records[i] for i in others], [chunk.first + i for i in others]
            chunk = msgspec.structs.replace(chunk, records=records, numbers=numbers, as_rows=count)
        rest.append(chunk)
    try:
        return rest, columns.rows_of("events", runs, 0) if runs else None
    except (OverflowError, pa.ArrowInvalid):
        return list(chunks), None


def numbered(rows: pa.Table, first: int) -> pa.Table:
    return rows.set_column(0, "cursor", pa.arange(first, first + len(rows)))


def outside(blocks: Sequence[Block], events: pa.Table) -> pa.Table:
    """The rows of a batch that are in none of its blocks."""
    parts, start, base = [], 0, events["cursor"][0].as_py()
    for block in blocks:
        if block.first - base > start:
            parts.append(events.slice(start, block.first - base - start))
        start = block.first - base + len(block.rows)
    return pa.concat_tables([*parts, events.slice(start)])


class EventParts:
    """The events of one commit. A block stays in one piece, and each writer's events stay in their order."""

    def __init__(self) -> None:
        self._parts: deque[list[Run] | Block | pa.Table] = deque()
        self._runs: list[Run] | None = None
        """The part that takes the next run. Making rows of a few large parts is cheaper than of many small ones."""
        self._in_later_blocks: set[str] = set()

    def add_run(self, run: Run) -> None:
        if self._runs is None or run.writer.id in self._in_later_blocks:
            self._runs, self._in_later_blocks = [], set()
            self._parts.append(self._runs)
        self._runs.append(run)

    def add_block(
        self, block: Block, writers: Collection[str], repeated: Sequence[tuple[str, int, int]]
    ) -> None:
        """`repeated` are numbers that have been taken before, each as a writer, a first number and a count."""
        rows = block.rows
        for writer, first, count in repeated:
            within = pc.and_(pc.greater_equal(rows["seq"], first), pc.less(rows["seq"], first + count))
            rows = rows.filter(pc.invert(pc.and_(within, pc.equal(rows["writer"], writer))))
        self._parts.append(block if len(rows) == len(block.rows) else rows)
        self._in_later_blocks.update(writers)

    def drain(
        self, cursor: int, rows_of: Callable[[list[Run], int], pa.Table]
    ) -> tuple[pa.Table, list[Block]]:
        """All as one table, and the blocks that are in it whole. `rows_of` may add runs."""
        tables, blocks, first = [], [], cursor
        while self._parts:
            part, self._runs = self._parts.popleft(), None
            if isinstance(part, Block):
                blocks.append(part)
                part.first, part = cursor, part.rows
            elif isinstance(part, list):
                part = rows_of(part, cursor)
            tables += [part] * bool(len(part))
            cursor += len(part)
        if not tables:
            return schema.empty("events"), []
        return numbered(pa.concat_tables(tables).combine_chunks(), first), blocks
