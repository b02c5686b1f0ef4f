"""What this machine has, as far as its cgroup lets a node use it. Both cgroup versions are read."""

import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Iterable
from pathlib import Path

from obsray.base import settings

_ROOT = Path("/sys/fs/cgroup")
_M_ARENA_MAX = -8
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36


def text_of(path: Path | str) -> str:
    """Empty if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def number_after(text: str, name: str) -> int:
    """The number after `name`, in a file of lines that each begin with a name."""
    at = f"\n{text}".find(f"\n{name}")
    return 0 if at < 0 else int(text[at + len(name) :].split(None, 1)[0])


def _cgroups(controller: str) -> list[Path]:
    """Folders whose limits bind this process, its own first."""
    if chosen := settings.CGROUP_ROOT.get():
        return [Path(chosen)]
    found: list[Path] = []
    for line in text_of("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _ROOT / controllers
            own = top / path.lstrip("/")
            found += [folder for folder in (own, *own.parents) if folder.is_relative_to(top)]
    return found


def cpu_count() -> int:
    count = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        text = text_of(folder / "cpu.max") or text_of(folder / "cpu.cfs_quota_us") + text_of(
            folder / "cpu.cfs_period_us"
        )
        words = text.split()
        if len(words) == 2 and words[0].isdigit():
            count = min(count, max(1, int(words[0]) // int(words[1])))
    return count


def gpu_ids() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.replace(" ", "").split(",") if name not in ("", "-1", "NoDevFiles")]
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


class Memory:
    def __init__(self) -> None:
        self.limit = number_after(text_of("/proc/meminfo"), "MemTotal:") << 10
        self._cgroup: Path | None = None
        for folder in _cgroups("memory"):
            text = (text_of(folder / "memory.max") or text_of(folder / "memory.limit_in_bytes")).strip()
            if text.isdigit() and int(text) < self.limit:
                self.limit, self._cgroup = int(text), folder

    def used(self) -> int:
        """Not counting page cache, which the kernel gives up rather than kill anything."""
        if (folder := self._cgroup) is None:
            text = text_of("/proc/meminfo")
            return self.limit - (number_after(text, "MemAvailable:") << 10) if text else 0
        current = (text_of(folder / "memory.current") or text_of(folder / "memory.usage_in_bytes")).strip()
        stat = text_of(folder / "memory.stat")
        prefix = "total_" if "total_inactive_file" in stat else ""
        cache = number_after(stat, f"{prefix}inactive_file ") + number_after(stat, f"{prefix}active_file ")
        return max(0, int(current or 0) - cache)

    def shared(self) -> int:
        """Of what is used, the files in memory, such as the object store."""
        if self._cgroup is None:
            return number_after(text_of("/proc/meminfo"), "Shmem:") << 10
        stat = text_of(self._cgroup / "memory.stat")
        return number_after(stat, "total_shmem ") or number_after(stat, "shmem ")

    def pids(self) -> list[int]:
        """The processes that the limit applies to, as far as they can be seen."""
        if self._cgroup is None:
            return all_pids()
        folders = (folder for folder, _, _ in os.walk(self._cgroup))
        return [int(pid) for folder in folders for pid in text_of(f"{folder}/cgroup.procs").split()]

    def used_by_others(self, ours: int, by_other_processes: int) -> int:
        """A cgroup lists all of its processes. A machine may have more, in containers that cannot be seen."""
        return self.used() - ours if self._cgroup is None else by_other_processes + self.shared()

    def kernel_kills(self) -> int:
        """How many processes the kernel has killed for lack of memory."""
        events = self._cgroup and text_of(self._cgroup / "memory.events")
        return number_after(events or text_of("/proc/vmstat"), "oom_kill ")


def all_pids() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        return []


def resident_bytes(pid: int) -> int:
    """Less what it shares, such as the object store."""
    pages = text_of(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGESIZE") if pages else 0


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and what one has freed is then of no use to the others."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def give_back_freed_memory() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def cpu_ticks() -> tuple[int, int]:
    """The machine's busy and total time so far."""
    ticks = [int(word) for word in text_of("/proc/stat").split(None, 9)[1:9]]
    return sum(ticks) - sum(ticks[3:5]), sum(ticks)


def _prctl(option: int, argument: object) -> None:
    ctypes.CDLL(None).prctl(option, argument, 0, 0, 0)


def signal_when_parent_dies(parent: int, number: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def name_process(name: str) -> None:
    """What `top` and `ps -e` show."""
    _prctl(_PR_SET_NAME, name.encode()[:15])


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def kill_all(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def describe_exit(code: int) -> tuple[str, dict[str, object]]:
    """In words, and as an event's attributes. A negative code is a signal."""
    if code < 0:
        return f"was killed by {signal_name(-code)}", {"signal": signal_name(-code)}
    return f"exited with code {code}", {"exit_code": code}


def raise_descriptor_limit() -> None:
    """Let this process open as many files and sockets as its hard limit allows."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The kernel refuses if its own ceiling was lowered after the hard limit was set.
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def check_descriptors(count: int) -> None:
    """Raises `OSError` unless this process could open so many more."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.dup(2))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def memory_file(name: str) -> int:
    """A descriptor of an empty file in memory. It is closed on exec, and `name` only shows in /proc.

    Python's own `os.memfd_create` is missing from builds made against an old C library, as conda-forge's are.
    """
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def file_holding(content: bytes) -> int:
    """A descriptor from which a child can read `content`, however long it is."""
    fd = memory_file("obsray-config")
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


_OWN_FRAMES = (
    f'  File "{Path(__file__).parents[1]}/',
    '  File "<string>", line 1 in ',
    "Extension modules: ",
)


def is_own_frame(line: str) -> bool:
    """Whether a line of `faulthandler`'s is about obsray. Those would push a user's own out of sight."""
    return line.startswith(_OWN_FRAMES) and ", in " not in line
