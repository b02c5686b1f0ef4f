"""Telling a running cluster from an ended one, and waiting for its aggregator. Loads no Arrow."""

import contextlib
import os
import time
from pathlib import Path

from obsray.base.layout import ClusterFolder
from obsray.history import catch_up_requests
from obsray.history.journals import JournalReader
from obsray.history.store.lock import StoreLock

CATCH_UP_SECONDS = 60.0
_CHECK_EVERY = 0.05


def is_running(folder: ClusterFolder) -> bool:
    """Whether the head is alive. While it is, only its aggregator may write the store."""
    head = folder.head()
    if head is None or (folder.is_copy() and not is_being_written(folder)):
        return False
    if any(node.node_id == head.node_id for node in folder.live_nodes()):
        return True
    # A head that is starting has a GCS before it has announced itself.
    reader = JournalReader(folder.journals(head.node_id))
    reader.mark()
    return any(writer.source == "gcs" for writer in reader.live_writers())


def is_being_written(folder: ClusterFolder) -> bool:
    return StoreLock(folder.history).is_held()


def journal_nodes(folder: ClusterFolder) -> list[str]:
    """Nodes that have journal files which this machine can read."""
    known = {*_names_in(folder.history / "journals"), *_names_in(folder.private / "nodes")}
    return sorted(node_id for node_id in known if _names_in(folder.journals(node_id)))


def _names_in(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(path)
    return []


def catch_up(folder: ClusterFolder, timeout: float = CATCH_UP_SECONDS) -> bool | None:
    """Whether all that was written so far is stored; `None` if the cluster has ended and nobody writes."""
    if not _is_active(folder):
        return None
    started = checked = time.monotonic()
    try:
        with catch_up_requests.Request(folder) as ask:
            while (stored := ask.answer()) is None and (now := time.monotonic()) - started < timeout:
                if now - checked > _CHECK_EVERY:
                    checked = now
                    if not _is_active(folder):
                        return None
                time.sleep(min(0.0005 + (now - started) / 20, _CHECK_EVERY))
            return bool(stored)
    except OSError:
        return False


def _is_active(folder: ClusterFolder) -> bool:
    return is_running(folder) or (is_being_written(folder) and folder.private.is_dir())
