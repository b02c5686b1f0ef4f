"""Is every event accounted for? Sequence numbers say what was written; the store says what it holds."""

from typing import Any

import msgspec

from obsray.base.layout import ClusterFolder
from obsray.history import liveness, sink_progress
from obsray.history.archive import progress
from obsray.history.archive.reading import ArchivedCluster
from obsray.history.journals import JournalReader
from obsray.history.readers.sink_accounts import account, accounts
from obsray.history.store.manifest import TABLES
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import columns
from obsray.telemetry.records import EventRecord

_FAULTS = ("rejected", "expired")
_SIGNALS = ("logs", "spans", "metrics", "profiles")


def audit(place: ClusterFolder | ArchivedCluster, snapshot: Snapshot) -> dict[str, Any]:
    """`written`, `stored` and `pending` count events. A lost record, of unknown kind, counts as one."""
    manifest, sequences = snapshot.manifest, snapshot.manifest.sequences
    if isinstance(place, ClusterFolder):
        pending, sinks = _pending(place, snapshot), accounts(place, snapshot)
        archive = progress.account_of(place, manifest)
    else:
        pending, sinks = 0, [account(each, snapshot) for each in sink_progress.stored_in(manifest)]
        archive = None

    def kept(table: str) -> dict[str, int]:
        return {"stored": snapshot.count(table), "expired": snapshot.count(table, snapshot.expired(table))}

    others = sum(snapshot.count(table) for table in TABLES if table != "events")
    others += sequences.logs_cut + sequences.metric_updates + sequences.repeated_stacks
    unknown = [*sequences.torn_writers, *sequences.unreachable()]
    return {
        "written": sequences.numbered - others + pending,
        "stored": snapshot.count("events"),
        "pending": pending,
        "lost": sequences.lost,
        "unsealed": sequences.unsealed(),
        "unsealed_writers": [msgspec.structs.asdict(writer) for writer in unknown],
        "missing_heads": manifest.missing_heads(),
        "expired": kept("events")["expired"],
        "logs": {**kept("logs"), "cut": sequences.logs_cut},
        **{table: kept(table) for table in ("spans", "samples", "usage")},
        "metric_updates": sequences.metric_updates,
        "ended": snapshot.manifest.ended,
        "sinks": sinks,
        "archive": archive,
    }


def is_clean(report: dict[str, Any]) -> bool:
    balanced = report["written"] == report["stored"] + report["pending"] + report["lost"]
    counts = [part for sink in report["sinks"] for part in (sink, *map(sink.get, _SIGNALS)) if part]
    missed = any(part.get(fault) for part in counts for fault in _FAULTS)
    return balanced and not (report["lost"] or report["unsealed"] or report["missing_heads"] or missed)


def _pending(folder: ClusterFolder, snapshot: Snapshot) -> int:
    """Events in this machine's journals that the snapshot does not hold."""
    taken, count = snapshot.manifest.sequences.writers, 0
    for node_id in liveness.journal_nodes(folder):
        reader = JournalReader(folder.journals(node_id))
        mark = reader.mark()
        while not reader.reached(mark):
            for chunk in reader.poll():
                progress = taken.get(chunk.writer.id)
                fresh = chunk.records[max((progress.next if progress else 1) - chunk.first, 0) :]
                count += sum(isinstance(record, EventRecord) for record in columns.decode(fresh))
        reader.close()
    return count
