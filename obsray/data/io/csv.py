"""Reads CSV files a chunk at a time: Arrow splits the fields, and `csv_values` types them."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from obsray.data.exceptions import ReadError
from obsray.data.io import csv_layout, csv_quotes, decoding, files
from obsray.data.io.csv_options import CsvOptions
from obsray.data.io.csv_values import BadValueError, ColumnReader
from obsray.data.work.stages import Needed

_SENTINEL = "\x1eend"
"""Appended to each chunk as a row. Arrow accepts a quote that is never closed, and then swallows it."""
_TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|suma?|итого|合计|合計)\b:?", re.IGNORECASE
)
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")


class Csv(files.Format):
    """The CSV format, with the options of one read."""

    name = "CSV"
    bytes_per_row = 500

    def __init__(self, options: CsvOptions) -> None:
        self.options = options

    def beside(self, others: pa.Schema) -> "Csv":
        text = frozenset(field.name for field in others if field.type == pa.string())
        found = Csv(replace(self.options, text_elsewhere=text))
        found.compression = self.compression
        return found

    def read(self, part: files.Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            chunks = decoding.line_chunks(stream, self.options.encoding, chunk_bytes)
            head = b""
            # The header must be in the first chunk, however many lines come before it.
            for chunk in chunks:
                head += chunk
                if (
                    decoding.count_lines(head)
                    > (self.options.skip_rows or 0) + self.options.skip_rows_after_names + 2
                ):
                    break
            if self.options.skip_rows is None:
                decoding.refuse_code_fence(head)
            skipped = _after_lines(head, self.options.skip_rows or 0)
            end = _after_lines(head, 1000, skipped)
            layout = csv_layout.find(head[skipped:end].decode(), self.options)
            if layout is None:
                if any(chunk.strip(b" \t\r\n,;|\x1a") for chunk in itertools.chain([head[end:]], chunks)):
                    raise ReadError("it starts with over 1,000 blank lines. Set skip_rows.")
                return
            header = head[_after_lines(head, layout.header.start) : _after_lines(head, layout.header.stop)]
            skipped_lines = layout.header.stop + self.options.skip_rows_after_names
            data = itertools.chain([head[_after_lines(head, skipped_lines) :]], chunks)
            yield from _File(layout, header, self.options, columns).tables(data)


def _after_lines(data: bytes, count: int, start: int = 0) -> int:
    for match in itertools.islice(_LINE.finditer(data, start), count):
        start = match.end()
    return start


class _File:
    """One file while it is read: its columns' names and types so far, and the line that has been reached."""

    def __init__(self, layout: csv_layout.Layout, header: bytes, options: CsvOptions, needed: Needed) -> None:
        self._layout = layout
        self._options = options
        self._needed = needed
        self._readers: dict[int, ColumnReader] | None = None
        self._unnamed: list[int] = []
        self._first_line = layout.header.stop + options.skip_rows_after_names + 1
        self._line = self._first_line
        """The number of the current chunk's first line."""
        self._names = self._read_names(header)

    def _read_names(self, header: bytes) -> list[str]:
        """Empty for a column without a name."""
        layout = self._layout
        if not self._options.has_header:
            return list(self._options.column_names or (f"f{i}" for i in range(layout.width)))
        data = self._unspaced(header).rstrip(b"\r\n") + b"\n"
        try:
            names = pacsv.read_csv(
                pa.py_buffer(data), pacsv.ReadOptions(use_threads=False, block_size=len(data) + 1), self._dialect()
            ).column_names  # fmt: skip
        except pa.ArrowInvalid:
            raise _open_quote(layout.header.start + 1) from None
        names = names if layout.quotes_text else [name.strip() for name in names]
        return _distinct(names) + [""] * (layout.width - len(names))

    def _dialect(self, **others: Any) -> pacsv.ParseOptions:
        options = self._options
        return pacsv.ParseOptions(
            delimiter=self._layout.delimiter, quote_char=options.quote_char, double_quote=options.double_quote,
            escape_char=options.escape_char, newlines_in_values=True, **others,
        )  # fmt: skip

    def _unspaced(self, data: bytes) -> bytes:
        if not self._layout.spaced:
            return data
        return re.sub(rb'("[^"]*")|(%s) +' % re.escape(self._layout.delimiter.encode()), rb"\1\2", data)

    def tables(self, chunks: Iterator[bytes]) -> Iterator[pa.Table]:
        footer = self._options.skip_footer or 0
        held: tuple[pa.Table, bytes] | None = None
        for text, data in self._split(chunks):
            if held is not None and len(text) <= footer:
                text, data = pa.concat_tables([held[0], text]), held[1] + data
            elif held is not None:
                yield self._typed(*held, last=False)
            held = text, data
        if held is not None:
            yield self._typed(held[0].slice(0, max(0, len(held[0]) - footer)), held[1], last=True)

    def _split(self, chunks: Iterator[bytes]) -> Iterator[tuple[pa.Table, bytes]]:
        """Each chunk's fields as text, and its bytes."""
        rest, line = b"", self._line
        for chunk in chunks:
            data = rest + chunk
            cut = _outside_quotes(data)
            text = self._fields(data[:cut], line)
            if text is None:
                cut = 0
            else:
                yield text, data[:cut]
            line, rest = line + decoding.count_lines(data[:cut]), data[cut:]
            if len(rest) > decoding.MAX_RECORD:
                break
        if rest:
            if (text := self._fields(rest, line)) is None:
                lines = rest.splitlines()
                odd = max((i for i, one in enumerate(lines) if one.count(b'"') % 2), default=0)
                raise _open_quote(line + odd)
            yield text, rest

    def _fields(self, data: bytes, line: int) -> pa.Table | None:
        """`None` if the data ends inside a quoted field."""
        layout, options = self._layout, self._options
        names = [str(i) for i in range(len(self._names))]
        data = self._unspaced(data)
        invalid: list[Any] = []

        def on_invalid(row: Any) -> str:
            if row.text.strip(layout.delimiter + " \t\x1a\u00a0"):
                invalid.append(row)
            return "skip"

        ending = b"" if data.endswith((b"\n", b"\r")) or not data else b"\n"
        whole = b"".join(
            [
                b"\n" if data.startswith(b"\xef\xbb\xbf") else b"",
                data,
                ending,
                layout.delimiter.join([_SENTINEL] * len(names)).encode(),
                b"\n",
            ]
        )
        text = pacsv.read_csv(
            pa.py_buffer(whole),
            pacsv.ReadOptions(use_threads=False, block_size=len(whole) + 1, column_names=names),
            self._dialect(
                invalid_row_handler=on_invalid, ignore_empty_lines=options.skip_blank_rows or len(names) > 1
            ),
            pacsv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False, null_values=[""],
                strings_can_be_null=True, quoted_strings_can_be_null=False,
            ),
        )  # fmt: skip
        if not len(text) or text.column(0)[-1].as_py() != _SENTINEL:
            return None
        if (cleared := self._without_misquoted(data, line)) is not None:
            return self._fields(cleared, line)
        for row in invalid:
            if options.invalid_row_handler is None or options.invalid_row_handler(row) != "skip":
                at = line + decoding.count_lines(
                    data[: max(0, (b"\n" + data).find(b"\n" + row.text.encode()))]
                )
                raise ReadError(
                    f"line {at} has {row.actual_columns} fields where the header has {row.expected_columns}: "
                    f"{row.text[:80]!r}. Check delimiter (read as {layout.delimiter!r}) and skip_rows, or "
                    "set invalid_row_handler=lambda row: 'skip' to leave such lines out."
                )
        text = text.slice(0, len(text) - 1)
        if not options.skip_blank_rows:
            return text
        # Where text is quoted, a cell of spaces is a value.
        blank = pc.is_null if layout.quotes_text else _is_blank
        if not pc.any(blank(text.column(0))).as_py():
            return text
        return text.filter(pc.invert(functools.reduce(pc.and_, map(blank, text.columns))))

    def _without_misquoted(self, data: bytes, line: int) -> bytes | None:
        """`None` if there is no such record. Raises at one that `invalid_row_handler` does not skip."""
        handler, width = self._options.invalid_row_handler, len(self._names)
        kept, start = [], 0
        for record in csv_quotes.misquoted(data, self._layout.delimiter, self._options):
            text = record[1].decode()
            if handler is None or handler(pacsv.InvalidRow(width, width, None, text)) != "skip":
                raise ReadError(
                    f"line {line + decoding.count_lines(data[: record.start()])} has text after a closing "
                    f"quote: {text[:80]!r}. Set quote_char=False if quotes are ordinary characters in this "
                    "file, escape_char if a backslash escapes them, or invalid_row_handler=lambda row: 'skip'."
                )
            kept.append(data[start : record.start()])
            start = record.end()
        return b"".join([*kept, data[start:]]) if kept else None

    def _choose_columns(self, text: pa.Table) -> dict[int, ColumnReader]:
        names, options = list(self._names), self._options
        for index, name in enumerate(names):
            if not name and len(names) > 1 and not _has_text(text.column(index)):
                self._unnamed.append(index)
            elif not name and index:
                names[index] = f"column_{index + 1}"
        present = [name for index, name in enumerate(names) if index not in self._unnamed]
        if missing := [name for name in options.include_columns or () if name not in present]:
            raise ReadError(f"include_columns names {missing[0]!r}, but its columns are {present}.")
        wanted = files.pruned(options.include_columns or present, self._needed)
        kept = {name: index for index, name in enumerate(names) if index not in self._unnamed}
        return {kept[name]: ColumnReader(name, kept[name], options, self._layout) for name in wanted}

    def _typed(self, text: pa.Table, data: bytes, last: bool) -> pa.Table:
        readers = self._readers = self._readers or self._choose_columns(text)
        for index in self._unnamed:
            if _has_text(text.column(index)):
                raise ReadError(
                    f"column {index + 1} has no name, but values after line {self._line}. Set column_names."
                )
        if last and self._options.skip_footer is None and len(text):
            self._refuse_totals(text, data)
        arrays = {}
        nulls = _rows_of_nulls(text)
        for index, reader in readers.items():
            try:
                arrays[reader.name] = reader.convert(text.column(index).combine_chunks())
                if nulls is not None:
                    rows = pc.if_else(nulls, None, pa.arange(0, len(text)))
                    arrays[reader.name] = arrays[reader.name].take(rows)
            except BadValueError as bad:
                line = self._line_of(bad.value, index, text, data)
                raise ReadError(
                    f"line {line} has {bad.value!r} in the column {reader.name!r}, and {bad.problem}."
                ) from None
        self._line += decoding.count_lines(data)
        return pa.table(arrays)

    def _line_of(self, value: str, index: int, text: pa.Table, data: bytes) -> int:
        """The first line with that value, at or after its row: blank and broken lines only push it down."""
        row = max(0, pc.index(pc.utf8_trim_whitespace(text.column(index)), value).as_py())
        start = _after_lines(data, row)
        return self._line + decoding.count_lines(data[: max(start, data.find(value.encode(), start))])

    def _refuse_totals(self, text: pa.Table, data: bytes) -> None:
        cells = [(column[-1].as_py() or "").strip() for column in text.columns]
        label = next((index for index, cell in enumerate(cells) if cell), 0)
        if (
            not _TOTAL.fullmatch(cells[label])
            or pc.index(text.column(label), cells[label]).as_py() < len(text) - 1
        ):
            return
        whole_file = self._line == self._first_line
        if not whole_file or not all(cells) or any(map(_sums_up, text.columns)):
            raise ReadError(
                f"line {self._line_of(cells[label], label, text, data)} looks like a row of totals "
                f"({cells[label]!r}). Set skip_footer=1 to leave it out, or skip_footer=0 to keep it."
            )


