"""Events and log lines, newest first. While the cluster runs, the first page follows them."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.events import Event, Log
from obsray.explain import wording
from obsray.explain.pages.blocks import (
    Block,
    Cell,
    Field,
    Filters,
    Href,
    Output,
    Paged,
    Ref,
    State,
    Table,
    Time,
)
from obsray.explain.pages.page import Asked, Page, View
from obsray.history.model import events_of, logs_of
from obsray.history.readers import filters
from obsray.history.store import schema
from obsray.history.store.selection import Selection, Test, one_of, starts_with
from obsray.history.store.snapshot import Snapshot
from obsray.telemetry.catalogue import SEVERITIES

PAGE_SIZE = 100
_LONGEST_LINE = 10_000
_MOST_CONTEXT = 20
_CONTEXT_WITHIN = 100_000
"""A line's neighbours are looked for among this many lines on each side, which other processes share."""

_EVENT_COLUMNS = {
    "Time": "time", "Severity": "severity", "Event": "name", "Of": "label", "Reason": "reason", "Node": "node_id",
    "Message": "message",
}  # fmt: skip
_LOG_COLUMNS = {"Time": "time", "From": "task_id", "Kind": "stream", "Line": "body"}
_SEARCHED = {"events": ("name", "label", "reason", "message"), "logs": ("body", "attributes")}
_AUTHOR = ("worker_id", "writer")
_ALWAYS_DEBUG = {"task.submitted", "task.running"}
_ROUTINE = {*_ALWAYS_DEBUG, "task.finished"}
"""Nearly all events are these. Their attributes hold only times and ids, and are not searched."""


def _within(text: pa.ChunkedArray, word: str, is_repetitive: bool = False) -> pa.ChunkedArray:
    if is_repetitive:
        values = pc.unique(text)
        return pc.is_in(text, values.filter(_within(values, word)))
    return pc.match_substring(text, word, ignore_case=True)


def _holding(word: str, snapshot: Snapshot, table: str, selection: Selection) -> Test:
    tests = [
        Test([name], lambda rows, name=name: _within(rows[name], word, name in schema.REPETITIVE))  # type: ignore[misc]
        for name in _SEARCHED[table]
    ]
    if table == "events":
        in_attributes = Test(["attributes"], lambda rows: _within(rows["attributes"], word))
        others = dataclasses.replace(
            selection, names={*(selection.names or ())} - _ROUTINE, tests=[in_attributes]
        )
        tests.append(one_of("cursor", snapshot.collect(table, others, ["cursor"])["cursor"].combine_chunks()))
        tests += [starts_with(["entity_id"], [word])] if re.fullmatch("[0-9a-f]{4,}", word) else []
    columns = [name for test in tests for name in test.columns]
    return Test(columns, lambda rows: functools.reduce(pc.or_kleene, (test.passes(rows) for test in tests)))


def _rows_at(snapshot: Snapshot, table: str, selection: Selection, cursors: pa.Array) -> pa.Table:
    """In the order of the cursors."""
    wanted = Test(["cursor"], lambda rows: pc.is_in(rows["cursor"], cursors))
    numbers = cursors.to_pylist()
    segments = [s for s in snapshot.segments(table) if any(s.first <= number <= s.last for number in numbers)]
    parts = [
        snapshot.read(table, segment, Selection(selection.names, tests=[wanted])) for segment in segments
    ]
    rows = pa.concat_tables([schema.empty(table), *parts])
    return rows.take(pc.index_in(cursors, rows["cursor"].combine_chunks()).drop_null())


def _page_of(
    snapshot: Snapshot, table: str, selection: Selection, asked: Asked, column: str | None, size: int
) -> tuple[pa.Table, Paged]:
    """Without a column to sort by, reading stops when the page is full, and the rest is not counted."""
    searches = [_holding(word, snapshot, table, selection) for word in asked.words]
    selection = dataclasses.replace(selection, tests=[*selection.tests, *searches])
    order = [
        *([(column, "descending" if asked.descending else "ascending")] if column else []),
        ("cursor", "descending"),
    ]
    columns, needed = [name for name, _ in order], asked.page * size
    best, seen = schema.empty(table).select(columns), 0
    for rows in snapshot.scan(table, selection, columns, reverse=True):
        seen += len(rows)
        best = pa.concat_tables([best, rows]).combine_chunks()
        best = best.take(pc.sort_indices(best, order)[:needed])
        if column is None and seen > needed:
            break
    total = None if column is None and seen > needed else seen
    pinned = {"before": selection.before or snapshot.last(table) + 1}
    cursors = best["cursor"][needed - size :].combine_chunks()
    return _rows_at(snapshot, table, selection, cursors), Paged(total, seen > needed, pinned=pinned)


