"""Reads JSON: an object a line, which streams, or whole documents such as an array of objects."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pajson

from obsray.data.blocks import building, columns, tables, types
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.io import decoding, files
from obsray.data.io.inferred import column_types_remedy
from obsray.data.work.stages import Needed

_GAP = re.compile(r"[\s\ufeff]*")
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}

Record = tuple[int, dict[str, Any]]
"""An object, and its line, or its place in an array."""


class _Spelled(float):
    """A number that remembers its digits, for a column that is to be text or decimals."""

    text: str

    def __new__(cls, text: str) -> "_Spelled":
        number = super().__new__(cls, text)
        number.text = text
        return number


class Json(files.Format):
    """The JSON format, with the options of one read."""

    name = "JSON"
    bytes_per_row = 2000

    def __init__(self, encoding: str | None, column_types: Mapping[str, pa.DataType]) -> None:
        self.encoding = decoding.check_encoding(encoding)
        self.column_types = column_types

    def read(self, part: files.Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            chunks = decoding.line_chunks(stream, self.encoding, chunk_bytes)
            first = next(chunks, b"")
            decoding.refuse_code_fence(first)
            chunks = itertools.chain([first], chunks)
            line = 1
            for chunk in chunks if _is_lines(first) else [b"".join(chunks)]:
                table = self._by_arrow(chunk) or self._by_python(chunk.decode(), line)
                line += decoding.count_lines(chunk)
                if len(table):
                    yield table.select(files.pruned(table.column_names, columns))

    def _by_arrow(self, data: bytes) -> pa.Table | None:
        """`None` wherever Arrow fails or might lose something: the slower way then says what is wrong."""
        options = pajson.ReadOptions(use_threads=False, block_size=len(data) + 1)
        try:
            table = pajson.read_json(pa.py_buffer(data), options)
            textual = pa.schema([field.with_type(_textual(field.type)) for field in table.schema])
            if not textual.equals(table.schema):
                table = pajson.read_json(
                    pa.py_buffer(data), options, pajson.ParseOptions(explicit_schema=textual)
                )
            table.validate(full=True)
            if not table.num_columns or any(_may_be_rounded(columns.single(c)) for c in table.columns):
                return None
            if table.column(0).null_count and re.search(rb"(?m)^[ \t]*null", data):
                # Some versions of Arrow take it for a row.
                return None
            for name, kind in self.column_types.items():
                if name in table.column_names:
                    if table[name].type not in (kind, pa.null()) and not types.is_number(kind):
                        return None
                    table = tables.with_column(table, name, table[name].cast(kind))
        except pa.ArrowException:
            return None
        return table

    def _by_python(self, text: str, line: int) -> pa.Table:
        records, unit = _records(text, line, spelled=bool(self.column_types))
        names = dict.fromkeys(name for _, record in records for name in record)
        # A lone `{}` is how some programs save no rows.
        if records and not names and (len(records) > 1 or line > 1):
            raise ReadError(
                f"from {unit} {records[0][0]} on its objects are empty, and a row needs a column."
            )
        return pa.table({name: self._column(name, records, unit) for name in names})

    def _column(self, name: str, records: list[Record], unit: str) -> pa.Array:
        values = [record.get(name) for _, record in records]
        asked = self.column_types.get(name)
        if asked is not None and types.is_text(asked):
            return pa.array(list(map(_text, values)), asked)
        kinds = {
            _KINDS[float if isinstance(v, float) else type(v)]: (at, v)
            for (at, _), v in zip(records[::-1], values[::-1], strict=True)
            if v is not None
        }
        try:
            if asked is not None and (len(kinds) > 1 or pa.types.is_decimal(asked)):
                return pa.array(list(map(_text, values)), pa.string()).cast(asked)
            if len(kinds) <= 1:
                column = building.from_values(name, values)
                if types.holds_pickles(column.type):
                    raise ValueError("it has a list of several kinds of value, or a number beyond 64 bits")
                return column if asked is None else tables.cast(name, column, asked)
        except SchemaError as error:
            raise ReadError(f"{str(error).split('. Convert')[0]}. {column_types_remedy(name)}") from None
        except columns.CONVERSION_ERRORS as error:
            raise ReadError(
                f"the values of {name!r} have no one type ({error}). {column_types_remedy(name)}"
            ) from None
        (one, (first, _)), (other, (at, value)) = sorted(kinds.items(), key=lambda item: item[1][0])[:2]
        raise ReadError(
            f"{name!r} is {one} at {unit} {first}, but {other} at {unit} {at} ({json.dumps(value)[:60]}). "
            f"{column_types_remedy(name)}"
        )


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Spelled) else json.dumps(value, ensure_ascii=False)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ReadError(f"no float holds {text[:60]}. Set column_types to keep its column as text.")
    return number


def _is_lines(head: bytes) -> bool:
    first = re.search(rb"\S[^\r\n]*", head)
    if first is None or not first[0].startswith(b"{"):
        return False
    try:
        json.JSONDecoder().raw_decode(first[0].decode())
    except (ValueError, RecursionError):
        return False
    return True


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        names = [name for name, _ in pairs]
        raise ReadError(f"an object has the key {next(n for n in names if names.count(n) > 1)!r} twice.")
    return found


def _records(text: str, first_line: int, spelled: bool) -> tuple[list[Record], str]:
    decoder = json.JSONDecoder(object_pairs_hook=_no_repeats, parse_float=_Spelled if spelled else _finite)
    records: list[Record] = []
    position, counted, line, unit = 0, 0, first_line, "line"
    while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ReadError(f"line {first_line + error.lineno - 1} is not JSON: {_problem(error)}.") from None
        except RecursionError:
            raise ReadError(f"the value at line {line} is nested too deeply.") from None
        if isinstance(value, list):
            unit = "record"
        for item in value if isinstance(value, list) else [value]:
            at = len(records) + 1 if unit == "record" else line
            if not isinstance(item, dict):
                raise ReadError(f"{unit} {at} is {json.dumps(item)[:60]}, where a row must be an object.")
            records.append((at, item))
    return records, unit


def _problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "it has a comment. Remove it"
    if (before.endswith(",") and after.startswith(("]", "}"))) or (
        after.startswith(",") and before.endswith("}")
    ):
        return "it has a comma after the last item. Remove it"
    if not after.strip():
        return "it ends in the middle of a value, as a file that was cut short does"
    return f"{error.msg.lower()} at column {error.colno}, {after[:30]!r}"


def _textual(kind: pa.DataType) -> pa.DataType:
    """Arrow takes text for timestamps if all of a chunk's look like them, and the next chunk's may not."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_textual(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_textual(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _may_be_rounded(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_may_be_rounded, array.flatten()))
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.flatten())
    return bool(
        pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= columns.EXACT_IN_FLOAT
    )
