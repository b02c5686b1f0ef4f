"""The store's writer at work: take records in, close what the dead left open, keep within limits, commit."""

import contextlib
import hashlib
import itertools
import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable

import pyarrow.compute as pc

from obsray.base import settings
from obsray.history import lookup, merge, open_tasks
from obsray.history.model import events_of
from obsray.history.open_tasks import OpenTasks
from obsray.history.store import retention, rollup
from obsray.history.store.files import Folder
from obsray.history.store.manifest import Loss
from obsray.history.store.selection import Selection, Test, strings
from obsray.history.store.writer import Store, count_names
from obsray.history.writing import inference
from obsray.history.writing.incoming import Batch, Incoming
from obsray.history.writing.inference import Cause, OpenEntities
from obsray.history.writing.log_budget import LogBudget
from obsray.telemetry.catalogue import history
from obsray.telemetry.records import EventRecord, Writer

_CLOSED_AT_ONCE = 20_000
_TAIL_GRACE = 10.0
"""Seconds after a node's death at which its unshipped journals are reported as a gap."""
_DOUBT_EVERY = 3.0
_MOST_SET_ASIDE = 100


class Pipeline:
    """One thread uses it, and holds the store's lock. After an `OSError`, call `commit` until it works."""

    def __init__(self, files: Folder, cluster_id: str, clock: Callable[[], int] = time.time_ns) -> None:
        self.store = Store(files)
        self.sequences = self.store.next.sequences
        self.tasks = OpenTasks()
        self.entities = OpenEntities(explanation_grace=settings.NODE_TIMEOUT.get() + 4)
        self.before_commit: Callable[[Batch], None] = lambda batch: None
        self.own_nodes: Callable[[], Collection[str]] = frozenset
        """The head's. Its daemons go on writing under the id of a node whose raylet has died."""
        self.has_all_since_end_of: Callable[[str], bool] = lambda writer_id: True
        """Whether every node has been heard from since this was first asked about a writer that has ended."""
        self.uncommitted = False
        self._clock = clock
        self._limits = retention.Limits.from_settings()
        self.store.segment_bytes = self._limits.segment_bytes()
        self._budget = LogBudget(history.LOG_BUDGET.get())
        # Any run that stored an event moved the cursor, so this id is new; and every copy agrees on it.
        seed = f"{cluster_id}:{self.store.snapshot.last('events')}".encode()
        own = Writer(hashlib.blake2b(seed, digest_size=8).hexdigest(), "aggregator", "", 0)
        self.incoming = Incoming(self.sequences, own, self._budget, clock)
        self.incoming.lacks_a_head = bool(self.store.next.missing_heads())
        self._last_doubt = (0.0, 0)
        self._recall()

    def commit(self, finish: bool = False) -> bool:
        """Returns whether there was anything to commit."""
        if self.incoming.changed:
            self._stage(self.incoming.drain(self.store.next_cursor))
        if not (self.uncommitted or finish):
            return False
        self.uncommitted = True
        self.store.next.open_from = self.tasks.open_from()
        self.store.commit(finish)
        self.uncommitted = False
        self._set_aside()
        return True

    def settle(self, now: float) -> None:
        """Close what the dead left open, as far as the reason is known."""
        self.incoming.report_cuts(now)
        if not self.store.next.infers:
            return
        for keeper in list(self.tasks.keepers.values()):
            if cause := self.entities.fate_of(keeper, self._is_sealed(keeper.id), now):
                keys = self.tasks.keys([keeper.id])
                # A worker keeps an attempt only while its owner's events are missing, and they may be on their way.
                if not all(map(self.tasks.is_owned, keys)) and not self.has_all_since_end_of(keeper.id):
                    keys = list(filter(self.tasks.is_owned, keys))
                self._close_tasks(keys, cause)
        self._close_entities(self.entities.abandoned(self._is_sealed, now))

    def maintain(self, now: float) -> None:
        """Work for about once a second."""
        self._budget.refill(now)
        self._drop_late_starts(now)
        nodes = {progress.writer.node_id for progress in self.sequences.writers.values()}
        for node_id in nodes.difference(self.own_nodes()) if self.store.next.infers else ():
            if self.entities.node_is_gone(node_id, now, _TAIL_GRACE):
                self._give_up(self.sequences.give_up_on(node_id), "its node died")
        if retention.has_stale_open_segment(self.store.snapshot.manifest, self._limits, self._clock()):
            self.commit(finish=True)
        if old := rollup.due(self.store.next, self._clock()):
            self.commit()
            rollup.roll_up(self.store, *old)
            self.uncommitted = True
        self.apply_limits()

    def apply_limits(self) -> None:
        self.commit()
        for expiry in retention.choose(self.store.snapshot.manifest, self._limits, self._clock()):
            retention.expire(self.store, expiry, self._limits, self._open_ids)
            count = self.store.next.tables[expiry.table].rows_between(expiry.first - 1, expiry.last)
            self.incoming.gap(
                "RETENTION", f"the oldest {count} {expiry.table} were removed, to keep within {expiry.limit}",
                kind=expiry.table, count=count, first=expiry.first, last=expiry.last,
            )  # fmt: skip

    def end_cluster(self, cause: Cause, still_writing: Collection[str] = ()) -> None:
        """Close everything. `still_writing` are journals on this machine that a later reader can finish."""
        self.incoming.report_cuts(0, everything=True)
        self.commit()
        if self.store.next.infers:
            self.settle(time.monotonic())
            self._close_tasks(self.tasks.keys(), cause)
            self._close_entities(dict.fromkeys(self.entities.keys(), cause))
            self._give_up(self.sequences.give_up_on(None, sparing=still_writing), "the cluster ended first")
        self.store.next.ended = cause.reason
        self.uncommitted = True

    def suppose_lost(self, still_writing: Collection[str]) -> None:
        """End a cluster that another head may yet carry on, so that the endings can then be withdrawn."""
        self.commit(finish=True)
        before = self.store.snapshot.manifest
        self.end_cluster(inference.CLUSTER_LOST, still_writing)
        self.commit(finish=True)
        loss = before.loss or Loss(before.open_from)
        marked = {each.id for each in self.sequences.unreachable()} - {
            each.id for each in before.sequences.unreachable()
        }
        added = self.store.next.files() - before.files()
        self.store.next.loss = Loss(loss.open_from, loss.files | added, loss.writers | marked)
        self.uncommitted = True

    def counts(self) -> dict[tuple[str, str], int]:
        tasks = {("task", state): count for state, count in self.tasks.by_state().items()}
        return {**+self.entities.states, **tasks}

    def _stage(self, batch: Batch) -> None:
        self.uncommitted = True
        if len(batch.events):
            batch.names = count_names(batch.events)
            self._follow(batch)
        for table, rows in batch.tables().items():
            self.store.stage(table, rows)
        self.before_commit(batch)

    def _follow(self, batch: Batch) -> None:
        events, of_tasks = batch.events, Counter(name.startswith("task.") for name in batch.names)
        if of_tasks[True] and (corrects := self.tasks.observe(events)) is not None:
            batch.events = events.set_column(events.schema.get_field_index("corrects"), "corrects", corrects)
            changed = events["cursor"].filter(corrects).to_pylist()
            batch.blocks = [
                block
                for block in batch.blocks
                if bisect_left(changed, block.first) == bisect_left(changed, block.first + len(block.rows))
            ]
        if of_tasks[False]:
            others = events.filter(
                pc.and_(pc.not_equal(events["entity"], "task"), pc.is_valid(events["state"]))
            )
            self.entities.observe(events_of(others), time.monotonic())
        if batch.names["node.dead"]:
            dead = self.entities.dead_nodes.keys() - self.own_nodes()
            batch.ended += [a.writer for a in self.sequences.writers.values() if a.writer.node_id in dead]

    def _recall(self) -> None:
        """Work out from the store what is open."""
        snapshot = self.store.snapshot
        others = Selection(names=lookup.names_of(snapshot, merge.entities_with_states() - {"task"}))
        for rows in snapshot.scan("events", others):
            self.entities.observe(events_of(rows), time.monotonic())
        if snapshot.manifest.open_from is not None:
            recent = Selection(
                names=lookup.names_of(snapshot, ["task"]), after=snapshot.manifest.open_from - 1
            )
            for rows in snapshot.scan("events", recent, open_tasks.COLUMNS):
                self.tasks.observe(rows)
        guessed = Test(["inferred", "corrects"], lambda rows: pc.or_(rows["inferred"], rows["corrects"]))
        if snapshot.names.keys() & {"task.failed", "task.cancelled"}:
            for rows in snapshot.scan(
                "events", Selection(merge.TASK_ENDINGS, tests=[guessed]), open_tasks.COLUMNS
            ):
                self.tasks.observe(rows)

    def _is_sealed(self, writer_id: str) -> bool:
        progress = self.sequences.writers.get(writer_id)
        return progress is None or progress.sealed

    def _open_ids(self) -> Iterable[str]:
        return itertools.chain(map(open_tasks.task_of, self.tasks.keys()), *self.entities.open.values())

    def _give_up(self, writers: Iterable[Writer], why: str) -> None:
        for writer in writers:
            self.incoming.ended(writer)
            self.incoming.report_unknown_tail(writer, why)

    def _close_tasks(self, keys: list[str], cause: Cause) -> None:
        for start in range(0, len(keys), _CLOSED_AT_ONCE):
            self.commit()
            wanted = set(keys[start : start + _CLOSED_AT_ONCE])
            records = lookup.records_of(self.store.snapshot, set(map(open_tasks.task_of, wanted)), "task")
            self._write_endings(
                inference.ending_for(record, cause, self._clock())
                for record in records
                if record.open and open_tasks.key_for(record.entity_id or "", record.attempt) in wanted
            )
            self.tasks.discard(wanted)
            self.uncommitted = True

    def _close_entities(self, causes: dict[tuple[str, str], Cause]) -> None:
        if causes:
            self.commit()
            records = lookup.records_of(self.store.snapshot, {entity_id for _, entity_id in causes})
            self._write_endings(
                inference.ending_for(record, cause, self._clock())
                for record in records
                if record.open and (cause := causes.get((record.entity, record.entity_id or "")))
            )
            for key in causes:
                self.entities.discard(*key)

    def _write_endings(self, endings: Iterable[EventRecord | None]) -> None:
        self.incoming.write([ending for ending in endings if ending is not None], inferred=True)

    def _drop_late_starts(self, now: float) -> None:
        """An attempt that has had no owner for a while may have ended long before its start was read."""
        checked_at, before = self._last_doubt
        if now - checked_at < _DOUBT_EVERY:
            return
        self.commit()
        snapshot = self.store.snapshot
        self._last_doubt = (now, snapshot.last("events") + 1)
        if keys := self.tasks.ownerless(before)[:_CLOSED_AT_ONCE]:
            endings = Selection(merge.TASK_ENDINGS, strings(set(map(open_tasks.task_of, keys))))
            rows = snapshot.collect("events", endings, ["entity_id", "attempt"])
            self.tasks.discard(open_tasks.attempt_keys(rows).to_pylist())
            self.uncommitted |= bool(len(rows))

    def _set_aside(self) -> None:
        damage, self.incoming.damage = self.incoming.damage, []
        room = _MOST_SET_ASIDE - len(self.store.files.names("unreadable")) if damage else 0
        for name, data in damage[: max(room, 0)]:
            with contextlib.suppress(OSError):
                self.store.files.write(f"unreadable/{re.sub(r'[^A-Za-z0-9-]', '_', name)}.bin", data)
