"""What threads and processes consume, as Linux counts it. A time is `None` if they have ended, or it is not kept.

The functions for one thread keep the GIL, since the sampler would wait a whole switch interval to get it back.
"""

import ctypes
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from obsray.base.procfs import number_after, stat_fields, text_of
from obsray.base.system import libc

_PR_SET_TIMERSLACK = 29
_Start = ctypes.c_char * 64


def cpu_seconds(thread: int) -> float | None:
    """Of one of this process's threads, by its native id."""
    return _clock(~thread << 3 | 6) if thread else None


def process_cpu_seconds(pid: int) -> float | None:
    return _clock(~pid << 3 | 2)


def runnable_seconds(pid: int, thread: int) -> float | None:
    """Time that it was ready to run, and had no CPU."""
    words = _read(f"/proc/{pid}/task/{thread}/schedstat").split()
    return int(words[1]) / 1e9 if words else None


def times_scheduled(pid: int, thread: int) -> int:
    words = _read(f"/proc/{pid}/task/{thread}/schedstat").split()
    return int(words[2]) if words else 0


def kernel_wait(pid: int, thread: int) -> str:
    """The kernel's function in which it waits, such as `hrtimer_nanosleep`. Empty or `0` if that is hidden."""
    return _read(f"/proc/{pid}/task/{thread}/wchan").decode()


def state(pid: int, thread: int) -> str:
    """`R` if it runs or is ready to, `S` if it sleeps, and so on."""
    return _read(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1].decode()


def is_running(pid: int, thread: int) -> bool:
    return state(pid, thread) == "R"


def keep_time_exactly() -> None:
    """By default Linux lets this thread's sleeps run over by 50 µs."""
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)


def signal_thread(pid: int, thread: int, number: int) -> None:
    libc.tgkill(pid, thread, int(number))


@dataclass
class Totals:
    """What a process has used since it began, and holds now."""

    cpu: float = 0.0
    """With that of its descendants."""
    runnable: dict[int, float] = field(default_factory=dict)
    """By thread."""
    memory: int = 0
    shared: int = 0
    child_memory: int = 0
    read: int | None = None
    written: int | None = None
    threads: int = 0
    children: list[int] = field(default_factory=list)

    def runnable_since(self, before: "Totals") -> float | None:
        gains = [
            max(total - before.runnable.get(thread, 0.0), 0.0) for thread, total in self.runnable.items()
        ]
        return round(sum(gains), 4) if gains else None


def totals(pid: int, with_children: bool, strangers: Collection[int]) -> Totals | None:
    """`strangers`, and their descendants, do not count as children. `None` if the process has ended."""
    found, family = Totals(), [pid]
    for member in family:
        fields, pages = stat_fields(member), text_of(f"/proc/{member}/statm").split()
        if not (fields and pages) or (member == pid and fields[0] == "Z"):
            if member == pid:
                return None
            continue
        found.cpu += process_cpu_seconds(member) or 0.0
        resident, shared = (int(count) * os.sysconf("SC_PAGESIZE") for count in pages[1:3])
        threads = _threads(member)
        found.threads += len(threads)
        for thread in threads:
            if (waited := runnable_seconds(member, thread)) is not None:
                found.runnable[thread] = waited
        if member == pid:
            found.memory, found.shared = resident - shared, shared
        else:
            found.child_memory += resident - shared
        if with_children:
            found.cpu += (int(fields[13]) + int(fields[14])) / os.sysconf(
                "SC_CLK_TCK"
            )  # of those that have ended
            listed = " ".join(text_of(f"/proc/{member}/task/{thread}/children") for thread in threads).split()
            family += [child for child in map(int, listed) if child not in strangers and child not in family]
        if io := text_of(f"/proc/{member}/io"):
            found.read = (found.read or 0) + number_after(io, "rchar:")
            found.written = (found.written or 0) + number_after(io, "wchar:")
    found.children = family[1:]
    return found


def children_cpu_seconds(pid: int, thread: int) -> float:
    """Of the living processes that this thread started, with their descendants. This lets go of the GIL."""
    children = map(int, text_of(f"/proc/{pid}/task/{thread}/children").split())
    return sum(found.cpu for child in children if (found := totals(child, True, ())))


def started_at(pid: int) -> int:
    """In Unix nanoseconds."""
    fields = stat_fields(pid)
    age = (
        time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else 0
    )
    return time.time_ns() - int(age * 1e9)


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _clock(number: int) -> float | None:
    """`number` is what `pthread_getcpuclockid` would give, which is not safe to call for a thread that may end."""
    try:
        return time.clock_gettime(number)
    except OSError:
        return None


def _read(path: str) -> bytes:
    if (fd := libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    buffer = _Start()
    size = libc.read(fd, buffer, ctypes.c_size_t(len(buffer)))
    libc.close(fd)
    return buffer.raw[: max(size, 0)]
