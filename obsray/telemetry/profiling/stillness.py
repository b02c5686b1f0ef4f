"""Telling a wait that may never end from a sleep, which ends by itself."""

import linecache
import re
from typing import Any

from obsray.base import consumption
from obsray.telemetry.profiling.capture import RawStack

WORTH_TELLING = 4.0
"""Seconds for which a thread has not run."""

_STANDS_BY = re.compile(r"\b(input|getpass|_?accept|pause|sigwait|system|wait(pid)?)\(|\bstdin\b")


def _line(raw: RawStack) -> str:
    return linecache.getline(raw[0][1], raw[0][2] or 0) if raw else ""


def is_asleep(pid: int, native_id: int, raw: RawStack) -> bool:
    """Not every kernel says where a thread waits, so the line that it stands in is read too."""
    line = _line(raw)
    in_event = [(name, file.rpartition("/")[2]) for name, file, *_ in raw[:2]] == [
        ("wait", "threading.py")
    ] * 2
    return (
        "sleep" in consumption.kernel_wait(pid, native_id)
        or "sleep(" in line
        or (in_event and "timeout" in line)
    )


def stands_by(raw: RawStack) -> bool:
    """Whether it waits for a person, a client, a signal or a child process, as a driver may for any time."""
    return bool(raw) and (bool(_STANDS_BY.search(_line(raw))) or raw[0][1].endswith("/getpass.py"))


def waits_for_child(raw: RawStack) -> bool:
    return any(frame[1].endswith("/subprocess.py") for frame in raw[:3]) or "system(" in _line(raw)


def may_never_end(raw: RawStack, future: Any) -> bool:
    """Not if a coroutine sleeps or waits for other coroutines, which are judged themselves."""
    return type(future).__name__ == "Future" and not raw[0][1].endswith(
        ("asyncio/tasks.py", "asyncio/taskgroups.py")
    )
