"""The worker's side: runs a source and the stages fused to it, and streams the blocks out.

A task yields a `Report` as soon as it starts, and then more, each followed by the blocks that it
describes and does not carry itself.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from obsray.data.blocks import tables
from obsray.data.blocks.tables import Chunk
from obsray.data.exceptions import ReadError, SchemaError, UserCodeException
from obsray.data.execution.pieces import INLINE_BYTES, Piece, Source
from obsray.data.execution.stats import StageStats
from obsray.data.plan.stages import Stage


@dataclass
class Recipe:
    """What all tasks of an operator share."""

    source_name: str | None
    stages: Sequence[Stage]
    block_bytes: int
    retried: tuple[type[BaseException], ...] = ()
    """Exceptions that the runtime is to retry, and must therefore see as they are."""


@dataclass
class Assignment:
    index: int
    source: Source | None
    windows: list[tuple[int, int, tuple[str, ...]]]
    """For each input block: the first row to use, how many, and the files that they came from."""
    whole: bool
    reads_files: bool


@dataclass
class Report:
    pieces: list[Piece] = field(default_factory=list)
    stages: list[StageStats] = field(default_factory=list)
    """Since the task started."""
    rows: int | None = None
    """In the last report, all the rows that the task gave."""
    file_schemas: list[tuple[str, pa.Schema]] = field(default_factory=list)


class _Clock:
    """Charges the passing time to one stage at a time."""

    def __init__(self) -> None:
        self._current: StageStats | None = None
        self._wall = self._cpu = 0.0

    def switch(self, to: StageStats | None) -> StageStats | None:
        wall, cpu, before = time.perf_counter(), time.process_time(), self._current
        if before is not None:
            before.seconds += wall - self._wall
            before.cpu_seconds += cpu - self._cpu
        self._current, self._wall, self._cpu = to, wall, cpu
        return before


class _Run:
    def __init__(self, recipe: Recipe, assignment: Assignment) -> None:
        self._recipe = recipe
        self._assignment = assignment
        self._clock = _Clock()
        self._stats: list[StageStats] = []
        self._file_schemas: list[tuple[str, pa.Schema]] = []
        self._failure: BaseException | None = None

    def messages(self, blocks: Sequence[pa.Table]) -> Iterator[Any]:
        yield Report()
        chunks = self._chunks(blocks)
        rows = 0
        batches = [(list(chunks), True)] if self._assignment.whole else self._shaped(chunks)
        for batch, last in batches:
            rows += sum(len(chunk.table) for chunk in batch)
            made = [_compact(chunk.table) for chunk in batch]
            pieces = [
                Piece(table if size <= INLINE_BYTES else None, len(table), size, table.schema, files, part)
                for table, size, (_, files, part) in zip(made, (t.nbytes for t in made), batch, strict=True)
            ]
            yield Report(
                pieces, [replace(s) for s in self._stats], rows if last else None, self._file_schemas
            )
            yield from (table for table, piece in zip(made, pieces, strict=True) if piece.block is None)

    def _chunks(self, blocks: Sequence[pa.Table]) -> Iterator[Chunk]:
        recipe, assignment = self._recipe, self._assignment
        inputs = [
            Chunk(table if len(table) == rows else table.slice(start, rows), files)
            for table, (start, rows, files) in zip(blocks, assignment.windows, strict=True)
        ]
        chunks: Iterator[Chunk] = iter(inputs)
        if assignment.source is not None:
            chunks = self._timed(
                self._meter(recipe.source_name or ""), self._source(assignment.source, inputs)
            )
        for stage in recipe.stages:
            stats = self._meter(stage.name)
            chunks = self._timed(stats, self._stage(stage, stats, chunks))
        return chunks

    def _meter(self, name: str) -> StageStats:
        self._stats.append(StageStats(name))
        return self._stats[-1]

    def _source(self, source: Source, inputs: list[Chunk]) -> Iterator[Chunk]:
        try:
            for chunk in source(inputs):
                schema = chunk.table.schema
                seen = any(schema.equals(known) for _, known in self._file_schemas)
                if self._assignment.reads_files and chunk.files and not seen:
                    self._file_schemas.append((chunk.files[0], schema))
                yield chunk
        except Exception as error:
            self._failure = error
            raise

    def _stage(self, stage: Stage, stats: StageStats, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        files: tuple[str, ...] = ()

        def inputs() -> Iterator[pa.Table]:
            nonlocal files
            for chunk in tables.rebatch(chunks, stage.batch_size) if stage.batch_size else chunks:
                files = chunk.files
                stats.rows_in += len(chunk.table)
                yield chunk.table

        try:
            for table in stage.run(inputs(), self._assignment.index):
                yield Chunk(table, files)
        except Exception as error:
            if error is self._failure:
                raise
            self._failure = _explained(error, stage, files, self._recipe.retried)
            if self._failure is error:
                raise
            raise self._failure from error

    def _timed(self, stats: StageStats, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        while True:
            before = self._clock.switch(stats)
            chunk = next(chunks, None)
            self._clock.switch(before)
            if chunk is None:
                return
            stats.rows += len(chunk.table)
            stats.nbytes += chunk.table.nbytes
            yield chunk

    def _shaped(self, chunks: Iterable[Chunk]) -> Iterator[tuple[list[Chunk], bool]]:
        """Blocks of the target size, one at a time, and whether each is the last. There is at least one."""
        limit = self._recipe.block_bytes
        held: list[Chunk] = []
        size = 0
        for chunk in chunks:
            for table in tables.cut_to_size(chunk.table, limit):
                if size and size + table.nbytes > limit:
                    yield [tables.merge(held)], False
                    held, size = [], 0
                held.append(Chunk(table, chunk.files))
                size += table.nbytes if len(table) else 0
        yield [tables.merge(held)], True


def _compact(table: pa.Table) -> pa.Table:
    """One chunk a column, so that readers need no copy."""
    return table.combine_chunks() if any(column.num_chunks > 1 for column in table.columns) else table


def _explained(
    error: Exception, stage: Stage, files: Sequence[str], retried: tuple[type[BaseException], ...]
) -> Exception:
    where = f"{stage.name} failed"
    if files:
        where += f" on rows from {', '.join(files)}{' and others' if len(files) == tables.MAX_FILES else ''}"
    if isinstance(error, retried):
        error.add_note(where)
        return error
    if isinstance(error, ReadError | SchemaError) and not stage.calls_user:
        return type(error)(f"{where}: {error}")
    if not stage.calls_user:
        error.add_note(where)
        return error
    advice = " (batches are read-only views: set zero_copy_batch=False)" if "read-only" in str(error) else ""
    return UserCodeException(f"{where}: {type(error).__name__}: {error}{advice}")


def run_task(recipe: Recipe, assignment: Assignment, *blocks: pa.Table) -> Iterator[Any]:
    yield from _Run(recipe, assignment).messages(blocks)


class MapWorker:
    """An actor of a pool. It makes the user's class once, and runs tasks with it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        for stage in recipe.stages:
            try:
                stage.load()
            except Exception as error:
                message = f"{stage.name} failed in its constructor: {type(error).__name__}: {error}"
                raise UserCodeException(message) from error

    def ready(self) -> None:
        """Returns once the constructor has."""

    def run(self, assignment: Assignment, *blocks: pa.Table) -> Iterator[Any]:
        yield from _Run(self._recipe, assignment).messages(blocks)
