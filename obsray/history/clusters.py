"""Clusters as records, made without opening their histories."""

from collections.abc import Iterable, Iterator

from obsray.base.layout import ClusterFolder
from obsray.history import liveness, pruning
from obsray.history.model import HistoryError, Record
from obsray.history.store import manifest
from obsray.history.store.files import Folder


def records(folders: Iterable[ClusterFolder]) -> Iterator[Record]:
    for folder in folders:
        if (info := folder.info()) is None:
            continue
        usage, running = pruning.measure(folder), liveness.is_running(folder)
        record = Record(entity="cluster", entity_id=info.cluster_id, started=info.started, open=running)
        record.state, record.ended = ("RUNNING", None) if running else ("ENDED", int(usage.changed * 1e9))
        record.attributes = {
            "folder": str(folder.history),
            "bytes": usage.size,
            "version": info.obsray_version,
        }
        try:
            stored = manifest.load(Folder(folder.history))
        except (HistoryError, OSError) as error:
            record.message = str(error)
        else:
            events = stored.tables["events"]
            record.reason = None if running else stored.ended or "CLUSTER_LOST"
            if not running and not stored.ended and folder.is_copy():
                record.state, record.reason = "COPY", None
                record.message = "The record ends where the folder was copied."
            record.attributes["events"] = events.last
            if events.segments and not running:
                record.ended = max(segment.latest for segment in events.segments)
        if running and (head := folder.head()):
            record.attributes["address"] = head.address
        yield record
