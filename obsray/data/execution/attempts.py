"""A task as its operator sees it: which blocks it has given, over all its attempts."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

from obsray.data.exceptions import ExecutionError
from obsray.data.execution.bisection import BadRow
from obsray.data.execution.task import Report
from obsray.data.work.lineage import Block, Lineage
from obsray.data.work.pieces import Piece


@dataclass(eq=False)
class Attempt:
    """One run of a task, and how much of its stream has been read."""

    stream: Any
    sent: list[Any]
    """The values that the input blocks had when it was launched."""
    borrowed: bool
    reported_at: float | None = None
    """`None` until it has started."""
    report: Report = field(default_factory=Report)
    expected: deque[Piece] = field(default_factory=deque)
    """Described by the last report, and not yet received."""
    blocks: int = 0
    bad_rows: list[BadRow] = field(default_factory=list)
    complete: bool = False
    """Everything that it makes has arrived, in reports, so that nothing can go wrong any more."""

    @property
    def task_id(self) -> str:
        return str(self.stream.completed().task_id().hex())

    def read(self, report: Report) -> None:
        self.expected.extend(report.pieces)
        self.bad_rows += report.bad_rows
        self.complete = report.last and not any(piece.block.lost for piece in report.pieces)
        self.report, self.reported_at = replace(report, pieces=[], bad_rows=[]), time.monotonic()


@dataclass(eq=False)
class Task:
    """A block is given once. A later attempt must repeat those that were given, and may differ after them."""

    lineage: Lineage
    inputs: list[Block]
    divide: int = 1
    unit: int | None = None
    rebuilds: bool = False
    """It has run before, and only replaces lost blocks."""
    attempt: Attempt | None = None
    done: bool = False
    held: list[Piece] = field(default_factory=list)
    """Blocks that wait for those of earlier tasks. They are not given yet."""
    held_bytes: int = 0
    given: int = 0
    bad_rows: list[BadRow] = field(default_factory=list)
    """Those among the rows that its blocks so far were made from."""
    bad_rows_given: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    not_before: float = 0.0
    witness: Any = None

    @property
    def can_start(self) -> bool:
        return not any(block.lost for block in self.inputs) and self.not_before <= time.monotonic()

    def receive(self, piece: Piece, value: Any) -> None:
        """The attempt's next block."""
        assert self.attempt is not None
        index, lineage = self.attempt.blocks, self.lineage
        self.attempt.blocks += 1
        if index >= self.given:
            if not self.rebuilds:
                block = lineage.add(value, piece.block.digest)
                self.held += (
                    replace(p, unit=self.unit) for p in replace(piece, block=block).divided(self.divide)
                )
                self.held_bytes += piece.nbytes
                self.bad_rows = self.attempt.bad_rows[:]
            return
        known = lineage.used(index)
        if [piece.block.digest] == lineage.digests[index : index + 1]:
            if known is not None and known.stored:
                known.value = value
        elif not self.rebuilds or (known is not None and known.lost):
            raise self.not_repeatable()

    def give(self) -> tuple[list[Piece], list[BadRow]]:
        pieces, bad_rows = self.held, self.bad_rows[self.bad_rows_given :]
        self.held, self.held_bytes, self.given = [], 0, len(self.lineage.digests)
        self.bad_rows_given += len(bad_rows)
        return pieces, bad_rows

    def take_back(self) -> None:
        """Forget the blocks of a failed attempt that nobody has seen."""
        if not self.rebuilds:
            self.held, self.held_bytes, self.bad_rows = [], 0, []
            del self.lineage.digests[self.given :]

    def check_all_repeated(self) -> None:
        assert self.attempt is not None
        for index in range(self.attempt.blocks, self.given):
            if not self.rebuilds or ((known := self.lineage.used(index)) is not None and known.lost):
                raise self.not_repeatable()

    def not_repeatable(self) -> ExecutionError:
        why = "a block that it had made was lost" if self.rebuilds else "it failed"
        return ExecutionError(
            f"a task of {self.lineage.job.name} ran again because {why}, and gave other rows than the first "
            "time. Some of the first ones were already passed on, so going on could lose or repeat rows. Make "
            "its functions repeatable (seed random numbers from the rows, and use no clock), and do not change "
            "its input files while it runs."
        )
