"""The worker's side: runs a source and the stages fused to it, and streams the blocks out.

A task yields a `Report` as soon as it starts, and then more, each followed by the blocks that it
describes and does not carry itself.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

import obsray
from obsray.data.blocks import digests, provenance, tables
from obsray.data.blocks.provenance import Files
from obsray.data.blocks.tables import Chunk
from obsray.data.exceptions import ReadError, SchemaError, UserCodeException
from obsray.data.execution.bisection import BadRow, Bisection, Crashes, TooManyBadRows
from obsray.data.execution.failures import Tolerance, can_carry_verdict
from obsray.data.work.lineage import Block
from obsray.data.work.pieces import INLINE_BYTES, Piece, Source
from obsray.data.work.stages import Stage
from obsray.data.work.stats import StageStats


@dataclass
class Recipe:
    """What all tasks of an operator share."""

    source_name: str | None
    stages: Sequence[Stage]
    block_bytes: int
    tolerance: Tolerance = field(default_factory=Tolerance)
    repeatable: bool = False
    """Its tasks only rearrange the rows of their input blocks."""

    @property
    def writes(self) -> bool:
        return any(stage.writes for stage in self.stages)


@dataclass
class Assignment:
    """What one task is to read, and how it is to return its blocks."""

    index: int
    source: Source | None
    windows: list[tuple[int, int, Files]]
    """For each input block: the first row to use, how many, and the files that they came from."""
    whole: bool
    reads_files: bool
    inline: bool = False
    inputs_digest: int | None = None
    """Set if the inputs alone decide the result, whose values then need no checksum."""
    crashes: Crashes = field(default_factory=Crashes)
    witness: Any = None
    """If set, the task tells this `Witness` which rows it is about to give to a function."""


@dataclass
class Report:
    """What a task tells its operator: the blocks that it has made, and its figures."""

    pieces: list[Piece] = field(default_factory=list)
    stages: list[StageStats] = field(default_factory=list)
    """Since the task started."""
    last: bool = False
    file_schemas: list[tuple[str, pa.Schema]] = field(default_factory=list)
    bad_rows: list[BadRow] = field(default_factory=list)
    """Since the report before."""
    node: str | None = None
    """Set in the first."""
    gave_up: bool = False
    """This task alone has more bad rows than the dataset may have."""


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
    """One task while it runs on a worker."""

    def __init__(self, recipe: Recipe, assignment: Assignment) -> None:
        self._recipe = recipe
        self._assignment = assignment
        self._clock = _Clock()
        self._stats: list[StageStats] = []
        self._file_schemas: list[tuple[str, pa.Schema]] = []
        self._failure: BaseException | None = None
        self._bisection = Bisection(recipe.tolerance, assignment.crashes, assignment.witness)

    def messages(self, blocks: Sequence[pa.Table]) -> Iterator[Any]:
        for block in blocks:
            if isinstance(block, Exception):
                raise block
        yield Report(node=obsray.get_runtime_context().get_node_id())
        chunks = self._chunks(blocks)
        try:
            for batch, last in [(list(chunks), True)] if self._assignment.whole else self._shaped(chunks):
                made = [chunk._replace(table=_compact(chunk.table)) for chunk in batch]
                pieces = list(map(self._described, made))
                stats = [replace(stage) for stage in self._stats]
                yield Report(pieces, stats, last, self._file_schemas, self._bisection.take())
                yield from (c.table for c, piece in zip(made, pieces, strict=True) if piece.block.lost)
        except TooManyBadRows:
            yield Report(stages=self._stats, bad_rows=self._bisection.take(), gave_up=True)

    def _described(self, chunk: Chunk) -> Piece:
        table, size, known = chunk.table, chunk.table.nbytes, self._assignment.inputs_digest
        digest = (
            digests.of_table(table) if known is None else digests.of_text((len(table), chunk.part), known)
        )
        block = Block(table if size <= INLINE_BYTES or self._assignment.inline else None, digest)
        return Piece(block, len(table), size, table.schema, chunk.files, chunk.part)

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
        for position, stage in enumerate(recipe.stages):
            stats = self._meter(stage.name)
            chunks = self._timed(stats, self._stage(position, stage, stats, chunks), stage.writes)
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
            self._recipe.tolerance.mark(error, error, None)
            raise

    def _stage(
        self, position: int, stage: Stage, stats: StageStats, chunks: Iterator[Chunk]
    ) -> Iterator[Chunk]:
        tolerance, task = self._recipe.tolerance, self._assignment.index
        current = Chunk(tables.nothing())
        read: dict[str, None] = {}

        def inputs() -> Iterator[Chunk]:
            nonlocal current
            for current in _batches(stage, chunks):
                stats.rows_in += len(current.table)
                if stage.gathers:
                    read.update(dict.fromkeys(current.files))
                yield current

        try:
            if stage.may_fail_on_a_row and tolerance.sets_rows_aside:
                yield from self._bisection.run(position, stage, task, inputs())
                return
            for table in stage.run((chunk.table for chunk in inputs()), task):
                if stage.gathers:
                    yield Chunk(table, tuple(read)[: tables.MAX_FILES])
                elif stage.keeps_rows and not stage.calls_user:
                    yield Chunk(table, current.files)
                else:
                    yield provenance.derived(table, current)
        except Exception as error:
            if error is self._failure or isinstance(error, TooManyBadRows):
                raise
            files = tuple(read) if stage.gathers else _culprit(stage, task, current, error)
            self._failure = _explained(error, stage, files, tolerance)
            tolerance.mark(self._failure, error, stage)
            if self._failure is error:
                raise
            raise self._failure from error

    def _timed(self, stats: StageStats, chunks: Iterator[Chunk], writes: bool = False) -> Iterator[Chunk]:
        while True:
            before = self._clock.switch(stats)
            chunk = next(chunks, None)
            self._clock.switch(before)
            if chunk is None:
                return
            rows, nbytes = written(chunk.table) if writes else (len(chunk.table), chunk.table.nbytes)
            stats.rows += rows
            stats.nbytes += nbytes
            yield chunk

    def _shaped(self, chunks: Iterable[Chunk]) -> Iterator[tuple[list[Chunk], bool]]:
        """Blocks of the target size, one at a time, and whether each is the last. There is at least one."""
        limit = self._recipe.block_bytes
        held: list[Chunk] = []
        size = 0
        for chunk in chunks:
            start = 0
            for table in tables.cut_to_size(chunk.table, limit):
                if size and size + table.nbytes > limit:
                    yield [provenance.merge(held)], False
                    held, size = [], 0
                held.append(Chunk(table, provenance.window(chunk.files, start, len(table))))
                size += table.nbytes if len(table) else 0
                start += len(table)
        yield [provenance.merge(held)], True


def written(files: pa.Table) -> tuple[int, int]:
    """The rows and bytes that went into the files which a write lists."""
    return sum(files["rows"].to_pylist()), sum(files["bytes"].to_pylist())


def _batches(stage: Stage, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    if stage.batch_size:
        return provenance.rebatch(chunks, stage.batch_size)
    if stage.row_by_row or not (stage.calls_user or stage.keeps_rows or stage.gathers):
        # It treats each row by itself, so a file at a time gives the same rows, and shows where each came from.
        return (part for chunk in chunks for part in provenance.by_file(chunk))
    return chunks


def _culprit(stage: Stage, task: int, batch: Chunk, error: Exception) -> Files:
    """If the batch that failed is from several files, find those whose rows fail alike by themselves."""
    alike: list[str] = []
    if isinstance(batch.files, provenance.Spans) and not stage.needs_whole_blocks:
        for part in provenance.by_file(batch):
            try:
                deque(stage.run(iter([part.table]), task), maxlen=0)
            except Exception as again:
                if (type(again), str(again)) == (type(error), str(error)):
                    return part.files
                alike += part.files if type(again) is type(error) else ()
    return tuple(dict.fromkeys(alike)) or batch.files


def _compact(table: pa.Table) -> pa.Table:
    """One chunk a column, so that readers need no copy."""
    return table.combine_chunks() if any(column.num_chunks > 1 for column in table.columns) else table


def _explained(error: Exception, stage: Stage, files: Files, tolerance: Tolerance) -> Exception:
    where = f"{stage.name} failed{provenance.describe(files)}"
    if tolerance.lists(error) and can_carry_verdict(error):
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

    def ready(self) -> None:
        """Runs the constructors. Their errors thus differ from the actor's death."""
        for stage in self._recipe.stages:
            try:
                stage.load()
            except Exception as error:
                message = f"{stage.name} failed in its constructor: {type(error).__name__}: {error}"
                raise UserCodeException(message) from error

    def run(self, assignment: Assignment, *blocks: pa.Table) -> Iterator[Any]:
        yield from _Run(self._recipe, assignment).messages(blocks)
