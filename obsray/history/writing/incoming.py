"""Between two commits: drop duplicates, count what is missing, and sort the rest by kind. No I/O."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from obsray.base import formatting, ids
from obsray.history.journals import Chunk
from obsray.history.store import schema
from obsray.history.store.manifest import TABLES
from obsray.history.store.sequences import Sequences
from obsray.history.writing import columns
from obsray.history.writing.blocks import Block, EventParts
from obsray.history.writing.columns import Run
from obsray.history.writing.log_budget import LogBudget
from obsray.telemetry.profiling.samples import REPEAT_STACKS_AFTER
from obsray.telemetry.records import EventRecord, LogRecord, MetricRecord, Record, StackRecord, Writer

_REMEMBERED_STACKS = 100_000
_LOSSES = {
    "NO_ROOM": "found no room in its journal: the disk was full, or they were over 1 MiB",
    "UNREADABLE": "cannot be read from its journal",
    "HEAD_LOST": "went to an earlier head, whose history is not here",
}


@dataclass
class Batch:
    """Records that are about to be committed, each for the first and only time."""

    events: pa.Table
    logs: pa.Table
    spans: pa.Table
    metrics: list[tuple[Writer, MetricRecord]] = field(default_factory=list)
    ended: list[Writer] = field(default_factory=list)
    """Writers that were sealed, or whose node died. One may be named again in a later batch."""
    names: Counter[str] = field(default_factory=Counter)
    others: dict[str, pa.Table] = field(default_factory=dict)
    """Rows of the remaining tables."""
    blocks: list[Block] = field(default_factory=list)
    """The stretches of `events` that are just as a relay made them."""

    def tables(self) -> dict[str, pa.Table]:
        return {"events": self.events, "logs": self.logs, "spans": self.spans, **self.others}


class Incoming:
    """The records that have been taken since the last commit."""

    def __init__(
        self, sequences: Sequences, own: Writer, budget: LogBudget, clock: Callable[[], int]
    ) -> None:
        self.damage: list[tuple[str, bytes]] = []
        """Bytes that could not be read, each with a name, for the caller to set aside."""
        self.changed = False
        self.lacks_a_head = False
        """Whether an earlier head has taken records that are not in this history."""
        self._sequences, self._own, self._budget, self._clock = sequences, own, budget, clock
        self._own_next = 1
        self._runs: dict[str, list[Run]] = {table: [] for table in TABLES if table != "events"}
        self._events = EventParts()
        self._metrics: list[tuple[Writer, MetricRecord]] = []
        self._ended: list[Writer] = []
        self._stacks: dict[int, int] = {}

    def take_shipment(self, chunks: Sequence[Chunk], block: Block | None) -> None:
        """`block` has the events that the relay took out of the chunks."""
        repeated = [(chunk.writer.id, chunk.first, count) for chunk in chunks if (count := self.take(chunk))]
        if block is not None:
            self._events.add_block(block, {chunk.writer.id for chunk in chunks}, repeated)

    def take(self, chunk: Chunk) -> int:
        """Returns how many of its first numbers had been taken before."""
        self.changed = True
        writer, count = chunk.writer, len(chunk.records) + chunk.as_rows
        repeats, lost = self._sequences.take(writer, chunk.first, count)
        if lost:
            was_shipped = self.lacks_a_head and chunk.loss != "NO_ROOM" and not chunk.damage
            reason = "HEAD_LOST" if was_shipped else chunk.loss or "UNREADABLE"
            self._report_loss(writer, chunk.first - lost, lost, reason, chunk.damage)
        numbers: Sequence[int] = chunk.numbers if chunk.as_rows else range(chunk.first, chunk.first + count)
        start = bisect.bisect_left(numbers, chunk.first + repeats)
        if payloads := chunk.records[start:]:
            numbers, records = numbers[start:], columns.decode(payloads)
            self._sort(Run(writer, numbers, records))
            if not all(records):
                self._reject(writer, [(numbers[i], payloads[i]) for i, r in enumerate(records) if r is None])
        if chunk.sealed and self._sequences.seal(writer, chunk.uncertain):
            self.ended(writer)
            if chunk.uncertain:
                self.report_unknown_tail(writer, "the end of its journal is damaged")
        return repeats

    def submit(
        self, writer: Writer, records: Sequence[Record], inferred: bool = False, lost: int = 0
    ) -> None:
        """Records that come from no journal, and so are numbered here. `lost` others were unreadable."""
        self.changed = True
        progress = self._sequences.writers.get(writer.id)
        first = progress.next if progress else 1
        self._sequences.take(writer, first + lost, len(records))
        self._sort(Run(writer, range(first + lost, first + lost + len(records)), records, inferred))

    def write(self, events: Sequence[EventRecord], inferred: bool = False) -> None:
        """The pipeline's own events. They skip the journal, so that they are committed with their cause."""
        if events:
            self.changed = True
            numbers = range(self._own_next, self._own_next + len(events))
            self._own_next = numbers.stop
            self._sequences.numbered += len(events)
            self._events.add_run(Run(self._own, numbers, events, inferred))

    def ended(self, writer: Writer) -> None:
        self.changed = True
        self._ended.append(writer)

    def gap(
        self,
        reason: str,
        message: str,
        about: Writer | None = None,
        worker_id: str | None = None,
        **attributes: Any,
    ) -> None:
        event = EventRecord(
            self._clock(), "telemetry.gap", None, worker_id=worker_id, reason=reason, message=message
        )
        if about is not None:
            event.job_id, event.node_id, event.worker_id = about.job_id, about.node_id, about.worker_id
            attributes |= {"writer": about.id, "source": about.source}
        event.attributes = attributes
        self.write([event])

    def report_unknown_tail(self, writer: Writer, why: str) -> None:
        message = f"the last records of {writer.source} {ids.short(writer.id)} may be missing: {why}"
        self.gap("UNKNOWN_TAIL", message, writer, kind="records", count=0)

    def report_cuts(self, now: float, everything: bool = False) -> None:
        for process, count in self._budget.take_cuts(now, everything).items():
            message = (
                f"{count} log lines of process {ids.short(process)} were cut: it passed OBSRAY_LOG_BUDGET"
            )
            self.gap("LOG_BUDGET", message, worker_id=process, kind="logs", count=count)

    def drain(self, next_cursor: Callable[[str], int]) -> Batch:
        """Everything taken since the last call, as rows."""
        rows = {table: self._rows(table, runs, next_cursor(table)) for table, runs in self._runs.items()}
        # Events come last, since a record that does not fit adds one.
        events, blocks = self._events.drain(next_cursor("events"), functools.partial(self._rows, "events"))
        batch = Batch(
            events,
            rows.pop("logs"),
            rows.pop("spans"),
            self._metrics,
            self._ended,
            others=rows,
            blocks=blocks,
        )
        self._runs, self._metrics, self._ended = {table: [] for table in self._runs}, [], []
        self.changed = False
        return batch

    def _rows(self, table: str, runs: list[Run], first_cursor: int) -> pa.Table:
        try:
            return columns.rows_of(table, runs, first_cursor) if runs else schema.empty(table)
        except (OverflowError, pa.ArrowInvalid):
            kept = []
            for run in runs:
                fitting = list(map(columns.fits, run.records))
                kept += [run.only(fitting)] * any(fitting)
                self._reject(
                    run.writer, [(n, b"") for n, ok in zip(run.numbers, fitting, strict=True) if not ok]
                )
            return columns.rows_of(table, kept, first_cursor) if kept else schema.empty(table)

    def _keep(self, table: str, run: Run, wanted: Sequence[bool]) -> None:
        if any(wanted):
            (self._events.add_run if table == "events" else self._runs[table].append)(run.only(wanted))

    def _sort(self, run: Run) -> None:
        writer, records = run.writer, run.records
        kinds = list(map(type, records))
        if kinds and kinds.count(EventRecord) == len(kinds):
            return self._events.add_run(run)
        for kind in set(kinds):
            if kind is MetricRecord:
                updates = [(writer, record) for record in records if isinstance(record, MetricRecord)]
                self._metrics += updates
                self._sequences.metric_updates += len(updates)
            elif kind is LogRecord:
                admitted = [
                    isinstance(line, LogRecord) and self._budget.admits(line.worker_id or writer.id, line)
                    for line in records
                ]
                self._sequences.logs_cut += kinds.count(LogRecord) - sum(admitted)
                self._keep("logs", run, admitted)
            elif kind is StackRecord:
                fresh = [isinstance(stack, StackRecord) and self._is_new(stack) for stack in records]
                self._sequences.repeated_stacks += kinds.count(StackRecord) - sum(fresh)
                self._keep("stacks", run, fresh)
            elif kind in columns.TABLE_OF:
                self._keep(columns.TABLE_OF[kind], run, [found is kind for found in kinds])

    def _is_new(self, stack: StackRecord) -> bool:
        """Every process that sees a stack writes it. It is stored once in a while, so that old copies can expire."""
        if abs(stack.time - self._stacks.get(stack.stack_id, 0)) < REPEAT_STACKS_AFTER:
            return False
        if len(self._stacks) >= _REMEMBERED_STACKS:
            self._stacks.clear()
        self._stacks[stack.stack_id] = stack.time
        return True

    def _reject(self, writer: Writer, rejected: Sequence[tuple[int, bytes]]) -> None:
        if rejected:
            self._sequences.lost += len(rejected)
            damage = b"".join(payload for _, payload in rejected[:16])
            self._report_loss(writer, rejected[0][0], len(rejected), "UNREADABLE", damage, rejected[-1][0])

    def _report_loss(
        self, writer: Writer, first: int, count: int, reason: str, damage: bytes, last: int | None = None
    ) -> None:
        why = _LOSSES.get(reason, "are missing")
        message = f"{formatting.count(count, 'record')} of {writer.source} {ids.short(writer.id)} {why}"
        self.gap(
            reason, message, writer, kind="records", count=count, first=first, last=last or first + count - 1
        )
        if damage:
            self.damage.append((f"{writer.id}-{first}", damage))
