"""Gives the text of a CSV column a type, if Arrow converts all of it and no character that matters is lost."""

import datetime as dt
import decimal
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import columns, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.io.csv_layout import Layout
from obsray.data.io.csv_options import CsvOptions

Column = Any

_TRIAL = 64
"""A type is tried on this many values first: a failing cast is slow."""
_MOMENTS = (pa.date32(), *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")))
_CODE = r"^(\+|-?0[\dxX])"
"""A number would lose the start of `+4915`, `007` and `0x1F`."""
_TOO_PRECISE = r"^-?[0.]*[1-9](\.?\d){16}[\d.]*[1-9][0.]*$"
"""Over 17 digits, which no float has."""
_CODE_WITH_E = r"^\d\d+[eE]\d+$"
"""Such as the gene `2310009E13`. Programs write one digit before an exponent, or a point."""
_COARSE = 2.0**43
"""From here on, floats are further apart than thousandths."""
_GROUPINGS = ((",", ",", r",\d{3}\."), (" ", "[\u00a0\u202f]", "[\u00a0\u202f]"))
"""A value of `thousands`, its pattern, and what shows that it is no list or telephone number."""


class BadValueError(Exception):
    """A field cannot be read as its column's type."""

    def __init__(self, value: str, problem: str) -> None:
        self.value = value
        self.problem = problem


def _matching(values: Column, pattern: str) -> Column:
    return values.filter(pc.match_substring_regex(values, pattern)) if len(values) else values


def _all_match(values: Column, pattern: str) -> bool:
    return not pc.match_substring_regex(values, pattern).false_count


def _cast(values: Column, kind: pa.DataType) -> Column | None:
    try:
        if len(values) > _TRIAL:
            tables.cast("", values.slice(0, _TRIAL), kind)
        return tables.cast("", values, kind)
    except SchemaError:
        return None


def _numbers(values: Column) -> Column | None:
    """Whole numbers if all are, else floats. `None` if they are not numbers, or one would be changed."""
    for kind in (pa.int64(), pa.uint64(), pa.float64()):
        if (numbers := _cast(values, kind)) is not None:
            break
    else:
        return None
    if len(_matching(values, f"{_CODE}|{_CODE_WITH_E}|{_TOO_PRECISE}" if kind == pa.float64() else _CODE)):
        return None
    if kind == pa.float64():
        huge = values.filter(pc.greater_equal(pc.abs(numbers), float(columns.EXACT_IN_FLOAT)))
        infinite, zero = (values.filter(mask) for mask in (pc.is_inf(numbers), pc.equal(numbers, 0.0)))
        if len(_matching(huge, r"^-?\d+$")) or len(_matching(infinite, r"\d")):
            return None
        large = values.filter(pc.greater_equal(pc.abs(numbers), _COARSE))
        if any(map(_is_rounded, _matching(large, r"^-?\d+\.\d+$").to_pylist())):
            return None
        return None if len(_matching(zero, r"^[-0.]*[1-9]")) else numbers
    return numbers


def _is_rounded(text: str) -> bool:
    """Whether no float is written so, either with that many decimals or as briefly as it can be."""
    number = float(text)
    if f"{number:.{len(text.partition('.')[2])}f}" == text:
        return False
    return decimal.Decimal(repr(number)) != decimal.Decimal(text)


def _first_unfit(values: Column, convert: Callable[[Column], Column | None]) -> str:
    """Found by halving."""
    values = values.drop_null()
    while len(values) > 1:
        half = values.slice(0, len(values) // 2)
        values = half if convert(half) is None else values.slice(len(half))
    return str(values[0].as_py())


class ColumnReader:
    """One column of one file. Its first values choose its type; later ones must fit, or widen it."""

    def __init__(self, name: str, index: int, options: CsvOptions, layout: Layout) -> None:
        self.name = name
        self._options = options
        self._layout = layout
        self._kind = pa.string() if index in layout.text_columns else pa.null()
        nulls = options.null_values
        if layout.quotes_text and not options.has_own_nulls:
            # Such a file leaves a missing value empty, so this one is a float.
            nulls = [null for null in nulls if null != "nan"]
        self._nulls = pa.array(list(nulls), pa.string())
        self._taken_for_null: str | None = None
        """A word such as `NA`, from a time when the column had no other value."""
        self._point = options.decimal_point or ("," if options.thousands == "." else None)
        if self._point is None and (layout.delimiter != ";" or options.thousands == ","):
            self._point = "."

    @property
    def _as_text(self) -> str:
        return f"column_types={{{self.name!r}: 'string'}}"

    def convert(self, text: Column) -> Column:
        asked = self._options.column_types.get(self.name)
        if asked is not None:
            return self._as_asked(text, asked)
        if self._kind == pa.string():
            return self._text(text)
        values = self._with_nulls(pc.utf8_trim_whitespace(text))
        if values.null_count == len(values):
            return self._all_missing(text)
        converted = self._infer(values)
        if converted is None and pa.types.is_null(self._kind):
            if self._taken_for_null is not None and not self._options.strings_can_be_null:
                raise BadValueError(
                    _first_unfit(values, self._infer),
                    f"{self._taken_for_null!r} before it was read as a missing number. Set {self._as_text}",
                )
            self._refuse_grouped(values)
            self._kind = pa.string()
            return self._text(text)
        if (widened := self._widened(converted)) is None:
            raise BadValueError(
                _first_unfit(values, lambda some: self._widened(self._infer(some))),
                f"the values before it are {self._kind}. Set {self._as_text} to keep the column as text, "
                "or null_values if this one means that a value is missing",
            )
        self._kind = widened.type
        return widened

    def _refuse_grouped(self, values: Column) -> None:
        """A spreadsheet's `1,234.5` is as unlikely to be text as it is unsafe to take for a number."""
        for option, mark, sign in _GROUPINGS if not self._layout.quotes_text else ():
            pattern = rf"^-?(\d+|[1-9]\d{{0,2}}({mark}\d{{3}})+)([.,]\d+)?$"
            grouped = _matching(values, sign) if _all_match(values[:_TRIAL], pattern) else values[:0]
            if len(grouped) and _all_match(values, pattern):
                raise BadValueError(
                    grouped[0].as_py(),
                    f"{option!r} may separate its thousands. Set thousands={option!r}, or {self._as_text}",
                )

    def _all_missing(self, text: Column) -> Column:
        if pa.types.is_null(self._kind):
            words = _matching(text, r"\S")
            if len(words) and self.name in self._options.text_elsewhere:
                self._kind = pa.string()
                return self._text(text)
            self._taken_for_null = words[0].as_py() if len(words) else self._taken_for_null
        return pa.nulls(len(text), self._kind)

    def _widened(self, converted: Column | None) -> Column | None:
        try:
            if converted is not None:
                kind = tables.common_type(self.name, self._kind, converted.type)
                return tables.cast(self.name, converted, kind)
        except SchemaError:
            pass
        return None

    def _with_nulls(self, text: Column) -> Column:
        missing = pc.is_in(text, self._nulls)
        return pc.if_else(missing, pa.scalar(None, pa.string()), text) if missing.true_count else text

    def _text(self, text: Column) -> Column:
        if self._options.strings_can_be_null:
            return self._with_nulls(text)
        return text.fill_null("") if text.null_count and not self._layout.quotes_text else text

    def _infer(self, values: Column) -> Column | None:
        trial = values.drop_null().slice(0, _TRIAL)
        for convert in (self._number, self._truth, self._moment):
            hopeful = len(values) <= _TRIAL or convert(trial) is not None
            if hopeful and (converted := convert(values)) is not None:
                if convert == self._number and self._point is None:
                    self._settle_point(values)
                return converted
        return None

    def _plain(self, values: Column) -> Column | None:
        """With a decimal point and no thousands separators. `None` if they are not all numbers."""
        point, thousands = self._point, self._options.thousands
        if point is None and len(_matching(values, ",")):
            point = ","
        if point == "," and self._options.decimal_point is None and not thousands:
            # Beside a decimal comma, a point or a space between groups of three can mean nothing else.
            thousands = ". "
        if point != "," and not thousands:
            return values
        marks = (thousands or "").replace(" ", " \u00a0\u202f")
        groups = rf"|[1-9]\d{{0,2}}([{marks}]\d{{3}})+" if marks else ""
        if not _all_match(values, rf"^[-+]?(\d+{groups})({re.escape(point or '.')}\d+)?([eE][-+]?\d+)?$"):
            return None
        for mark in marks:
            values = pc.replace_substring(values, mark, "")
        return pc.replace_substring(values, point or ".", ".")

    def _number(self, values: Column) -> Column | None:
        return None if (plain := self._plain(values)) is None else _numbers(plain)

    def _settle_point(self, values: Column) -> None:
        """In a file with semicolons, the column's first numbers with a comma or a point decide."""
        if len(_matching(values, ",")):
            self._point = ","
        elif len(dotted := _matching(values, r"\.")):
            if _all_match(values, r"^-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$"):
                raise BadValueError(
                    dotted[0].as_py(),
                    "its point may separate decimals or thousands. Set decimal_point='.', or "
                    "decimal_point=',' and thousands='.'",
                )
            self._point = "."

    def _truth(self, values: Column) -> Column | None:
        true = pc.is_in(values, pa.array(list(self._options.true_values), pa.string()))
        false = pc.is_in(values, pa.array(list(self._options.false_values), pa.string()))
        if true.true_count + false.true_count < len(values) - values.null_count:
            return None
        return pc.if_else(pc.is_null(values), None, true)

    def _moment(self, values: Column) -> Column | None:
        found = (_as_moments(values, kind) for kind in _MOMENTS)
        iso = next((moments for moments in found if moments is not None), None)
        return self._by_format(values) if iso is None else iso

    def _by_format(self, values: Column) -> Column | None:
        parsed = [_parsed(values, form) for form in self._options.timestamp_parsers]
        found = pc.coalesce(*parsed) if parsed else None
        return found if found is not None and found.null_count == values.null_count else None

    def _as_asked(self, text: Column, kind: pa.DataType) -> Column:
        if pa.types.is_fixed_size_binary(kind):
            return tables.cast(self.name, pc.if_else(pc.equal(text, ""), None, text), kind)
        if types.is_text(kind) or types.is_bytes(kind):
            return self._text(text).cast(kind)
        if pa.types.is_dictionary(kind):
            return self._as_asked(text, kind.value_type).dictionary_encode().cast(kind)

        def convert(some: Column) -> Column | None:
            if kind == pa.bool_() and (truth := self._truth(some)) is not None:
                return truth
            if pa.types.is_temporal(kind) and (parsed := self._by_format(some)) is not None:
                return _cast(parsed, kind)
            if pa.types.is_duration(kind):
                return None if (counts := _cast(some, pa.int64())) is None else counts.cast(kind)
            if types.is_number(kind) or pa.types.is_decimal(kind):
                return (
                    None if (plain := self._plain(some)) is None else _cast(pc.utf8_ltrim(plain, "+"), kind)
                )
            return _as_moments(some, kind)

        values = self._with_nulls(pc.utf8_trim_whitespace(text))
        if values.null_count == len(values):
            return pa.nulls(len(values), kind)
        if (converted := convert(values)) is None:
            raise BadValueError(
                _first_unfit(values, convert),
                f"column_types asks for {kind}. See null_values, decimal_point and timestamp_parsers",
            )
        if self._point is None and (types.is_number(kind) or pa.types.is_decimal(kind)):
            self._settle_point(values)
        return converted


def _as_moments(values: Column, kind: pa.DataType) -> Column | None:
    moments = _cast(values, kind)
    if moments is not None and pa.types.is_timestamp(kind) and kind.unit == "ns":
        # Arrow lets nanoseconds wrap around outside the years 1677 to 2262.
        years = pc.utf8_slice_codeunits(values, 0, 4).cast(pa.int64())
        return moments if columns.magnitude(pc.subtract(pc.year(moments), years)) <= 1 else None
    return moments


def _parsed(values: Column, form: str) -> Column:
    moments = pc.strptime(values, form, "s", error_is_null=True)
    # Arrow reads 31 February as a day in March.
    for value in pc.unique(values.filter(pc.less_equal(pc.day(moments), 3))).to_pylist():
        try:
            dt.datetime.strptime(value, form)
        except ValueError as error:
            if "range" in str(error):
                raise BadValueError(value, "there is no such day. Correct it, or set null_values") from None
    return moments
