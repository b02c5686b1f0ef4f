"""Waits for all the ranks to reach their next `report`, and notices who fails or does not come."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import obsray
from obsray import ObjectRef
from obsray.base.backoff import Backoff
from obsray.base.exceptions import RayError
from obsray.train.failures import Failure, in_order, ranks
from obsray.train.group import WorkerGroup, WorkersFailed
from obsray.train.messages import Arrival, Ended, Release, Whereabouts

LATE_SECONDS = 2.0
"""Ranks are asked where they are once a meeting has taken this long, then at twice that, and so on."""
_BETWEEN_LOOKS = Backoff(LATE_SECONDS, 60.0)
_TICK_SECONDS = 0.5
_FAILURE_GRACE_SECONDS = 0.5

OnLate = Callable[[dict[int, str], dict[int, str], int | None], None]
"""Given what each waiting rank waits in, the stack of each rank that they wait for, and when the first arrived."""


class Meetings:
    """The calls that the ranks of one attempt must all make, and who has made the next one."""

    def __init__(self, group: WorkerGroup, on_late: OnLate, on_tick: Callable[[], None]) -> None:
        self._group = group
        self._on_late = on_late
        self._on_tick = on_tick
        self._ended: dict[int, float] = {}
        self._first_arrival = 0

    def next(self, release: Release | None) -> list[Arrival] | None:
        """Every rank's arrival, or `None` once all have returned. Raises `WorkersFailed`."""
        pending = {actor.advance.remote(release): rank for rank, actor in enumerate(self._group.actors)}
        arrived: dict[int, Arrival] = {}
        for ref in self._as_they_come(pending, arrived):
            rank = pending.pop(ref)
            try:
                answer = obsray.get(ref)
                if isinstance(answer, Ended):
                    self._ended[rank] = answer.time
                    obsray.get(self._group.running[rank])
                else:
                    self._first_arrival = self._first_arrival if arrived else time.time_ns()
                    arrived[rank] = answer
            except RayError as error:
                raise self._failed(rank, error, pending) from None
            if arrived and self._ended:
                waiting = next(iter(arrived.values())).call
                raise _misuse(
                    min(self._ended), f"returned while {ranks(arrived)} waited for it in `{waiting}`"
                )
        for rank, arrival in arrived.items():
            if arrival.call != arrived[0].call:
                raise _misuse(rank, f"called `{arrival.call}` where rank 0 called `{arrived[0].call}`")
        return [arrived[rank] for rank in sorted(arrived)] or None

    def _as_they_come(
        self, pending: dict[ObjectRef[Any], int], arrived: dict[int, Arrival]
    ) -> Iterator[ObjectRef[Any]]:
        rounds, next_look = 1, time.monotonic() + LATE_SECONDS
        looks: dict[int, ObjectRef[Whereabouts]] = {}
        while pending:
            ready, _ = obsray.wait(list(pending), timeout=_TICK_SECONDS)
            yield from ready
            if ready:
                continue
            self._on_tick()
            # A rank that waits at the meeting has no call in flight but its function.
            for rank in arrived:
                if (error := _error_of(self._group.running[rank])) is not None:
                    raise self._failed(rank, error, pending)
            if time.monotonic() >= next_look and not looks and len(self._group) > 1:
                looks = {rank: self._group.actors[rank].whereabouts.remote() for rank in pending.values()}
                next_look = time.monotonic() + LATE_SECONDS
            elif looks and (time.monotonic() >= next_look or all(map(_is_ready, looks.values()))):
                self._conclude({rank: looks[rank] for rank in pending.values()}, arrived)
                rounds += 1
                looks, next_look = {}, time.monotonic() + _BETWEEN_LOOKS.delay(rounds)

    def _conclude(self, looks: dict[int, ObjectRef[Whereabouts]], arrived: dict[int, Arrival]) -> None:
        waiting = {rank: arrival.call for rank, arrival in arrived.items()}
        found = {rank: _whereabouts(ref) for rank, ref in looks.items()}
        missing = {rank: where.stack for rank, where in found.items() if not where.in_collective}
        if missing:
            waiting |= dict.fromkeys(found.keys() - missing.keys(), "a collective")
        else:
            missing = {rank: where.stack for rank, where in found.items()}
        if waiting:
            self._on_late(waiting, missing, self._first_arrival if arrived else None)

    def _failed(self, rank: int, error: RayError, pending: dict[ObjectRef[Any], int]) -> WorkersFailed:
        """The first failure to be heard of may be the effect of another, so give the others a moment."""
        running = self._group.running
        obsray.wait(running, num_returns=len(running), timeout=_FAILURE_GRACE_SECONDS)
        for ref, other in pending.items():
            if _is_ready(ref) and _error_of(ref) is None and isinstance(answer := obsray.get(ref), Ended):
                self._ended[other] = answer.time
        errors = {other: _error_of(ref) for other, ref in enumerate(running)} | {rank: error}
        failures = (
            Failure(other, each, self._ended.get(other, time.time()))
            for other, each in errors.items()
            if each
        )
        return WorkersFailed(in_order(failures))


def _misuse(rank: int, what: str) -> WorkersFailed:
    advice = "Every worker must make the same calls to `report` and to collectives, in the same order."
    return WorkersFailed([Failure(rank, RuntimeError(f"Rank {rank} {what}. {advice}"))])


def _is_ready(ref: ObjectRef[Any]) -> bool:
    return bool(obsray.wait([ref], timeout=0)[0])


def _error_of(ref: ObjectRef[Any]) -> RayError | None:
    try:
        if _is_ready(ref):
            obsray.get(ref)
    except RayError as error:
        return error
    return None


def _whereabouts(ref: ObjectRef[Whereabouts]) -> Whereabouts:
    if _is_ready(ref) and _error_of(ref) is None:
        return obsray.get(ref)
    return Whereabouts("Its process does not answer: it is stopped, or in a call that holds the GIL.", False)
