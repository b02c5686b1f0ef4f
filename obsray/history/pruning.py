"""Keeping the ended clusters of one `OBSRAY_HOME` within its size and age limits."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from obsray.base import formatting, layout
from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.archive import progress
from obsray.telemetry import recorder
from obsray.telemetry.catalogue import history

_TRASH = ".trash"
_JUST_WRITTEN = 60.0
"""A cluster that is starting looks ended, so one that changed in the last minute is left alone."""


class Usage(NamedTuple):
    folder: ClusterFolder
    size: int
    changed: float


def measure(folder: ClusterFolder) -> Usage:
    size, changed = 0, 0.0
    for root in (folder.history, folder.private):
        for parent, _, names in os.walk(root):
            for name in names:
                with contextlib.suppress(OSError):
                    status = os.lstat(os.path.join(parent, name))
                    size += status.st_size
                    changed = changed if name == "store.lock" else max(changed, status.st_mtime)
    return Usage(folder, size, changed)


def choose(ended: Sequence[Usage], room: int, age: float, now: float) -> list[Usage]:
    """The least recently written go first."""
    excess, chosen = sum(usage.size for usage in ended) - room, []
    for usage in sorted(ended, key=lambda usage: usage.changed):
        if now - usage.changed > min(age, _JUST_WRITTEN) and (excess > 0 or now - usage.changed > age):
            chosen.append(usage)
            excess -= usage.size
    return chosen


def prune(own: ClusterFolder) -> None:
    """Only folders that obsray made are touched: a copy under another name, or a link, stays."""
    home = own.history.parent
    ended = [
        measure(folder)
        for folder in layout.clusters(home)
        if folder.history != own.history and _is_original(folder) and not folder.live_nodes()
    ]
    age, now = history.HISTORY_AGE.get(), time.time()
    ended = [usage for usage in ended if now - usage.changed > age or not _owes_archive(usage.folder)]
    chosen = choose(ended, history.HOME_SIZE.get(), age, now)
    gone = [
        usage for usage in chosen if not liveness.is_being_written(usage.folder) and _discard(usage.folder)
    ]
    if gone:
        recorder.record(
            "telemetry.pruned",
            None,
            message=f"deleted the history of {formatting.count(len(gone), 'ended cluster')}, "
            "to keep within OBSRAY_HISTORY_AGE and OBSRAY_HOME_SIZE",
            attributes={
                "clusters": [usage.folder.history.name for usage in gone[:100]],
                "count": len(gone),
                "bytes": sum(usage.size for usage in gone),
            },
        )
    shutil.rmtree(home / _TRASH, ignore_errors=True)


def _owes_archive(folder: ClusterFolder) -> bool:
    reached = progress.load(folder)
    return reached is not None and reached.ended is None


def _is_original(folder: ClusterFolder) -> bool:
    info = folder.info()
    return info is not None and info.cluster_id == folder.history.name and not folder.history.is_symlink()


def _discard(folder: ClusterFolder) -> bool:
    """Moved first, so that no reader finds half a history."""
    try:
        trash: Path = layout.make_private(folder.history.parent / _TRASH / folder.history.name)
        folder.history.rename(trash / "history")
        with contextlib.suppress(FileNotFoundError):
            folder.private.rename(trash / "private")
    except OSError:
        return False
    return True
