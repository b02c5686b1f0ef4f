"""Bringing the archive up to a history's last commit, or a new head's history up to the archive's."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from obsray.base import layout
from obsray.base.layout import ClusterFolder
from obsray.history import sink_progress
from obsray.history.archive import commits, progress
from obsray.history.archive.commits import Commit
from obsray.history.archive.objects import Objects
from obsray.history.model import HistoryError
from obsray.history.sink_progress import SinkProgress
from obsray.history.store import writer
from obsray.history.store.files import Folder
from obsray.history.store.manifest import Manifest, Segment
from obsray.history.store.selection import Selection
from obsray.history.store.snapshot import Snapshot

_GRACE = 120.0
"""Seconds for which a replaced file stays, for readers that have the commit before."""
_SMALL_PIECE = 1000


class Superseded(HistoryError):
    """A later head has taken the history over."""


class Conflict(Exception):
    """The history or the archive changed meanwhile. Look again."""


def pieces_to_keep(pieces: Sequence[Segment], last: int) -> Sequence[Segment]:
    """Of an open segment that now ends at `last`. The rows after these go into one new piece.

    Each piece is over twice the size of the next, so they are few and a row is uploaded only a few times.
    """
    while (
        pieces
        and pieces[-1].last < last
        and pieces[-1].rows <= max(2 * (last - pieces[-1].last), _SMALL_PIECE)
    ):
        pieces = pieces[:-1]
    return pieces


class Uploader:
    """Writes one cluster's part of the archive, for the head of one epoch. One thread uses it."""

    def __init__(self, objects: Objects, folder: ClusterFolder, epoch: int) -> None:
        if (info := folder.info()) is None:
            raise HistoryError(f"{folder.history} has no readable cluster.json.")
        self.latest: Commit | None = None
        self._objects, self._folder, self._epoch = objects, folder, epoch
        self._info = replace(info, origin=None)
        self._uploaded: list[Segment] = []
        self._unneeded: dict[str, float] = {}
        self._has_swept = False
        self._number = 0
        """Of its last commit. It counts on in an archive that seems empty, which may only be unmounted."""

    def claim(self) -> Commit | None:
        """The archive's last commit. From now on no earlier head can add to it."""
        known = self.latest
        self.latest = commits.latest(self._objects, self._info.cluster_id, known)
        if self.latest is not known:
            self._uploaded.clear()  # Whoever wrote meanwhile may have deleted them.
        if self.latest is None:
            return None
        if self.latest.epoch > self._epoch:
            raise Superseded(
                f"a later head has taken over this cluster's history in {self._objects.location}"
            )
        if self.latest.epoch < self._epoch:
            self._commit(self.latest.manifest)
        return self.latest

    def fetch(self, commit: Commit) -> None:
        """Download a commit's files for the aggregator, which will carry on from them."""
        marker = progress.fetched(self._folder)
        files = Folder(layout.make_private(marker.parent))
        for name in sorted(commit.manifest.files()):
            if not (marker.parent / name).exists():
                files.write(name, self._objects.get(self._key(name)))
        files.write(marker.name, msgspec.json.encode(commit))

    def upload(self, snapshot: Snapshot, sinks: list[SinkProgress], last: bool) -> None:
        """Call `claim` first, and read `sinks` before the snapshot, so that none is past its end.

        After the `last`, the archive holds no file that the commit does not name.
        """
        before = self.latest.manifest if self.latest else Manifest()
        found = before.files()
        if last or not self._has_swept:
            found = commits.data_files(self._objects, self._info.cluster_id)
            self._unneeded = dict.fromkeys(found, time.monotonic()) | self._unneeded
            self._has_swept = True
        tables = {}
        for name, table in snapshot.manifest.tables.items():
            named_before, segments = before.tables[name].segments, list[Segment]()
            there = [segment for segment in named_before if segment.files <= found]
            pieces = there if len(there) == len(named_before) else ()
            for segment in table.segments:
                if segment.is_open:
                    segments += self._upload_pieces(snapshot, name, segment, pieces)
                else:
                    if segment not in there and segment not in self._uploaded:
                        self._upload_sealed(snapshot, segment)
                    segments.append(segment)
            tables[name] = replace(table, segments=tuple(segments))
        manifest = replace(
            snapshot.manifest, tables=tables, states=sink_progress.saved_in(snapshot.manifest, sinks)
        )
        self._commit(manifest)
        self._uploaded.clear()
        now, named = time.monotonic(), manifest.files()
        unneeded = dict.fromkeys(before.files(), now) | self._unneeded
        self._unneeded = {name: since for name, since in unneeded.items() if name not in named}
        due = [name for name, since in self._unneeded.items() if last or now - since > _GRACE]
        self._objects.delete(list(map(self._key, due)))
        for name in due:
            del self._unneeded[name]

    def _upload_sealed(self, snapshot: Snapshot, segment: Segment) -> None:
        for name in filter(None, (segment.file, segment.index)):
            try:
                data = snapshot.files.view(name)
            except FileNotFoundError:
                if Snapshot.load(snapshot.files, snapshot) is snapshot:
                    raise HistoryError(f"{name} is missing from {snapshot.files}") from None
                raise Conflict from None
            self._put(name, data)
        self._uploaded.append(segment)

    def _upload_pieces(
        self, snapshot: Snapshot, table: str, segment: Segment, there: Sequence[Segment]
    ) -> Sequence[Segment]:
        kept = pieces_to_keep([piece for piece in there if piece.first >= segment.first], segment.last)
        after = kept[-1].last if kept else segment.first - 1
        if after == segment.last:
            return kept
        rows = snapshot.read(table, segment, Selection(after=after))
        piece, files = writer.sealed(table, rows, f"{after + 1:012d}-to-{segment.last}", self._epoch)
        for name, data in files.items():
            self._put(name, data)
        return [*kept, piece]

    def _put(self, name: str, data: bytes | memoryview) -> None:
        self._unneeded[name] = time.monotonic()  # Unless a commit comes to name it.
        self._objects.put(self._key(name), data)

    def _commit(self, manifest: Manifest) -> None:
        number, info = (
            (self.latest.number + 1, self.latest.cluster) if self.latest else (self._number + 1, self._info)
        )
        commit = Commit(number, self._epoch, time.time_ns(), info, manifest)
        if not commits.write(self._objects, commit, probe=not self._number):
            raise Conflict
        self.latest, self._number = commit, number

    def _key(self, name: str) -> str:
        return f"{self._info.cluster_id}/{name}"


