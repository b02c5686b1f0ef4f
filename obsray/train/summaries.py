"""Users' values and exceptions, cut to what an event can hold."""

import itertools
import math
import traceback
from typing import Any

from obsray.train import files

_MAX_VALUES = 50
_MAX_TEXT = 200
_MAX_TRACEBACK = 16_000


def bounded(value: Any) -> Any:
    """A value as an event can hold it."""
    value = files.plain(value)
    if isinstance(value, dict):
        return {key: bounded(item) for key, item in itertools.islice(value.items(), _MAX_VALUES)}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int) and abs(value) >= 1 << 63:
        return str(value)[:_MAX_TEXT]
    if isinstance(value, list) and len(str(value)) <= _MAX_TEXT:
        return [bounded(item) for item in value]
    return str(value)[:_MAX_TEXT] if isinstance(value, str | list) else value


def headline(error: BaseException) -> str:
    """The exception in one line, without the remote traceback that its text may hold."""
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"[:500]


def traceback_of(error: BaseException) -> str:
    return (getattr(error, "traceback_str", None) or "".join(traceback.format_exception(error)))[
        -_MAX_TRACEBACK:
    ]
