"""A setting that is one number, or `[[step, value], ...]` with straight lines between the points."""

import itertools
from collections.abc import Sequence

import numpy as np

Schedule = float | Sequence[Sequence[float]]


def check_schedule(name: str, schedule: Schedule) -> None:
    if not isinstance(schedule, Sequence):
        if not schedule >= 0:
            raise ValueError(f"`{name}` must be at least 0; got {schedule!r}")
        return
    pairs = bool(schedule) and all(isinstance(point, Sequence) and len(point) == 2 for point in schedule)
    if not pairs or schedule[0][0] != 0 or any(a[0] >= b[0] for a, b in itertools.pairwise(schedule)):
        raise ValueError(
            f"`{name}` must be a number or [[0, value], [later step, value], ...]; got {schedule!r}"
        )


def value_at(schedule: Schedule, step: float) -> float:
    if not isinstance(schedule, Sequence):
        return float(schedule)
    return float(np.interp(step, [point[0] for point in schedule], [point[1] for point in schedule]))
