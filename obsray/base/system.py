"""Every call that only Linux has: /proc, cgroups (both versions), prctl, memory files, epoll and eventfd.

A port to another system starts here, and in `consumption.py`.
A process that has gone, or may not be read, counts as using no memory.
"""

import collections
import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import re
import resource
import select
import signal
import socket
import struct
import termios
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from obsray.base import settings

_TCP_INFO, _ESTABLISHED = struct.Struct("BxBB52xI"), 1
POPULATE_PAGES, REMOVE_PAGES = 23, mmap.MADV_REMOVE
"""For `madvise`. The first is MADV_POPULATE_WRITE, from Linux 5.14."""
SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
PEER_HUNG_UP = select.POLLRDHUP
SPARE_SIGNAL = signal.SIGRTMIN + 3
SECOND_SPARE_SIGNAL = signal.SIGRTMIN + 4
Poller = select.epoll

libc = ctypes.PyDLL(None)
"""Its calls keep the GIL. Giving the GIL up for a system call that cannot block would cost many times the call."""
libc.eventfd_write.argtypes = (ctypes.c_int, ctypes.c_uint64)
_libc_with_errno = ctypes.CDLL(None, use_errno=True)

_WORTH_A_CLOSER_LOOK = 16 << 20
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/dev/zero", "/SYSV")
_ROOT = Path("/sys/fs/cgroup")
_TICKS_EARLY = 2
"""How much too early the kernel may date the start of a process."""
_M_ARENA_MAX = -8
_EPOLL_CTL_MOD = 3
_epoll_event = struct.Struct("4I").pack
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


