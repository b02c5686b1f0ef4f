"""Making a store whole enough to go on with, after a loss of power has torn files that were never synced."""

import contextlib

import msgspec
from msgspec.structs import replace

from obsray.base import layout
from obsray.history.model import HistoryError
from obsray.history.store import manifest as manifests
from obsray.history.store.files import Folder
from obsray.history.store.manifest import TABLES, Manifest, Segment, Table
from obsray.history.store.snapshot import read_open


def salvage(files: Folder, epoch: int) -> int:
    """Move what cannot be read to `damaged/`, for the head of this epoch. Returns the rows known to be lost."""
    try:
        manifest = manifests.load(files)
    except manifests.Damaged:
        found = [name for folder in (*TABLES, "open", "index") for name in files.names(folder)]
        _set_aside(files, [*found, manifests.NAME], epoch)
        return 0
    if manifest.epoch >= epoch:
        return 0
    tables, torn = {}, list[Segment]()
    for name, table in manifest.tables.items():
        broken = [segment for segment in table.segments if not _is_whole(files, name, segment)]
        counted = [segment for segment in broken if not segment.kept]
        holes = sorted([*table.holes, *((segment.first - 1, segment.last) for segment in counted)])
        whole = tuple(segment for segment in table.segments if segment not in broken)
        tables[name] = Table(whole, table.last, table.expired, tuple(holes))
        torn += broken
    lost = sum(segment.last - segment.first + 1 for segment in torn if not segment.kept)
    if torn:
        _set_aside(files, [segment.file for segment in torn], epoch)
        files.write(manifests.NAME, msgspec.json.encode(_without(manifest, tables, lost)))
    return lost


def _without(manifest: Manifest, tables: dict[str, Table], lost: int) -> Manifest:
    """It no longer holds any whole commit of an earlier head, so an archive's history is preferred to it."""
    sequences = replace(manifest.sequences, lost=manifest.sequences.lost + lost)
    heads = dict.fromkeys(manifest.heads or [1], 0)
    return replace(
        manifest, generation=manifest.generation + 1, tables=tables, sequences=sequences, heads=heads
    )


def _is_whole(files: Folder, table: str, segment: Segment) -> bool:
    try:
        if segment.is_open:
            return bool(read_open(files, table, segment, None))
        parts = [files.view(name) for name in (segment.file, segment.index) if name]
        return sum(map(len, parts)) == segment.bytes and parts[0][-4:] == b"PAR1"
    except (HistoryError, FileNotFoundError):
        return False


def _set_aside(files: Folder, names: list[str], epoch: int) -> None:
    for name in names:
        aside = files.path / "damaged" / str(epoch) / name
        with contextlib.suppress(FileNotFoundError):
            (files.path / name).replace(layout.make_private(aside.parent) / aside.name)
