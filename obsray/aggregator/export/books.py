"""Each sink's cursors and counts: `export/<name>.json` in the history, format 1. No credentials.

A book is saved after the sink has acknowledged, so a crash repeats records and never skips any. Cursor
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
    cursor: int = 0
    delivered: int = 0
    folded: int = 0
    """Rows that give this sink no record of their own."""
    rejected: int = 0
    expired: int = 0
    attempts: int = 0
    """The rows so far that have a task span, which shows how many spans lag behind their events."""


class Outage(msgspec.Struct):
    since: int
    event: str | None


class Book(msgspec.Struct):
    name: str
    lanes: dict[str, Position] = {}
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


def load(folder: ClusterFolder, name: str) -> Book:
    """A book that is missing or unreadable starts again from the beginning."""
    book = read_json(path_of(folder, name), Book)
    return book if book is not None and book.format == FORMAT else Book(name)


def load_all(folder: ClusterFolder) -> list[Book]:
    found = (read_json(path, Book) for path in folder_of(folder).glob("[!.]*.json"))
    return sorted((book for book in found if book and book.format == FORMAT), key=lambda book: book.name)


def save(folder: ClusterFolder, book: Book) -> None:
    """A full or read-only disk stops no delivery. It only means repeats after a restart."""
    with contextlib.suppress(OSError):
        make_private(folder_of(folder))
        write_json(path_of(folder, book.name), book)
