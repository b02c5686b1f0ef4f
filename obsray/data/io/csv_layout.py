"""A CSV file's delimiter and header. DuckDB's sniffer proposes them, and a proposal that drops lines
of the file is taken only if they cannot be part of the table."""

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from obsray.data.exceptions import ReadError
from obsray.data.io.csv_options import CsvOptions

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_SAMPLE_COLUMNS = 50
_MOST_TITLE_ROWS = 30
_QUOTE, _BREAK = "\x02", "\x03"
"""In a `_Line`, what opens a quoted cell, and a line end inside one."""


@dataclass(frozen=True)
class Layout:
    """How one CSV file is laid out."""

    delimiter: str
    width: int
    header: range
    """The header's lines, counted from 0. Without a header it is empty, and ends where the rows begin."""
    spaced: bool = False
    """A space follows each delimiter."""
    quotes_text: bool = False
    """Every name is quoted, as by `write_csv`. A bare empty cell is then a null, and not empty text."""
    text_columns: frozenset[int] = frozenset()
    """The columns that are quoted, in a file that quotes its text and not its numbers."""


class _Line(NamedTuple):
    """A row that is not blank, with no delimiter or line end left in its quoted cells."""

    text: str
    lines: range


class _Sniffed(NamedTuple):
    """The layout that DuckDB proposes for a file."""

    delimiter: str
    skipped: int
    has_header: bool
    types: list[str]

    @property
    def typed(self) -> int:
        return sum(kind != "VARCHAR" for kind in self.types)


@functools.cache
def _duckdb(pid: int) -> Any:
    import duckdb

    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def _sniff(rows: Sequence[_Line], delimiter: str | None, options: CsvOptions, *, titles: bool) -> _Sniffed:
    """Without `titles`, the first row says how many columns there are."""
    import duckdb

    lines = [row.text for row in rows]
    widest = delimiter or max(_DELIMITERS, key=lines[0].count)
    if delimiter or lines[0].count(widest) > _SAMPLE_COLUMNS:
        # The sniffer's time grows faster than the number of columns.
        delimiter = widest
        lines = [widest.join(line.split(widest, _SAMPLE_COLUMNS)[:_SAMPLE_COLUMNS]) for line in lines]
    text = "".join(line + "\n" for line in lines).replace(_QUOTE, "")
    if delimiter == ";":
        text = text.replace(",", ".")
    settings = ", delim=$delimiter" if delimiter else ""
    with tempfile.NamedTemporaryFile(suffix=".csv") as sample, _duckdb(os.getpid()).cursor() as cursor:
        sample.write(text.encode())
        sample.flush()
        nulls = ["", *(null for null in options.null_values if re.fullmatch(r"[\w/#]+", null))]
        values = {"path": sample.name, "nulls": nulls, "lenient": not titles}
        try:
            found = cursor.execute(
                "select Delimiter, SkipRows, HasHeader, Columns from sniff_csv($path, quote='', comment='', "
                f"nullstr=$nulls, ignore_errors=$lenient{settings})",
                values | ({"delimiter": delimiter} if delimiter else {}),
            ).fetchone()
        except duckdb.Error:
            # Its rows differ in length, and reading them will say where.
            return _Sniffed(delimiter or ",", 0, True, [])
    return _Sniffed(found[0], found[1], found[2], [column["type"] for column in found[3]])


def _rows(text: str, start: int, delimiters: str, options: CsvOptions) -> list[_Line]:
    marks = re.escape(delimiters)

    def masked(cell: re.Match[str]) -> str:
        breaks = len(re.findall(r"\r\n|\r|\n", cell[2]))
        return cell[1] + _QUOTE + re.sub(rf"[{marks}\r\n]", "_", cell[2][:40]) + _BREAK * breaks

    text = re.sub(rf"[{_QUOTE}{_BREAK}\0]", "_", text)
    if isinstance(options.escape_char, str):
        text = re.sub(re.escape(options.escape_char) + r"[^\r\n]", "_", text)
    if isinstance(options.quote_char, str):
        quote = re.escape(options.quote_char)
        text = re.sub(
            rf"(?<![^{marks}\r\n])( *){quote}((?:[^{quote}]++|{quote * 2})*+){quote}?", masked, text
        )
    rows = []
    for line in re.split(r"\r\n|\r|\n", text):
        lines = range(start, start := start + 1 + line.count(_BREAK))
        if line.strip(delimiters + " \t\u00a0\x1a"):
            rows.append(_Line(re.sub(rf"([^{marks}]{{60}})[^{marks}]+", r"\1", line), lines))
    return rows[:_SAMPLE_ROWS]


