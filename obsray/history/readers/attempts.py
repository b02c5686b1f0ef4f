"""Task attempts as columns: one row each, that of the event which decides its state.

A task's final event stands alone, so an attempt that has ended needs no other. This is how a million
attempts are counted, filtered and paged without merging them.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.history import merge
from obsray.history.model import AttemptTimes
from obsray.history.open_tasks import attempt_keys
from obsray.history.store import schema
from obsray.history.store.selection import Selection, Test, one_of, passing
from obsray.history.store.snapshot import Snapshot, in_cursor_order

FIELDS = ("entity_id", "attempt", "label", "state", "reason", "job_id", "node_id", "worker_id", "inferred")
"""What a row here agrees with its merged record on."""
_KEY = ("entity_id", "attempt")
_OPEN_COLUMNS = ("cursor", "time", "name", "seq", *FIELDS)
_ENDING_OF = {"FINISHED": "task.finished", "FAILED": "task.failed", "CANCELLED": "task.cancelled"}
_NO_TEXT = pa.scalar(None, pa.string())


def _keys(rows: pa.Table) -> pa.Array:
    return attempt_keys(rows).combine_chunks()


def _without(rows: pa.Table, others: pa.Table) -> pa.Table:
    return rows.filter(pc.invert(pc.is_in(_keys(rows), _keys(others)))) if len(others) and len(rows) else rows


def _not_among(keys: pa.Array) -> Test:
    return Test(_KEY, lambda rows: pc.invert(pc.is_in(attempt_keys(rows), keys)))


def as_recorded(rows: pa.Table) -> pa.Table:
    """Until a task has a worker, the node on its events is only its owner's."""
    changes = {}
    if "node_id" in rows.column_names:
        changes["node_id"] = pc.if_else(pc.is_valid(rows["worker_id"]), rows["node_id"], _NO_TEXT)
    if "attempt" in rows.column_names:
        changes["attempt"] = rows["attempt"].fill_null(0)
    return pa.table({name: changes.get(name, rows[name]) for name in rows.column_names})


class Attempts:
    """The task attempts of one snapshot, as they were at the time `at`."""

    def __init__(self, snapshot: Snapshot, at: int | None, earlier: "Attempts | None" = None) -> None:
        """`earlier` is of an earlier commit. What it found open need not be looked for again."""
        self._snapshot = snapshot
        self._unfinished: tuple[int, pa.Table] | None = earlier._unfinished if earlier else None
        """A cursor, and the events up to it of the attempts that were open then."""
        self._until = None if at is None else at + 1

    def scan(
        self,
        columns: Sequence[str],
        tests: Sequence[Test] = (),
        states: Collection[str] | None = None,
        newest_first: bool = False,
    ) -> Iterator[pa.Table]:
        """Ended attempts in the order that they ended, then open ones. `states` saves reading the rest."""
        wanted = ["cursor", *columns, *(column for test in tests for column in test.columns)]
        wanted += ["worker_id"] if "node_id" in wanted else []
        parts = [self._ended(list(dict.fromkeys(wanted)), states, newest_first), self._open(states)]
        for part in reversed(parts) if newest_first else parts:
            for rows in part:
                if len(rows := passing(as_recorded(rows), tests)):
                    yield rows.select(list(dict.fromkeys(["cursor", *columns])))

    def _ended(self, columns: list[str], states: Collection[str] | None, reverse: bool) -> Iterator[pa.Table]:
        names = [name for state, name in _ENDING_OF.items() if states is None or state in states]
        if len(corrected := self.corrected if names else ()):
            columns = list(dict.fromkeys([*columns, *_KEY, "inferred"]))
        for rows in self._snapshot.scan("events", Selection(names, until=self._until), columns, reverse):
            if len(corrected):
                superseded = pc.and_(rows["inferred"], pc.is_in(_keys(rows), _keys(corrected)))
                rows = rows.filter(pc.invert(superseded))
            yield rows

    @functools.cached_property
    def corrected(self) -> pa.Table:
        """The attempts whose true ending came after one had been inferred."""
        late = Test(["corrects"], lambda rows: rows["corrects"])
        return self._snapshot.collect(
            "events", Selection(merge.TASK_ENDINGS, until=self._until, tests=[late]), _KEY
        )

    def _open(self, states: Collection[str] | None) -> Iterator[pa.Table]:
        if states is None or not {"PENDING", "RUNNING"}.isdisjoint(states):
            yield from self._open_rows

    @functools.cached_property
    def _open_rows(self) -> list[pa.Table]:
        start = self._snapshot.manifest.open_from if self._until is None else 1
        if start is None:
            self._unfinished = None
            return []
        known, old = self._unfinished or (0, schema.empty("events").select(_OPEN_COLUMNS))
        old = old.filter(pc.greater_equal(old["cursor"], start))
        fresh = pa.concat_tables([old[:0], *self._unfinished_in_their_segment(max(start, known + 1))])
        rows = pa.concat_tables([self._not_ended(old, known), self._not_ended(fresh, None)]).combine_chunks()
        self._unfinished = self._snapshot.last("events"), rows
        return [in_cursor_order(_latest_of_each(rows))] if len(rows) else []

    def _not_ended(self, rows: pa.Table, after: int | None) -> pa.Table:
        if not len(rows):
            return rows
        endings = Selection(merge.TASK_ENDINGS, pc.unique(rows["entity_id"]), after=after, until=self._until)
        return _without(rows, self._snapshot.collect("events", endings, _KEY))

    def _unfinished_in_their_segment(self, start: int) -> Iterator[pa.Table]:
        """Nearly every attempt ends in the segment where it began, and need not be held any longer."""
        snapshot, progress = (
            self._snapshot,
            Selection(merge.TASK_PROGRESS, after=start - 1, until=self._until),
        )
        for segment in snapshot.segments("events"):
            if not progress.may_match(segment):
                continue
            ended = _keys(
                snapshot.read("events", segment, Selection(merge.TASK_ENDINGS, until=self._until), _KEY)
            )
            selection = dataclasses.replace(progress, tests=[_not_among(ended)])
            if len(rows := snapshot.read("events", segment, selection, _OPEN_COLUMNS)):
                yield rows.filter(pc.is_valid(rows["entity_id"]))


