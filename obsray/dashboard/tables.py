"""Sorting, searching and paging a table as the URL asks."""

import json
import math
from typing import NamedTuple

from obsray.explain import wording
from obsray.explain.pages.blocks import Bar, Cell, Duration, Href, Output, Ref, Size, State, Table, Time
from obsray.explain.pages.page import Asked, View
from obsray.history import times

_WORTH_SEARCHING = 5
_UNITS = {
    "": 1, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86400,
    **{unit: 1024**power for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB"))},
}  # fmt: skip
"""The tables of `why` have their figures as text."""


class Header(NamedTuple):
    """A column's title, the URL that sorts by it, and how it is sorted now."""

    title: str
    url: str | None
    order: str | None


class Shown(NamedTuple):
    """The part of a table that one page shows."""

    headers: list[Header]
    rows: list[list[Cell]]
    search: str | None
    """The name of the parameter that searches it, if it is long enough to need that."""
    kept: dict[str, str]
    """The parameters that a search leaves as they are."""
    position: str
    moves: list[Href]


def plain(value: object) -> str:
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def text_of(cell: Cell) -> str:
    """What a reader sees in a cell, and the whole of an id."""
    match cell:
        case Ref():
            return wording.paragraph(cell.label, cell.entity_id)
        case Output():
            return f"{cell.text} {cell.traceback}"
        case Href() | State() | Bar():
            return cell.text or ""
        case Time(nanoseconds=int(moment)):
            return times.clock(moment, with_date=True)
        case Duration(nanoseconds=length) if length is not None:
            return wording.duration(length)
        case Size(bytes=size) if size is not None:
            return wording.size(size)
        case list() | tuple():
            return " ".join(map(text_of, cell))
        case None | Time() | Duration() | Size():
            return ""
    return f"{cell} {plain(cell)}" if type(cell) is int else plain(cell)


def _order(cell: Cell) -> tuple[int, float, str] | None:
    """Numbers come before text. `None` is an empty cell, which comes last either way."""
    match cell:
        case Time(nanoseconds=value) | Duration(nanoseconds=value) | Size(bytes=value):
            return None if value is None else (0, value, "")
        case Bar():
            return 0, cell.used / (cell.total or 1), ""
        case int() | float():
            return None if math.isnan(cell) else (0, cell, "")
        case [first, *_]:
            return _order(first)
    text = text_of(cell)
    try:
        figure, _, unit = text.replace(",", "").removesuffix("%").partition(" ")
        return _order(float(figure) * _UNITS[unit])
    except (ValueError, KeyError):
        return (1, 0, text.casefold()) if text else None


def _chosen(table: Table, asked: Asked) -> list[list[Cell]]:
    rows = [list(row) for row in table.rows]
    if asked.words:
        texts = (text_of(row).lower() for row in rows)
        rows = [
            row for row, text in zip(rows, texts, strict=True) if all(word in text for word in asked.words)
        ]
    if asked.sort is None:
        return rows
    place = list(table.columns).index(asked.sort)
    keyed = [(_order(row[place]) if place < len(row) else None, row) for row in rows]
    filled = sorted(
        ((key, row) for key, row in keyed if key), key=lambda pair: pair[0], reverse=asked.descending
    )
    return [*(row for _, row in filled), *(row for key, row in keyed if key is None)]


def show(table: Table, view: View) -> Shown:
    paged, size = table.paged, table.page_size
    sortable = table.columns if paged is None or paged.sortable is None else paged.sortable
    asked = view.asked(table.title if table.key is None else table.key, sortable)
    sort, search, page = (f"{asked.prefix}{name}" for name in ("sort", "q", "page"))
    skipped, pinned = (asked.page - 1) * size, dict(paged.pinned) if paged else {}
    if paged is None:
        rows = _chosen(table, asked)
        rows, total = rows[skipped : skipped + size], len(rows)
    else:
        rows, total = [list(row) for row in table.rows], -1 if paged.total is None else paged.total
    afresh = dict.fromkeys([page, *pinned])

    def header(place: int, title: str) -> Header:
        if not title or title not in sortable:
            return Header(title, None, None)
        is_figure = any(_is_figure(row[place]) for row in rows if place < len(row))
        descending = not asked.descending if title == asked.sort else is_figure
        order = ("descending" if asked.descending else "ascending") if title == asked.sort else None
        return Header(title, view.but(**{sort: "-" * descending + title}, **afresh), order)

    more = skipped + size < total or bool(paged and paged.more)
    first, back, on = (
        ("Newest", "Newer", "Older") if pinned and not asked.sort else ("First", "Previous", "Next")
    )
    moves = [
        *([Href(first, view.but(**afresh))] if asked.page > 2 else []),
        *([Href(back, view.but(**afresh if asked.page == 2 else {page: asked.page - 1}))] if skipped else []),
        *([Href(on, view.but(**{page: asked.page + 1}, **pinned))] if more else []),
    ]
    is_long = total > _WORTH_SEARCHING or bool(moves or asked.words or (paged and not table.title))
    position = (
        f"{skipped + 1:,} to {min(skipped + size, total):,} of {total:,}."
        if total > skipped and is_long
        else ""
    )
    kept = {name: value for name, value in view.query.items() if name != search and name not in afresh}
    headers = [header(place, title) for place, title in enumerate(table.columns)]
    return Shown(headers, rows, search if is_long and sortable else None, kept, position, moves)


def _is_figure(cell: Cell) -> bool:
    return isinstance(cell, Time | Duration | Size | Bar | int | float)
