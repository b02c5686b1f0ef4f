"""Stored rows as Python values, a column at a time, which is several times faster than a row at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

_ANY = msgspec.json.Decoder()


def values(table: pa.Table, name: str) -> list[Any]:
    column = table.column(name)
    found: list[Any] = [None] * len(column) if column.null_count == len(column) else column.to_pylist()
    return found


def rows(table: pa.Table, *names: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(values(table, name) for name in names), strict=True)


def texts(table: pa.Table, name: str, null: bytes = b"") -> list[bytes]:
    """A string column, left as UTF-8."""
    column = table.column(name).cast(pa.binary())
    found: list[bytes] = (column.fill_null(null) if column.null_count else column).to_pylist()
    return found


def json(
    table: pa.Table, name: str, null: bytes = b"{}", decoder: msgspec.json.Decoder[Any] = _ANY
) -> list[Any]:
    found: list[Any] = decoder.decode(b"[%b]" % b",".join(texts(table, name, null)))
    return found


def uids(table: pa.Table) -> list[bytes]:
    joined = pc.binary_join_element_wise(table["writer"], table["seq"].cast(pa.string()), ":")
    return texts(pa.table({"uid": joined}), "uid")


def variants(table: pa.Table, names: Sequence[str]) -> tuple[list[dict[str, Any]], list[int]]:
    """The distinct combinations of some columns, and which of them each row has."""
    chosen = table.select(names)
    parts = (column.cast(pa.string()).cast(pa.binary()) for column in chosen.columns)
    # Neither byte occurs in UTF-8, so different rows never give the same key.
    keys = pc.binary_join_element_wise(*parts, b"\xff", null_handling="replace", null_replacement=b"\xfe")
    keys = keys.combine_chunks()
    numbered = keys.dictionary_encode()
    return chosen.take(pc.index_in(numbered.dictionary, keys)).to_pylist(), numbered.indices.to_pylist()
