"""How long to wait: before another try, and for a sink when the cluster ends."""

FIRST_DELAY = 0.1
LONGEST_DELAY = 5.0
LONGEST_ASKED_DELAY = 600.0
"""A `Retry-After` beyond this is more likely a fault than a wish."""

EXIT_WAIT = 30.0
STALLED_WAIT = 5.0


def retry_delay(failures: int, asked: float | None, jitter: float) -> float:
    """After `failures` in a row. `jitter` is from 0 to 1, and `asked` is what the sink named."""
    if asked is not None and asked > 0:
        return min(asked, LONGEST_ASKED_DELAY)
    return min(FIRST_DELAY * 2.0 ** min(failures - 1, 16), LONGEST_DELAY) * (0.75 + jitter / 4)


def give_up_at(began: float, last_progress: float, limit: float = EXIT_WAIT) -> float:
    return min(began + limit, max(began, last_progress) + STALLED_WAIT)
