"""What /proc and cgroups, of both versions, say of this machine and its processes.

A process that has gone, or may not be read, counts as using no memory.
"""

import collections
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from obsray.base import settings

_WORTH_A_CLOSER_LOOK = 16 << 20
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/dev/zero", "/SYSV")
_ROOT = Path("/sys/fs/cgroup")
_TICKS_EARLY = 2
"""How much too early the kernel may date the start of a process."""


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


def cpu_ticks() -> tuple[int, int]:
    """The machine's busy and total time so far."""
    ticks = [int(word) for word in text_of("/proc/stat").split(None, 9)[1:9]]
    return sum(ticks) - sum(ticks[3:5]), sum(ticks)
