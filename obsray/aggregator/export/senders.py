"""A sender takes one kind of record to one sink, on a thread and with retries of its own."""

import random
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import pyarrow as pa

from obsray.aggregator.export import pacing
from obsray.aggregator.export.batches import Route, RowBatch, Unencodable
from obsray.aggregator.export.errands import Errand, Errands, Outcome
from obsray.aggregator.export.interface import Batch, Exporter, Refused, Signal, TooLarge, Unavailable
from obsray.aggregator.export.resource import Resources
from obsray.aggregator.export.sinks import describe
from obsray.aggregator.export.tracker import Tracker
from obsray.base import formatting
from obsray.history.store.snapshot import Snapshot

_READ_ROWS = 24_000
_LINGER = 0.2
"""Between two batches that are not full, so that a steady trickle does not cost a request a record."""
_HURRIED_DELAY = 0.25


@dataclass(frozen=True)
class Destination:
    """What the senders of a sink share."""

    exporter: Exporter
    tracker: Tracker
    turns: dict[Signal, threading.Lock]
    changed: threading.Event
    """Set at each step, for whoever waits for the senders to finish."""


class Sender(ABC):
    """Sends batches on its own thread. Other threads only wake, hurry and stop it, and ask how it is doing."""

    def __init__(self, name: str, signal: Signal, destination: Destination) -> None:
        self.name = name
        self.signal = signal
        self.advanced_at = 0.0
        """When it last got somewhere, by the monotonic clock."""
        self.failures = 0
        self._destination = destination
        self._tracker = destination.tracker
        self._asked_at: float | None = None
        self._asked_lock = threading.Lock()
        self._limit = pacing.BatchLimit()
        self._woken, self._hurried, self._stopped = threading.Event(), threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"export-{name}", daemon=True)

    @abstractmethod
    def owes(self) -> bool: ...

    @abstractmethod
    def _step(self) -> None:
        """Send one batch, or wait for there to be one."""

    def wake(self) -> None:
        self._woken.set()

    def hurry(self) -> None:
        self._hurried.set()
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self.hurry()

    def report_silence(self, limit: float) -> None:
        """Count the sink as down if it has held a batch for `limit` seconds. Its answer ends that."""
        with self._asked_lock:
            if self._asked_at is not None and time.monotonic() - self._asked_at > limit:
                why = f"its exporter has not returned for over {formatting.seconds(limit)}"
                self._tracker.failed(self.name, self.signal, why, is_outage=True)

    def _export(self, batch: Batch, timed: bool) -> None:
        with self._destination.turns[self.signal]:
            self._asked_at = time.monotonic() if timed else None
            try:
                self._destination.exporter.export(batch)
            finally:
                with self._asked_lock:
                    self._asked_at = None

    def _run(self) -> None:
        jitter = random.Random()
        while not self._stopped.is_set():
            try:
                self._step()
            except BaseException as error:  # Even a plug-in that calls `sys.exit` is tried again.
                if self._stopped.is_set():
                    return
                self.failures += 1
                # One failure is often just a kept-alive connection that the other end has closed.
                why = describe(error, plain=Unavailable)
                self._tracker.failed(self.name, self.signal, why, is_outage=self.failures > 1)
                asked = error.retry_after if isinstance(error, Unavailable) else None
                delay = pacing.retry_delay(self.failures, asked, jitter.random())
                if asked:
                    self._stopped.wait(delay)
                elif self._hurried.wait(delay):
                    self._stopped.wait(min(delay, _HURRIED_DELAY))
            self._destination.changed.set()

    def _send(self, batch: Batch, size: int, divisible: bool, report: bool = True) -> int | None:
        """How many records the sink refused, or `None` if the batch is to be halved."""
        if divisible and size > self._limit.bytes:
            return None
        refusal: Refused | None = None
        try:
            self._export(batch, timed=report)
        except TooLarge as error:
            if divisible:
                if not isinstance(error, Unencodable):
                    self._limit.refused(size)
                self.advanced_at = time.monotonic()
                return None
            refusal = Refused(f"one record is too much: {error}")
        except Refused as error:
            refusal = error
        self.failures, self.advanced_at = 0, time.monotonic()
        self._tracker.answered(self.name)
        if refusal is None:
            self._limit.accepted()
            return 0
        count = len(batch) if refusal.count is None else max(0, min(refusal.count, len(batch)))
        self._tracker.refused(self.signal, count, str(refusal), report)
        return count


