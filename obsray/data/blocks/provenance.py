"""Which file each row of a block came from, so that an error can name the right one."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import tables
from obsray.data.blocks.tables import Chunk

Files = tuple[str, ...]
"""Each row came from one of these. A list that may be incomplete is `tables.MAX_FILES` long or longer."""

_MOST_COMPARED = 4096
_MOST_NAMED = 20


class Spans(tuple[str, ...]):
    """Files, with the rows that each gave: the rows before `ends[i]` came from one of `sources[i]`."""

    sources: list[Files]
    ends: list[int]


def _joined(spans: Iterable[tuple[Files, int]]) -> Files:
    sources: list[Files] = []
    ends: list[int] = []
    for files, rows in spans:
        if sources and sources[-1] == files:
            ends[-1] += rows
        elif rows:
            sources.append(files)
            ends.append(rows + (ends[-1] if ends else 0))
    if len(sources) <= 1:
        return sources[0] if sources else ()
    joined = Spans(dict.fromkeys(itertools.chain.from_iterable(sources)))
    joined.sources, joined.ends = sources, ends
    return joined


def _spans(files: Files, start: int, rows: int) -> Iterator[tuple[Files, int]]:
    if not isinstance(files, Spans):
        yield files, rows
        return
    stop, index = start + rows, bisect.bisect_right(files.ends, start)
    while start < stop:
        end = min(stop, files.ends[index])
        yield files.sources[index], end - start
        start, index = end, index + 1


def window(files: Files, start: int, rows: int) -> Files:
    """The files of some consecutive rows."""
    return _joined(_spans(files, start, rows)) if isinstance(files, Spans) else files


def cut(chunk: Chunk, start: int, rows: int) -> Chunk:
    table = chunk.table.slice(start, rows)
    return Chunk(table, window(chunk.files, start, len(table)))


def by_file(chunk: Chunk) -> Iterator[Chunk]:
    if not isinstance(chunk.files, Spans):
        yield chunk
        return
    start = 0
    for files, rows in _spans(chunk.files, 0, len(chunk.table)):
        yield Chunk(chunk.table.slice(start, rows), files)
        start += rows


def files_of(chunks: Sequence[Chunk]) -> Files:
    return _joined(span for chunk in chunks for span in _spans(chunk.files, 0, len(chunk.table)))


def merge(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(tables.concat([chunk.table for chunk in chunks]), files_of(chunks))


def rebatch(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Chunks of exactly `size` rows, but for the last."""
    held: list[Chunk] = []
    room = size
    for chunk in chunks:
        start = 0
        while start < len(chunk.table):
            held.append(cut(chunk, start, room))
            start, room = start + len(held[-1].table), room - len(held[-1].table)
            if not room:
                yield merge(held)
                held, room = [], size
    if held:
        yield merge(held)


def derived(table: pa.Table, source: Chunk) -> Chunk:
    """A function's result. Its rows keep their files if an unchanged column shows that none has moved."""
    if not isinstance(source.files, Spans):
        return Chunk(table, source.files)
    aligned = len(table) == len(source.table) and any(
        name in table.column_names and table[name].equals(column) and _is_unique(column)
        for name, column in zip(source.table.column_names, source.table.columns, strict=True)
    )
    return Chunk(table, source.files if aligned else tuple(source.files))


def _is_unique(column: pa.ChunkedArray) -> bool:
    if not (pa.types.is_integer(column.type) or column.type in (pa.string(), pa.large_string())):
        return False
    rising = pc.all(pc.less(column[:-1], column[1:]), skip_nulls=False).as_py()
    return bool(rising or (len(column) <= _MOST_COMPARED and len(column.unique()) == len(column)))


def describe(files: Files) -> str:
    """Such as ` on rows from a.csv`."""
    if len(files) <= 1:
        return f" on rows from {files[0]}" if files else ""
    others = " and others" if len(files) >= tables.MAX_FILES else ""
    return f" on rows from one or more of {', '.join(files[:_MOST_NAMED])}{others}"
