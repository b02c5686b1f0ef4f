"""Which files belong to the partitions that a write replaces. Writers spell one value in several ways."""

import contextlib
import datetime as dt
import decimal
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from obsray.data.blocks import types


def kind_of(kind: pa.DataType) -> str:
    """What the text in a folder's name stands for."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if types.is_number(kind) or pa.types.is_decimal(kind):
        return "number"
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return "time"
    return "truth" if kind == pa.bool_() else "text"


def _value(text: str, kind: str) -> object:
    with contextlib.suppress(ValueError, ArithmeticError):
        if kind == "number":
            return number if (number := decimal.Decimal(text)).is_finite() else str(number)
        if kind == "time":
            nanoseconds = re.search(r"\.\d{6}(\d+)", text)
            return dt.datetime.fromisoformat(text), nanoseconds[1].rstrip("0") if nanoseconds else ""
    return text.lower() if kind == "truth" else text


def _levels(name: str) -> list[tuple[str, str]]:
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return [(urllib.parse.unquote(column), urllib.parse.unquote(text)) for column, _, text in pairs]


def _key(name: str, kinds: Sequence[str]) -> tuple[object, ...]:
    levels = zip(_levels(name), kinds, strict=False)
    return tuple((column, _value(text, kind)) for (column, text), kind in levels)


def replaced(old: Iterable[str], new: Mapping[str, Sequence[str]]) -> list[str]:
    """`new` has the kinds of each new file's partition columns."""
    written = {(tuple(kinds), _key(name, kinds)) for name, kinds in new.items()}
    readings = {kinds for kinds, _ in written}
    return [name for name in old if any((kinds, _key(name, kinds)) in written for kinds in readings)]


def out_of_place(old: Iterable[str], by: Sequence[str]) -> str | None:
    """A Parquet file that is not partitioned by these columns, and so may have rows of any partition."""
    for name in old:
        is_data = name.lower().endswith(".parquet") and not name.rpartition("/")[2].startswith("bad-")
        if is_data and [column for column, _ in _levels(name)][: len(by)] != list(by):
            return name
    return None