def _sums_up(column: pa.ChunkedArray) -> bool:
    try:
        *values, total = (float(cell.replace(",", ".")) for cell in column.to_pylist() if cell)
    except ValueError:
        return False
    return math.isclose(sum(values), total, rel_tol=1e-3)


def _outside_quotes(data: bytes) -> int:
    """The last line end before which the quotes are balanced, or the end if none is near."""
    cut, quotes = len(data), decoding.count_byte(data, b'"')
    for _ in range(1000):
        if quotes % 2 == 0:
            return cut or len(data)
        start = data.rfind(b"\n", 0, max(0, cut - 1)) + 1
        cut, quotes = start, quotes - data.count(b'"', start, cut)
    return len(data)


def _is_blank(column: pa.ChunkedArray) -> pa.BooleanArray:
    return pc.utf8_is_space(column.combine_chunks()).fill_null(True)


def _has_text(column: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py())


def _rows_of_nulls(text: pa.Table) -> pa.BooleanArray | None:
    """Those that are `"",,`, if there are any."""
    found = pc.equal(text.column(0), "").fill_null(False)
    for column in text.columns[1:] if pc.any(found).as_py() else ():
        found = pc.and_(found, pc.is_null(column))
    return found.combine_chunks() if pc.any(found).as_py() else None


def _distinct(names: Sequence[str]) -> list[str]:
    given, taken = set(names), set[str]()
    found = []
    for name in names:
        copies = (f"{name}_{copy}" for copy in itertools.count(1))
        found.append(next(c for c in copies if c not in taken and c not in given) if name in taken else name)
        taken.update(filter(None, found[-1:]))
    return found


def _open_quote(line: int) -> ReadError:
    return ReadError(
        f"a quote opened near line {line} is never closed. Set quote_char=False if quotes are ordinary "
        "characters in this file."
    )
