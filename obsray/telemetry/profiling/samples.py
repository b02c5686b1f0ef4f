"""Samples on their way to the journal. Equal ones are added up, and each stack is written once."""

from collections.abc import Callable
from typing import NamedTuple

from obsray.telemetry.profiling import frames
from obsray.telemetry.records import Frame, Record, SampleRecord, StackRecord

REPEAT_STACKS_AFTER = 3600 * 10**9
"""A stack in use is written again this often, so that old ones can expire from the history."""

_REMEMBERED = 20_000


class Place(NamedTuple):
    """Where a thread was, and for whom."""

    stack_id: int
    thread: str
    task_id: str | None = None
    attempt: int | None = None
    label: str | None = None
    actor_id: str | None = None
    job_id: str | None = None
    worker_id: str | None = None


class Samples:
    """What has been sampled since the last `flush`. One thread uses it."""

    def __init__(self, write: Callable[[Record], object], clock: Callable[[], int]) -> None:
        self._write, self._clock = write, clock
        self._written: set[int] = set()
        self._began = clock()
        self.pending: dict[Place, list[float]] = {}
        """Seconds in all, on a CPU and waiting; and when the place was last seen, in Unix seconds."""
        self.stuck: dict[Place, float] = {}
        """For how many seconds the thread in each of these places has not run."""

    def is_due_to_forget(self) -> bool:
        return len(self._written) > _REMEMBERED or self._clock() - self._began > REPEAT_STACKS_AFTER

    def forget(self) -> None:
        self._written, self._began = set(), self._clock()

    def define(self, stack: list[Frame]) -> int:
        if (stack_id := frames.stack_id(stack)) not in self._written:
            self._written.add(stack_id)
            self._write(StackRecord(self._clock(), stack_id, stack))
        return stack_id

    def add(self, place: Place, cpu: float, runnable: float, waiting: float, seen: float) -> None:
        totals = self.pending.setdefault(place, [0.0, 0.0, 0.0, seen])
        totals[0] += cpu + runnable + waiting
        totals[1] += cpu
        totals[2] += waiting
        totals[3] = max(totals[3], seen)

    def flush(self) -> None:
        pending, self.pending, stuck, self.stuck = self.pending, {}, self.stuck, {}
        for place, (seconds, cpu, waiting, seen) in sorted(pending.items(), key=lambda item: item[1][3]):
            # Further digits would be noise, and noise does not compress.
            if seconds := round(seconds, 4):
                time, cpu, waiting = int(seen * 1000) * 10**6, round(cpu, 4), round(waiting, 4)
                self._write(SampleRecord(time, seconds, cpu, waiting, *place, stuck_seconds=stuck.get(place)))