def _is_regular(rows: Sequence[_Line], delimiter: str) -> bool:
    return len(counts := {row.text.count(delimiter) for row in rows}) == 1 and counts != {0}


def _filled(row: _Line, delimiter: str) -> list[str]:
    return [text for cell in row.text.split(delimiter) if (text := cell.strip(" " + _QUOTE))]


def _below_titles(rows: Sequence[_Line], delimiter: str, options: CsvOptions) -> int:
    """How many rows are titles, if the table has this delimiter."""
    # A spreadsheet pads its titles to the width of the table.
    widest = max(len(_filled(row, delimiter)) for row in rows)
    padded = next(i for i, row in enumerate(rows) if len(_filled(row, delimiter)) > widest / 2 or not widest)
    trimmed = [row._replace(text=row.text.rstrip(delimiter)) for row in rows[:padded]]
    found = _sniff([*trimmed, *rows[padded:]], delimiter, options, titles=True)
    count = found.skipped
    if not (0 < count < min(len(rows) - 1, _MOST_TITLE_ROWS) and found.has_header and len(found.types) > 1):
        return 0
    if rows[count].lines.start > rows[count - 1].lines.stop:
        return count
    # Without a blank line, the "title" may be the name of the only column. Only commas would be quoted there.
    narrow = all(len(_filled(row, delimiter)) <= len(found.types) / 2 for row in rows[:count])
    may_be_a_name = count == 1 and delimiter != "," and delimiter not in rows[0].text
    return count if narrow and found.typed and not may_be_a_name else 0


def _find_table(rows: list[_Line], delimiter: str | None, options: CsvOptions) -> tuple[str, list[_Line]]:
    """The delimiter, and the rows from the header on."""
    candidates = delimiter or _DELIMITERS
    in_first = [mark for mark in candidates if mark in rows[0].text]
    first = in_first[0] if len(in_first) == 1 else delimiter or ","
    if len(in_first) > 1:
        first = _sniff(rows, None, options, titles=False).delimiter
        for rival in in_first:
            tied = rival != first and rows[0].text.count(rival) == rows[0].text.count(first)
            if tied and _is_regular(rows, rival) and _is_regular(rows, first):
                raise ReadError(
                    f"its columns could be separated by {first!r} or by {rival!r}. Set delimiter=."
                )
    plain = _is_regular(rows, first) and not rows[0].text.endswith(first)
    if plain or options.skip_rows is not None or not options.has_header:
        return first, rows
    present = [mark for mark in candidates if mark in rows[-1].text]
    titled = [(count, mark) for mark in present if (count := _below_titles(rows, mark, options))]
    if titled:
        count, mark = min(titled, key=lambda pair: (pair[0], -rows[pair[0]].text.count(pair[1])))
        return mark, rows[count:]
    if not in_first and delimiter is None:
        _refuse_table_below_name(rows)
    return first, rows


def _refuse_table_below_name(rows: Sequence[_Line]) -> None:
    """One word above values with bars or semicolons names a column. Anything more may be a title."""
    if len(rows) < 2 or (len(rows[0].text.split()) == 1 and rows[0].lines.stop == rows[1].lines.start):
        return
    for mark in ";\t|":
        inside = [row for row in rows if mark in row.text]
        if len(inside) > len(rows) / 2:
            raise ReadError(
                f"line {rows[0].lines.start + 1} may be a title above columns that {mark!r} separates, or "
                f"name the only column. Set skip_rows={inside[0].lines.start}, or else delimiter=','."
            )


