"""This process's journal, and the one function that writes events off the per-task path."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from obsray.base import ids
from obsray.telemetry import catalogue
from obsray.telemetry.journal import Journal
from obsray.telemetry.records import EventRecord, Record, Writer

MAX_TEXT = 16_000
"""Longer messages and tracebacks lose their middle, and say so."""

_journal: Journal | None = None
_inherited: Journal | None = None

on_open: list[Callable[[Writer], None]] = []
on_close: list[Callable[[], None]] = []
"""Called while the journal is still open, for whatever has yet to be written to it."""


def open_journal(folder: Path, writer: Writer) -> Journal:
    """Make this process a writer. A driver does so once for each `init`."""
    close_journal()
    return use_journal(Journal(folder, writer))


def use_journal(opened: Journal) -> Journal:
    global _journal, _inherited
    close_journal()
    _journal, _inherited = opened, None
    for callback in on_open:
        callback(opened.writer)
    return opened


def close_journal() -> None:
    global _journal
    if _journal is not None:
        for callback in on_close:
            callback()
        _journal.close()
        _journal = None


def journal() -> Journal | None:
    """`None` outside a cluster. A forked child gets a journal of its own when it first asks."""
    if _journal is None and _inherited is not None:
        writer = msgspec.structs.replace(_inherited.writer, id=ids.random_id(), pid=os.getpid())
        return open_journal(_inherited.folder, writer)
    return _journal


def append(record: Record) -> None:
    if (target := journal()) is not None:
        target.append(record)


def clip(text: str, limit: int = MAX_TEXT) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[-(limit // 2) :]}"


def event(
    name: str,
    entity_id: str | None,
    *,
    message: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    **fields: Any,
) -> EventRecord:
    """An event of the catalogue, dated now. `fields` are `EventRecord`'s."""
    catalogue.require(name)
    return EventRecord(
        time.time_ns(),
        name,
        entity_id,
        message=message and clip(message),
        attributes=dict(attributes) if attributes else None,
        **fields,
    )


def record(name: str, entity_id: str | None, **fields: Any) -> str | None:
    """Write an event of the catalogue and return its id, for a later event's `caused_by`.

    `fields` are those of `event`. Give `job_id`, `node_id`, `worker_id`, `trace_id` and `span_id` only where they
    are not the writer's own. Outside a cluster nothing is written.
    """
    made, target = event(name, entity_id, **fields), journal()
    return None if target is None else target.append_named(made)


def _after_fork() -> None:
    global _journal, _inherited
    if _journal is not None:
        _journal.abandon()
        _inherited, _journal = _journal if _journal.is_local else None, None


os.register_at_fork(after_in_child=_after_fork)
