"""Each sink's cursors and counts: `export/<name>.json` in the history, format 1. No credentials.

Progress is saved after the sink has acknowledged, so a crash repeats records and never skips any. Cursor
and counts are saved together, so `cursor = delivered + folded + rejected + expired` always holds.
"""

import contextlib
import hashlib
import re
from pathlib import Path

import msgspec

from obsray.base.layout import ClusterFolder, make_private, read_json, write_json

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
