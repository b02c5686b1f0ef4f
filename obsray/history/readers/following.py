"""Keeping up with a history as it grows, also when another head takes it on."""

import dataclasses
import time
import warnings

import pyarrow as pa
import pyarrow.compute as pc

from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.archive.commits import HEARTBEAT
from obsray.history.archive.objects import ArchiveAway
from obsray.history.archive.reading import ArchivedCluster
from obsray.history.clusters import Kept
from obsray.history.readers import opening, remote
from obsray.history.readers.remote import RemoteStore
from obsray.history.store.selection import Selection, Test, strings
from obsray.history.store.snapshot import Snapshot


class Follower:
    """Finds the next commit, and leaves out what a new head has stored a second time. One thread uses it."""

    def __init__(self, place: Kept | RemoteStore) -> None:
        self._place = place
        self._elsewhere: RemoteStore | None = None
        if isinstance(place, ClusterFolder) and (head := place.head()) and head.shared:
            self._elsewhere = remote.connect(place.head_known_to(head.node_id) or head, place.token() or "")
        self._read: Snapshot | None = None
        self._is_away, self._excused_until = False, 0.0
        self._repeats: dict[str, int] = {}
        """For each writer, the number below which its records were read from an earlier head."""

    @property
    def pause(self) -> float:
        if isinstance(self._place, ClusterFolder):
            return 0.05
        return 1.0 if isinstance(self._place, ArchivedCluster) else 0.25

    def has_read(self, snapshot: Snapshot) -> None:
        self._read = snapshot

    def wait_out(self, error: ArchiveAway) -> None:
        """The cluster goes on without its archive. Its head gets time to write again once that is back."""
        if not self._is_away:
            warnings.warn(f"Still following, although {error}", stacklevel=1)
        self._is_away, self._excused_until = True, time.monotonic() + HEARTBEAT
        time.sleep(self.pause)

    def look(self, previous: Snapshot) -> tuple[Snapshot, bool]:
        """The last commit, and whether the cluster is live."""
        while True:
            try:
                snapshot, live = self._load(previous)
                break
            except ArchiveAway as error:
                self.wait_out(error)
        self._is_away = False
        live = live or (not snapshot.manifest.ended and time.monotonic() < self._excused_until)
        if self._read is not None and snapshot.manifest.began != self._read.manifest.began:
            for key, progress in self._read.manifest.sequences.writers.items():
                self._repeats[key] = max(progress.next, self._repeats.get(key, 0))
        return snapshot, live

    def unseen(self, selection: Selection) -> Selection:
        if not self._repeats:
            return selection
        writers, firsts = strings(self._repeats), pa.array(self._repeats.values(), pa.int64())

        def is_new(rows: pa.Table) -> pa.ChunkedArray:
            return pc.greater_equal(
                rows["seq"], firsts.take(pc.index_in(rows["writer"], writers)).fill_null(0)
            )

        return dataclasses.replace(selection, tests=[*selection.tests, Test(["writer", "seq"], is_new)])

    def _load(self, previous: Snapshot) -> tuple[Snapshot, bool]:
        if isinstance(folder := self._place, ClusterFolder) and self._elsewhere is not None:
            # The death of this machine's head is not the end of its cluster, so nothing is inferred from it yet.
            running = liveness.is_running(folder) or liveness.is_being_written(folder)
            snapshot = Snapshot.load(previous.files, previous)
            head = self._elsewhere.head
            self._elsewhere.head = folder.head_known_to(head.node_id) or head  # It names the standbys.
            if running and snapshot.manifest.generation >= previous.manifest.generation:
                return snapshot, True
            if snapshot.manifest.ended != "SHUTDOWN" and self._elsewhere.await_next_head():
                self._place = self._elsewhere
        return opening.load(self._place, False, previous)[:2]
