"""Which worker, if any, to kill when the node is short of memory. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

_ORDINARY = 128 << 20
_ALIKE_SHARE, _ALIKE_BYTES = 0.8, 32 << 20
_SHARE_OF_GROWTH = 0.1


class Candidate(NamedTuple):
    worker_id: str
    memory: int
    """With its children's, and without the object store."""
    leased_at: float | None
    """`None` for an idle worker."""
    retriable: bool


class Pressure(NamedTuple):
    limit: int
    others: int
    """What is known to be used by anything but workers."""
    node_growth: int
    """Since memory was last plentiful."""
    worker_growth: int

    @property
    def ordinary(self) -> int:
        """A worker may use this much just by having imported a few libraries."""
        return min(_ORDINARY, self.limit // 10)


def workers_are_innocent(candidates: Sequence[Candidate], pressure: Pressure) -> bool:
    """Something else uses more than all of them, and none is large or they are not what has grown."""
    if sum(each.memory for each in candidates) >= pressure.others:
        return False
    grown = pressure.worker_growth >= max(pressure.ordinary, _SHARE_OF_GROWTH * pressure.node_growth)
    return not grown or all(each.memory < pressure.ordinary for each in candidates)


def choose_victim(candidates: Sequence[Candidate], pressure: Pressure) -> Candidate | None:
    """The largest. Of several that are about as large: an idle one, else a retriable one, else the newest."""
    if workers_are_innocent(candidates, pressure):
        return None
    worthwhile = [
        each for each in candidates if each.leased_at is not None or each.memory >= pressure.ordinary
    ]
    most = max((each.memory for each in worthwhile), default=0)
    alike = [each for each in worthwhile if each.memory >= min(most * _ALIKE_SHARE, most - _ALIKE_BYTES)]
    return max(
        alike, key=lambda each: (each.leased_at is None, each.retriable, each.leased_at or 0.0), default=None
    )
