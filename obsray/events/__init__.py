"""Write events of your own, and read any cluster's. Importing this, and writing, load no Arrow."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from obsray.events.results import Events
from obsray.events.user import emit
from obsray.history.model import Event, HistoryError, Log, QueryError, Record, Repeat, Transition
from obsray.history.readers import locate
from obsray.telemetry import catalogue
from obsray.telemetry.recorder import record

if TYPE_CHECKING:
    import pyarrow as pa

    from obsray.history.readers.history import History

__all__ = [
    "Event", "HistoryError", "Log", "QueryError", "Record", "Repeat", "Transition",
    "catalogue", "emit", "flush", "follow", "open_history", "query", "record", "sql",
]  # fmt: skip

Cluster = str | os.PathLike[str] | None


def open_history(cluster: Cluster = None) -> "History":
    """A cluster's history, holding everything written before this call.

    `cluster` is an id, a unique prefix of one, or the path of a history folder. Without it: the
    cluster that this process is connected to, or else the newest in `OBSRAY_HOME`.
    """
    from obsray.history.readers.history import History

    return History.open(locate.place_of(cluster))


def flush(timeout: float = 60.0) -> None:
    """Return once all that any node has written so far is stored. Reading does this by itself."""
    if locate.catch_up(locate.place_of(None), timeout) is False:
        raise TimeoutError(
            f"events were not stored in {timeout:g} s: the aggregator is not answering, or its disk is full"
        )


def query(*, cluster: Cluster = None, **filters: Any) -> Iterator[Event]:
    """Stored events in cursor order. See `obsray.history.readers.filters.Filters` for what may be asked."""
    return Events(open_history(cluster).events(**filters))


def follow(after: int | None = None, *, cluster: Cluster = None, **filters: Any) -> Iterator[Event]:
    """Events as they are stored, with no gap or repeat, until the cluster has ended.

    It starts after the cursor `after`; without one, from `since` if that is given, else from this call.
    """
    history = open_history(cluster)
    if after is None and filters.get("since") is None:
        after = history.cursor
    return history.follow(after=after, **filters)


def sql(statement: str, *, cluster: Cluster = None) -> "pa.Table":
    """One read-only query on `events`, `tasks`, `actors`, `nodes`, `jobs`, `logs` or `spans`."""
    return open_history(cluster).sql(statement)