class RowSender(Sender):
    """Sends the rows of one table, from its cursor on."""

    def __init__(
        self, route: Route, destination: Destination, snapshot: Callable[[], Snapshot], resources: Resources
    ) -> None:
        super().__init__(route.name, route.signal, destination)
        self._route = route
        self._snapshot = snapshot
        self._resources = resources
        self._at_end = False
        self._pending: list[tuple[pa.Table, RowBatch]] = []
        """Rows that have been read, the next to go last, each with the records that they give."""
        self._errands, self._errands_lock = Errands(), threading.Lock()
        self._not_before = 0.0
        """The end of a delay that the sink has asked of a relay."""

    def leave_to_relay(self, errand_id: str, first: int, last: int) -> bool:
        """Call this before the rows are committed. While the sink is down, the head alone tries it."""
        with self._errands_lock:
            is_up = self._tracker.progress.outage is None and time.monotonic() >= self._not_before
            return is_up and self._errands.add(errand_id, first, last, time.monotonic())

    def hear(self, node_id: str, outcome: Outcome) -> None:
        with self._errands_lock:
            is_ours = self._errands.report(outcome)
            self._not_before = max(self._not_before, time.monotonic() + outcome.retry_after)
        if outcome.retry_after and outcome.failure:
            self._tracker.failed(self.name, self.signal, outcome.failure, is_outage=False)
        if is_ours:
            self.wake()
        if outcome.failure:
            self._tracker.handed_back(node_id, outcome.failure)

    def owes(self) -> bool:
        rows = self._snapshot().manifest.tables[self._route.table]
        return rows.rows_between(self._tracker.progress.routes[self.name].cursor, rows.last) > 0

    def _step(self) -> None:
        if not self._pending and not self._read():
            return
        if (delay := self._not_before - time.monotonic()) > 0:
            self._stopped.wait(delay)
            return
        rows, batch = self._pending[-1]
        rejected: int | None = 0
        if batch:
            # Reporting the refusal or the delay of a report would never end.
            rejected = self._send(batch, batch.rows.nbytes, len(batch) > 1, report=not batch.is_about_sinks())
        if rejected is None:
            half = len(rows) // 2
            self._pending[-1:] = [self._prepared(rows.slice(half)), self._prepared(rows.slice(0, half))]
            return
        self._tracker.advance(
            self.name, cursor=len(rows), delivered=len(batch) - rejected, rejected=rejected,
            folded=len(rows) - len(batch), attempts=batch.attempts(),
        )  # fmt: skip
        self._pending.pop()
        self.advanced_at = time.monotonic()

    def _read(self) -> bool:
        if self._at_end:
            self._at_end = False
            self._hurried.wait(_LINGER)
        self._woken.clear()
        if self._stopped.is_set():
            return False
        snapshot, table = self._snapshot(), self._route.table
        errand = self._pass_errands()
        cursor = self._tracker.progress.routes[self.name].cursor
        stored = snapshot.manifest.tables[table]
        own_rows = _READ_ROWS if errand is None else min(errand.first - 1 - cursor, _READ_ROWS)
        if hole := stored.past_holes(cursor) - cursor:
            self._tracker.advance(self.name, cursor=hole)
            return False
        if errand and not own_rows:
            del snapshot
            self._woken.wait(errand.deadline - time.monotonic())
            return False
        expired = stored.expired if errand is None else min(stored.expired, errand.first - 1)
        if missed := stored.rows_between(cursor, expired):
            if self.name != "task_spans" or "events" not in self._tracker.progress.routes:
                self._tracker.dropped(
                    "SINK_BEHIND", self.signal, missed, "left the history before it had them"
                )
            self._tracker.advance(self.name, cursor=expired - cursor, expired=missed)
            return False
        if cursor >= snapshot.last(table):
            del snapshot  # It may hold files that have since been deleted.
            self._woken.wait()
            return False
        rows = snapshot.read_after(table, cursor, own_rows).slice(0, own_rows).combine_chunks()
        if (
            not len(rows)
            or rows["cursor"][0].as_py() != cursor + 1
            or rows["cursor"][-1].as_py() != cursor + len(rows)
        ):
            raise Unavailable(f"the history's {table} after cursor {cursor} cannot be read")
        self._at_end = cursor + len(rows) >= snapshot.last(table)
        starts = range(0, len(rows), self._route.step)
        self._pending = [self._prepared(rows.slice(start, self._route.step)) for start in reversed(starts)]
        return True

    def _pass_errands(self) -> Errand | None:
        """Move the cursor over what relays have sent. Returns the next errand that lies ahead."""
        with self._errands_lock:
            waited_for = self._errands.next()
            outcomes = self._errands.settle(self._tracker.progress.routes[self.name].cursor, time.monotonic())
            errand = self._errands.next()
        if errand is not waited_for:
            self.advanced_at = time.monotonic()
        amounts: Counter[str] = Counter()
        for outcome in outcomes:
            amounts.update(msgspec.structs.asdict(outcome.done), relayed=outcome.done.cursor)
            if outcome.refusal is not None:
                self._tracker.refused(self.signal, outcome.done.rejected, outcome.refusal, report=True)
        if amounts:
            self._tracker.advance(self.name, **amounts)
        return errand

    def _prepared(self, rows: pa.Table) -> tuple[pa.Table, RowBatch]:
        return rows, RowBatch(self._route, self._route.select(rows), self._resources)
