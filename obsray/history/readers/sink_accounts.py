"""What `obsray audit` shows for each sink: `stored = delivered + folded + waiting + rejected + expired`."""

from typing import TYPE_CHECKING, Any

from obsray.base import formatting
from obsray.base.layout import ClusterFolder
from obsray.history import sink_progress
from obsray.history.sink_progress import Position, SinkProgress

if TYPE_CHECKING:
    from obsray.history.store.snapshot import Snapshot


def accounts(folder: ClusterFolder, snapshot: "Snapshot") -> list[dict[str, Any]]:
    return [account(progress, snapshot) for progress in sink_progress.load_all(folder)]


def account(progress: SinkProgress, snapshot: "Snapshot") -> dict[str, Any]:
    """The top level counts events. Log lines, recorded spans and metric pushes stand beside them."""

    def beside(route: str, table: str) -> dict[str, int] | None:
        return _counts(progress.routes[route], snapshot, table) if route in progress.routes else None

    metrics = None
    if pushes := progress.routes.get("metrics"):
        waiting = int(progress.metrics_owed)
        metrics = {
            "stored": pushes.cursor + waiting, "delivered": pushes.delivered, "folded": 0, "waiting": waiting,
            "rejected": pushes.rejected, "expired": 0,
        }  # fmt: skip
    return {
        "name": progress.name, **_events(progress, snapshot), "up": progress.outage is None, "error": progress.error,
        "logs": beside("logs", "logs"), "spans": beside("spans", "spans"), "metrics": metrics,
        "profiles": beside("profiles", "samples"),
        "relayed": (progress.routes.get("events") or progress.routes.get("task_spans") or Position()).relayed,
    }  # fmt: skip


def amounts(row: dict[str, Any], key: str) -> str:
    """One count of an account in words, such as "12 events and 3 log lines". Empty if all are 0."""
    nouns = {"events": "event", "logs": "log line", "spans": "span", "metrics": "metrics report"}
    nouns["profiles"] = "sample"
    counts = {noun: (row.get(signal, row) or {}).get(key, 0) for signal, noun in nouns.items()}
    parts = [formatting.count(count, noun) for noun, count in counts.items() if count]
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def _counts(position: Position, snapshot: "Snapshot", table: str) -> dict[str, int]:
    rows = snapshot.manifest.tables[table]  # The progress may be newer than this.
    missed, left = (rows.rows_between(position.cursor, last) for last in (rows.expired, rows.last))
    stored = position.delivered + position.folded + position.rejected + position.expired + left
    return {
        "stored": stored, "delivered": position.delivered, "folded": position.folded,
        "waiting": left - missed, "rejected": position.rejected,
        "expired": position.expired + missed,
    }  # fmt: skip


def _events(progress: SinkProgress, snapshot: "Snapshot") -> dict[str, int]:
    """A task's final event counts as delivered once its span is too."""
    records, spans = progress.routes.get("events"), progress.routes.get("task_spans")
    if records is None or spans is None:
        last = snapshot.last("events")
        # With no routes at all, the sink has not been loaded yet, and may want every event.
        neither = Position(last, folded=snapshot.count("events")) if progress.routes else Position()
        return _counts(records or spans or neither, snapshot, "events")
    counts = _counts(records, snapshot, "events")
    can_come = max(spans.cursor, snapshot.expired("events")) < records.cursor
    lacking = max(0, records.attempts - spans.attempts)
    for key, count in (("rejected", spans.rejected), ("waiting" if can_come else "expired", lacking)):
        moved = min(count, counts["delivered"])
        counts["delivered"] -= moved
        counts[key] += moved
    return counts
