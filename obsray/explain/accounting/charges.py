"""The unit of `obsray usage`, and the time that it covers."""

from typing import NamedTuple


class Charge(NamedTuple):
    """Seconds that some work of one job and label has reserved and used."""

    job_id: str | None
    label: str | None
    cpu_reserved: float = 0.0
    gpu_reserved: float = 0.0
    cpu_used: float | None = 0.0
    """`None` if the history did not measure it."""
    group: str | None = None
    """The placement group out of whose resources these were reserved."""


class Period(NamedTuple):
    """In Unix nanoseconds."""

    since: int
    now: int

    def seconds_of(self, start: int, end: int | None) -> float:
        """How much of that span is within it. One that has no end goes on until now."""
        return max((self.now if end is None else end) - max(start, self.since), 0) / 1e9