def _are_labels(cells: Sequence[str]) -> bool:
    """Whether its numbers are years, or count the columns as pandas does."""
    others = [cell for cell in cells if not cell.isdecimal()]
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    counting = numbers == list(range(len(numbers))) and (len(numbers) != 1 or not others)
    years = all(1900 <= number <= 2100 for number in numbers)
    return (counting or years) and not any(re.fullmatch(r"[-+]?\d[-\d.,:T ]*", cell) for cell in others)


def _check_header(rows: Sequence[_Line], delimiter: str, options: CsvOptions) -> None:
    found = _sniff(rows, delimiter, options, titles=False)
    line = rows[0].lines.start + 1
    if not found.has_header and not _are_labels(_filled(rows[0], delimiter)):
        raise ReadError(
            f"line {line} looks like data, not like a header. Set column_names=[...], or "
            f"skip_rows={line - 1} if it is the header."
        )
    named, used = len(_filled(rows[0], delimiter)), max(len(_filled(row, delimiter)) for row in rows)
    # pandas leaves the first column without a name.
    if (
        named <= used / 2
        and not rows[0].text.lstrip(_QUOTE).startswith(delimiter)
        and delimiter in rows[0].text
    ):
        raise ReadError(
            f"line {line} names only {named} of {used} columns. Set skip_rows={rows[1].lines.start} if it is a "
            f"title, or skip_rows={line - 1} if it is the header."
        )
    if len(found.types) < 2 or options.skip_rows_after_names:
        return
    # A row without any number, which alone keeps several columns from having a type, or the only one
    # that it fills, is no data.
    gaps = (i for i in range(1, len(rows[:_MOST_TITLE_ROWS])) if rows[i].lines.start > rows[i - 1].lines.stop)
    gap = None if found.typed else next(gaps, None)
    index = gap or 1
    if len(rows) <= index + 2 or any(cell[0].isdecimal() for cell in _filled(rows[index], delimiter)):
        return
    without = _sniff([rows[0], *rows[index + 1 :]], delimiter, options, titles=False)
    if without.typed - found.typed > (0 if gap or len(_filled(rows[index], delimiter)) == 1 else 1):
        second = rows[index].lines.start
        raise ReadError(
            f"line {second + 1} looks like a second header. Set skip_rows={second} if it has the names, "
            f"skip_rows_after_names=1 if it gives units, or skip_rows={line - 1} if it is data."
        )


def find(text: str, options: CsvOptions) -> Layout | None:
    """`text` is the file's first lines after `skip_rows`. `None` if it has no rows."""
    start, delimiter = options.skip_rows or 0, options.delimiter
    if not start and (hint := re.match(r'"?sep=(.)"?[,;]*(\r\n|\r|\n)', text, re.IGNORECASE)):
        start, delimiter, text = 1, delimiter or hint[1], text[hint.end() :]
    rows = _rows(text, start, delimiter or _DELIMITERS, options)
    if not rows:
        return None
    delimiter, rows = _find_table(rows, delimiter, options)
    header, *body = (row.text.split(delimiter) for row in rows)
    if not options.has_header:
        return Layout(delimiter, len(options.column_names or header), range(start, start))
    names = [cell.strip() for cell in header if cell.strip()]
    quotes_text = all(name.startswith(_QUOTE) for name in names)
    # Quotes in a row that has nothing else only say that it is a row.
    filled = [cells for cells in body if "".join(cells).strip(_QUOTE)]
    quoted = {i for cells in filled for i, cell in enumerate(cells) if cell[:1] == _QUOTE}
    bare = {i for cells in body for i, cell in enumerate(cells) if cell.strip()[:1] not in ("", _QUOTE)}
    text_columns = frozenset(quoted - bare if quotes_text and bare else ())
    if options.skip_rows is None and not (quotes_text and bare):
        _check_header(rows, delimiter, options)
    # The rows may end in a delimiter that the header lacks.
    padded = all(not "".join(cells[len(header) :]).strip() for cells in body)
    width = max(len(header), min(map(len, body), default=0)) if padded else len(header)
    spaced = len(names) > 1 and all(cell[:1] in ("", " ") for cell in header[1:])
    return Layout(delimiter, width, rows[0].lines, spaced, quotes_text, text_columns)