def settle(objects: Objects, folder: ClusterFolder, snapshot: Snapshot) -> progress.Progress:
    """Give the archive all of a history whose cluster has ended."""
    manifest = snapshot.manifest
    uploader = Uploader(objects, folder, manifest.epoch)
    while True:
        with contextlib.suppress(Conflict):
            if (latest := uploader.claim()) and not manifest.includes(latest.manifest):
                raise Superseded(
                    f"{objects.location} has records of this cluster that {folder.history} lacks"
                )
            uploader.upload(snapshot, sink_progress.load_all(folder), last=True)
            break
        if Snapshot.load(snapshot.files, snapshot) is not snapshot:
            raise HistoryError(f"{folder.history} changed while it was uploaded. Try again.")
    progress.save(folder, done := reached(progress.Progress(str(objects.location), manifest.epoch), manifest))
    return done


def owed(objects: Objects, folder: ClusterFolder, manifest: Manifest) -> dict[str, Any]:
    """As `progress.account`, but by what the archive holds now, and not by what it was sent."""
    held, info = progress.Progress(str(objects.location), manifest.epoch), folder.info()
    if info is None or (latest := commits.latest(objects, info.cluster_id)) is None:
        return progress.account(held, manifest)
    row = progress.account(reached(held, latest.manifest), manifest)
    found = commits.data_files(objects, info.cluster_id)
    for name, table in latest.manifest.tables.items():
        row["owed"][name] += sum(segment.rows for segment in table.segments if not segment.files <= found)
    return {**row, "settled": row["settled"] and not any(row["owed"].values())}


def reached(earlier: progress.Progress, manifest: Manifest) -> progress.Progress:
    """The progress once this commit is in the archive."""
    cursors = {name: table.last for name, table in manifest.tables.items()}
    generation = manifest.heads.get(earlier.epoch, 0)
    return replace(earlier, checked=True, generation=generation, cursors=cursors, ended=manifest.ended)
