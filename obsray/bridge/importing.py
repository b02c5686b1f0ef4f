"""A saved Ray export as the history of a cluster of its own."""

import codecs
import gzip
import io
import itertools
import shutil
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from obsray.base import ids, layout
from obsray.base.layout import ClusterFolder, ClusterInfo
from obsray.base.version import __version__
from obsray.bridge import envelopes, translator
from obsray.bridge.envelopes import Reading
from obsray.bridge.translator import WRITER, Output, Translator
from obsray.history.model import HistoryError
from obsray.history.writing import recovery
from obsray.history.writing.pipeline import Pipeline

MAX_DOCUMENT = 256 << 20
"""The most that is parsed at once: a line, or a file that is one JSON value over many lines."""
_EVENTS_A_COMMIT = 20_000


class Summary(msgspec.Struct):
    cluster_id: str
    read: int = 0
    stored: int = 0
    skipped: int = 0
    bad: int = 0
    problem: str | None = None


def import_export(file: io.BufferedReader) -> Summary:
    """If nothing can be read, or anything goes wrong, no history is left behind."""
    summary = Summary(ids.random_id())
    folder = ClusterFolder(layout.home() / summary.cluster_id)
    layout.make_private(folder.history)
    try:
        with recovery.writing(folder) as store:
            _translate(_readings(file), store, summary)
        if not summary.read:
            why = f" ({summary.problem})" if summary.problem else ""
            raise HistoryError(
                f"it holds no Ray events{why}. Expected the bodies of Ray's requests, one a line."
            )
        layout.write_json(
            folder.history / "cluster.json", ClusterInfo(summary.cluster_id, time.time_ns(), __version__)
        )
    except BaseException:
        shutil.rmtree(folder.history, ignore_errors=True)
        raise
    return summary


def _translate(readings: Iterator[tuple[int, Reading]], store: Pipeline, summary: Summary) -> None:
    translating, ready = Translator(), Output([], [])

    def gather(output: Output, at_least: int) -> None:
        ready.observed.extend(output.observed)
        ready.inferred.extend(output.inferred)
        if len(ready.observed) >= at_least:
            for events, inferred in ((ready.observed, False), (ready.inferred, True)):
                store.incoming.submit(WRITER, list(events), inferred)
                store.commit()
                summary.stored += len(events)
                events.clear()

    for line, reading in readings:
        summary.read += len(reading.envelopes)
        summary.skipped += reading.skipped
        summary.bad += reading.bad
        summary.problem = summary.problem or (f"line {line}: {reading.problem}" if reading.bad else None)
        translating.take(reading)
        gather(translating.release(), _EVENTS_A_COMMIT)
    gather(translating.release(everything=True), 0)
    if summary.problem:
        store.incoming.submit(
            WRITER, [translator.gap(summary.bad, summary.problem, time.time_ns())], lost=summary.bad
        )


def _readings(file: io.BufferedReader) -> Iterator[tuple[int, Reading]]:
    """With the number of each line. A file that breaks off still gives what came before."""
    number, lines, begun = 0, _lines(file), False
    try:
        for number, line in enumerate(lines, 1):
            if not begun and line.strip() in (b"[", b"[{", b"{"):
                line = _whole(itertools.chain([line], lines))
            if line.strip():
                begun = True
                yield number, envelopes.read(line)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        yield number + 1, Reading(bad=1, problem=f"the rest cannot be unpacked: {error}")


def _lines(file: io.BufferedReader) -> Iterator[bytes]:
    source: BinaryIO = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # type: ignore[assignment]
    wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(source, "utf-16" if wide else "utf-8-sig", "replace")
    try:
        while line := text.readline(MAX_DOCUMENT):
            yield _whole(iter([line.encode()]))
    finally:
        text.detach()


def _whole(parts: Iterator[bytes]) -> bytes:
    joined = bytearray()
    for part in parts:
        joined += part
        if len(joined) >= MAX_DOCUMENT:
            raise HistoryError(
                f"it has a JSON value of over {MAX_DOCUMENT >> 20} MiB. Write one event a line."
            )
    return bytes(joined)
