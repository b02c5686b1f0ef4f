"""How long to wait before trying something again."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """A wait that starts at `first` seconds and doubles with each failure in a row, up to `longest`.

    It keeps no state and draws no random numbers, so code without I/O can use it.
    """

    first: float
    longest: float
    jitter: float = 0.0
    """The largest share of a wait that chance may take off, so that many callers do not retry together."""

    def delay(self, failures: int, chance: float = 0.0) -> float:
        """The seconds to wait after `failures` in a row. `chance` is a random number from 0 to 1."""
        doublings = min(max(failures - 1, 0), 64)
        return min(self.first * 2.0**doublings, self.longest) * (1 - self.jitter * chance)
