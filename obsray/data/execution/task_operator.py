"""The operator that runs work and gathers the blocks that come back."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

import obsray
from obsray.data.exceptions import ExecutionError
from obsray.data.execution.feeds import Feed
from obsray.data.execution.launchers import Launcher
from obsray.data.execution.operators import Allowance, Operator
from obsray.data.execution.pieces import Piece, Work
from obsray.data.execution.stats import StageStats
from obsray.data.execution.task import Assignment, Report

_QUIET_WAIT = 2.0
"""A shorter wait for resources is not worth a word."""


@dataclass(eq=False)
class _Task:
    work: Work | None
    assignment: Assignment | None
    final: bool
    stream: Any = None
    borrowed: bool = False
    reported_at: float | None = None
    """`None` until it has started."""
    report: Report = field(default_factory=Report)
    expected: deque[Piece] = field(default_factory=deque)
    """Described by the last report, and not yet passed on."""
    held: list[Piece] = field(default_factory=list)
    """Blocks that wait for those of earlier tasks."""
    rows: int = 0
    last_ref: Any = None


class TaskOperator(Operator):
    def __init__(
        self,
        feed: Feed,
        launcher: Launcher,
        ordered: bool,
        check_file: Callable[[str, pa.Schema], None] | None = None,
    ) -> None:
        super().__init__(launcher.name, feed.inputs)
        self.launcher = launcher
        self.stats.row_by_row = frozenset(stage.name for stage in launcher.recipe.stages if stage.row_by_row)
        self._feed = feed
        self._ordered = ordered
        self._check_file = check_file
        self._order: deque[_Task] = deque()
        self._running: dict[Any, _Task] = {}
        self._stages: dict[tuple[int, str], StageStats] = {}
        self._held_bytes = 0
        self._finals = 0
        self._idle_for = 0.0
        self._worked = 0.0

    def _is_full(self, allowance: Allowance) -> bool:
        return self.outputs.nbytes + self._held_bytes >= allowance.queue_bytes and self._feed.final

    def advance(self, allowance: Allowance) -> None:
        feed = self._feed
        feed.poll(idle=not self._order)
        while feed.ready and not self._is_full(allowance):
            self.stats.state = "RUNNING"
            if not self.launcher.has_room(len(self._running), allowance):
                break
            self._start(feed.pop())
            feed.poll(idle=False)
        self.stats.slots, self.stats.limited_by = self.launcher.slots, self.launcher.limited_by
        self.stats.finished_tasks = self.stats.tasks - len(self._running)
        self.stats.planned_tasks = None if feed.left is None else self.stats.tasks + feed.left
        if feed.exhausted and not self._order:
            self.end("FINISHED")

    def _start(self, work: Work) -> None:
        final = self._feed.final
        windows = [(piece.offset, piece.rows, piece.files) for piece in work.inputs]
        whole = not final or (work.whole and not self.launcher.recipe.stages)
        assignment = Assignment(self._finals, work.source, windows, whole, self._check_file is not None)
        self._finals += final
        self.stats.tasks += 1
        self._order.append(_Task(work, assignment, final))
        self._launch(self._order[-1])

    def _launch(self, task: _Task) -> None:
        assert task.work is not None and task.assignment is not None
        task.stream = self.launcher.launch(task.assignment, [p.block for p in task.work.inputs], task.final)
        task.borrowed = self.launcher.borrowing
        self._running[task.stream] = task

    def borrow(self, allowance: Allowance) -> bool:
        """Submit the tasks that have not started again, now without reserving a CPU."""
        stuck = [task for task in self._running.values() if task.reported_at is None and not task.borrowed]
        if not stuck or not self.launcher.can_borrow(allowance):
            return False
        self.launcher.has_room(0, allowance)
        for task in stuck[: self.launcher.slots]:
            obsray.cancel(task.stream)
            del self._running[task.stream]
            self._launch(task)
        return True

    def _read_from(self, allowance: Allowance) -> list[_Task]:
        """Back-pressure: a task that is not read from pauses."""
        if not self._is_full(allowance):
            return list(self._running.values())
        first = self._order[0] if self._order and self.outputs.nbytes < allowance.queue_bytes else None
        return [
            task
            for task in self._running.values()
            if task is first or task.reported_at is None or task.expected or task.report.rows is not None
        ]

    def awaited(self, allowance: Allowance) -> list[Any]:
        return [*(task.stream for task in self._read_from(allowance)), *self.launcher.awaited()]

    def is_active(self, allowance: Allowance) -> bool:
        return any(task.reported_at is not None for task in self._read_from(allowance))

    def receive(self, ready: Any) -> None:
        task = self._running.get(ready)
        if task is None:
            self.launcher.receive(ready)
            return
        self.stats.failed_task = ready.completed().task_id().hex()
        ref = next(ready, None)
        if ref is None:
            self._finish(task)
        elif task.expected:
            task.last_ref = ref
            self._deliver(task, replace(task.expected.popleft(), block=ref))
        else:
            self._read_report(task, obsray.get(ref))
        while task.expected and task.expected[0].block is not None:
            self._deliver(task, task.expected.popleft())
        self._release()
        self.stats.failed_task = None

    def _read_report(self, task: _Task, report: Any) -> None:
        if not isinstance(report, Report):
            raise self._not_repeatable()
        for sign, stages in ((1, report.stages), (-1, task.report.stages)):
            for position, stage in enumerate(stages):
                self._stages.setdefault((position, stage.name), StageStats(stage.name)).add(stage, sign)
        self.stats.stages = list(self._stages.values())
        for file, schema in report.file_schemas[len(task.report.file_schemas) :]:
            assert self._check_file is not None
            self._check_file(file, schema)
        task.expected.extend(report.pieces)
        task.report, task.reported_at, task.last_ref = replace(report, pieces=[]), time.monotonic(), None

    def _not_repeatable(self) -> ExecutionError:
        return ExecutionError(
            f"a task of {self.stats.name} was run again after a failure, and gave other blocks than "
            "before. Make its function deterministic."
        )

    def _deliver(self, task: _Task, piece: Piece) -> None:
        assert task.work is not None
        task.rows += piece.rows
        pieces = piece.divided(task.work.divide)
        if task.final and not self._ordered:
            self.emit(pieces)
        else:
            task.held += pieces
            self._held_bytes += sum(piece.nbytes for piece in pieces)

    def _finish(self, task: _Task) -> None:
        # What was taken for the last block is the task's error, if it failed just then.
        obsray.get(task.stream.completed())
        if task.report.rows != task.rows:
            if task.last_ref is not None:
                obsray.get(task.last_ref)
            raise self._not_repeatable()
        self.launcher.finished(task.stream)
        del self._running[task.stream]
        task.work = task.assignment = task.stream = task.last_ref = None

    def _release(self) -> None:
        while self._order:
            task = self._order[0]
            self._held_bytes -= sum(piece.nbytes for piece in task.held)
            (self.emit if task.final else self._feed.collect)(task.held)
            task.held = []
            if task.stream is not None:
                return
            self._order.popleft()

    def account(self, elapsed: float, waited: float, allowance: Allowance) -> None:
        """`elapsed` seconds have passed, `waited` of them in the executor and not in its consumer."""
        stats, now = self.stats, time.monotonic()
        started = [task.reported_at for task in self._running.values() if task.reported_at is not None]
        full = self._is_full(allowance)
        stats.seconds += elapsed
        stats.running, stats.queued_bytes = len(started), self.outputs.nbytes + self._held_bytes
        if full:
            stats.held_back_seconds += elapsed
        stats.unreported_seconds = (
            0.0 if full else sum(min(now - at, self._worked + waited) for at in started)
        )
        self._worked = 0.0 if full else self._worked + waited
        if started or not (self._running or (self._feed.ready and not full)):
            self._idle_for, stats.wait = 0.0, None
            return
        self._idle_for += waited
        stats.starting_seconds += waited
        if self._idle_for >= _QUIET_WAIT:
            stats.waited_seconds += self._idle_for if stats.wait is None else waited
            first = next(iter(self._running), None)
            stats.wait = stats.wait or self.launcher.wait(
                allowance, first and first.completed().task_id().hex()
            )

    def end(self, state: str) -> None:
        streams = list(self._running)
        self._running.clear()
        self._order.clear()
        self._feed.clear()
        self.stats.running, self.stats.queued_bytes, self.stats.unreported_seconds = 0, 0, 0.0
        if obsray.is_initialized():
            for stream in streams:
                obsray.cancel(stream)
            self.launcher.close(finished=state == "FINISHED")
        super().end(state)