def _cgroups(controller: str, pid: int | str = "self") -> list[Path]:
    """Folders whose limits bind a process, its own first."""
    if chosen := settings.CGROUP_ROOT.get():
        return [Path(chosen)]
    found: list[Path] = []
    for line in text_of(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _ROOT / controllers
            own = top / path.lstrip("/")
            found += [folder for folder in (own, *own.parents) if folder.is_relative_to(top)]
    return found


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_count() -> int:
    count = usable_cores()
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
    """The memory of this node: its cgroup's if that has a limit, or else the machine's. Any thread may read it."""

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


def stat_fields(pid: int) -> list[str]:
    """The fields after the process's name, which may hold anything."""
    return text_of(f"/proc/{pid}/stat").rpartition(")")[2].split()


def birth_of(pid: int) -> int | None:
    """When a live process started, in clock ticks. Tells it from a later one with the same pid."""
    return int(fields[19]) if (fields := stat_fields(pid)) and fields[0] != "Z" else None


def children() -> list[int]:
    """Some kernels have no file that lists them, and then every process is looked at."""
    own = os.getpid()
    if os.path.exists(listed := f"/proc/self/task/{own}/children"):
        return [int(pid) for pid in text_of(listed).split()]
    return [pid for pid in all_pids() if stat_fields(pid)[1:2] == [str(own)]]


def mark_of(worker_id: str) -> str:
    return f"obsray-worker-{worker_id}"


def offspring(leader: int, mark: str, seconds: float) -> set[int]:
    """What a session's leader has started: the session's other members, its daemons, and all their descendants.

    A daemon has left the session, and one of the leader's ancestors has adopted it. It is known by `mark`, which the
    leader has in its environment, for those that run another program, and as a mapped file's name, for the others.
    Only the daemons of the last so many `seconds` count.
    """
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    stats = {pid: fields for pid in all_pids() if (fields := stat_fields(pid))}
    ancestors, at = set[int](), leader
    while at in stats and (at := int(stats[at][1])) not in ancestors:
        ancestors.add(at)
    ancestors.discard(int(stats[leader][1]) if leader in stats else 0)  # Its parent adopts nobody.
    since = (now - seconds) * os.sysconf("SC_CLK_TCK") - _TICKS_EARLY
    found, by_parent = [leader], dict[int, list[int]]()
    for pid, fields in stats.items():
        parent = int(fields[1])
        may_be_daemon = parent in ancestors and int(fields[19]) >= since
        if int(fields[3]) == leader or (may_be_daemon and _has_mark(pid, mark)):
            parent = leader
        by_parent.setdefault(parent, []).append(pid)
    for pid in found:
        found += by_parent.pop(pid, ())
    return set(found) - {leader}


def _has_mark(pid: int, mark: str) -> bool:
    return any(mark in text_of(f"/proc/{pid}/{name}") for name in ("environ", "maps"))


def name_of(pid: int) -> str:
    return text_of(f"/proc/{pid}/comm").strip()


def families(leaders: Collection[int]) -> dict[int, list[int]]:
    """Each of these session leaders with its descendants, also those whose parents have gone."""
    children = collections.defaultdict(list)
    for pid in all_pids():
        if fields := stat_fields(pid):
            parent, session = int(fields[1]), int(fields[3])
            if pid not in leaders:
                children[session if session in leaders else parent].append(pid)
    found = {leader: [leader] for leader in leaders}
    for family in found.values():
        for pid in family:
            family += children.pop(pid, ())
    return found


def private_bytes(pid: int) -> int:
    return number_after(text_of(f"/proc/{pid}/status"), "RssAnon:") << 10


def family_bytes(pids: Collection[int], left_out: Path) -> int:
    """What ending these processes would free. Pages that they share count once, and that file's not at all."""
    total = 0
    for pid in pids:
        status = text_of(f"/proc/{pid}/status")
        private, shared = (number_after(status, name) << 10 for name in ("RssAnon:", "RssShmem:"))
        if len(pids) > 1 or shared > _WORTH_A_CLOSER_LOOK:
            private = _by_mapping(pid, left_out) or private
        total += private
    return total


def _by_mapping(pid: int, left_out: Path) -> int:
    try:
        skipped = left_out.stat()
    except OSError:
        return 0
    place = [f"{os.major(skipped.st_dev):02x}:{os.minor(skipped.st_dev):02x}", str(skipped.st_ino)]
    total = share = 0
    is_shared_memory = False
    for line in text_of(f"/proc/{pid}/smaps").splitlines():
        if line.startswith("Pss:"):
            share = int(line.split()[1])
        elif line.startswith("Anonymous:"):
            total += share if is_shared_memory else min(share, int(line.split()[1]))
        elif not line[:1].isupper():  # A mapping begins, with its address.
            words = line.split(None, 5)
            is_shared_memory = words[3:5] != place and words[-1].startswith(_SHARED_MEMORY)
    return total << 10


def shared_bytes() -> int:
    """Of this process's resident memory, what it shares: libraries, and the parts of the store that it has touched."""
    pages = text_of("/proc/self/statm").split()
    return int(pages[2]) * os.sysconf("SC_PAGESIZE") if pages else 0


def reset_peak_memory() -> bool:
    """Make `ru_maxrss` count from now. False if this kernel cannot."""
    try:
        fd = os.open("/proc/self/clear_refs", os.O_WRONLY)
        try:
            return os.write(fd, b"5") == 1
        finally:
            os.close(fd)
    except OSError:
        return False


def throttled_seconds(pid: int) -> float | None:
    """How long CPU limits have held back the cgroups that a process is in. `None` if none of them keeps count."""
    texts = [text_of(folder / "cpu.stat") for folder in _cgroups("cpu", pid)]
    times = [
        number_after(text, "throttled_usec ") / 1e6 + number_after(text, "throttled_time ") / 1e9
        for text in texts
        if "throttled_" in text
    ]
    return max(times, default=None)


def boot_id() -> str:
    return text_of("/proc/sys/kernel/random/boot_id").strip()


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def network_namespace() -> int:
    return os.stat("/proc/self/ns/net").st_ino


def file_system_of(path: Path) -> str:
    """The type of the file system that holds this path, such as `ext4` or `nfs4`."""
    path, found = path.resolve(), (-1, "")
    for line in text_of("/proc/self/mounts").splitlines():
        _, point, kind, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
        if path.is_relative_to(point) and len(point) >= found[0]:
            found = (len(point), kind)
    return found[1]


def path_of_descriptor(fd: int, pid: int | None = None) -> str:
    """A path by which another process can open the file behind a descriptor, even a file that has no name."""
    return f"/proc/{os.getpid() if pid is None else pid}/fd/{fd}"


def local_socket_address(name: str) -> str:
    """An abstract Unix socket, which leaves no file behind and has no path to grow too long."""
    return f"\0obsray-{name}"


def change_events(poller: int, fd: ctypes.c_int, events: int) -> bool:
    """As `Poller.modify`, but it keeps the GIL. So another thread can call it off, by setting `fd` to -1."""
    # The descriptor stands twice, since only x86 has no padding before it.
    number = max(fd.value, 0)
    return not libc.epoll_ctl(poller, _EPOLL_CTL_MOD, fd, _epoll_event(events, number, number, 0))


class Wakeup:
    """A descriptor that is readable from a call of `wake` until a call of `clear`.

    Any thread may call `wake`, also after `close`. It runs no Python code, so a signal's handler cannot cut it in two.
    """

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._open_fd = ctypes.c_int(self.fd)
        self.wake = functools.partial(libc.eventfd_write, self._open_fd, 1)
        self.clear = functools.partial(libc.eventfd_read, self._open_fd, (ctypes.c_uint64 * 1)())

    def close(self) -> None:
        fd, self._open_fd.value = self._open_fd.value, -1
        if fd >= 0:
            os.close(fd)


def signal_pipe(numbers: Iterable[int]) -> tuple[int, int]:
    """Have each of these signals only write its number to a pipe. Returns the ends to read and to write."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reader, writer


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and what one has freed is then of no use to the others."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def await_signal(blocked: Iterable[int], seconds: float) -> signal.struct_siginfo | None:
    """Like `signal.sigtimedwait`, which makes a signal up if the process was stopped until after the timeout."""
    wanted = (ctypes.c_ulong * 16)(sum(1 << (number - 1) for number in set(blocked)))
    info, timeout = (ctypes.c_int * 32)(), (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))
    if _libc_with_errno.sigtimedwait(wanted, info, timeout) < 0:
        return None
    number, error, code, _, pid, uid, status = info[:7]
    return signal.struct_siginfo((number, code, error, pid, uid, status, 0))


def give_back_freed_memory() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def cpu_ticks() -> tuple[int, int]:
    """The machine's busy and total time so far."""
    ticks = [int(word) for word in text_of("/proc/stat").split(None, 9)[1:9]]
    return sum(ticks) - sum(ticks[3:5]), sum(ticks)


def _prctl(option: int, argument: object) -> None:
    libc.prctl(option, argument, 0, 0, 0)


def signal_when_parent_dies(parent: int, number: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def name_process(name: str) -> None:
    """What `top` and `ps -e` show."""
    _prctl(_PR_SET_NAME, name.encode()[:15])


def replace_in_title(old: str, new: str) -> None:
    """Overwrite a text in this process's arguments, which every user of the machine can list."""
    start, end = map(int, stat_fields(os.getpid())[45:47])
    before, after = os.fsencode(old), os.fsencode(new)
    title = ctypes.string_at(start, end - start).replace(before, after[: len(before)].ljust(len(before)))
    ctypes.memmove(start, title, len(title))


def is_machine_going_down(sender: int) -> bool:
    """Whether a SIGTERM came from the machine's first process, as it does before a reboot."""
    return sender == 1 and name_of(1).startswith(("systemd", "init"))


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
    fd: int = _libc_with_errno.memfd_create(name.encode(), _MFD_CLOEXEC)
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


def unacknowledged_bytes(sock: socket.socket) -> int:
    """What a TCP socket has taken, and the other kernel has not confirmed. A local socket has delivered all."""
    with contextlib.suppress(OSError, ValueError):  # It has been closed.
        if sock.family != socket.AF_UNIX:
            return int(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0])
    return 0


def is_acknowledged(fd: int, within: float) -> bool:
    """Whether the other kernel has answered all that this TCP socket has had to repeat, or anything lately.

    One whose buffer is full is asked less and less often, so its last answer may be minutes old.
    """
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, retransmits, probes, since_ack = _TCP_INFO.unpack(info)
        return bool(state == _ESTABLISHED and (not (retransmits or probes) or since_ack < within * 1000))
    return False
