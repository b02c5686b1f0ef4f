"""Sums and counts by a key of whole numbers that lie close together. Such a key needs no hash table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obsray.data.aggregate import Column, Kernel
from obsray.data.blocks import columns


def _is_simple(kernel: Kernel) -> bool:
    column, function, options = kernel
    if column is None or column.null_count:
        return column is None
    if function == "sum":
        return column.type in (pa.int64(), pa.float64())
    return function == "count" and options is None


def grouped(key: Column, kernels: Sequence[Kernel]) -> list[Column] | None:
    """The keys and each kernel's results, as Arrow would give them. `None` if Arrow has to."""
    if not (pa.types.is_signed_integer(key.type) and len(key)) or key.null_count:
        return None
    if not all(map(_is_simple, kernels)):
        return None
    numbers = columns.to_numpy(key)
    low, high = int(numbers.min()), int(numbers.max())
    if high - low >= len(numbers):
        return None
    slots = numbers.astype(np.int64, copy=False)
    if low:
        slots = slots - low
    counts = _totals(slots, high - low + 1, np.int64(1))
    used = np.flatnonzero(counts)
    found = [(used + low).astype(numbers.dtype)]
    for column, function, _ in kernels:
        totals = _totals(slots, len(counts), columns.to_numpy(column)) if function == "sum" else counts
        found.append(totals[used])
    return list(map(columns.from_numpy, found))


def _totals(slots: NDArray[Any], size: int, values: Any) -> NDArray[Any]:
    totals = np.zeros(size, values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(totals, slots, values)
    return totals
