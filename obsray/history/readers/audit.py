"""Is every event accounted for? Sequence numbers say what was written; the store says what it holds."""

from typing import Any

import msgspec

from obsray.base.layout import ClusterFolder
from obsray.history import liveness, sink_progress
from obsray.history.archive import commits, location, progress, uploading
from obsray.history.archive.objects import Objects
from obsray.history.archive.reading import ArchivedCluster
from obsray.history.journals import JournalReader
from obsray.history.model import HistoryError
from obsray.history.readers.sink_accounts import account, accounts
from obsray.history.store import manifest as manifests
from obsray.history.store.manifest import TABLES, Manifest, Segment
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import columns
from obsray.telemetry.records import EventRecord

_FAULTS = ("rejected", "expired")
_OWN_FAULTS = ("lost", "unsealed", "missing_heads", "missing_files")
_SIGNALS = ("logs", "spans", "metrics", "profiles")


def audit(place: ClusterFolder | ArchivedCluster, snapshot: Snapshot) -> dict[str, Any]:
    """`written`, `stored` and `pending` count events. A lost record, of unknown kind, counts as one."""
    manifest, sequences = snapshot.manifest, snapshot.manifest.sequences
    if isinstance(place, ClusterFolder):
        pending, sinks = _pending(place, snapshot), accounts(place, snapshot)
        archive = _archive(place, manifest)
    else:
        pending, sinks = 0, [account(each, snapshot) for each in sink_progress.stored_in(manifest)]
        archive = None

    missing = _missing(place, snapshot)
    gone = {table: sum(segment.rows for segment in segments) for table, segments in missing.items()}

    def kept(table: str) -> dict[str, int]:
        stored = snapshot.count(table) - gone[table]
        return {"stored": stored, "expired": snapshot.count(table, snapshot.expired(table))}

    others = sum(snapshot.count(table) for table in TABLES if table != "events")
    others += sequences.logs_cut + sequences.metric_updates + sequences.repeated_stacks
    unknown = [*sequences.torn_writers, *sequences.unreachable()]
    return {
        "written": sequences.numbered - others + pending,
        "stored": kept("events")["stored"],
        "pending": pending,
        "lost": sequences.lost + gone["events"],
        "unsealed": sequences.unsealed(),
        "unsealed_writers": [msgspec.structs.asdict(writer) for writer in unknown],
        "missing_heads": manifest.missing_heads(),
        "missing_files": [segment.file for segments in missing.values() for segment in segments],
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
    return balanced and not (missed or any(report[fault] for fault in _OWN_FAULTS))


def _archive(folder: ClusterFolder, manifest: Manifest) -> dict[str, Any] | None:
    """What the archive holds now, where the archive can be asked, and else what it was sent.

    A running head checks the archive itself. An object store is asked only with the login of `OBSRAY_ARCHIVE`.
    """
    if (sent := progress.account_of(folder, manifest)) is None:
        return None
    place = location.parse(sent["name"])
    if (configured := location.configured()) is not None and str(configured) == sent["name"]:
        place = configured
    if not manifest.ended or not (place is configured or place.is_folder):
        return {**sent, "checked": False}
    try:
        return {**uploading.owed(Objects(place), folder, manifest), "checked": True}
    except HistoryError as error:
        return {**sent, "up": False, "error": str(error), "checked": False}


def _missing(place: ClusterFolder | ArchivedCluster, snapshot: Snapshot) -> dict[str, list[Segment]]:
    """The sealed segments whose rows someone has deleted. One that a later commit has dropped is not among them."""
    sealed = {segment.file for table in TABLES for segment in snapshot.segments(table) if not segment.is_open}
    if isinstance(place, ClusterFolder):
        gone = {name for name in sealed if not _has(snapshot, name)}
        if gone:
            gone &= manifests.load(snapshot.files).files()
    elif gone := sealed - commits.data_files(place.objects, place.name):
        gone &= (commits.latest(place.objects, place.name) or place.commit).manifest.files()
    return {table: [each for each in snapshot.segments(table) if each.file in gone] for table in TABLES}


def _has(snapshot: Snapshot, name: str) -> bool:
    """What a reader recovers in a read-only folder is in memory, and not on the disk."""
    try:
        snapshot.files.read(name, 0, 0)
    except FileNotFoundError:
        return False
    return True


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
