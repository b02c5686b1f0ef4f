"""Which rank is to blame. No I/O and no clock."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from obsray.base.exceptions import RayActorError, RayTaskError

_SLOWER = 1.5
_NOTICEABLE_SECONDS = 0.01


class Failure(NamedTuple):
    """One rank's error, and when it was seen."""

    rank: int
    error: BaseException
    time: float = math.inf

    @property
    def died(self) -> bool:
        """Not if the function raised, even when what it raised is the death of some other actor."""
        return isinstance(self.error, RayActorError) and not isinstance(self.error, RayTaskError)


def in_order(failures: Iterable[Failure]) -> list[Failure]:
    """Deaths come first: a dead rank breaks the others' collectives before its own death is known."""
    return sorted(failures, key=lambda failure: (not failure.died, failure.time, failure.rank))


def straggler(own_seconds: Sequence[float]) -> int | None:
    """The rank whose own work takes half as long again as the others' median, if one does."""
    if len(own_seconds) < 2:
        return None
    slowest = max(range(len(own_seconds)), key=own_seconds.__getitem__)
    usual = statistics.median(seconds for rank, seconds in enumerate(own_seconds) if rank != slowest)
    return slowest if own_seconds[slowest] > max(usual * _SLOWER, usual + _NOTICEABLE_SECONDS) else None


def ranks(numbers: Iterable[int]) -> str:
    listed = [str(number) for number in sorted(numbers)]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' if len(listed) > 1 else ''} {', '.join(listed[:8])}{more}"
