"""Errands: stretches of stored events that a relay sends to a sink, so that the head does not have to.

The head keeps the sink's cursor. It moves it over an errand once the relay has reported, and sends for itself
whatever the relay did not. No I/O and no clock.
"""

from collections import deque
from dataclasses import dataclass

import msgspec

from obsray.history.sink_progress import Position

PATIENCE = 4.0
"""Seconds after which the head sends an errand's records itself. It is less than `pacing.STALLED_WAIT`."""
_MOST = 50_000


class Outcome(msgspec.Struct, array_like=True):
    """A relay's report of one errand."""

    id: str
    done: Position
    """Its `cursor` says how many of the errand's first rows were dealt with."""
    refusal: str | None = None
    """What the sink said of the records that it rejected."""
    failure: str | None = None
    """Why the relay stopped short. Of several failures in a row it tells only the first, and those with a delay."""
    retry_after: float = 0.0
    """The seconds for which the sink asked to be left alone."""


@dataclass(slots=True)
class Errand:
    first: int
    last: int
    deadline: float
    outcome: Outcome | None = None


class Errands:
    """Those of one route of one sink, in the order of their cursors. The caller holds a lock."""

    def __init__(self) -> None:
        self._ahead: deque[tuple[str, Errand]] = deque()
        self._by_id: dict[str, Errand] = {}

    def add(self, errand_id: str, first: int, last: int, now: float) -> bool:
        """False if the head is so far behind that it cannot remember more."""
        if len(self._ahead) >= _MOST:
            return False
        self._by_id[errand_id] = errand = Errand(first, last, now + PATIENCE)
        self._ahead.append((errand_id, errand))
        return True

    def report(self, outcome: Outcome) -> bool:
        """False if the errand is not one of these, or no longer."""
        if errand := self._by_id.get(outcome.id):
            errand.outcome = outcome
        return errand is not None

    def settle(self, cursor: int, now: float) -> list[Outcome]:
        """Remove those that begin right after the cursor and need no more waiting. Returns what was done of them."""
        outcomes = []
        while (errand := self.next()) and errand.first <= cursor + 1:
            if errand.first == cursor + 1 and errand.outcome:
                outcomes.append(errand.outcome)
                cursor += errand.outcome.done.cursor
            elif errand.first == cursor + 1 and now < errand.deadline:
                break
            del self._by_id[self._ahead.popleft()[0]]
        return outcomes

    def next(self) -> Errand | None:
        """The head must not send from its first row on."""
        return self._ahead[0][1] if self._ahead else None
