"""What a cluster leaves behind so that `obsray export` can finish its deliveries."""

import contextlib
from collections.abc import Sequence

import msgspec

from obsray.aggregator.export.sinks import Sink
from obsray.base.layout import ClusterFolder, make_private, read_json, write_bytes, write_json
from obsray.history import sink_progress


class _Saved(msgspec.Struct):
    sinks: list[Sink]
    format: int = 1


def save_sinks(folder: ClusterFolder, sinks: Sequence[Sink]) -> None:
    """They hold credentials, so they lie beside the token, and only for as long as something may be owed."""
    with contextlib.suppress(OSError, UnicodeError):
        if sinks:
            write_json(make_private(folder.private) / "sinks.json", _Saved(list(sinks)))
        else:
            (folder.private / "sinks.json").unlink()


def saved_sinks(folder: ClusterFolder) -> list[Sink]:
    saved = read_json(folder.private / "sinks.json", _Saved)
    return saved.sinks if saved else []


def save_metrics(folder: ClusterFolder, totals: bytes) -> None:
    with contextlib.suppress(OSError):
        write_bytes(sink_progress.folder_of(folder) / "last-metrics.pb", totals)


def saved_metrics(folder: ClusterFolder) -> bytes | None:
    try:
        return (sink_progress.folder_of(folder) / "last-metrics.pb").read_bytes()
    except FileNotFoundError:
        return None
