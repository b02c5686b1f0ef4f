"""A few words of memory that a worker shares with its raylet.

They let the raylet take back calls that a worker has received but not begun, without the worker's help:
it may be in a task that holds the GIL. Each side writes its own word and then reads the other's, so at
least one of them sees what the other did:

    worker:  started = ticket;  run the call only if `lease` is still the ticket's
    raylet:  lease = 0;         calls after `started` will never run
"""

import mmap
import os
import threading
import time

from obsray.base import system

SLOTS = 1 << 15
_SLOT_BYTES = 256
_LEASE, _STARTED, _FINISHED, _ATTEMPT = range(4)
_TASK = slice(32, 64)
_EXIT_DEADLINE, _BEGUN, _RUNNING, _SAMPLER, _SAMPLE_DUE, _SAMPLED_UNTIL, _OVERLAP = range(8, 15)
_LABEL_BYTES = 128
_LABEL = slice(_SLOT_BYTES - _LABEL_BYTES, _SLOT_BYTES)


def create_table() -> int:
    """A descriptor of the memory for the `CallProgress` of all of a node's workers. Untouched pages cost nothing."""
    fd = system.memory_file("obsray-call-progress")
    os.ftruncate(fd, SLOTS * _SLOT_BYTES)
    return fd


def map_table(path: str) -> mmap.mmap:
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class CallProgress:
    """One worker's lease and the calls that it has begun and finished. Each method says which side calls it."""

    def __init__(self, table: mmap.mmap, slot: int) -> None:
        self.slot = slot
        self._bytes = memoryview(table)[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES]
        self._words = self._bytes.cast("Q")
        # Taking a lock is an atomic instruction, which keeps the write before it ahead of the read after.
        self._fence = threading.Lock()
        self._label = ""
        self.running = self._words[_RUNNING : _RUNNING + 1]
        """One word: how many calls are running. `note` adds one, and the worker takes it off again."""

    def begin(self, ticket: int) -> bool:
        """Worker: claim a call. If this is false, the call must not run."""
        words, lease = self._words, ticket >> 32
        if words[_LEASE] != lease:
            return False
        words[_STARTED] = ticket
        with self._fence:
            pass
        with self._fence:
            if words[_LEASE] == lease:
                return True
        words[_FINISHED] = ticket
        return False

    def finish(self, ticket: int) -> None:
        """Worker: the kernel has this call's reply."""
        self._words[_FINISHED] = ticket

    def note(self, task_id: str, attempt: int, label: str) -> None:
        """Worker: a call begins."""
        words = self._words
        self._bytes[_TASK] = task_id.encode()
        words[_ATTEMPT] = attempt
        words[_BEGUN] += 1
        words[_RUNNING] += 1
        if label is not self._label:
            self._label = label
            self._bytes[_LABEL] = label.encode(errors="replace")[:_LABEL_BYTES].ljust(_LABEL_BYTES, b"\0")

    def expect_sample(self, thread: int, at: float) -> None:
        """Worker: this thread takes its next sample then, by the monotonic clock. With 0, it takes none."""
        self._words[_SAMPLER], self._words[_SAMPLE_DUE] = thread, int(at * 1e6)

    @property
    def expected_sample(self) -> tuple[int, float]:
        return self._words[_SAMPLER], self._words[_SAMPLE_DUE] / 1e6

    @property
    def sampled_until(self) -> float:
        """Set by the raylet when it has sampled in the worker's place."""
        return self._words[_SAMPLED_UNTIL] / 1e6

    @sampled_until.setter
    def sampled_until(self, until: float) -> None:
        self._words[_SAMPLED_UNTIL] = int(until * 1e6)

    @property
    def calls_overlap(self) -> bool:
        """Whether the worker is an actor that may run several calls at once."""
        return bool(self._words[_OVERLAP])

    @calls_overlap.setter
    def calls_overlap(self, overlap: bool) -> None:
        self._words[_OVERLAP] = overlap

    @property
    def calls_begun(self) -> int:
        return self._words[_BEGUN]

    @property
    def last_label(self) -> str | None:
        return bytes(self._bytes[_LABEL]).rstrip(b"\0").decode(errors="ignore") or None

    def begin_exit(self, seconds: float) -> None:
        """Worker: it has begun to end, and gives its threads and `atexit` functions this long."""
        self._words[_EXIT_DEADLINE] = int((time.monotonic() + min(seconds, 1e9)) * 1e6)

    @property
    def exit_deadline(self) -> float | None:
        """By the monotonic clock, once the worker has begun to end."""
        return self._words[_EXIT_DEADLINE] / 1e6 or None

    def clear(self) -> None:
        self._bytes[:] = bytes(_SLOT_BYTES)

    def grant(self, lease: int) -> None:
        self._words[_LEASE] = lease

    def revoke(self, lease: int) -> int:
        """Raylet: let nothing more begin, and return how many calls did."""
        self._words[_LEASE] = 0
        with self._fence:
            pass
        with self._fence:
            return self.started(lease)

    def started(self, lease: int) -> int:
        ticket = self._words[_STARTED]
        return ticket & 0xFFFFFFFF if ticket >> 32 == lease else 0

    @property
    def busy(self) -> bool:
        return self._words[_STARTED] != self._words[_FINISHED]

    @property
    def last_task(self) -> tuple[str, int] | None:
        task_id = bytes(self._bytes[_TASK])
        return (task_id.decode(), self._words[_ATTEMPT]) if task_id[0] else None
