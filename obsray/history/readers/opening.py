"""Getting a snapshot: from a live cluster's store, or by recovering an ended one's journals."""

from obsray.base import formatting
from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.archive.reading import ArchivedCluster
from obsray.history.clusters import Kept
from obsray.history.model import iso
from obsray.history.readers import locate
from obsray.history.readers.remote import RemoteStore
from obsray.history.store.files import Folder, Overlay
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing.recovery import recover

_PATIENCE = 30.0


def load(place: Kept | RemoteStore, catch_up: bool, previous: Snapshot | None) -> tuple[Snapshot, bool, bool]:
    """A snapshot; whether the cluster is live; and whether its aggregator failed to catch up."""
    stored = locate.catch_up(place, _PATIENCE) if catch_up else True
    if not isinstance(place, ClusterFolder):
        snapshot = Snapshot.load(place, previous)
        live = place.is_running() if isinstance(place, ArchivedCluster) else snapshot.manifest.ended is None
        return snapshot, live, not stored
    if previous is not None and isinstance(previous.files, Overlay):
        return previous, False, False
    live = stored is not None and (liveness.is_running(place) or liveness.is_being_written(place))
    snapshot = Snapshot.load(previous.files if previous else Folder(place.history), previous)
    if live:
        return snapshot, True, not stored
    if snapshot.manifest.ended is None or snapshot.open_rows or liveness.journal_nodes(place):
        snapshot = recover(place)
    return snapshot, False, False


def notes_on(snapshot: Snapshot, behind: bool, cut_off: bool) -> list[str]:
    sequences, faults = snapshot.manifest.sequences, []
    if snapshot.manifest.ended == "CLUSTER_LOST":
        faults.append("the cluster ended without shutting down, so endings marked CLUSTER_LOST are inferred")
    if sequences.lost:
        faults.append(f"{sequences.lost} {'record was' if sequences.lost == 1 else 'records were'} lost")
    if unsealed := sequences.unsealed():
        faults.append(
            f"the last records of {formatting.count(unsealed, 'process', 'processes')} may be missing"
        )
    if missing := snapshot.manifest.missing_heads():
        faults.append(f"what {formatting.count(len(missing), 'earlier head')} stored is not here")
    notes = [f"This history is incomplete: {'; '.join(faults)}. See `obsray audit`."] if faults else []
    if cut_off:
        last = max((part.latest for part in snapshot.manifest.tables["events"].segments), default=0)
        why = "This is a copy that was made before the cluster was shut down"
        if isinstance(snapshot.files, ArchivedCluster):
            why = "The head stopped writing to the archive before the cluster was shut down"
        notes.append(
            f"{why}. The record ends at {iso(last)[:19]}Z, and does not say what happened after that."
        )
    elif isinstance(snapshot.files, ArchivedCluster) and not snapshot.manifest.ended:
        notes.append(
            f"This is the archive's copy of a running cluster, as of {iso(snapshot.files.commit.written)[:19]}Z."
        )
    if behind:
        notes.append("The newest events are missing: the aggregator is not answering, or its disk is full.")
    if expired := snapshot.count("events", snapshot.expired("events")):
        notes.append(
            f"The oldest {expired} events have expired, by OBSRAY_HISTORY_SIZE or OBSRAY_HISTORY_AGE."
        )
    return notes
