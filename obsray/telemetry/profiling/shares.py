"""Sharing out one thread's time among the stacks that it was seen in. No I/O and no clock.

The kernel says exactly how long the thread was on a CPU, how long it was ready and had none, and so how long it
waited. A sample says only where the thread was, and in which of these states. So each kind of time goes to the
stacks that were seen in that state. A sleep is not charged for the computation next to it, however finely the
two alternate.
"""

import enum
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


_PATIENCE, _LATELY = 10, 100
"""In samples."""


class State(enum.Enum):
    COMPUTING = enum.auto()
    READY = enum.auto()
    """Its wait is over, and it has had no CPU since."""
    WAITING = enum.auto()


class Share(NamedTuple, Generic[K]):
    place: K
    cpu: float
    runnable: float
    waiting: float


class Shares(Generic[K]):
    """The time of one thread that has not been given to a sample yet, and its latest sample."""

    def __init__(self) -> None:
        self.place: K | None = None
        self.state = State.WAITING
        self._cpu = self._runnable = self._waiting = 0.0
        self._computed_in: K | None = None
        self._samples_since = 0

    def add(
        self,
        place: K,
        state: State,
        elapsed: float,
        cpu: float,
        runnable: float,
        interval: float,
        unmoved: float = 0.0,
    ) -> list[Share[K]]:
        """Take a sample, with the time since the last. It speaks for `interval`, and the last for any time before.

        For the last `unmoved` seconds C code kept the GIL, so the thread is known to have been at this place.
        """
        self._cpu += cpu
        self._runnable += runnable
        # This may fall below zero: the kernel reports a wait for a CPU only once it is over.
        self._waiting += elapsed - cpu - runnable
        if self.place is None:  # A new thread did not wait before it began.
            self._waiting = min(self._waiting, max(interval - cpu - runnable, 0.0))
        computes, waits = state is State.COMPUTING, state is State.WAITING
        shares = []
        if unmoved:
            shares.append(self._give(place, False, False, min(self._waiting, unmoved - cpu - runnable)))
        if self.place is not None and self.state is State.WAITING:
            earlier = min(self._waiting, elapsed - interval) if waits else self._waiting
            shares.append(self._give(self.place, False, False, earlier))
        elif self.place is not None and not computes:
            shares.append(self._give(self.place, self.state is State.COMPUTING, waits, 0))
        # Time of a kind that no sample has shown for long goes where it was lately seen, or else here.
        overdue = _PATIENCE * interval
        self._computed_in, self._samples_since = (
            (place, 0) if computes else (self._computed_in, self._samples_since + 1)
        )
        if self._cpu > overdue and self._computed_in is not None and self._samples_since < _LATELY:
            shares.append(self._give(self._computed_in, True, False, 0))
        waited = self._waiting if waits or self._waiting > overdue else 0
        shares.append(
            self._give(place, computes or self._cpu > overdue, not waits or self._runnable > overdue, waited)
        )
        self.place, self.state = place, state
        return [share for share in shares if share.cpu or share.runnable or share.waiting]

    def _give(self, place: K, cpu: bool, runnable: bool, waiting: float) -> Share[K]:
        share = Share(place, self._cpu * cpu, self._runnable * runnable, max(waiting, 0.0))
        self._cpu -= share.cpu
        self._runnable -= share.runnable
        self._waiting -= share.waiting
        return share
