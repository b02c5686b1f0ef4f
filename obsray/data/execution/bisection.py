"""Finds the rows on which a function or an expression fails, so that the others can go on. This runs in the task.

A batch that raises is halved until single rows are left. A crash takes the task with it, so a task that has
crashed tells a witness about each call first, and its next attempt divides the rows that the witness names.
"""

import base64
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

import obsray
from obsray.data.blocks import batches, digests, keys, provenance, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.execution import failures
from obsray.data.execution.failures import Tolerance
from obsray.data.work.stages import Stage

_PARTS_AFTER_A_CRASH = 64
"""A crash costs a new worker, and a call costs little."""


class BadRow(NamedTuple):
    """A row that was left out, where it came from, and the error."""

    operator: str
    path: str | None
    row: str
    """As a JSON object."""
    error: str


class Call(NamedTuple):
    """Rows that a task gives to a function."""

    stage: int
    start: int
    rows: int
    digest: int | None
    """Set if they cannot be divided: one row, or one group."""


@dataclass
class Crashes:
    """The calls during which attempts of one task died."""

    seen: set[Call] = field(default_factory=set)
    fatal: dict[Call, str] = field(default_factory=dict)
    """With the error. One crash could be bad luck, so these had two."""

    def add(self, call: Call, error: str) -> None:
        if call in self.seen and call.digest is not None:
            self.fatal[call] = error
        self.seen.add(call)


class Witness:
    """An actor that outlives a task, and knows which call it was in."""

    def __init__(self) -> None:
        self._call: Call | None = None

    def swap(self, call: Call | None) -> Call | None:
        before, self._call = self._call, call
        return before


class TooManyBadRows(Exception):
    pass


class Bisection:
    """Runs the stages of one attempt that may fail on a row, and keeps the rows that fail."""

    def __init__(self, tolerance: Tolerance, crashes: Crashes, witness: Any) -> None:
        self._tolerance = tolerance
        self._crashes = crashes
        self._witness = witness
        self._found: list[BadRow] = []
        self._count = 0

    def take(self) -> list[BadRow]:
        found, self._found = self._found, []
        return found

    def run(self, position: int, stage: Stage, task: int, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        start = 0
        for chunk in chunks:
            # One result for each batch, however it was divided, so that every attempt cuts the same blocks.
            survivors = (
                self._survivors(position, stage, task, chunk, start)
                if stage.calls_user
                else self._evaluated(stage, task, chunk)
            )
            if made := list(survivors):
                yield provenance.merge(made)
            start += len(chunk.table)

    def _evaluated(self, stage: Stage, task: int, chunk: Chunk) -> Iterator[Chunk]:
        """An expression that fails on no rows at all, as for a missing column, is itself at fault."""
        rows = len(chunk.table)
        try:
            (table,) = stage.run(iter([chunk.table]), task)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        else:
            yield Chunk(table, chunk.files) if stage.keeps_rows else provenance.derived(table, chunk)
            return
        (empty,) = stage.run(iter([chunk.table.slice(0, 0)]), task)
        if rows <= 1:
            self._set_aside(stage, chunk, failure)
            yield Chunk(empty)
            return
        for low, high in itertools.pairwise(tables.even_cuts(rows, 2)):
            yield from self._evaluated(stage, task, provenance.cut(chunk, low, high - low))

    def _survivors(self, position: int, stage: Stage, task: int, chunk: Chunk, start: int) -> Iterator[Chunk]:
        rows = len(chunk.table)
        by = getattr(stage, "by", None)
        edges: Any = keys.run_edges(chunk.table, by) if by is not None and rows else range(rows + 1)
        units = len(edges) - 1
        watched = units == 1 and (self._witness is not None or self._crashes.seen)
        call = Call(position, start, rows, digests.of_table(chunk.table) if watched else None)
        if call in self._crashes.fatal:
            self._set_aside(stage, chunk, self._crashes.fatal[call])
            return
        parts = _PARTS_AFTER_A_CRASH
        if units <= 1 or call not in self._crashes.seen:
            outcome = self._outcome(stage, task, chunk.table, call, retry=units <= 1)
            if not isinstance(outcome, Exception):
                yield from [provenance.derived(tables.concat(outcome), chunk)] if outcome else []
                return
            if units <= 1:
                self._set_aside(stage, chunk, f"{type(outcome).__name__}: {outcome}")
                return
            parts = 2
        for low, high in itertools.pairwise(edges[cut] for cut in tables.even_cuts(units, min(parts, units))):
            yield from self._survivors(
                position, stage, task, provenance.cut(chunk, low, high - low), start + low
            )

    def _outcome(
        self, stage: Stage, task: int, table: pa.Table, call: Call, retry: bool
    ) -> list[pa.Table] | Exception:
        failed = 0
        while True:
            self._tell(call)
            try:
                outcome: list[pa.Table] | Exception = list(stage.run(iter([table]), task))
            except Exception as error:
                outcome, failed = error, failed + 1
            self._tell(None)
            if (
                isinstance(outcome, list)
                or not retry
                or 0 <= self._tolerance.retries_for(outcome, stage) < failed
            ):
                return outcome
            time.sleep(failures.RETRY.delay(failed))

    def _tell(self, call: Call | None) -> None:
        if self._witness is not None:
            obsray.get(self._witness.swap.options(enable_task_events=False).remote(call))

    def _set_aside(self, stage: Stage, chunk: Chunk, error: str) -> None:
        for part in provenance.by_file(chunk):
            path = part.files[0] if len(part.files) == 1 else None
            text = f"{error} (it failed{provenance.describe(part.files)})" if len(part.files) > 1 else error
            text = text.encode(errors="backslashreplace").decode()
            for row in batches.to_rows(part.table):
                self._found.append(BadRow(stage.name, path, _json(row), text))
        self._count += len(chunk.table)
        if self._tolerance.max_bad_rows is not None and self._count > self._tolerance.max_bad_rows:
            raise TooManyBadRows


def _json(row: Any) -> str:
    return json.dumps(_plain(row), ensure_ascii=False).encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "isoformat"):
        return value.isoformat()
    timeless = hasattr(value, "dtype") and value.dtype.kind not in "mM"
    return _plain(value.tolist()) if timeless else str(value)
