"""The operator that runs work, runs it again if it must, and gathers the blocks that come back."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

import obsray
from obsray.base import formatting
from obsray.base.exceptions import RayError
from obsray.data.blocks import digests, provenance
from obsray.data.execution import retrying
from obsray.data.execution.attempts import Attempt, Task
from obsray.data.execution.feeds import Feed
from obsray.data.execution.launchers import Job
from obsray.data.execution.losses import Losses
from obsray.data.execution.operators import Allowance, Operator
from obsray.data.execution.reporter import error_text
from obsray.data.execution.retrying import Fate
from obsray.data.execution.task import Assignment, Report, written
from obsray.data.work.lineage import Block, Lineage
from obsray.data.work.pieces import UNIT_BITS, Piece, Work
from obsray.data.work.stats import Incident, StageStats

_QUIET_WAIT = 2.0
"""A shorter wait for resources is not worth a word."""


class TaskOperator(Operator):
    """`ordered` gives all blocks in the order of their tasks. Without it, those of one unit still are."""

    def __init__(
        self,
        feed: Feed,
        job: Job,
        losses: Losses,
        ordered: bool,
        check_file: Callable[[str, pa.Schema], None] | None = None,
    ) -> None:
        super().__init__(job.name, feed.inputs)
        self.launcher = job.launcher()
        self.stats.row_by_row = frozenset(stage.name for stage in job.recipe.stages if stage.row_by_row)
        self.abandoned: list[Any] = []
        """For each attempt of a write whose result is not used, a reference that is ready when it has ended."""
        self._job = job
        self._feed = feed
        self._losses = losses
        self._ordered = ordered
        self._check_file = check_file
        self._queues: dict[object, deque[Task | Piece]] = {}
        """Tasks whose blocks must be given in order, and the closing pieces between them."""
        self._running: dict[Any, Task] = {}
        self._waiting: list[Task] = []
        """To be launched once their inputs exist."""
        self._stages: dict[tuple[int, str], StageStats] = {}
        self._held_bytes = 0
        self._finals: Counter[int | None] = Counter()
        self._idle_for = 0.0
        self._worked = 0.0

    def _is_full(self, allowance: Allowance) -> bool:
        over = self.outputs.nbytes + self._held_bytes >= allowance.queue_bytes
        return over and self._feed.final and not allowance.recovering

    def _takes_more(self, allowance: Allowance) -> bool:
        held_up = (
            allowance.recovering or self._waiting or self._is_full(allowance) or self.is_ahead(allowance)
        )
        return self._feed.ready and not held_up

    def advance(self, allowance: Allowance) -> None:
        feed = self._feed
        for task in [task for task in self._waiting if task.can_start]:
            self.stats.state = "RUNNING"
            if not self.launcher.has_room(len(self._running), allowance):
                break
            self._waiting.remove(task)
            self._launch(task)
        feed.poll(idle=not self._queues)
        self.stats.untold += feed.noticed
        feed.noticed.clear()
        while self._takes_more(allowance):
            self.stats.state = "RUNNING"
            if not feed.first.closes and not self.launcher.has_room(len(self._running), allowance):
                break
            self._start(feed.pop())
            feed.poll(idle=False)
        self.stats.slots, self.stats.limited_by = self.launcher.slots, self.launcher.limited_by
        self.stats.planned_tasks = None if feed.left is None else self.stats.tasks + feed.left
        if feed.exhausted and not (self._queues or self._running or self._waiting):
            self.end("FINISHED")

    def _start(self, work: Work) -> None:
        if work.closes:
            self._queues.setdefault(self._queue_of(work.unit), deque()).append(Piece.closing(work.closes))
            self._release(self._queue_of(work.unit))
            return
        final, inputs = self._feed.final, [piece.block for piece in work.inputs]
        task = Task(Lineage(self._job, self._assign(work), inputs, final), inputs, work.divide, work.unit)
        self._finals[work.unit] += final
        self.stats.tasks += 1
        self._queues.setdefault(self._queue_of(task.unit, task), deque()).append(task)
        if task.can_start:
            self._launch(task)
        else:
            self._waiting.append(task)

    def _assign(self, work: Work) -> Assignment:
        final, recipe, number = self._feed.final, self._job.recipe, self._finals[work.unit]
        repeatable = not final or (recipe.repeatable and not recipe.stages)
        return Assignment(
            index=number if work.unit is None else work.unit + (number << UNIT_BITS),
            source=work.source,
            windows=[(p.offset, p.rows, provenance.window(p.files, p.offset, p.rows)) for p in work.inputs],
            whole=not final or recipe.writes or (work.whole and not recipe.stages),
            reads_files=self._check_file is not None,
            inline=work.inline or (final and recipe.writes),
            inputs_digest=digests.of_text(work.identity()) if repeatable else None,
        )

    def _queue_of(self, unit: int | None, task: Task | None = None) -> object:
        if self._ordered or (task is not None and not task.lineage.final):
            return None
        return task if unit is None else unit

    def _launch(self, task: Task) -> None:
        values, lineage = [block.value for block in task.inputs], task.lineage
        assignment = replace(lineage.assignment, witness=task.witness) if task.witness else lineage.assignment
        stream = self.launcher.launch(assignment, values, lineage.final)
        task.attempt = Attempt(stream, values, self.launcher.borrowing)
        self._running[stream] = task

    def missing(self) -> Iterator[Block]:
        """The lost blocks that its tasks wait for."""
        return (block for task in self._waiting for block in task.inputs if block.lost)

    def rebuild(self, lineage: Lineage) -> Task:
        task = Task(lineage, lineage.inputs(), rebuilds=True, given=len(lineage.digests))
        self._waiting.append(task)
        self.stats.rebuilds += 1
        message = (
            f"Task {lineage.assignment.index} runs again, since a block that it made is needed and gone."
        )
        self.stats.untold.append(Incident("rebuilding", message))
        return task

    @property
    def has_work(self) -> bool:
        """Whether a task runs or could, leaving aside new work."""
        return bool(self._running) or any(task.can_start for task in self._waiting)

    def _attempts(self) -> list[Attempt]:
        return [task.attempt for task in self._running.values() if task.attempt is not None]

    def borrow(self, allowance: Allowance) -> bool:
        """Submit the tasks that have not started again, now without reserving a CPU."""
        stuck = [one for one in self._attempts() if one.reported_at is None and not one.borrowed]
        if not stuck or not self.launcher.can_borrow(allowance):
            return False
        self.launcher.has_room(0, allowance)
        for attempt in stuck[: self.launcher.slots]:
            task = self._abandon(attempt)
            if task.can_start:
                self._launch(task)
            else:
                self._waiting.append(task)
        return True

    def _abandon(self, attempt: Attempt) -> Task:
        task = self._running.pop(attempt.stream)
        obsray.cancel(attempt.stream)
        if task.lineage.final and task.lineage.assignment.inline:
            self.abandoned.append(attempt.stream.completed())
        task.attempt = None
        return task

    def _read_from(self, allowance: Allowance) -> list[Attempt]:
        """Back-pressure: a task that is not read from pauses."""
        if not self._is_full(allowance):
            return self._attempts()
        # Held blocks wait for the first task of their queue, which may need a worker that a paused task has.
        room = self.outputs.nbytes < allowance.queue_bytes
        firsts = [queue[0] for queue in self._queues.values() if isinstance(queue[0], Task)] if room else []
        if any(task.attempt is None or (task.failures and not task.attempt.reported_at) for task in firsts):
            return self._attempts()
        leading = {task.attempt for task in firsts}
        return [
            one
            for one in self._attempts()
            if one in leading or one.reported_at is None or one.expected or one.report.last
        ]

    def awaited(self, allowance: Allowance) -> list[Any]:
        return [*(attempt.stream for attempt in self._read_from(allowance)), *self.launcher.awaited()]

    def is_active(self, allowance: Allowance) -> bool:
        return any(attempt.reported_at is not None for attempt in self._read_from(allowance))

    def receive(self, ready: Any) -> None:
        task = self._running.get(ready)
        if task is None or task.attempt is None:
            self.launcher.receive(ready)
            return
        attempt, before = task.attempt, task.held_bytes
        self.stats.failed_task = attempt.task_id
        ref = next(ready, None)
        if ref is not None and attempt.expected:
            # This may be the task's error. Whoever reads it then finds the block lost.
            task.receive(attempt.expected.popleft(), ref)
        else:
            self._read(task, attempt, ref)
        while task.attempt is attempt and attempt.expected and not attempt.expected[0].block.lost:
            piece = attempt.expected.popleft()
            task.receive(piece, piece.block.value)
        if (
            task.rebuilds
            and task.attempt is attempt
            and attempt.blocks >= task.given
            and not attempt.report.last
        ):
            # Nobody has seen the blocks that it would go on to make.
            self.launcher.finished(attempt.stream)
            self._abandon(attempt).done = True
        self._held_bytes += task.held_bytes - before
        if not task.rebuilds:
            self._release(self._queue_of(task.unit, task))
        self.stats.failed_task = None

    def _read(self, task: Task, attempt: Attempt, ref: Any) -> None:
        """Take a report, or with `None` the attempt's end."""
        try:
            report = obsray.get(attempt.stream.completed() if ref is None else ref)
        except RayError as error:
            self.launcher.failed(attempt.stream, error)
            if not attempt.complete:
                self._failed(task, attempt, error)
                return
        else:
            if ref is not None:
                self._read_report(task, attempt, report)
                return
            self.launcher.finished(attempt.stream)
        task.check_all_repeated()
        for block in task.inputs:
            if block.lineage is not None:
                block.lineage.fruitless_rebuilds = 0
        del self._running[attempt.stream]
        task.bad_rows = attempt.bad_rows
        self._finish(task)

    def _finish(self, task: Task) -> None:
        task.done, task.attempt, task.inputs, task.witness = True, None, [], None
        self.stats.finished_tasks += not task.rebuilds

    def _read_report(self, task: Task, attempt: Attempt, report: Report) -> None:
        if not task.rebuilds or not self.stats.tasks:
            self._tally(report.stages, 1)
            self._tally(attempt.report.stages, -1)
        if self._check_file is not None:
            for file, schema in report.file_schemas[len(attempt.report.file_schemas) :]:
                self._check_file(file, schema)
        attempt.read(report)
        task.lineage.node = report.node or task.lineage.node
        if report.gave_up:
            if not task.rebuilds:
                task.bad_rows = attempt.bad_rows
                self._give(task)
            raise task.not_repeatable()

    def _tally(self, stages: list[StageStats], sign: int) -> None:
        for position, stage in enumerate(stages):
            self._stages.setdefault((position, stage.name), StageStats(stage.name)).add(stage, sign)
        self.stats.stages = list(self._stages.values())

    def _failed(self, task: Task, attempt: Attempt, error: Exception) -> None:
        fate = retrying.decide(task, attempt, error, self._losses)
        if fate is Fate.FAIL:
            raise error
        if fate is Fate.DROP:
            self._abandon(attempt)
            self._finish(task)
            self.stats.errored_blocks += 1
            self.stats.untold.append(Incident("errored_block", error_text(error), attempt.task_id))
            return
        self._abandon(attempt).take_back()
        self._waiting.append(task)
        if not task.rebuilds:
            # Its time was spent, but its rows will be counted again.
            self._tally([replace(stage, seconds=0, cpu_seconds=0) for stage in attempt.report.stages], -1)
        self.stats.retries += 1
        message = error_text(error) if fate is Fate.RETRY else "One of its input blocks was lost."
        self.stats.untold.append(Incident("retried", message, attempt.task_id))

    def _release(self, key: object) -> None:
        queue = self._queues[key]
        while queue:
            first = queue[0]
            if isinstance(first, Piece):
                self.emit([first])
            else:
                # An exchange uses a round's blocks only when all are there, so a retry may still replace them.
                if first.lineage.final or first.done:
                    self._give(first)
                if not first.done:
                    return
            queue.popleft()
        del self._queues[key]

    def _give(self, task: Task) -> None:
        self._held_bytes -= task.held_bytes
        pieces, bad_rows = task.give()
        if bad_rows:
            self.stats.bad_rows += len(bad_rows)
            first = bad_rows[0]
            where = f" from {first.path}" if first.path else ""
            message = (
                f"{formatting.count(len(bad_rows), 'row')} failed. The first{where}: {first.error[:1000]}"
            )
            self.stats.untold.append(Incident("bad_rows", message))
            self._losses.add(bad_rows, task.unit)
        (self.emit if task.lineage.final else self._feed.collect)(pieces)

    def _count(self, piece: Piece) -> None:
        if self._job.recipe.writes:
            rows, nbytes = written(piece.fetch())
            piece = replace(piece, rows=rows, nbytes=nbytes)
        super()._count(piece)

    def account(self, elapsed: float, waited: float, allowance: Allowance) -> None:
        """`elapsed` seconds have passed, `waited` of them in the executor and not in its consumer."""
        stats, now, attempts = self.stats, time.monotonic(), self._attempts()
        started = [attempt.reported_at for attempt in attempts if attempt.reported_at is not None]
        full = self._is_full(allowance)
        stats.seconds += elapsed
        stats.running, stats.queued_bytes = len(started), self.outputs.nbytes + self._held_bytes
        if full:
            stats.held_back_seconds += elapsed
        stats.unreported_seconds = (
            0.0 if full else sum(min(now - at, self._worked + waited) for at in started)
        )
        self._worked = 0.0 if full else self._worked + waited
        if started or not (self.has_work or self._takes_more(allowance)):
            self._idle_for, stats.wait = 0.0, None
            return
        self._idle_for += waited
        stats.starting_seconds += waited
        if self._idle_for >= _QUIET_WAIT:
            stats.waited_seconds += self._idle_for if stats.wait is None else waited
            stats.wait = stats.wait or self.launcher.wait(
                allowance, attempts[0].task_id if attempts else None
            )

    def end(self, state: str) -> None:
        attempts = self._attempts()
        self._queues.clear()
        self._waiting.clear()
        self._feed.clear()
        self.stats.running, self.stats.queued_bytes, self.stats.unreported_seconds = 0, 0, 0.0
        if obsray.is_initialized():
            for attempt in attempts:
                self._abandon(attempt)
            self.launcher.close(finished=state == "FINISHED")
        self._running.clear()
        super().end(state)
