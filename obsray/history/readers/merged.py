"""`obsray events --merged`: the whole record of whatever has a matching event."""

import dataclasses
import itertools
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from obsray.history import lookup, merge
from obsray.history.model import Record, events_of
from obsray.history.open_tasks import attempt_keys, key_for
from obsray.history.readers.filters import Window
from obsray.history.store.selection import Selection, strings
from obsray.history.store.snapshot import Snapshot, in_cursor_order

_AT_ONCE = 10_000
_COLUMNS = ("cursor", "entity", "entity_id", "attempt")


def merged_records(snapshot: Snapshot, selection: Selection, window: Window) -> Iterator[Record]:
    """In the order of each one's first matching event; with a limit and no cursor, of its last."""
    newest = window.limit is not None and window.after is None
    records = _merge_matches(snapshot, selection, newest, min(window.limit or _AT_ONCE, _AT_ONCE))
    if newest:
        return iter(sorted(itertools.islice(records, window.limit), key=lambda record: record.cursor))
    return itertools.islice(records, window.limit)


def _remarks(snapshot: Snapshot, selection: Selection) -> list[Record]:
    """Records of events that belong to no lifecycle."""
    names = set(selection.names or ()) - lookup.names_of(snapshot, merge.entities_with_states())
    rows = snapshot.collect("events", dataclasses.replace(selection, names=names))
    return merge.merge_all(events_of(rows))


def _merge_matches(snapshot: Snapshot, selection: Selection, reverse: bool, at_once: int) -> Iterator[Record]:
    remarks = {record.cursor: record for record in _remarks(snapshot, selection)}
    with_states = strings(merge.entities_with_states())
    seen: set[str] = set()
    for part in snapshot.scan("events", selection, _COLUMNS, reverse):
        part = in_cursor_order(part)[::-1] if reverse else in_cursor_order(part)
        for start in range(0, len(part), 4 * at_once):
            rows = part.slice(start, 4 * at_once)
            keys = _record_keys(rows, with_states)
            fresh = {
                key: task
                for key, task in zip(keys, rows["entity_id"].to_pylist(), strict=True)
                if key and key not in seen
            }
            seen.update(fresh)
            found = {_key_of(record): record for record in lookup.records_of(snapshot, set(fresh.values()))}
            for key, cursor in zip(keys, rows["cursor"].to_pylist(), strict=True):
                if record := found.get(key) if key and fresh.pop(key, None) else remarks.get(cursor):
                    yield record


def _record_keys(rows: pa.Table, with_states: pa.Array) -> list[str | None]:
    own = pc.if_else(pc.equal(rows["entity"], "task"), attempt_keys(rows), rows["entity_id"])
    entity = pc.if_else(pc.is_in(rows["entity"], with_states), rows["entity"], pa.scalar(None, pa.string()))
    keys: list[str | None] = pc.binary_join_element_wise(entity, own, " ").to_pylist()
    return keys


def _key_of(record: Record) -> str:
    return (
        f"{record.entity} {key_for(record.entity_id or '', record.attempt if record.entity == 'task' else 0)}"
    )
