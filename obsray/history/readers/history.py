"""One cluster's history as it was at one moment, live or ended, here or on another machine."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.base.layout import ClusterFolder
from obsray.history import lookup, merge
from obsray.history.archive.objects import ArchiveAway
from obsray.history.archive.reading import ArchivedCluster
from obsray.history.clusters import Kept
from obsray.history.model import Event, HistoryError, Log, Record, events_of, logs_of
from obsray.history.readers import attempts, filters, opening
from obsray.history.readers.attempts import Attempts
from obsray.history.readers.audit import audit
from obsray.history.readers.filters import Filters, LogFilters, Window
from obsray.history.readers.following import Follower
from obsray.history.readers.merged import merged_records
from obsray.history.readers.records import RecordQuery, Where
from obsray.history.readers.remote import RemoteStore
from obsray.history.store import schema
from obsray.history.store.files import Folder
from obsray.history.store.selection import Selection, Test, one_of
from obsray.history.store.snapshot import Snapshot, in_cursor_order
from obsray.history.times import Time, parse_time

T = TypeVar("T")
W = TypeVar("W", bound=Window)

_AT_ONCE = 5000
_NOTHING: Where = {}


class History:
    """A cluster's events, logs and spans as of one commit. `refreshed` gives a newer one."""

    def __init__(
        self, snapshot: Snapshot, live: bool = True, behind: bool = False, earlier: "History | None" = None
    ) -> None:
        self.snapshot, self.live = snapshot, live
        files = snapshot.files
        self.folder = ClusterFolder(files.path) if isinstance(files, Folder) else None
        assert self.folder or isinstance(files, ArchivedCluster | RemoteStore)
        self.place = cast("Kept | RemoteStore", self.folder or files)
        self.cut_off = not live and snapshot.manifest.ended is None
        """It is a copy that was made before the cluster ended, so nothing is known of what came after."""
        self.notes = opening.notes_on(snapshot, behind, self.cut_off)
        """What a reader should know before trusting it: what is missing, and why."""
        same_store = earlier is not None and earlier.snapshot.files is files
        same_store &= earlier is not None and earlier.snapshot.manifest.began == snapshot.manifest.began
        self.attempts: Attempts = Attempts(
            snapshot, None, earlier.attempts if earlier and same_store else None
        )

    @classmethod
    def open(cls, place: Kept | RemoteStore, *, catch_up: bool = True) -> "History":
        """With `catch_up`, it holds all that was written before this call. An ended cluster always does."""
        return cls(*opening.load(place, catch_up, None))

    def refreshed(self, catch_up: bool = False) -> "History":
        snapshot, live, behind = opening.load(self.place, catch_up, self.snapshot)
        unchanged = snapshot is self.snapshot and live == self.live
        return self if unchanged else History(snapshot, live, behind, self)

    @property
    def cluster_id(self) -> str:
        if isinstance(self.place, RemoteStore):
            return self.place.head.cluster_id
        info = self.place.info()
        return info.cluster_id if info else self.place.name

    @property
    def cursor(self) -> int:
        return self.snapshot.last("events")

    def name_counts(self) -> dict[str, int]:
        return self.snapshot.names

    def events(self, **wanted: Any) -> Iterator[Event]:
        """In cursor order. The arguments are the fields of `Filters`."""
        chosen = filters.parse(Filters, wanted)
        return _each(events_of, self._parts("events", filters.select_events(self.snapshot, chosen), chosen))

    def event_table(self, columns: Sequence[str] | None = None, **wanted: Any) -> pa.Table:
        chosen, names = filters.parse(Filters, wanted), list(columns or schema.SCHEMAS["events"].names)
        selection = filters.select_events(self.snapshot, chosen)
        parts = self._parts("events", selection, chosen, list(dict.fromkeys([*names, "cursor"])))
        return pa.concat_tables([rows.select(names) for rows in (schema.empty("events"), *parts)])

    def count_events(self, **wanted: Any) -> int:
        selection = filters.select_events(self.snapshot, filters.parse(Filters, wanted))
        return sum(map(len, self.snapshot.scan("events", selection, ["cursor"])))

    def event(self, event_id: str) -> Event | None:
        writer, _, seq = event_id.rpartition(":")
        if not (seq.isascii() and seq.isdigit() and len(seq) < 19):
            return None
        tests = [one_of("writer", [writer]), Test(["seq"], lambda rows: pc.equal(rows["seq"], int(seq)))]
        routine = {"task.submitted", "task.running", "task.finished"}
        for names in (self.snapshot.names.keys() - routine, routine):
            for rows in self.snapshot.scan("events", Selection(names, tests=tests), reverse=True):
                return events_of(rows)[0]
        return None

    def follow(self, **wanted: Any) -> Iterator[Event]:
        """What matches now, and then what is stored later, until the cluster has ended."""
        chosen = filters.parse(Filters, wanted)
        filters.check_cursor(self.snapshot, "events", chosen.after)
        return _each(events_of, self._following("events", filters.select_events, chosen))

    def logs(self, **wanted: Any) -> Iterator[Log]:
        """In cursor order. The arguments are the fields of `LogFilters`."""
        chosen = filters.parse(LogFilters, wanted)
        return _each(logs_of, self._parts("logs", filters.select_logs(self.snapshot, chosen), chosen))

    def follow_logs(self, **wanted: Any) -> Iterator[Log]:
        return _each(logs_of, self._following("logs", filters.select_logs, filters.parse(LogFilters, wanted)))

    def spans(self, *, trace_id: str | None = None) -> list[dict[str, Any]]:
        """Those that were recorded as spans. A task attempt's span is its final event."""
        tests = [] if trace_id is None else [one_of("trace_id", [trace_id.lower()])]
        spans: list[dict[str, Any]] = self.snapshot.collect("spans", Selection(tests=tests)).to_pylist()
        for span in spans:
            for key, absent in (("attributes", "{}"), ("events", "[]"), ("links", "[]")):
                span[key] = msgspec.json.decode(span[key] or absent)
        return spans

    def resolve(self, prefix: str) -> str:
        prefix = filters.id_of(prefix)
        if (found := filters.unique(prefix, filters.ids_starting(self.snapshot, prefix))) is None:
            raise HistoryError(f"nothing in cluster {self.cluster_id} has an id that starts with {prefix!r}.")
        return found

    def lookup(self, ids: str | Iterable[str], *, at: Time | None = None) -> list[Record]:
        """The records of these whole ids, of any entity; for a task, every attempt."""
        return lookup.records_of(self.snapshot, {ids} if isinstance(ids, str) else set(ids), at=_time(at))

    def find(self, id_or_label: str, limit: int = 20) -> list[Record]:
        """Records whose id starts so or, if there are none, that have this label. The newest come first."""
        ids = filters.ids_starting(self.snapshot, id_or_label)[:limit] if id_or_label else []
        if not ids:
            names = lookup.names_of(self.snapshot, merge.entities_with_states())
            selection = Selection(names, tests=[one_of("label", [id_or_label])])
            for rows in self.snapshot.scan("events", selection, ["cursor", "entity_id"], reverse=True):
                newest = pc.unique(in_cursor_order(rows)[::-1]["entity_id"]).drop_null()[:limit]
                if len(ids := list(dict.fromkeys([*ids, *newest.to_pylist()]))[:limit]) == limit:
                    break
        return self.lookup(ids)[::-1][:limit]

    def records(
        self,
        entity: str,
        *,
        where: Where = _NOTHING,
        open: bool | None = None,
        at: Time | None = None,
        limit: int | None = None,
        offset: int = 0,
        newest_first: bool = False,
    ) -> Iterator[Record]:
        """Oldest first; tasks in the order that they ended, and then the open ones.

        A key of `where` is a field or an attribute, with `!` after it to negate. A list means any of these.
        """
        return self._query(entity, where, open, at).page(offset, limit, newest_first)

    def count(
        self,
        entity: str,
        by: Sequence[str] = ("state",),
        *,
        where: Where = _NOTHING,
        open: bool | None = None,
        at: Time | None = None,
    ) -> dict[tuple[Any, ...], int]:
        return self._query(entity, where, open, at).count(by)

    def merged(self, **wanted: Any) -> Iterator[Record]:
        """The whole record of each entity that has a matching event. Repeated warnings are one record."""
        chosen = filters.parse(Filters, wanted)
        return merged_records(self.snapshot, filters.select_events(self.snapshot, chosen), chosen)

    def durations(self, label: str) -> pa.Table:
        """When each finished attempt with this label was submitted, started and ended."""
        return attempts.durations(self.snapshot, label)

    def sql(self, statement: str, parameters: Sequence[Any] | None = None) -> pa.Table:
        from obsray.history.readers import statements

        with statements.running(self, statement, parameters) as batches:
            return batches.read_all()

    def audit(self) -> dict[str, Any]:
        return self.place.audit() if isinstance(self.place, RemoteStore) else audit(self.place, self.snapshot)

    def _query(self, entity: str, where: Where, is_open: bool | None, at: Time | None) -> RecordQuery:
        moment = _time(at)
        tasks = self.attempts if moment is None else Attempts(self.snapshot, moment)
        return RecordQuery(self.snapshot, entity, where, is_open, moment, tasks)

    def _parts(
        self, table: str, selection: Selection, window: Window, columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        left = window.limit
        if left is not None and window.after is None:
            # Find where the last so many begin, reading nothing but what decides that.
            after = self.snapshot.last(table)
            for rows in self.snapshot.scan(table, selection, ["cursor"], reverse=True) if left else ():
                after = in_cursor_order(rows)[-left:]["cursor"][0].as_py() - 1
                if (left := left - len(rows)) <= 0:
                    break
            selection, left = dataclasses.replace(selection, after=after), None
        for rows in self.snapshot.scan(table, selection, columns):
            yield in_cursor_order(rows)[:left]
            if left is not None and (left := left - len(rows)) <= 0:
                return

    def _following(
        self, table: str, select: Callable[[Snapshot, W], Selection], window: W
    ) -> Iterator[pa.Table]:
        history, left, follower = (
            self,
            window.limit if window.after is not None else None,
            Follower(self.place),
        )
        while True:
            try:
                for rows in history._parts(table, follower.unseen(select(history.snapshot, window)), window):
                    yield rows
                    left = None if left is None else left - len(rows)
                    window = msgspec.structs.replace(window, after=rows["cursor"][-1].as_py(), limit=left)
            except ArchiveAway as error:
                if not history.live:
                    raise
                follower.wait_out(error)
                continue
            except HistoryError:
                # A file may have been replaced since the commit was read, or its head may have been.
                snapshot, live = follower.look(history.snapshot)
                if snapshot is history.snapshot:
                    raise
                history = History(snapshot, live, earlier=history)
                continue
            if not history.live or left == 0:
                return
            window = msgspec.structs.replace(window, after=history.snapshot.last(table), limit=left)
            follower.has_read(history.snapshot)
            snapshot, live = history.snapshot, True
            while live and snapshot.last(table) <= history.snapshot.last(table):
                time.sleep(follower.pause)
                snapshot, live = follower.look(snapshot)
            if snapshot.last(table) < history.snapshot.last(table):
                raise HistoryError(f"the history in {history.snapshot.files} has been deleted.")
            history = History(snapshot, live, earlier=history)


def _time(value: Time | None) -> int | None:
    return None if value is None else parse_time(value)


def _each(convert: Callable[[pa.Table], list[T]], parts: Iterable[pa.Table]) -> Iterator[T]:
    for rows in parts:
        for start in range(0, len(rows), _AT_ONCE):
            yield from convert(rows.slice(start, _AT_ONCE))
