"""The options of `read_csv`. Whatever is left unset is worked out from each file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.csv as pacsv

from obsray.data import arguments
from obsray.data.io.decoding import check_encoding

_DEFAULTS = pacsv.ConvertOptions()


def column_types(given: Mapping[str, Any] | pa.Schema | None) -> dict[str, pa.DataType]:
    if isinstance(given, pa.Schema):
        return dict(zip(given.names, given.types, strict=True))
    python = {str: "string", int: "int64", float: "float64", bool: "bool"}
    kinds = {name: python.get(kind, kind) for name, kind in (given or {}).items()}
    return {name: pa.type_for_alias(kind) if isinstance(kind, str) else kind for name, kind in kinds.items()}


@dataclass
class CsvOptions:
    """The checked options of one read."""

    delimiter: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    """Lines before the header. With `column_names`, lines before the data."""
    skip_rows_after_names: int = 0
    skip_footer: int | None = None
    skip_blank_rows: bool = True
    column_names: Sequence[str] | None = None
    autogenerate_column_names: bool = False
    column_types: Mapping[str, Any] = field(default_factory=dict)
    include_columns: Sequence[str] | None = None
    decimal_point: str | None = None
    thousands: str | None = None
    null_values: Sequence[str] = tuple(_DEFAULTS.null_values)
    true_values: Sequence[str] = ("true", "True", "TRUE")
    false_values: Sequence[str] = ("false", "False", "FALSE")
    strings_can_be_null: bool = False
    timestamp_parsers: Sequence[str] = ()
    quote_char: str | bool = '"'
    double_quote: bool = True
    escape_char: str | bool = False
    invalid_row_handler: Any = None
    text_elsewhere: frozenset[str] = frozenset()
    """Not an option: the columns that are text in other files."""

    def __post_init__(self) -> None:
        self.encoding = check_encoding(self.encoding)
        self.column_types = column_types(self.column_types)
        self.timestamp_parsers = [parser for parser in self.timestamp_parsers if isinstance(parser, str)]
        arguments.optional_whole("skip_rows", self.skip_rows, 0)
        arguments.optional_whole("skip_footer", self.skip_footer, 0)
        if self.delimiter is not None and (len(self.delimiter) != 1 or not self.delimiter.isascii()):
            raise ValueError(f"delimiter must be one ASCII character, not {self.delimiter!r}")
        if self.decimal_point not in (None, ".", ",") or (
            self.thousands and self.thousands == self.decimal_point
        ):
            raise ValueError("decimal_point must be '.' or ',', and differ from thousands")

    @property
    def has_header(self) -> bool:
        return not self.column_names and not self.autogenerate_column_names

    @property
    def has_own_nulls(self) -> bool:
        return list(self.null_values) != list(_DEFAULTS.null_values)

    @staticmethod
    def of(given: Mapping[str, Any]) -> "CsvOptions":
        """From keywords, including pyarrow's `read_options`, `parse_options` and `convert_options`."""
        options = dict(given)
        known = [name for name in CsvOptions.__dataclass_fields__ if name != "text_elsewhere"]
        for key in ("read_options", "parse_options", "convert_options"):
            if (arrow := options.pop(key, None)) is None:
                continue
            default = type(arrow)()
            names = [
                name for name in dir(arrow) if not name.startswith("_") and name not in ("equals", "validate")
            ]
            changed = {
                name: getattr(arrow, name) for name in names if getattr(arrow, name) != getattr(default, name)
            }
            if changed.pop("ignore_empty_lines", True) is False:
                changed["skip_blank_rows"] = False
            for tuning in ("block_size", "use_threads", "newlines_in_values", "check_utf8"):
                changed.pop(tuning, None)
            options = changed | options
        if unknown := sorted(set(options) - set(known)):
            raise TypeError(f"read_csv() does not support the option {unknown[0]}; it has {', '.join(known)}")
        return CsvOptions(**options)
