"""Each sink's cursors and counts: `export/<name>.json` in the history, format 1. No credentials.

Progress is saved after the sink has acknowledged, so a crash repeats records and never skips any. Cursor
and counts are saved together, so `delivered + folded + rejected + expired` is the rows up to the cursor.
"""

import contextlib
import hashlib
import re
from pathlib import Path

import msgspec

from obsray.base.layout import ClusterFolder, make_private, read_json, write_json
from obsray.history.store.manifest import Manifest

FORMAT = 1


class Position(msgspec.Struct):
    """How far one kind of record has gone to a sink, and what became of the rows so far."""

    cursor: int = 0
    delivered: int = 0
    folded: int = 0
    """Rows that give this sink no record of their own."""
    rejected: int = 0
    expired: int = 0
    attempts: int = 0
    """The rows so far that have a task span, which shows how many spans lag behind their events."""
    relayed: int = 0
    """The rows so far that a relay dealt with."""


class Outage(msgspec.Struct):
    """When a sink went down, and the id of the event that said so."""

    since: int
    event: str | None


class SinkProgress(msgspec.Struct):
    """All that is remembered about the delivery to one sink."""

    name: str
    routes: dict[str, Position] = msgspec.field(default_factory=dict, name="lanes")
    outage: Outage | None = None
    error: str | None = None
    """Why the sink fails now, or else `refusal`."""
    refusal: str | None = None
    """What it said when it last refused something."""
    metrics_owed: bool = False
    format: int = FORMAT
    adopted: int = 0
    """The `Manifest.adopted` of the history that the cursors are of."""


def folder_of(folder: ClusterFolder) -> Path:
    return folder.history / "export"


def path_of(folder: ClusterFolder, name: str, suffix: str = ".json") -> Path:
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return folder_of(folder) / f"{readable}-{digest}{suffix}"


def load(folder: ClusterFolder, name: str) -> SinkProgress:
    """Progress that is missing or unreadable starts again from the beginning."""
    progress = read_json(path_of(folder, name), SinkProgress)
    return progress if progress is not None and progress.format == FORMAT else SinkProgress(name)


def resume(folder: ClusterFolder, name: str, manifest: Manifest) -> SinkProgress:
    """Where the sink goes on from in this history, which may have come from the archive since it was saved."""
    progress = load(folder, name)
    if progress.adopted == manifest.adopted:
        return progress
    inherited = (each for each in stored_in(manifest) if each.name == name)
    return msgspec.structs.replace(next(inherited, SinkProgress(name)), adopted=manifest.adopted)


def inherit(folder: ClusterFolder, manifest: Manifest) -> None:
    for name in {each.name for each in (*load_all(folder), *stored_in(manifest))}:
        save(folder, resume(folder, name, manifest))


def stored_in(manifest: Manifest) -> list[SinkProgress]:
    """Only a manifest that has been in the archive has any."""
    return msgspec.json.decode(manifest.states.get("sinks") or b"[]", type=list[SinkProgress])


def saved_in(manifest: Manifest, sinks: list[SinkProgress]) -> dict[str, msgspec.Raw]:
    """The manifest's `states`, with the progress of those sinks that have taken this history on."""
    current = [each for each in sinks if each.adopted == manifest.adopted]
    by_name = {each.name: each for each in (*stored_in(manifest), *current)}
    return {**manifest.states, "sinks": msgspec.Raw(msgspec.json.encode(list(by_name.values())))}


def load_all(folder: ClusterFolder) -> list[SinkProgress]:
    found = (read_json(path, SinkProgress) for path in folder_of(folder).glob("[!.]*.json"))
    return sorted(
        (progress for progress in found if progress and progress.format == FORMAT),
        key=lambda progress: progress.name,
    )


def save(folder: ClusterFolder, progress: SinkProgress) -> None:
    """A full or read-only disk stops no delivery. It only means repeats after a restart."""
    with contextlib.suppress(OSError):
        make_private(folder_of(folder))
        write_json(path_of(folder, progress.name), progress)
