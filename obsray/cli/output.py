"""Printing. Whatever a label, a message or a line of output holds, it stays text."""

import csv
import datetime as dt
import io
import itertools
import json
import os
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from obsray.base.terminal import UNSAFE, is_formula, safe

_STYLES = {"debug": "2", "warning": "33", "error": "31", "ok": "32", "bold": "1"}

_WIDEST_CELL = 60
_NARROWEST_LAST = 30
_encode = msgspec.json.Encoder(enc_hook=str).encode


def _in_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def is_watched() -> bool:
    """Whether output goes to a person, and so may hold a secret. Some CI services log a terminal's output."""
    return sys.stdout.isatty() and not os.environ.get("CI")


def dashboard_link(url: str, token: str) -> str:
    return f"{url}/?token={token}" if is_watched() else url


def paint(text: str, colour: str | None) -> str:
    return f"\x1b[{_STYLES[colour]}m{text}\x1b[0m" if colour in _STYLES and _in_colour() else text


def write(text: str) -> None:
    """Print a line, whatever the terminal's encoding can hold."""
    try:
        print(text)
    except UnicodeEncodeError:
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def note(text: str) -> None:
    print(safe(text, lines=True), file=sys.stderr)


def as_json(value: Any) -> str:
    try:
        text = _encode(value).decode()
    except UnicodeEncodeError:
        return json.dumps(value, default=str)
    if text.isascii() and "\x7f" not in text:
        return text
    if (sys.stdout.encoding or "").lower() != "utf-8":
        return json.dumps(json.loads(text))
    return UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return value.isoformat() if isinstance(value, dt.date | dt.time) else as_json(value).strip('"')


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[: width - 3]
    while _width(text) > width - 3:
        text = text[:-1]
    return f"{text}..."


class Table:
    """Aligned columns, for rows that may come a few at a time. A column never narrows."""

    def __init__(self, headers: Sequence[str], widths: Sequence[int] = ()) -> None:
        self.was_cut = False
        self._headers: Sequence[str] | None = [safe(header) for header in headers]
        self._widths = list(map(max, map(_width, headers), itertools.chain(widths, itertools.repeat(0))))
        self._room = shutil.get_terminal_size().columns if sys.stdout.isatty() else None

    def print(self, rows: Iterable[Sequence[str]], colours: Iterable[str | None] = ()) -> None:
        cells = [[safe(cell) for cell in row] for row in rows]
        for row in cells:
            pairs = zip(self._widths, row, strict=True)
            self._widths = [max(width, min(_width(cell), _WIDEST_CELL)) for width, cell in pairs]
        if self._headers is not None:
            write(paint(self._line(self._headers), "bold"))
            self._headers = None
        for row, colour in zip(cells, itertools.chain(colours, itertools.repeat(None)), strict=False):
            write(paint(self._line(row), colour))

    def _line(self, row: Sequence[str]) -> str:
        widths = self._widths[:-1]
        cells = [_cut(cell, width) for cell, width in zip(row, widths, strict=False)]
        room = (
            None if self._room is None else max(self._room - sum(widths) - 2 * len(widths), _NARROWEST_LAST)
        )
        last = row[-1] if room is None else _cut(row[-1], room)
        self.was_cut |= [*cells, last] != list(row)
        padded = [cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
        return "  ".join([*padded, last]).rstrip()


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], colours: Iterable[str | None] = ()
) -> None:
    table = Table(headers)
    table.print(rows, colours)
    if table.was_cut:
        note("Text that ends in ... was cut to fit. --format json has all of it.")


def _csv_cell(value: Any) -> str:
    text = safe(as_text(value), lines=True)
    return f"'{text}" if isinstance(value, str) and is_formula(value) else text


def print_rows(
    rows: Iterable[Mapping[str, Any]], format: str, columns: Sequence[str] | None = None, flush: bool = False
) -> None:
    """`columns` chooses a table's; with no rows, it is also the header of CSV."""
    if format == "json":
        for row in rows:
            print(as_json(row), flush=flush)
        return
    rows = iter(rows)
    first = list(itertools.islice(rows, 1))
    keys = list(first[0]) if first and (format == "csv" or columns is None) else list(columns or ())
    rows = itertools.chain(first, rows)
    if format == "csv" and keys:
        for row in itertools.chain([{key: key for key in keys}], rows):
            line = io.StringIO()
            csv.writer(line, lineterminator="\n").writerow([_csv_cell(row.get(key)) for key in keys])
            write(line.getvalue()[:-1])
            if flush:
                sys.stdout.flush()
    elif keys:
        print_table([key.upper() for key in keys], ([as_text(row.get(key)) for key in keys] for row in rows))


def print_object(obj: Mapping[str, Any], format: str, text: str | None = None) -> None:
    if format != "table":
        print_rows([obj], format)
    elif text is not None:
        write(safe(text, lines=True))
    else:
        width = max(map(len, obj), default=0)
        write(
            "\n".join(f"{safe(key):{width}}  {safe(as_text(value))}".rstrip() for key, value in obj.items())
        )
