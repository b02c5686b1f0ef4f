"""Sums and counts by a key of whole numbers that lie close together. Such a key needs no hash table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obsray.data.aggregate.arrow import Column, Kernel
from obsray.data.blocks import columns

_MOST_SLOTS_PER_ROW = 6


def _is_simple(kernel: Kernel) -> bool:
    column, function, options = kernel
    if column is None or column.null_count:
        return column is None
    if function == "sum":
        return column.type in (pa.int64(), pa.float64()) or pa.types.is_decimal128(column.type)
    return function == "count" and options is None


def grouped(key: Column, kernels: Sequence[Kernel]) -> list[Column] | None:
    """The keys and each kernel's results, as Arrow would give them. `None` if Arrow has to."""
    if not (pa.types.is_signed_integer(key.type) and len(key)) or key.null_count:
        return None
    if not all(map(_is_simple, kernels)):
        return None
    numbers = columns.to_numpy(key)
    low, high = int(numbers.min()), int(numbers.max())
    if high - low >= _MOST_SLOTS_PER_ROW * len(numbers):
        return None
    summed = [_addends(column) if function == "sum" else None for column, function, _ in kernels]
    if any(values is None and kernel[1] == "sum" for values, kernel in zip(summed, kernels, strict=True)):
        return None
    slots = numbers.astype(np.int64, copy=False)
    if low:
        slots = slots - low
    counts = _totals(slots, high - low + 1, np.int64(1))
    used = np.flatnonzero(counts > 0)
    found = [columns.from_numpy((used + low).astype(numbers.dtype))]
    for (column, _, _), values in zip(kernels, summed, strict=True):
        totals = (counts if values is None else _totals(slots, len(counts), values))[used]
        if values is not None and column is not None and pa.types.is_decimal(column.type):
            found.append(columns.from_unscaled(totals, column.type.scale))
        else:
            found.append(columns.from_numpy(totals))
    return found


def _addends(column: Column) -> NDArray[Any] | None:
    """Decimals count as whole numbers, unless a sum of them could pass 64 bits."""
    if not pa.types.is_decimal(column.type):
        return columns.to_numpy(column)
    digits = columns.unscaled(column)
    fits = digits is not None and max(-int(digits.min()), int(digits.max())) * len(digits) < 2**63
    return digits if fits else None


def _totals(slots: NDArray[Any], size: int, values: Any) -> NDArray[Any]:
    totals = np.zeros(size, values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(totals, slots, values)
    return totals
