"""Dates, times and durations between Arrow and Python, whose own classes have less range and precision.

Nanoseconds come in pandas' classes and in `NanoTime`. What is out of Python's range comes as numpy's.
"""

import datetime as dt
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MICROSECOND = dt.timedelta(microseconds=1)
_EPOCH = dt.datetime(1970, 1, 1)


class NanoTime(dt.time):
    """A time of day that also has `nanosecond`, as pandas' `Timestamp` does."""

    nanosecond = 0

    def isoformat(self, timespec: str = "auto") -> str:
        if timespec != "auto":
            return super().isoformat(timespec)
        return f"{super().isoformat('microseconds')}{self.nanosecond:03}"

    def __repr__(self) -> str:
        return f"NanoTime({self.isoformat()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _time_of, (_nanoseconds(self),)


def _time_of(nanoseconds: int) -> dt.time:
    microseconds, rest = divmod(nanoseconds, 1000)
    plain = (_EPOCH + microseconds * _MICROSECOND).time()
    if not rest:
        return plain
    time = NanoTime(plain.hour, plain.minute, plain.second, plain.microsecond)
    time.nanosecond = rest
    return time


def refuse_not_a_time(array: pa.Array) -> None:
    if pc.min(array.view(pa.int64())).as_py() == -(2**63):
        raise ValueError(f"numpy and pandas would take the least {array.type} for a missing value")


def are_in_iso_years(array: pa.Array) -> bool:
    """Whether all dates or times are in the years 1 to 9999."""
    kind = array.type
    size = _NANOSECONDS["D" if kind == pa.date32() else "ms" if kind == pa.date64() else kind.unit]
    ends = pc.min_max(array.view(pa.int32() if kind == pa.date32() else pa.int64())).as_py().values()
    first, last = _nanoseconds(dt.datetime.min), _nanoseconds(dt.datetime.max)
    return all(first <= (end or 0) * size <= last for end in ends)


