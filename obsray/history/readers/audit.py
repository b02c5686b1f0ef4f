"""Do the books balance? Sequence numbers say what was written; the store says what it holds."""

from typing import Any

import msgspec

from obsray.aggregator.export.accounts import accounts
from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import columns
from obsray.history.writing.journals import JournalReader
from obsray.telemetry.records import EventRecord

_FAULTS = ("rejected", "expired")
_SIGNALS = ("logs", "spans", "metrics")


def audit(folder: ClusterFolder, snapshot: Snapshot) -> dict[str, Any]:
    """`written`, `stored` and `pending` count events. A lost record, of unknown kind, counts as one."""
    ledger = snapshot.manifest.ledger
    others = snapshot.last("logs") + ledger.logs_cut + snapshot.last("spans") + ledger.metric_updates
    pending = _pending(folder, snapshot)
    unknown = [*ledger.torn_writers, *ledger.unreachable()]
    return {
        "written": ledger.numbered - others + pending,
        "stored": snapshot.last("events"),
        "pending": pending,
        "lost": ledger.lost,
        "unsealed": ledger.unsealed(),
        "unsealed_writers": [msgspec.structs.asdict(writer) for writer in unknown],
        "expired": snapshot.expired("events"),
        "logs": {
            "stored": snapshot.last("logs"),
            "cut": ledger.logs_cut,
            "expired": snapshot.expired("logs"),
        },
        "spans": {"stored": snapshot.last("spans"), "expired": snapshot.expired("spans")},
        "metric_updates": ledger.metric_updates,
        "ended": snapshot.manifest.ended,
        "sinks": accounts(folder, snapshot),
    }


def is_clean(books: dict[str, Any]) -> bool:
    balanced = books["written"] == books["stored"] + books["pending"] + books["lost"]
    counts = [part for sink in books["sinks"] for part in (sink, *map(sink.get, _SIGNALS)) if part]
    missed = any(part.get(fault) for part in counts for fault in _FAULTS)
    return balanced and not (books["lost"] or books["unsealed"] or missed)


def _pending(folder: ClusterFolder, snapshot: Snapshot) -> int:
    """Events in this machine's journals that the snapshot does not hold."""
    taken, count = snapshot.manifest.ledger.accounts, 0
    for node_id in liveness.journal_nodes(folder):
        reader = JournalReader(folder.journals(node_id))
        mark = reader.mark()
        while not reader.reached(mark):
            for chunk in reader.poll():
                account = taken.get(chunk.writer.id)
                fresh = chunk.records[max((account.next if account else 1) - chunk.first, 0) :]
                count += sum(isinstance(record, EventRecord) for record in columns.decode(fresh))
        reader.close()
    return count
