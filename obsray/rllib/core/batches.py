"""A batch is a dictionary of arrays with one row for each step.

The steps of an episode are adjacent and in order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Batch = dict[str, Array]


def size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def concatenate(batches: Sequence[Batch]) -> Batch:
    return (
        batches[0]
        if len(batches) == 1
        else {key: np.concatenate([b[key] for b in batches]) for key in batches[0]}
    )


def shards(batch: Batch, count: int) -> list[Batch]:
    """Equal parts, so that all learners take the same number of steps.

    Fewer than `count` rows may be left out.
    """
    rows = size(batch) // count
    return [
        {key: column[index * rows : (index + 1) * rows] for key, column in batch.items()}
        for index in range(count)
    ]
