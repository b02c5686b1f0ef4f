"""How far a history is in its archive: `archive.json` in the history, format 1. No credentials."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from obsray.base import formatting
from obsray.base.layout import ClusterFolder, read_json, write_json
from obsray.history.sink_progress import Outage
from obsray.history.store.manifest import Manifest

_NOUNS = {"events": "event", "logs": "log line", "spans": "span"}


class Progress(msgspec.Struct):
    place: str
    epoch: int
    """Of the head that saved this."""
    checked: bool = False
    """This head has found that the archive holds nothing that its own history lacks."""
    generation: int = 0
    """This head's commits up to this one are in the archive, so their journals may be deleted."""
    cursors: dict[str, int] = {}
    ended: str | None = None
    outage: Outage | None = None
    error: str | None = None
    format: int = 1


def load(folder: ClusterFolder) -> Progress | None:
    return read_json(folder.history / "archive.json", Progress)


def save(folder: ClusterFolder, progress: Progress) -> None:
    """On a full disk, journals are kept longer and `audit` shows more as owed than is."""
    with contextlib.suppress(OSError):
        write_json(folder.history / "archive.json", progress)


def fetched(folder: ClusterFolder) -> Path:
    """Exists once the archive's history has been downloaded beside it, until the aggregator has taken that on."""
    return folder.history / "fetched" / "commit.json"


def account_of(folder: ClusterFolder, manifest: Manifest) -> dict[str, Any] | None:
    """For `obsray audit`. `None` if the history has no archive."""
    return account(progress, manifest) if (progress := load(folder)) else None


def account(progress: Progress, manifest: Manifest) -> dict[str, Any]:
    owed = {
        name: table.rows_between(max(progress.cursors.get(name, 0), table.expired), table.last)
        for name, table in manifest.tables.items()
    }
    return {
        "name": progress.place, "owed": owed, "up": progress.outage is None, "error": progress.error,
        "settled": not any(owed.values()) and progress.ended == manifest.ended,
    }  # fmt: skip


def debt(row: dict[str, Any]) -> str:
    """An account's debt in words, such as "12 events and 3 log lines". Empty if there is none."""
    owed = row["owed"]
    parts = [formatting.count(owed[name], noun) for name, noun in _NOUNS.items() if owed[name]]
    if others := sum(count for name, count in owed.items() if name not in _NOUNS):
        parts.append(formatting.count(others, "other record"))
    words = " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
    return words or ("" if row["settled"] else "the cluster's ending")
