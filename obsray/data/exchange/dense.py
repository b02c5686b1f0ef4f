"""Sums and counts by keys of whole numbers that are in order or lie close together. Those need no hash table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obsray.data.aggregate.arrow import Column, Kernel
from obsray.data.blocks import columns

_MOST_SLOTS_PER_ROW = 6


class Numbered(NamedTuple):
    """Each row's keys as one number, from 0 to `span`. The numbers are in the order of the keys."""

    slots: NDArray[np.int64]
    span: int


def numbered(keys: Sequence[Column]) -> Numbered | None:
    """`None` unless they are signed whole numbers without nulls, whose ranges together fit in 63 bits."""
    if not all(pa.types.is_signed_integer(key.type) and len(key) and not key.null_count for key in keys):
        return None
    slots, span = None, 1
    for numbers in map(columns.to_numpy, keys):
        low = int(numbers.min())
        width = int(numbers.max()) - low + 1
        if (span := span * width) >= 2**63:
            return None
        own = np.subtract(numbers, low, dtype=np.int64)
        if slots is not None:
            own += slots * width
        slots = own
    return None if slots is None else Numbered(slots, span)


def is_dense(span: int, rows: int) -> bool:
    """Whether an array with a place for each possible key costs less than a hash table."""
    return span <= _MOST_SLOTS_PER_ROW * rows


def _is_simple(kernel: Kernel) -> bool:
    column, function, options = kernel
    if column is None or (function == "count" and options is None):
        return True
    summable = column.type in (pa.int64(), pa.float64()) or pa.types.is_decimal128(column.type)
    return function == "sum" and summable and not column.null_count


def grouped(keys: Sequence[Column], kernels: Sequence[Kernel]) -> list[Column] | None:
    """The keys and each kernel's results, as Arrow would give them. `None` if Arrow has to."""
    found = numbered(keys) if all(map(_is_simple, kernels)) else None
    if found is None:
        return None
    slots, span = found
    in_order = bool((slots[:-1] <= slots[1:]).all())
    if not in_order and not is_dense(span, len(slots)):
        return None
    addends = [_addends(kernel) for kernel in kernels]
    if any(values is None for values in addends):
        return None
    used, counts, total = _by_runs(slots) if in_order else _by_places(slots, span)
    results = _keys_of(used, keys)
    for (column, function, _), values in zip(kernels, addends, strict=True):
        with np.errstate(all="ignore"):
            totals = counts if values is _ONES else total(values)
        if function == "sum" and column is not None and pa.types.is_decimal(column.type):
            results.append(columns.from_unscaled(totals, column.type.scale))
        else:
            results.append(columns.from_numpy(totals))
    return results


_ONES = np.int64(1)
_Groups = tuple[NDArray[Any], NDArray[Any], Callable[[Any], NDArray[Any]]]
"""The slots that have rows, how many each has, and a function that sums a value for each row by them."""


def _addends(kernel: Kernel) -> Any:
    """Decimals count as whole numbers, unless a sum of them could pass 64 bits."""
    column, function, _ = kernel
    if column is None or (function == "count" and not column.null_count):
        return _ONES
    if function == "count":
        return columns.to_numpy(column.is_valid().cast(pa.int64()))
    if not pa.types.is_decimal(column.type):
        return columns.to_numpy(column)
    digits = columns.unscaled(column)
    fits = digits is not None and max(-int(digits.min()), int(digits.max())) * len(digits) < 2**63
    return digits if fits else None


def _by_runs(slots: NDArray[Any]) -> _Groups:
    lasts = np.append(np.flatnonzero(slots[:-1] != slots[1:]), len(slots) - 1)
    counts = np.diff(lasts, prepend=-1)

    def total(values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype.kind == "f":
            # Arrow's sums start from 0.0, and so are never -0.0.
            return np.asarray(np.add.reduceat(values, lasts - counts + 1) + 0.0)
        # The running sum may wrap around, which its differences undo.
        return values if len(lasts) == len(values) else np.diff(np.cumsum(values)[lasts], prepend=0)

    return slots[lasts], counts, total


def _by_places(slots: NDArray[Any], span: int) -> _Groups:
    counts = np.bincount(slots, minlength=span)
    used = np.flatnonzero(counts > 0)
    return used, counts[used], functools.partial(_totals, slots, span, used)


def _totals(slots: NDArray[Any], span: int, used: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    totals = np.zeros(span, values.dtype)
    np.add.at(totals, slots, values)
    return totals.take(used)


def _keys_of(slots: NDArray[Any], keys: Sequence[Column]) -> list[Column]:
    """The reverse of `numbered`."""
    found = []
    for place, numbers in reversed(list(enumerate(map(columns.to_numpy, keys)))):
        low, own = int(numbers.min()), slots
        if place:
            slots, own = np.divmod(slots, int(numbers.max()) - low + 1)
        found.append(columns.from_numpy((own + low).astype(numbers.dtype, copy=False)))
    return found[::-1]
