"""What `query` returns."""

import itertools
from collections import deque
from collections.abc import Iterator

from obsray.base import html_tables, ids
from obsray.history.model import Event, iso

_SHOWN = 100


class Events(Iterator[Event]):
    """An iterator of events. A notebook shows the next hundred as a table, which does not use them up."""

    def __init__(self, events: Iterator[Event]) -> None:
        self._events = events
        self._read_ahead: deque[Event] = deque()

    def __next__(self) -> Event:
        return self._read_ahead.popleft() if self._read_ahead else next(self._events)

    def _repr_html_(self) -> str:
        ahead = self._read_ahead
        ahead.extend(itertools.islice(self._events, _SHOWN + 1 - len(ahead)))
        rows = [
            [
                iso(e.time)[:23] + "Z",
                e.severity,
                e.name,
                ids.short(e.entity_id or ""),
                e.label,
                e.reason,
                e.message,
            ]
            for e in itertools.islice(ahead, _SHOWN)
        ]
        cut = (
            f"These are the first {_SHOWN} events. Pass limit= to see the last ones, or iterate to read all."
        )
        note = cut if len(ahead) > _SHOWN else "" if ahead else "No event matches, or all have been read."
        return html_tables.table(["time", "severity", "name", "id", "label", "reason", "message"], rows, note)