def _event_row(event: Event) -> list[Cell]:
    subject: Cell = event.label
    if event.entity_id is not None and event.entity != "telemetry":
        subject = Ref("task" if event.entity == "user" else event.entity, event.entity_id, event.label)
    said = wording.first_line(event.message, 200) or (event.attributes if event.entity == "user" else None)
    return [
        Time(event.time), State(event.severity), event.name + " (inferred)" * event.inferred, subject,
        State(event.reason, "plain"), Ref("node", event.node_id), said,
    ]  # fmt: skip


def event_table(title: str, view: View, wanted: dict[str, Any], size: int = PAGE_SIZE) -> Table:
    """`wanted` holds the filters of `obsray events`."""
    snapshot, asked = view.history.snapshot, view.asked(title, _EVENT_COLUMNS)
    chosen = filters.parse(filters.Filters, {**wanted, "before": view.number(f"{asked.prefix}before")})
    selection = filters.select_events(snapshot, chosen)
    if chosen.severity not in (None, "debug"):
        selection = dataclasses.replace(selection, names={*(selection.names or ())} - _ALWAYS_DEBUG)
    rows, paged = _page_of(snapshot, "events", selection, asked, _EVENT_COLUMNS.get(asked.sort or ""), size)
    paged.pinned = {f"{asked.prefix}{name}": value for name, value in paged.pinned.items()}
    cells = list(map(_event_row, events_of(rows)))
    return Table(title, list(_EVENT_COLUMNS), cells, "No event matches.", paged=paged, page_size=size)


def _log_row(log: Log, words: Sequence[str], is_context: bool = False) -> list[Cell]:
    known = [("task", log.task_id), ("actor", log.actor_id), ("worker", log.worker_id), ("node", log.node_id)]
    source = Ref("job", log.job_id, "driver") if log.source == "driver" and log.job_id else None
    fields = log.attributes.items() if log.stream == "structlog" else ()
    text = wording.paragraph(log.body, *(f"{k}={v}" for k, v in fields if not k.startswith("exception.")))
    if len(text) > _LONGEST_LINE:
        text = f"{text[:_LONGEST_LINE]}… (`obsray logs` has all {len(text):,} characters)"
    stacks = (log.attributes.get(name) for name in ("exception.stacktrace", "code.stacktrace"))
    kind = State(log.stream, "plain") if log.stream.startswith("std") else State(log.severity)
    return [
        Time(log.time), source or Ref(*next((pair for pair in known if pair[1]), known[-1])), kind,
        Output(text, "\n".join(map(str, filter(None, stacks))), words, "context" if is_context else None),
    ]  # fmt: skip


def _author(log: Log) -> str:
    """A worker's prints are written down by its raylet, and its log records by itself."""
    return log.worker_id or log.id.rpartition(":")[0]


def _authors(rows: pa.Table) -> pa.ChunkedArray:
    return pc.coalesce(*(rows[name] for name in _AUTHOR))


