"""Finds CSV records with text after a closing quote.

Arrow drops such quotes and reads on, so two stray ones make one cell of all the lines between them.
"""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.io.csv_options import CsvOptions


def _code(character: str | bool) -> str:
    return rf"\x{ord(character):02x}" if isinstance(character, str) else ""


def misquoted(data: bytes, delimiter: str, options: CsvOptions) -> Iterator[re.Match[bytes]]:
    """Each is its text, as group 1, and its line end. `data` does not end inside a quoted cell."""
    if not isinstance(options.quote_char, str) or options.quote_char.encode() not in data:
        return
    mark, quote, escape = map(_code, (delimiter, options.quote_char, options.escape_char))
    escaped = f"|{escape}." if escape else ""
    doubled = f"|{quote}{quote}" if options.double_quote else ""
    padding = "".join(_code(space) for space in " \t\x1a" if space != delimiter)
    inside = f"(?:[^{quote}{escape}]{doubled}{escaped})*"
    bare = rf"(?:[^{mark}{escape}\r\n]{escaped})*"
    cell = rf"(?:{quote}{inside}{quote}[{padding}]*|(?:[^{quote}{mark}{escape}\r\n]{escaped}){bare})?"
    # Arrow's regular expressions are many times quicker than Python's, but cannot say where they failed.
    well_formed = rf"(?s)\A{cell}(?:[{mark}\r\n]{cell})*\z"
    if pc.match_substring_regex(pa.scalar(data, pa.large_binary()), well_formed).as_py():
        return
    any_cell = f"(?:{quote}{inside}+{quote})?+{bare}+"
    good = re.compile(f"(?s)(?>{cell})(?:{mark}(?>{cell}))*+".encode())
    for record in re.finditer(rf"(?s)({any_cell}(?:{mark}{any_cell})*+)(?:\r\n|\r|\n|\Z)".encode(), data):
        if not good.fullmatch(record[1]):
            yield record