def _latest_of_each(rows: pa.Table) -> pa.Table:
    """For each attempt its latest event by life order, with the label, time and cursor of its first."""
    keys = _keys(rows)
    distinct = pc.unique(keys)
    if len(distinct) == len(rows):
        return rows
    ranks = pa.array([merge.ranks()[name] for name in merge.TASK_PROGRESS])
    stage = ranks.take(pc.index_in(rows["name"], pa.array(merge.TASK_PROGRESS)))
    order = pc.sort_indices(
        pa.table([stage, rows["seq"]], ["stage", "seq"]), [("stage", "ascending"), ("seq", "ascending")]
    )
    first, latest = (
        rows.take(way.take(pc.index_in(distinct, keys.take(way)))) for way in (order, order[::-1])
    )
    filled = {name: pc.coalesce(latest[name], first[name]) for name in ("label", "job_id")}
    filled |= {name: first[name] for name in ("cursor", "time")}
    return pa.table({**dict(zip(rows.column_names, latest.columns, strict=True)), **filled})


def _times_of(rows: pa.Table) -> pa.Table:
    texts = rows["attributes"].fill_null("{}").combine_chunks().cast(pa.binary())
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), b"\n")[0].as_buffer()
    times = msgspec.json.Decoder(AttemptTimes).decode_lines(joined)
    submitted, started, ended = (
        pa.array(map(operator.attrgetter(f), times), pa.int64(), size=len(times))
        for f in AttemptTimes.__struct_fields__
    )
    columns = [rows["entity_id"], rows["attempt"], submitted, started, pc.coalesce(ended, rows["time"])]
    return pa.table(columns, ["entity_id", "attempt", *AttemptTimes.__struct_fields__])


def durations(snapshot: Snapshot, label: str) -> pa.Table:
    columns = ["entity_id", "attempt", "time", "attributes"]
    parts = snapshot.scan("events", Selection(["task.finished"], tests=[one_of("label", [label])]), columns)
    return pa.concat_tables(map(_times_of, itertools.chain([schema.empty("events")], parts)))
