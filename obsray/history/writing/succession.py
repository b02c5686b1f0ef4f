"""How a new head carries on the history of the heads before it. The caller holds the store's lock.

An earlier head may have shown cursors that reached neither the archive nor this disk. So each epoch has cursors of
its own, and the records that had the lost ones are stored again from the nodes' journals.
"""

import os
import shutil
import time

import msgspec
from msgspec.structs import replace

from obsray.base import layout
from obsray.base.layout import ClusterFolder
from obsray.history import sink_progress
from obsray.history.archive import commits, progress
from obsray.history.model import HistoryError
from obsray.history.store import manifest as manifests
from obsray.history.store.files import Folder
from obsray.history.store.manifest import Manifest, Segment, Table
from obsray.history.store.writer import Store
from obsray.history.writing.pipeline import Pipeline
from obsray.history.writing.salvage import salvage
from obsray.telemetry.records import EventRecord

CURSORS_PER_EPOCH = 10**12


def awaits_archive(folder: ClusterFolder, epoch: int) -> bool:
    """Whether this disk cannot have the last head's history, and the archiver has yet to say what the archive has."""
    own, said = own_manifest(folder), progress.load(folder)
    if epoch == 1 or (own.generation and own.epoch >= epoch - 1) or progress.fetched(folder).exists():
        return False
    return said is None or said.epoch != epoch or not (said.checked or said.outage)


def carry_on(folder: ClusterFolder, epoch: int) -> int:
    """Make the history this epoch's, from what was fetched if that has more. Returns the rows found damaged."""
    files = Folder(folder.history)
    if progress.fetched(folder).exists():
        _adopt(folder, files, epoch)
        shutil.rmtree(progress.fetched(folder).parent)
    damaged = salvage(files, epoch) if epoch > 1 else 0
    if manifests.load(files).epoch >= epoch:
        return 0
    store = Store(files)
    if store.next.generation:
        store.next.heads = store.next.heads or {1: store.next.generation}
        store.commit(finish=True)  # No segment holds cursors of two epochs.
    files.write(manifests.NAME, msgspec.json.encode(continued(store.next, epoch, store.next)))
    return damaged


def report(pipeline: Pipeline, has_archive: bool, damaged: int = 0) -> None:
    """Record how the history came to this head, unless that has been done."""
    manifest = pipeline.store.next
    if not manifest.began or manifest.generation != manifest.began:
        return
    source = (
        "archive" if manifest.adopted == manifest.began else "disk" if len(manifest.heads) > 1 else "nowhere"
    )
    origin = {
        "archive": "from the archive",
        "disk": "from its own disk",
        "nowhere": "without the earlier records",
    }
    message = f"head number {manifest.epoch} carries the history on {origin[source]}"
    if manifest.withdrawn:  # `obsray export` may have given them to a sink.
        message += ". The cluster was not lost: every earlier CLUSTER_LOST ending is withdrawn"
    attributes = {"epoch": manifest.epoch, "source": source, "withdrawn": manifest.withdrawn}
    pipeline.incoming.write(
        [
            EventRecord(
                time.time_ns(), "telemetry.history_continued", None, attributes=attributes, message=message
            )
        ]
    )
    if damaged:
        message = (
            f"{damaged} stored records are damaged, as after a loss of power. Their files are in damaged/"
        )
        pipeline.incoming.gap("UNREADABLE", message, kind="records", count=damaged)
    if missing := manifest.missing_heads():
        why = "the archive is away or does not have it" if has_archive else "this head has no OBSRAY_ARCHIVE"
        message = f"what head number {', '.join(map(str, missing))} stored is not in this history: {why}"
        pipeline.incoming.gap("HEAD_LOST", message, kind="records", count=0)


def continued(earlier: Manifest, epoch: int, shown: Manifest) -> Manifest:
    """The first commit of a line that begins with `earlier`. `shown` is the latest that readers here have seen."""
    floor = (epoch - 1) * CURSORS_PER_EPOCH
    generation = max(earlier.generation, shown.generation, floor) + 1
    manifest = _without_inferred_loss(earlier)
    tables = {
        name: table.skipping_to(max(shown.tables[name].last, floor))
        for name, table in manifest.tables.items()
    }
    heads = {**manifest.heads, epoch: generation}
    withdrawn = max(sum(segment.rows for segment in _inferred(each)) for each in (earlier, shown))
    return replace(
        manifest, generation=generation, began=generation, heads=heads, tables=tables, ended=None,
        withdrawn=withdrawn,
    )  # fmt: skip


def _inferred(manifest: Manifest) -> list[Segment]:
    files = manifest.loss.files if manifest.loss else frozenset()
    return [segment for segment in manifest.tables["events"].segments if segment.file in files]


def _without_inferred_loss(manifest: Manifest) -> Manifest:
    """A reader found the head dead and ended everything, but the cluster goes on after all."""
    if (loss := manifest.loss) is None:
        return manifest
    events, sequences = manifest.tables["events"], manifest.sequences
    withdrawn = _inferred(manifest)
    holes = sorted([*events.holes, *((segment.first - 1, segment.last) for segment in withdrawn)])
    kept = tuple(segment for segment in events.segments if segment not in withdrawn)
    writers = {
        key: replace(each, unreachable=each.unreachable and key not in loss.writers)
        for key, each in sequences.writers.items()
    }
    numbered = sequences.numbered - sum(segment.rows for segment in withdrawn)
    return replace(
        manifest,
        tables={**manifest.tables, "events": Table(kept, events.last, events.expired, tuple(holes))},
        sequences=replace(sequences, writers=writers, numbered=numbered),
        open_from=loss.open_from,
        loss=None,
    )


def _adopt(folder: ClusterFolder, files: Folder, epoch: int) -> None:
    """It can be repeated after a crash. What is incomplete or out of date is left, and is fetched again."""
    marker = progress.fetched(folder)
    try:
        commit, own = commits.decode(marker.read_bytes(), str(marker)), own_manifest(folder)
    except HistoryError:
        return
    names = commit.manifest.files()
    if commit.epoch != epoch or (own.epoch == epoch and own.includes(commit.manifest)):
        return
    for name in names:
        if (marker.parent / name).exists():
            layout.make_private((folder.history / name).parent)
            os.replace(marker.parent / name, folder.history / name)
        elif not (folder.history / name).exists():
            return
    if info := folder.info():
        layout.write_json(folder.history / "cluster.json", replace(info, started=commit.cluster.started))
    manifest = continued(commit.manifest, epoch, own)
    files.write(manifests.NAME, msgspec.json.encode(replace(manifest, adopted=manifest.began)))
    sink_progress.inherit(folder, manifests.load(files))


def own_manifest(folder: ClusterFolder) -> Manifest:
    """One that a loss of power has damaged counts as empty, so that the archive's is used."""
    try:
        return manifests.load(Folder(folder.history))
    except manifests.Damaged:
        return Manifest()
