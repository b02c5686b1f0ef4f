"""Finds a CSV file's delimiter and header from its first lines. No I/O."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from obsray.data.exceptions import ReadError
from obsray.data.io.csv_options import CsvOptions

_DELIMITERS = ",;\t|"
_ROWS = 200
_MOST_TITLE_ROWS = 30
_VALUE = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    """Empty for a column without a name."""
    skipped_lines: int
    """Lines before the first row of data."""
    spaced: bool = False
    """A space follows each delimiter."""


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    line: int
    """The number of its first line."""
    end: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell)


def _rows(lines: Sequence[str], start: int, delimiter: str, options: CsvOptions) -> list[_Row]:
    """The rows that are not blank."""
    quote = options.quote_char if isinstance(options.quote_char, str) else None
    reader = csv.reader(
        itertools.islice(lines, start, None), delimiter=delimiter, quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE, skipinitialspace=delimiter != " ",
        escapechar=options.escape_char if isinstance(options.escape_char, str) else None,
    )  # fmt: skip
    rows: list[_Row] = []
    line = start
    try:
        for cells in reader:
            row = _Row([cell.strip() for cell in cells], line + 1, line := start + reader.line_num)
            if row.filled:
                rows.append(row)
            if len(rows) == _ROWS:
                break
    except csv.Error:
        # A field too long for this module, though not for Arrow. The rows so far have to do.
        pass
    return rows


def _width(rows: Sequence[_Row]) -> tuple[int, float]:
    """The table's number of columns, and the share of rows that have it. Titles are at the top."""
    counts = Counter(len(row.cells) for row in rows)
    late = Counter(len(row.cells) for row in rows[len(rows) // 2 :])
    width = max(counts, key=lambda w: (late[w], counts[w], w == len(rows[0].cells), w), default=0)
    if rows and counts[len(rows[0].cells)] >= counts[width]:
        width = max(width, len(rows[0].cells)) if counts[len(rows[0].cells)] == 1 else width
    return width, counts[width] / max(1, len(rows))


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell))


def _heads_values(row: _Row, below: Sequence[_Row]) -> bool:
    """Whether it is all words, and one of them stands above a column of numbers or dates."""
    if any(map(_is_value, row.cells)):
        return False
    for index, name in enumerate(row.cells):
        cells = [other.cells[index] for other in below if index < len(other.cells) and other.cells[index]]
        if name and cells and _is_value(cells[0]) and sum(map(_is_value, cells)) > len(cells) / 2:
            return True
    return False


def _header_index(rows: Sequence[_Row], width: int) -> int | None:
    """Which row is the header; `None` if the first cannot be and no other clearly is."""
    used = max(row.filled for row in rows)
    first = rows[0]
    if len(first.cells) == width and first.filled > used / 2:
        return 0
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if index and len(row.cells) == width and row.filled > max(used / 2, 1):
            apart = row.line > rows[index - 1].end + 1 and not any(map(_is_value, row.cells))
            if row.filled > max(r.filled for r in rows[:index]) and (
                apart or _heads_values(row, rows[index + 1 :])
            ):
                return index
            break
    if len(first.cells) == width:
        # Such as the header that pandas writes, whose index has no name.
        return 0 if first.filled > 1 or not first.cells[0] or width <= 2 else None
    ends_empty = all(not any(row.cells[len(first.cells) :]) for row in rows)
    return (
        0
        if len(first.cells) > width or ends_empty or (first.filled > 1 and width != len(rows[1].cells))
        else None
    )


def _choose_delimiter(lines: Sequence[str], start: int, options: CsvOptions) -> str:
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _rows(lines, start, delimiter, options)
        width, share = _width(rows)
        header = _header_index(rows, width) if rows and options.has_header else 0
        if rows and max(width, len(rows[0].cells)) > 1:
            found = header is not None and len(rows[header].cells) > 1
            regular = found and all(len(row.cells) == width for row in rows[header:])
            scores[delimiter] = (regular, found, share > 0.9, width if regular else 0)
    best = max(scores, key=lambda delimiter: scores[delimiter], default=",")
    if best not in scores or (not scores[best][1] and "," not in scores and scores[best][2] is False):
        return ","
    rivals = [delimiter for delimiter, score in scores.items() if score == scores[best] and score[0]]
    if len(rivals) > 1:
        raise ReadError(
            f"its columns could be separated by {rivals[0]!r} or by {rivals[1]!r}. Set delimiter=."
        )
    # A single column whose values hold the odd semicolon or bar is not a table under a title.
    return "," if not scores[best][1] and "," not in scores and best != "\t" and best != ";" else best


def find(text: str, options: CsvOptions) -> Layout | None:
    """`None` if the text has no rows."""
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)
    start, delimiter = options.skip_rows or 0, options.delimiter
    if not start and lines and (hint := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', lines[0], re.IGNORECASE)):
        start, delimiter = 1, delimiter or hint[1]
    delimiter = delimiter or _choose_delimiter(lines, start, options)
    rows = _rows(lines, start, delimiter, options)
    if not rows:
        return None
    width, _ = _width(rows)
    if not options.has_header:
        names = list(options.column_names or (f"f{i}" for i in range(len(rows[0].cells))))
        return Layout(delimiter, names, start + options.skip_rows_after_names)
    index = 0 if options.skip_rows is not None else _header_index(rows, width)
    if index is None:
        wide = next(row for row in rows if len(row.cells) == width and row is not rows[0])
        raise ReadError(
            f"line {rows[0].line} names {rows[0].filled} of the {width} columns that line {wide.line} has. "
            f"If it is a title, set skip_rows={wide.line - 1}; if it is the header, set delimiter, or "
            f"column_names and skip_rows={rows[0].end}."
        )
    header = rows[index]
    if options.skip_rows is None and _looks_like_data(header):
        raise ReadError(
            f"line {header.line} looks like data, not like a header. Set column_names=[...], or "
            f"skip_rows={header.line - 1} if it is the header."
        )
    padding = (
        [""] * (width - len(header.cells))
        if all(not any(r.cells[len(header.cells) :]) for r in rows[index:])
        else []
    )
    raw = lines[header.line - 1].rstrip("\r\n" + delimiter)
    spaced = (
        delimiter != " " and raw.count(delimiter + " ") == raw.count(delimiter) > 0 and len(header.cells) > 1
    )
    return Layout(
        delimiter, [*_distinct(header.cells), *padding], header.end + options.skip_rows_after_names, spaced
    )


def _looks_like_data(row: _Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    if all(cell.isdecimal() for cell in cells):
        # pandas numbers columns that have no names, and tables by year have years.
        numbers = [int(cell) for cell in cells]
        counts_up = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        return not (counts_up and (numbers[0] == 0 or 1800 < numbers[0] < 2200))
    return all(map(_is_value, cells)) or bool(_is_value(row.cells[0]) and sum(map(_is_value, cells)) > 1)


def _distinct(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        copies = (f"{name}_{copy}" for copy in itertools.count(1))
        taken.append(
            next(c for c in copies if c not in taken and c not in names) if name and name in taken else name
        )
    return taken
