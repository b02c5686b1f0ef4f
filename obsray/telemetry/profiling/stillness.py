"""Telling a wait that may never end from a sleep, which ends by itself."""

import linecache
from typing import Any

from obsray.base import consumption
from obsray.telemetry.profiling.capture import RawStack

WORTH_TELLING = 4.0
"""Seconds for which a thread has not run."""


def is_asleep(pid: int, native_id: int, raw: RawStack) -> bool:
    """Not every kernel says where a thread waits, so the line that it stands in is read too."""
    line = linecache.getline(raw[0][1], raw[0][2] or 0) if raw else ""
    in_event = [(name, file.rpartition("/")[2]) for name, file, *_ in raw[:2]] == [
        ("wait", "threading.py")
    ] * 2
    return (
        "sleep" in consumption.kernel_wait(pid, native_id)
        or "sleep(" in line
        or (in_event and "timeout" in line)
    )


def may_never_end(raw: RawStack, future: Any) -> bool:
    """Not if a coroutine sleeps or waits for other coroutines, which are judged themselves."""
    return type(future).__name__ == "Future" and not raw[0][1].endswith(
        ("asyncio/tasks.py", "asyncio/taskgroups.py")
    )
