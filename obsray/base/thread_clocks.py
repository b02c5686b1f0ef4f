"""What Linux knows of a thread or a process. A time is `None` once it has ended, or if the kernel keeps none.

Nothing here lets go of the GIL: getting it back would cost the caller a switch interval, and the holder a switch.
"""

import ctypes
import os
import time

_PR_SET_TIMERSLACK = 29
_libc = ctypes.PyDLL(None)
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


def state(pid: int, thread: int) -> str:
    """`R` if it runs or is ready to, `S` if it sleeps, and so on."""
    return _read(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1].decode()


def is_running(pid: int, thread: int) -> bool:
    return state(pid, thread) == "R"


def keep_time_exactly() -> None:
    """By default Linux lets this thread's sleeps run over by 50 µs."""
    _libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)


def signal_thread(pid: int, thread: int, number: int) -> None:
    _libc.tgkill(pid, thread, int(number))


def _clock(number: int) -> float | None:
    """`number` is what `pthread_getcpuclockid` would give, which is not safe to call for a thread that may end."""
    try:
        return time.clock_gettime(number)
    except OSError:
        return None


def _read(path: str) -> bytes:
    if (fd := _libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    buffer = _Start()
    size = _libc.read(fd, buffer, ctypes.c_size_t(len(buffer)))
    _libc.close(fd)
    return buffer.raw[: max(size, 0)]
