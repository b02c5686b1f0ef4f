"""The clusters of the home and the archive, and their records, made without opening their histories."""

from collections.abc import Callable, Iterable, Iterator

from obsray.base import ids, layout
from obsray.base.layout import ClusterFolder
from obsray.history import liveness, pruning
from obsray.history.archive import reading
from obsray.history.archive.objects import ArchiveAway
from obsray.history.archive.reading import ArchivedCluster
from obsray.history.model import HistoryError, Record
from obsray.history.store import manifest
from obsray.history.store.files import Folder
from obsray.history.store.manifest import Manifest

Kept = ClusterFolder | ArchivedCluster
"""Where a cluster's history is kept. `History.open` takes either."""


def known(when_away: Callable[[str], object] | None = None) -> list[Kept]:
    """Each once, oldest first. `when_away` is told what is left out. Without it, an archive that is away raises."""
    found: dict[str, Kept] = {folder.name: folder for folder in layout.clusters()}
    damaged: dict[str, HistoryError] = {}
    try:
        objects = reading.configured()
        for archived in reading.several(objects, when_damaged=damaged.__setitem__) if objects else ():
            own = found.get(archived.name)
            if not isinstance(own, ClusterFolder) or _is_ahead(archived, own):
                found[archived.name] = archived
    except ArchiveAway as error:
        if when_away is None:
            raise
        when_away(f"The archive's clusters are left out, because {error}")
    if when_away:
        for name in sorted(damaged.keys() - found.keys()):
            when_away(f"Cluster {ids.short(name)} is left out: {damaged[name]}")
    return sorted(found.values(), key=lambda each: info.started if (info := each.info()) else 0)


def fullest(folder: ClusterFolder) -> Kept:
    """The archive's history, if another head has carried on what this folder holds. Only then is it asked."""
    head = folder.head()
    if head is None or not head.shared or (objects := reading.configured()) is None:
        return folder
    try:
        if liveness.is_running(folder) or manifest.load(Folder(folder.history)).ended == "SHUTDOWN":
            return folder
        archived = reading.one(objects, folder.name)
    except HistoryError:
        return folder
    return archived if archived and _is_ahead(archived, folder) else folder


def _is_ahead(archived: ArchivedCluster, folder: ClusterFolder) -> bool:
    try:
        own = manifest.load(Folder(folder.history))
    except (HistoryError, OSError):
        return True
    return not (own.includes(archived.commit.manifest) or liveness.is_running(folder))


def last_written(place: Kept) -> float:
    """In Unix nanoseconds. It is infinite if it cannot be known."""
    if isinstance(place, ArchivedCluster):
        return float("inf") if place.is_running() else place.commit.written
    try:
        return (place.history / manifest.NAME).stat().st_mtime_ns
    except OSError:
        return float("inf")


def records(places: Iterable[Kept]) -> Iterator[Record]:
    for place in places:
        if (info := place.info()) is None:
            continue
        running = liveness.is_running(place) if isinstance(place, ClusterFolder) else place.is_running()
        record = Record(entity="cluster", entity_id=info.cluster_id, started=info.started, open=running)
        record.state = "RUNNING" if running else "ENDED"
        if isinstance(place, ClusterFolder):
            _describe_folder(record, place)
        else:
            _describe_archived(record, place)
        record.attributes["version"] = info.obsray_version
        yield record


def _describe_folder(record: Record, folder: ClusterFolder) -> None:
    usage = pruning.measure(folder)
    record.ended = None if record.open else int(usage.changed * 1e9)
    record.attributes = {"folder": str(folder.history), "bytes": usage.size}
    try:
        stored = manifest.load(Folder(folder.history))
    except (HistoryError, OSError) as error:
        record.message = str(error)
    else:
        _describe_stored(record, stored)
        if not record.open and not stored.ended and folder.is_copy():
            record.state, record.reason = "COPY", None
            record.message = "The record ends where the folder was copied."
    if record.open and (head := folder.head()):
        record.attributes["address"] = head.address


def _describe_archived(record: Record, archived: ArchivedCluster) -> None:
    commit = archived.commit
    record.ended = None if record.open else commit.written
    record.attributes = {"folder": str(archived), "bytes": commit.bytes, "archived": True}
    _describe_stored(record, commit.manifest)
    if not record.open and not commit.manifest.ended:
        record.state, record.reason = "COPY", None
        record.message = "The record ends where its head stopped writing to the archive."


def _describe_stored(record: Record, stored: Manifest) -> None:
    events = stored.tables["events"]
    record.reason = None if record.open else stored.ended or "CLUSTER_LOST"
    record.attributes["events"] = events.rows_between(0, events.last)
    if events.segments and not record.open:
        record.ended = max(segment.latest for segment in events.segments)
