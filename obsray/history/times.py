"""Times as users write and read them."""

import datetime as dt
import re
import time

from obsray.base import settings
from obsray.history.model import QueryError, iso

__all__ = ["Time", "clock", "iso", "parse_time"]

Time = str | int | float | dt.datetime | dt.date | dt.timedelta

_AGO = re.compile(r"\d+(\.\d+)?\s*(ms|s|m|h|d)", re.IGNORECASE)
_FRACTION = re.compile(r"(?<=\d\d)[.,](\d+)")
_SECONDS_UP_TO = 10**11
"""A larger number is a time in nanoseconds."""


def parse_time(value: Time, now: int | None = None) -> int:
    """Unix nanoseconds, from `10m` (ago), a date, ISO 8601 (local if it has no zone), or a Python time."""
    now = time.time_ns() if now is None else now
    try:
        if isinstance(value, str):
            return _parse_text(value.strip(), now)
        if isinstance(value, dt.timedelta):
            return now - int(value.total_seconds() * 1e9)
        if isinstance(value, dt.datetime):
            return int(value.replace(microsecond=0).timestamp()) * 10**9 + value.microsecond * 1000
        if isinstance(value, dt.date):
            return parse_time(dt.datetime.combine(value, dt.time()))
        return int(value) if value > _SECONDS_UP_TO else int(value * 10**9)
    except (ValueError, OverflowError, TypeError):
        raise QueryError(
            f"{value!r} is not a time. Write 90s, 10m, 2h or 1d for that long ago, a date, or ISO 8601."
        ) from None


def _parse_text(text: str, now: int) -> int:
    if text.lower() == "now":
        return now
    if _AGO.fullmatch(text):
        return now - int(settings.duration(text) * 1e9)
    # `datetime` keeps only microseconds, and an event's own time must select that event.
    fraction = _FRACTION.search(text)
    whole = dt.datetime.fromisoformat(_FRACTION.sub("", text, 1).upper())
    return parse_time(whole) + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)


def clock(nanoseconds: int, with_date: bool = False) -> str:
    """Local time, to the millisecond."""
    second, fraction = divmod(nanoseconds, 10**9)
    layout = "%Y-%m-%d %H:%M:%S" if with_date else "%H:%M:%S"
    return f"{time.strftime(layout, time.localtime(second))}.{fraction // 10**6:03d}"
