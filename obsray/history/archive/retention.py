"""Keeping the archive's ended clusters within its age and size limits."""

import time
from collections.abc import Sequence

from obsray.base import formatting
from obsray.history.archive import commits, reading
from obsray.history.archive.commits import Commit
from obsray.history.archive.objects import Objects
from obsray.telemetry import recorder
from obsray.telemetry.catalogue.archive import ARCHIVE_AGE, ARCHIVE_SIZE

_MAY_BE_RUNNING = 86400.0
"""A cluster without an ending may only be cut off from the archive. It is left alone for this long."""


def choose(found: Sequence[Commit], room: int, age: float, now: float) -> list[Commit]:
    """The least recently written go first."""
    ended = [each for each in found if each.manifest.ended or now - each.written / 1e9 > _MAY_BE_RUNNING]
    excess, chosen = sum(commit.bytes for commit in ended) - room, []
    for commit in sorted(ended, key=lambda commit: commit.written):
        if excess > 0 or now - commit.written / 1e9 > age:
            chosen.append(commit)
            excess -= commit.bytes
    return chosen


def prune(objects: Objects, own_id: str) -> None:
    """Only files that obsray made are touched: a folder under another name stays."""
    found = [each.commit for each in reading.several(objects) if each.name != own_id]
    gone = []
    for commit in choose(found, ARCHIVE_SIZE.get(), ARCHIVE_AGE.get(), time.time()):
        cluster_id = commit.cluster.cluster_id
        files = [f"{cluster_id}/{name}" for name in commits.data_files(objects, cluster_id)]
        if commits.latest(objects, cluster_id, commit) is commit:
            objects.delete(files)
            objects.delete(
                commits.names(objects, cluster_id)
            )  # Last, so that an interrupted deletion is finished.
            gone.append(commit)
    if gone:
        recorder.record(
            "telemetry.pruned",
            None,
            message=f"deleted {formatting.count(len(gone), 'ended cluster')} from the archive {objects.location}, "
            f"to keep within {ARCHIVE_AGE.variable} and {ARCHIVE_SIZE.variable}",
            attributes={
                "clusters": [commit.cluster.cluster_id for commit in gone[:100]],
                "count": len(gone),
                "bytes": sum(commit.bytes for commit in gone),
            },
        )
