"""Users' text on its way to a terminal, which would obey the escape and control codes in it."""

import re

# Controls, the marks that reorder or break a line, and surrogates, which no encoding can write.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run this cell of a CSV file. A quote before it prevents that."""
    return text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))


def safe(text: str, lines: bool = False) -> str:
    """With what a terminal would obey written out, as `\\x1b`. With `lines`, newlines and tabs are kept."""

    def escaped(match: re.Match[str]) -> str:
        found = match[0]
        if lines and found in "\n\t":
            return found
        return _ESCAPES.get(found) or found.encode("unicode_escape").decode()

    return UNSAFE.sub(escaped, text)
