"""Merged records by id, through the store's index."""

from collections.abc import Collection

import pyarrow as pa

from obsray.history import merge
from obsray.history.model import Record, events_of
from obsray.history.store.selection import Selection, strings
from obsray.history.store.snapshot import Snapshot


def names_of(snapshot: Snapshot, entities: Collection[str]) -> set[str]:
    return {name for name in snapshot.names if name.partition(".")[0] in entities}


def records_of(
    snapshot: Snapshot, ids: Collection[str] | pa.Array, entity: str | None = None, at: int | None = None
) -> list[Record]:
    """Every attempt of each, as it was at the time `at`."""
    selection = Selection(
        names=names_of(snapshot, [entity] if entity else merge.entities_with_states()),
        ids=ids if isinstance(ids, pa.Array) else strings(ids),
        until=None if at is None else at + 1,
    )
    return merge.merge_all(events_of(snapshot.collect("events", selection))) if len(ids) else []
