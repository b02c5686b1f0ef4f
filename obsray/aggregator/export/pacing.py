"""How much to send at once, and how long to wait: before another try, and when the cluster ends."""

from obsray.base.backoff import Backoff

RETRY = Backoff(0.1, 5.0, jitter=0.25)
LONGEST_ASKED_DELAY = 600.0
"""A `Retry-After` beyond this is more likely a fault than a wish."""

EXIT_WAIT = 30.0
STALLED_WAIT = 5.0

LARGEST_BATCH = 2 << 20
BATCHES_BEFORE_GROWING = 500


def retry_delay(failures: int, asked: float | None, jitter: float) -> float:
    """After `failures` in a row. `jitter` is from 0 to 1, and `asked` is what the sink named."""
    if asked is not None and asked > 0:
        return min(asked, LONGEST_ASKED_DELAY)
    return RETRY.delay(failures, jitter)


def give_up_at(began: float, last_progress: float, limit: float = EXIT_WAIT) -> float:
    return min(began + limit, max(began, last_progress) + STALLED_WAIT)


class BatchLimit:
    """Remembers what size one sender's sink has refused, so that it is not offered that size again.

    The limit grows again slowly, since the cause may have been one record, or a setting that has changed.
    """

    def __init__(self) -> None:
        self.bytes = LARGEST_BATCH
        self._accepted = 0

    def refused(self, size: int) -> None:
        # Less than the size itself, since the next batch will be nearly as large.
        self.bytes, self._accepted = max(1, min(self.bytes, size * 3 // 4)), 0

    def accepted(self) -> None:
        self._accepted += 1
        if self._accepted >= BATCHES_BEFORE_GROWING:
            self.bytes, self._accepted = min(self.bytes * 2, LARGEST_BATCH), 0