def _with_context(snapshot: Snapshot, found: list[Log], lines: int) -> list[Log]:
    """Each line between those that its process wrote before and after it, which are in the order written."""
    cursors = [log.cursor for log in found]
    near = Selection(after=min(cursors) - _CONTEXT_WITHIN, before=max(cursors) + _CONTEXT_WITHIN)
    authors = pa.array({_author(log) for log in found})
    near = dataclasses.replace(near, tests=[Test(_AUTHOR, lambda rows: pc.is_in(_authors(rows), authors))])
    rows = snapshot.collect("logs", near, ["cursor", "time", *_AUTHOR]).sort_by(
        [("time", "ascending"), ("cursor", "ascending")]
    )
    everyone = _authors(rows)

    @functools.cache
    def written_by(author: str) -> pa.ChunkedArray:
        return rows["cursor"].filter(pc.equal(everyone, author))

    stretches: list[tuple[str, set[int]]] = []
    for log in found:
        own = written_by(author := _author(log))
        place = pc.index(own, log.cursor).as_py()
        around = set(range(max(place - lines, 0), min(place + lines + 1, len(own))))
        if joined := next((places for same, places in stretches if same == author and places & around), None):
            joined |= around
        else:
            stretches.append((author, around))
    in_order = (written_by(author).take(sorted(places)).to_pylist() for author, places in stretches)
    wanted = list(dict.fromkeys(cursor for stretch in in_order for cursor in stretch))
    return logs_of(_rows_at(snapshot, "logs", Selection(), pa.array(wanted, pa.int64())))


def log_table(title: str, view: View, wanted: dict[str, Any], size: int = PAGE_SIZE) -> Table:
    """`wanted` holds the filters of `obsray logs`. With a title, it has the latest lines in the order written."""
    snapshot, asked = view.history.snapshot, view.asked(title, _LOG_COLUMNS)
    chosen = filters.parse(filters.LogFilters, {**wanted, "before": view.number(f"{asked.prefix}before")})
    selection = filters.select_logs(snapshot, chosen)
    rows, paged = _page_of(snapshot, "logs", selection, asked, _LOG_COLUMNS.get(asked.sort or ""), size)
    paged.pinned = {f"{asked.prefix}{name}": value for name, value in paged.pinned.items()}
    found = shown = logs_of(rows)
    context = view.number("context")
    if found and asked.words and context != 0:
        shown = _with_context(snapshot, found, min(context or 2, _MOST_CONTEXT))
    elif title and not asked.sort:
        shown = found[::-1]
    matches = {log.cursor for log in found}
    cells = [_log_row(log, asked.words, log.cursor not in matches) for log in shown]
    empty = "No line matches." if asked.words else "No output is recorded."
    return Table(title, list(_LOG_COLUMNS), cells, empty, paged=paged, page_size=size)


def _wanted(view: View, names: Mapping[str, str]) -> dict[str, Any]:
    return {name: view.query[name] for name in names if name in view.query}


def _form(view: View, fields: Sequence[Field], shortcuts: Sequence[Href]) -> Filters:
    own = [*(field.name for field in fields), "page", "before"]
    return Filters(fields, shortcuts, {name: value for name, value in view.query.items() if name not in own})


def _levels(view: View, chosen: str) -> list[Href]:
    return [
        Href(level, view.but(severity=level, before=None, page=None), level == chosen) for level in SEVERITIES
    ]


def events(view: View) -> list[Block]:
    hints = {
        "name": "name, as task.*", "for": "for an id", "label": "label", "job": "job", "node": "node",
        "since": "since, as 10m",
    }  # fmt: skip
    severity = view.query.get("severity", "debug" if "for" in view.query or "name" in view.query else "info")
    table = event_table("", view, {**_wanted(view, hints), "severity": severity})
    return [_form(view, [Field(name, hint) for name, hint in hints.items()], _levels(view, severity)), table]


def logs(view: View) -> list[Block]:
    hints = {"for": "for an id", "since": "since, as 10m", "until": "until"}
    severity = view.query.get("severity", "debug")
    table = log_table("", view, {**_wanted(view, {**hints, "stream": ""}), "severity": severity})
    if cut := view.history.snapshot.manifest.sequences.logs_cut:
        table.note = (
            f"{wording.count(cut, 'line')} of this cluster went over OBSRAY_LOG_BUDGET and are not kept."
        )
    fields = [
        *(Field(name, hint) for name, hint in hints.items()),
        Field("stream", "any stream", ("stdout", "stderr", "logging", "structlog")),
        *([Field("context", "2 lines of context", ("0", "5", "20"))] if "q" in view.query else []),
    ]
    return [_form(view, fields, _levels(view, severity)), table]


PAGES = [Page("/events", "Events", events, place=21), Page("/logs", "Logs", logs, place=22)]
