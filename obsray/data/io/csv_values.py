"""Gives the text of a CSV column its type. Arrow converts; this decides, and refuses to guess."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.io.csv_options import CsvOptions

Column = Any

_TRIAL = 64
"""A type is tried on this many values first: a failing cast is slow."""
_SPACES = " \u00a0\u202f"
_PLAIN = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity|nan))$"
_SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|#+)$"
_GROUPED_BY_POINTS = r"^[-+]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$"
_MOMENTS = (
    pa.date32(),
    pa.timestamp("s"),
    pa.timestamp("ns"),
    pa.timestamp("s", "UTC"),
    pa.timestamp("ns", "UTC"),
)


class BadValue(Exception):
    def __init__(self, value: str, problem: str) -> None:
        self.value = value
        self.problem = problem


@dataclass(frozen=True)
class Notation:
    """How numbers are written."""

    point: str = "."
    thousands: str = ""

    @property
    def pattern(self) -> str:
        groups = rf"|[1-9]\d{{0,2}}([{self.thousands}]\d{{3}})+" if self.thousands else ""
        return rf"^[-+]?(\d+{groups})({re.escape(self.point)}\d+)?([eE][-+]?\d+)?$"

    def plain(self, values: Column) -> Column:
        for mark in self.thousands:
            values = pc.replace_substring(values, mark, "")
        return values if self.point == "." else pc.replace_substring(values, self.point, ".")


PLAIN = Notation()
_NOTATIONS = (
    Notation(","),
    Notation(".", ","),
    Notation(",", "."),
    Notation(",", _SPACES),
    Notation(".", _SPACES + "'"),
)


def _all(mask: Column) -> bool:
    return pc.all(mask).as_py() is not False


def _first(values: Column, mask: Column) -> str:
    return str(values.filter(mask)[0].as_py())


def _cast(values: Column, kind: pa.DataType) -> Column | None:
    try:
        values.slice(0, _TRIAL).cast(kind)
        return values.cast(kind)
    except pa.ArrowException:
        return None


def _codes(values: Column) -> Column:
    """Which values are digits that a number would not keep: `007`, `0x1F`, or too many of them."""
    return pc.match_substring_regex(values, r"^(-?0[\dxX]|[-+]?\d{19,}$)")


def _numbers(values: Column) -> Column | None:
    """Whole numbers if all are, else floats. `None` for anything else, and for codes."""
    length = pc.binary_length(values)
    zero_first = pc.and_(pc.starts_with(values, "0"), pc.greater(length, 1))
    if (whole := _cast(values, pa.int64())) is not None:
        return None if pc.any(zero_first).as_py() else whole
    if (floats := _cast(values, pa.float64())) is None:
        return None
    padded = pc.and_not(zero_first, pc.starts_with(values, "0."))
    suspects = values.filter(pc.or_(padded, pc.greater_equal(pc.abs(floats), 1e18)))
    if pc.any(_codes(suspects)).as_py():
        return None
    signed = (
        _cast(pc.utf8_ltrim(values, "+"), pa.int64()) if pc.any(pc.starts_with(values, "+")).as_py() else None
    )
    return floats if signed is None else signed


class ColumnReader:
    """One column of one file. Its first values choose its type; later ones must fit, or widen it."""

    def __init__(self, name: str, options: CsvOptions, delimiter: str) -> None:
        self.name = name
        self.kind: pa.DataType = pa.null()
        self.notation: Notation | None = None
        self.dotted_thousands: str | None = None
        """A value such as `1.234`, if all that have a point could be grouped thousands."""
        self._options = options
        self._delimiter = delimiter
        self._nulls = pa.array(list(options.null_values), pa.string())
        if options.decimal_point or options.thousands:
            point = options.decimal_point or ("," if options.thousands == "." else ".")
            self.notation = Notation(point, _SPACES if options.thousands == " " else options.thousands or "")

    @property
    def _as_text(self) -> str:
        return f"column_types={{{self.name!r}: 'string'}}"

    def convert(self, text: Column) -> Column:
        asked = self._options.column_types.get(self.name)
        if self.kind == pa.string() or asked == pa.string():
            return self._text(text)
        values = self._with_nulls(pc.utf8_trim_whitespace(text))
        if asked is not None:
            return self._as_asked(text, values, asked)
        if values.null_count == len(values):
            return pa.nulls(len(values), self.kind)
        converted = self._infer(values)
        if converted is None and pa.types.is_null(self.kind):
            self._refuse_near_miss(values.drop_null())
            self.kind = pa.string()
            return self._text(text)
        try:
            kind = tables.common_type(
                self.name, self.kind, pa.string() if converted is None else converted.type
            )
        except SchemaError:
            raise BadValue(
                self._odd_one(values.drop_null()),
                f"the values before it are {self.kind}. Set {self._as_text} to keep the column as text, "
                "or null_values if this one means that a value is missing",
            ) from None
        self.kind = kind
        return tables.cast(self.name, converted, kind)

    def _with_nulls(self, text: Column) -> Column:
        missing = pc.is_in(text, self._nulls)
        return pc.if_else(missing, pa.scalar(None, pa.string()), text) if missing.true_count else text

    def _text(self, text: Column) -> Column:
        if self._options.strings_can_be_null:
            return self._with_nulls(text)
        return text.fill_null("") if text.null_count else text

    def _infer(self, values: Column) -> Column | None:
        trial = values.drop_null().slice(0, _TRIAL)
        for convert in self._converters():
            if convert(trial) is not None and (converted := convert(values)) is not None:
                return converted
        return self._in_another_notation(values)

    def _converters(self) -> Iterator[Callable[[Column], Column | None]]:
        yield self._number
        yield self._truth
        for kind in _MOMENTS:
            yield lambda values, kind=kind: _cast(values, kind)  # type: ignore[misc]
        yield self._by_format

    def _number(self, values: Column) -> Column | None:
        if self.notation not in (None, PLAIN):
            assert self.notation is not None
            fits = _all(pc.match_substring_regex(values, self.notation.pattern))
            return _numbers(self.notation.plain(values)) if fits else None
        numbers = _numbers(values)
        first_floats = numbers is not None and numbers.type == pa.float64() != self.kind
        if first_floats and _all(pc.match_substring_regex(values, _GROUPED_BY_POINTS)):
            self.dotted_thousands = _first(values, pc.match_substring(values, "."))
        return numbers

    def _truth(self, values: Column) -> Column | None:
        true = pc.is_in(values, pa.array(list(self._options.true_values), pa.string()))
        false = pc.is_in(values, pa.array(list(self._options.false_values), pa.string()))
        missing = pc.is_null(values)
        return pc.if_else(missing, None, true) if _all(pc.or_(missing, pc.or_(true, false))) else None

    def _by_format(self, values: Column) -> Column | None:
        parsed = [
            pc.strptime(values, form, "s", error_is_null=True) for form in self._options.timestamp_parsers
        ]
        found = pc.coalesce(*parsed) if parsed else None
        return found if found is not None and found.null_count == values.null_count else None

    def _in_another_notation(self, values: Column) -> Column | None:
        if self.notation is not None or not _all(
            pc.match_substring_regex(values.slice(0, _TRIAL), r"^[-+]?\d")
        ):
            return None
        readings: list[tuple[Notation, Column]] = []
        for notation in _NOTATIONS:
            fits = _all(pc.match_substring_regex(values, notation.pattern))
            numbers = _numbers(notation.plain(values)) if fits else None
            if numbers is not None and not any(numbers.equals(other) for _, other in readings):
                readings.append((notation, numbers))
        if not readings:
            return None
        notation, numbers = readings[0]
        has = {mark: pc.any(pc.match_substring(values, mark)).as_py() for mark in ".,"}
        if not has[","] and (not has["."] or notation.thousands == "."):
            # Groups of digits without a decimal part: as likely telephone numbers or addresses.
            return None
        # Between commas, "1,2" may as well be a list. And earlier values were read with a point.
        doubtful = (notation == Notation(",") and self._delimiter == ",") or (
            notation.point == "," and self.kind == pa.float64()
        )
        if len(readings) > 1 or doubtful:
            raise BadValue(
                _first(values, pc.match_substring(values, ",")),
                f"its comma could mean several things. Set decimal_point=',' or thousands=',', "
                f"or {self._as_text}",
            )
        self.notation = notation
        return numbers

    def _refuse_near_miss(self, values: Column) -> None:
        """A column of numbers with a few other values in it is more likely damaged than text."""
        patterns = [
            _PLAIN,
            *(notation.pattern for notation in ([self.notation] if self.notation else _NOTATIONS[:2])),
        ]
        numeric = pc.match_substring_regex(values, "|".join(patterns))
        count = pc.sum(numeric).as_py()
        odd = values.filter(pc.invert(numeric))
        if not count or pc.any(_codes(values.filter(numeric))).as_py():
            return
        if not len(odd):
            raise BadValue(
                _first(values, pc.match_substring(values, ","))
                if pc.any(pc.match_substring(values, ",")).as_py()
                else values[0].as_py(),
                f"the column's numbers are not all written alike. Set decimal_point and thousands, "
                f"or {self._as_text}",
            )
        errors = _all(pc.match_substring_regex(odd, _SPREADSHEET_ERROR))
        if errors or (count >= 2 and len(odd) <= max(1, len(values) // 20)):
            value = odd[0].as_py()
            remedy = "skip_rows_after_names=1 if the row gives units, " if value == values[0].as_py() else ""
            raise BadValue(
                value,
                f"the column's other values are numbers. Set {remedy}null_values=['', {value!r}] if it means "
                f"that a value is missing, or {self._as_text} to keep the column as text",
            )

    def _odd_one(self, values: Column, fits: Callable[[Column], bool] | None = None) -> str:
        """The first value that does not fit, found by halving."""

        def like_before(some: Column) -> bool:
            if types.is_number(self.kind):
                return self._number(some) is not None
            return (self._truth(some) if self.kind == pa.bool_() else _cast(some, self.kind)) is not None

        while len(values) > 1:
            half = values.slice(0, len(values) // 2)
            values = values.slice(len(half)) if (fits or like_before)(half) else half
        return str(values[0].as_py())

    def _as_asked(self, text: Column, values: Column, kind: pa.DataType) -> Column:
        if kind in (pa.large_string(), pa.binary(), pa.large_binary()) or pa.types.is_dictionary(kind):
            return self._text(text).cast(kind)

        def convert(some: Column) -> Column | None:
            if kind == pa.bool_() and (truth := self._truth(some)) is not None:
                return truth
            if pa.types.is_temporal(kind) and (parsed := self._by_format(some)) is not None:
                return _cast(parsed, kind)
            if pa.types.is_time(kind):
                return _cast(
                    _cast(pc.binary_join_element_wise("1970-01-01", some, " "), pa.timestamp("us")) or some,
                    kind,
                )
            if self.notation and (types.is_number(kind) or pa.types.is_decimal(kind)):
                fits = _all(pc.match_substring_regex(some, self.notation.pattern))
                return _cast(self.notation.plain(some), kind) if fits else None
            return _cast(some, kind)

        if (converted := convert(values)) is None:
            odd = self._odd_one(values.drop_null(), lambda some: convert(some) is not None)
            raise BadValue(
                odd, f"column_types asks for {kind}. See null_values, decimal_point and timestamp_parsers"
            )
        return converted
