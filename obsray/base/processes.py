"""What other processes use. One that has gone, or may not be read, uses nothing."""

import collections
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from obsray.base import thread_clocks
from obsray.base.system import all_pids, number_after, text_of

_WORTH_A_CLOSER_LOOK = 16 << 20
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/dev/zero", "/SYSV")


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
        fields, pages = _stat(member), text_of(f"/proc/{member}/statm").split()
        if not (fields and pages) or (member == pid and fields[0] == "Z"):
            if member == pid:
                return None
            continue
        found.cpu += thread_clocks.process_cpu_seconds(member) or 0.0
        resident, shared = (int(count) * os.sysconf("SC_PAGESIZE") for count in pages[1:3])
        threads = _threads(member)
        found.threads += len(threads)
        for thread in threads:
            if (waited := thread_clocks.runnable_seconds(member, thread)) is not None:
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


def started_at(pid: int) -> int:
    """In Unix nanoseconds."""
    fields = _stat(pid)
    age = (
        time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else 0
    )
    return time.time_ns() - int(age * 1e9)


def _stat(pid: int) -> list[str]:
    """From its state on."""
    return text_of(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def name_of(pid: int) -> str:
    return text_of(f"/proc/{pid}/comm").strip()


def families(leaders: Collection[int]) -> dict[int, list[int]]:
    """Each of these session leaders with its descendants, also those whose parents have gone."""
    children = collections.defaultdict(list)
    for pid in all_pids():
        if fields := _stat(pid):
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