def from_text(text: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow reads no time of day, and takes `.500000` for too fine for milliseconds."""
    if pa.types.is_time(kind):
        text = pc.binary_join_element_wise("1970-01-01", text.cast(pa.string()), " ")
    return text.cast(pa.timestamp("ns" if kind.unit == "ns" else "us", getattr(kind, "tz", None))).cast(kind)


def to_values(array: pa.Array) -> list[Any]:
    kind = array.type
    if kind == pa.time64("ns"):
        return [None if count is None else _time_of(count) for count in array.view(pa.int64()).to_pylist()]
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        refuse_not_a_time(array)
    try:
        return list(array.to_pylist())
    except (OverflowError, ValueError):
        array = array.cast(pa.date32()) if kind == pa.date64() else array
        return list(map(_value, array, array.to_numpy(zero_copy_only=False)))


def _value(scalar: pa.Scalar, in_numpy: Any) -> Any:
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):
        return in_numpy


def in_arrow_unit(array: NDArray[Any]) -> NDArray[Any]:
    """numpy also counts in years, hours and the like."""
    unit, step = np.datetime_data(array.dtype)
    if array.dtype.kind == "M" and unit in ("Y", "M", "W", "D"):
        unit = "D"
    elif unit in ("W", "D", "h", "m", "generic"):
        unit = "s"
    elif step == 1:
        return array
    return array.astype(f"{array.dtype.kind}8[{unit}]")


def _nanoseconds(value: Any) -> int:
    """Since 1970, or since midnight."""
    if isinstance(value, np.generic):
        array = in_arrow_unit(np.array([value]))
        return int(array.view(np.int64)[0]) * _NANOSECONDS[np.datetime_data(array.dtype)[0]]
    if hasattr(value, "asm8"):
        return _nanoseconds(value.asm8)
    if isinstance(value, dt.datetime):
        span = value - (_EPOCH if value.tzinfo is None else _EPOCH.replace(tzinfo=dt.UTC))
    elif isinstance(value, dt.date):
        span = value - _EPOCH.date()
    elif isinstance(value, dt.time):
        span = dt.datetime.combine(_EPOCH, value) - _EPOCH
    else:
        span = value
    return int(span // _MICROSECOND * 1000 + getattr(value, "nanosecond", 0))


def _unit(value: Any) -> str:
    if isinstance(value, np.generic):
        return np.datetime_data(in_arrow_unit(np.array([value])).dtype)[0]
    if isinstance(value, NanoTime):
        return "ns"
    if isinstance(value, dt.date) and not isinstance(value, dt.datetime):
        return "D"
    return "ns" if getattr(value, "unit", None) == "ns" else "us"


def _counted(values: Sequence[Any], kinds: Sequence[pa.DataType]) -> pa.Array:
    """In the first of the types that holds all values."""
    counts = [None if value is None else _nanoseconds(value) for value in values]
    for kind in kinds:
        size = _NANOSECONDS["D" if pa.types.is_date(kind) else kind.unit]
        if not any(count % size for count in counts if count):
            scale = 86_400_000 if kind == pa.date64() else 1
            units = [None if count is None else count // size * scale for count in counts]
            try:
                return pa.array(units, pa.int32() if kind.bit_width == 32 else pa.int64()).view(kind)
            except (OverflowError, pa.ArrowInvalid):
                continue
    raise ValueError("no unit of time has both the range and the precision for them")


def _build(values: Sequence[Any], plain: bool, make: Any, like: pa.DataType | None) -> pa.Array:
    """`plain` values are of the one class of Python's that Arrow converts, to microseconds."""
    if plain:
        try:
            array = pa.array(values, make("us"))
            return array if like is None else array.cast(like)
        except (OverflowError, pa.ArrowInvalid):
            pass
    finest = min((_unit(value) for value in values if value is not None), key=_NANOSECONDS.__getitem__)
    units = [finest, "us", "ms", "s"] if finest != "D" else ["s"]
    kinds = [make(unit) for unit in units if make is not pa.time64 or unit in ("us", "ns")]
    return _counted(values, kinds if like is None else [like, *kinds])


@functools.cache
def _zone_as_python_names_it(zone: str) -> str | None:
    return _zone_name(pa.scalar(0, pa.timestamp("s", zone)).as_py().tzinfo)


def _zone_name(zone: dt.tzinfo | None) -> str | None:
    try:
        return None if zone is None else str(pa.scalar(dt.datetime(2000, 1, 1, tzinfo=zone)).type.tz)
    except (pa.ArrowException, ValueError, TypeError):
        return "UTC"


def moments(values: Sequence[Any], classes: set[type], like: pa.DataType) -> pa.Array:
    """Dates beside times become midnight. Times of several zones are kept as instants, in UTC."""
    if classes == {dt.date}:
        return pa.array(values, like if pa.types.is_date(like) else pa.date32())
    present = [value for value in values if value is not None]
    if all(_unit(value) == "D" for value in present):
        return _counted(values, [like if pa.types.is_date(like) else pa.date32()])
    before = like.tz if pa.types.is_timestamp(like) else None
    # numpy's times have no zone. From a column with one, they are in UTC.
    zoned = (v for v in present if not (before and isinstance(v, np.datetime64)))
    tzinfos = {id(zone): zone for zone in (getattr(value, "tzinfo", None) for value in zoned)}
    zones = set(map(_zone_name, tzinfos.values()))
    if None in zones and len(zones) > 1:
        raise ValueError("some have a time zone and some have none")
    if before and zones <= {_zone_as_python_names_it(before)}:
        zone = before
    else:
        zone = zones.pop() if len(zones) == 1 else "UTC"
    kept = like if pa.types.is_timestamp(like) and zone == before else None
    return _build(values, classes == {dt.datetime}, lambda unit: pa.timestamp(unit, zone), kept)


def durations(values: Sequence[Any], classes: set[type], like: pa.DataType) -> pa.Array:
    return _build(
        values, classes == {dt.timedelta}, pa.duration, like if pa.types.is_duration(like) else None
    )


def times_of_day(values: Sequence[Any], classes: set[type], like: pa.DataType) -> pa.Array:
    return _build(values, classes == {dt.time}, pa.time64, like if pa.types.is_time(like) else None)
