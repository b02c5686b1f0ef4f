"""What other processes use of memory. One that has gone, or may not be read, uses nothing."""

import collections
import os
from collections.abc import Collection
from pathlib import Path

from obsray.base.system import all_pids, number_after, text_of

_WORTH_A_CLOSER_LOOK = 16 << 20
_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "/dev/zero", "/SYSV")


def name_of(pid: int) -> str:
    return text_of(f"/proc/{pid}/comm").strip()


def families(leaders: Collection[int]) -> dict[int, list[int]]:
    """Each of these session leaders with its descendants, also those whose parents have gone."""
    children = collections.defaultdict(list)
    for pid in all_pids():
        if fields := text_of(f"/proc/{pid}/stat").rpartition(")")[2].split():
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
