"""When a standby may take the lease. No I/O, and no comparing of two machines' clocks.

The holder raises the lease's `beat` with each commit, and counts on the lease for `seconds` from the moment before
it sent that commit. A standby takes over only after it has itself seen one beat stand for as long.
"""

from collections.abc import Hashable

_LONGEST_STEP = 1.0
"""A longer time between two looks may be a pause of this process or of the server, and is not all counted."""


class LeaseWatch:
    """How long the holder has been silent, while this standby could see the database."""

    def __init__(self) -> None:
        self._seen: Hashable = None
        self._looked_at = self._silence = 0.0

    def has_run_out(self, beat: Hashable, seconds: float, now: float) -> bool:
        """`now` is the time after the beat was read."""
        same, step = beat == self._seen, min(now - self._looked_at, _LONGEST_STEP)
        self._seen, self._looked_at, self._silence = beat, now, self._silence + step if same else 0.0
        return self._silence >= seconds

    def lost_sight(self) -> None:
        """The holder could probably not reach the database either, so it gets a whole lease to come back."""
        self._seen = None
