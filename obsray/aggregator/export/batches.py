"""Which stored rows become which records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.aggregator.export import log_records, profiles, spans
from obsray.aggregator.export.interface import Signal, TooLarge
from obsray.aggregator.export.resource import Resources
from obsray.aggregator.export.sinks import describe
from obsray.history import merge, model
from obsray.history.readers import filters
from obsray.history.store.snapshot import Snapshot

_FOLDED = ("task.submitted", "task.running")


def _named(rows: pa.Table, names: tuple[str, ...]) -> pa.ChunkedArray:
    return pc.is_in(rows["name"], value_set=pa.array(names))


def _has_span(rows: pa.Table) -> pa.ChunkedArray:
    first_ending = pc.and_not(_named(rows, merge.TASK_ENDINGS), pc.fill_null(rows["corrects"], False))
    # A quote inside a JSON string is escaped, so no traceback can look like this.
    unsampled = pc.match_substring_regex(rows["attributes"], '"sampled": ?false')
    return pc.and_not(first_ending, pc.fill_null(unsampled, False))


@dataclass(frozen=True)
class Route:
    """From a table of the store to one signal of a sink, with a cursor of its own."""

    name: str
    table: str
    signal: Signal
    select: Callable[[pa.Table], pa.Table]
    encode: Callable[[pa.Table, Resources], bytes]
    step: int = 2000
    """Rows for one batch. Where a task's three events give one record, it takes three times as many."""


def profiles_route(snapshot: Callable[[], Snapshot]) -> Route:
    """Samples only name their stacks, so encoding them reads the store."""
    return Route(
        "profiles",
        "samples",
        "profiles",
        lambda rows: rows,
        lambda *given: profiles.encode(snapshot(), *given),
    )


def routes(detail: str) -> list[Route]:
    def everything(rows: pa.Table) -> pa.Table:
        return rows

    def unfolded(rows: pa.Table) -> pa.Table:
        return rows.filter(pc.invert(_named(rows, _FOLDED)))

    def with_span(rows: pa.Table) -> pa.Table:
        return rows.filter(_has_span(rows))

    select, step = (everything, 2000) if detail == "all" else (unfolded, 6000)
    return [
        Route("events", "events", "events", select, log_records.encode_events, step),
        Route("logs", "logs", "logs", everything, log_records.encode_lines),
        Route("task_spans", "events", "spans", with_span, spans.encode_attempts, 6000),
        Route("spans", "spans", "spans", everything, spans.encode_recorded),
    ]


def filtered(route: Route, wanted: Mapping[str, Any], snapshot: Callable[[], Snapshot]) -> Route:
    """The route with only the events that match, as `obsray events` would match them."""
    chosen = filters.parse(filters.Filters, dict(wanted))

    def select(rows: pa.Table) -> pa.Table:
        if not len(rows := route.select(rows)):
            return rows
        store, cursors = snapshot(), rows["cursor"]
        window = {"after": cursors[0].as_py() - 1, "before": cursors[-1].as_py() + 1}
        selection = filters.select_events(store, msgspec.structs.replace(chosen, **window))
        return rows.filter(
            pc.is_in(cursors, store.collect("events", selection, ["cursor"])["cursor"].combine_chunks())
        )

    return replace(route, select=select)


class Unencodable(TooLarge):
    """Halving finds the row at fault, which would otherwise hold up all those behind it."""


class RowBatch:
    """Stored rows as an exporter sees them. They are encoded when it first asks."""

    def __init__(self, route: Route, rows: pa.Table, resources: Resources) -> None:
        self.signal = route.signal
        self.rows = rows
        self._route = route
        self._resources = resources
        self._otlp: bytes | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def otlp(self) -> bytes:
        if self._otlp is None:
            try:
                self._otlp = self._route.encode(self.rows, self._resources)
            except Exception as error:
                raise Unencodable(f"it cannot be encoded: {describe(error)}") from error
        return self._otlp

    def records(self) -> list[dict[str, Any]]:
        if self.signal == "spans":
            from obsray.aggregator.export.as_json import spans_of

            return spans_of(self.otlp())
        if self.signal == "profiles":
            raise TypeError("profiles come only as OTLP: call otlp()")
        read = model.events_of if self.signal == "events" else model.logs_of
        return [record.to_dict() for record in read(self.rows)]

    def attempts(self) -> int:
        """How many of the rows have a task span."""
        if self._route.table != "events":
            return 0
        return len(self) if self.signal == "spans" else int(pc.sum(_has_span(self.rows)).as_py() or 0)

    def is_about_sinks(self) -> bool:
        return self.signal == "events" and pc.unique(self.rows["entity"]).to_pylist() == ["telemetry"]
