"""A table as lines of CSV. Arrow spells the values.

Its own writer would not do: it makes a blank line of a row of nulls, and a whole number of `1.0`.
"""

import contextlib
import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import columns, times, types
from obsray.data.exceptions import SchemaError

_TEXT = pa.large_string()


def _joined(separator: str, *parts: Any) -> pa.Array:
    typed = (pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*typed)


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return types.is_text(kind) or types.is_bytes(kind)


def _spelled(array: pa.Array) -> pa.Array:
    kind = array.type
    if (pa.types.is_date(kind) or pa.types.is_timestamp(kind)) and not times.are_in_iso_years(array):
        raise ValueError("it has a time outside the years 1 to 9999")
    text = array.cast(_TEXT)
    if pa.types.is_floating(kind):
        whole = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
        return pc.if_else(whole, _joined("", text, ".0"), text) if whole.true_count else text
    if getattr(kind, "tz", None) and kind.tz != "UTC":
        # Offsets are written in minutes, and those of old times have seconds.
        in_utc = array.cast(pa.timestamp(kind.unit, "UTC"))
        with contextlib.suppress(pa.ArrowInvalid):
            if text.cast(in_utc.type).equals(in_utc):
                return text
        return _spelled(in_utc)
    return text


def _cells(name: str, column: pa.ChunkedArray, options: Any) -> pa.Array:
    array = columns.decoded(columns.single(column))
    try:
        text = _spelled(array)
    except (ValueError, pa.ArrowException) as error:
        raise SchemaError(f"CSV cannot hold the column {name!r}: {error}. Use write_parquet.") from None
    marks = ['"', "\r", "\n", options.delimiter] if _is_text(array.type) or options.delimiter != "," else []
    if options.quoting_style == "all_valid" or (options.quoting_style == "needed" and _is_text(array.type)):
        return _joined("", '"', pc.replace_substring(text, '"', '""'), '"')
    if any(pc.match_substring(text, mark).true_count for mark in marks):
        if options.quoting_style == "none":
            raise SchemaError(f"the column {name!r} has values that need quotes, but quoting_style is 'none'")
        return _joined("", '"', text, '"')
    return text


def _with_null_rows(cells: list[pa.Array], schema: pa.Schema) -> list[pa.Array]:
    """A row of nulls is `"",,`. Empty text before nulls would look the same, so it gets a second pair
    of quotes, in a column where they cannot be text."""
    rest_null = functools.reduce(pc.and_, map(pc.is_null, cells[1:]), pa.scalar(True))
    quotes = pa.scalar('""', _TEXT)
    marked = [pc.if_else(pc.and_(pc.is_null(cells[0]), rest_null), quotes, cells[0]), *cells[1:]]
    if other := next((i for i, kind in enumerate(schema.types) if i and not _is_text(kind)), None):
        alike = pc.and_(pc.equal(cells[0], quotes).fill_null(False), rest_null)
        marked[other] = pc.if_else(alike, quotes, cells[other])
    return marked


def of(table: pa.Table, options: Any) -> pa.Buffer:
    """`options` are pyarrow's `WriteOptions`. The table has at least one row."""
    cells = [_cells(name, table[name], options) for name in table.column_names]
    null = getattr(options, "null_string", "")
    if not null and all(column.null_count for column in cells[1:]):
        cells = _with_null_rows(cells, table.schema)
    *others, last = (column.fill_null(null) if column.null_count else column for column in cells)
    _, offsets, data = _joined(
        options.delimiter, *others, _joined("", last, getattr(options, "eol", "\n"))
    ).buffers()
    return data[: memoryview(offsets).cast("q")[len(table)]]
