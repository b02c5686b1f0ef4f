"""The deadlines of a worker's calls, in memory that it shares with its raylet.

The raylet keeps the time, since a call may hold the GIL. A worker makes this table at its first call with
`timeout_s`. From then on each call that it runs has a row, so that if the raylet has to kill the worker, it can say
which calls had begun. Times are microseconds of the monotonic clock.

No lock is shared. In two places each side writes its word and then reads the other's, and the raylet lets one whole
pause pass between the two, so at least one side sees what the other did:

    worker:  deadline = t;  wake the raylet if it is dozing         raylet:  dozing = 1;     stop if no deadline is set
    worker:  deadline = 0;  go on unless `condemned` is t           raylet:  condemned = t;  kill if the deadline is t
"""

import mmap
import os
import time
from typing import NamedTuple

from obsray.base import system

_WORDS = 10
_ROWS_USED, _DOZING, _UNSENT = range(3)
"""The words of row 0."""
_DEADLINE, _LIMIT, _THREAD, _ON_MAIN, _INTERRUPTED, _CONDEMNED = range(6)
_TASK = 6 * 8
_TASK_BYTES = 32
_MOST_ROWS = 1 << 22


def now() -> int:
    return time.monotonic_ns() // 1000


def create_table(calls: int, name: str) -> int:
    """A descriptor of the memory for so many calls at once. Untouched pages cost nothing."""
    fd = system.memory_file(name)
    os.ftruncate(fd, (min(calls, _MOST_ROWS) + 1) * _WORDS * 8)
    return fd


class Overdue(NamedTuple):
    row: int
    deadline: int
    task_id: str
    seconds: float
    thread: int
    on_main_thread: bool
    interrupted: bool
    condemned: bool


class Deadlines:
    """One worker's table. Each method says which side calls it."""

    def __init__(self, path: str) -> None:
        with open(path, "r+b") as file:
            self._bytes = memoryview(mmap.mmap(file.fileno(), 0))
        self._words = self._bytes.cast("Q")
        self._free: list[int] = []

    def take_row(self, task_id: str) -> int:
        """Worker, one thread at a time: a call begins."""
        if not self._free:
            self._words[_ROWS_USED] += 1
            self._free.append(self._words[_ROWS_USED])
        row = self._free.pop()
        self._task(row)[:] = task_id.encode()
        return row

    def free_row(self, row: int) -> None:
        """Worker, one thread at a time: the call has been answered."""
        self._words[row * _WORDS + _DEADLINE] = self._task(row)[0] = 0
        self._free.append(row)

    def note_unsent(self, unsent: bool) -> None:
        """Worker: whether some call that has no row any more has a reply that its caller would never get."""
        self._words[_UNSENT] = unsent

    def start_clock(self, row: int, deadline: int, limit: int, thread: int, on_main_thread: bool) -> bool:
        """Worker. True if the raylet is not looking, and must be told."""
        words, at = self._words, row * _WORDS
        words[at + _LIMIT], words[at + _THREAD], words[at + _ON_MAIN] = limit, thread, on_main_thread
        words[at + _DEADLINE] = deadline
        if not words[_DOZING]:
            return False
        words[_DOZING] = False
        return True

    def stop_clock(self, row: int) -> bool:
        """Worker. False if that comes too late: the process is about to be killed, and must begin nothing more."""
        words, at = self._words, row * _WORDS
        deadline, words[at + _DEADLINE] = words[at + _DEADLINE], 0
        if deadline and words[at + _CONDEMNED] == deadline:
            words[at + _DEADLINE] = deadline
            return False
        return True

    def note_interrupted(self, row: int) -> None:
        """Worker: the call has had its exception, and needs no further signal."""
        self._words[row * _WORDS + _INTERRUPTED] = self._words[row * _WORDS + _DEADLINE]

    @property
    def dozing(self) -> bool:
        """Set by the raylet, which then looks once more."""
        return bool(self._words[_DOZING])

    @dozing.setter
    def dozing(self, dozing: bool) -> None:
        self._words[_DOZING] = dozing

    def look(self) -> tuple[float | None, list[Overdue]]:
        """Raylet: the seconds until the next deadline that is still to come, and the calls that are past theirs."""
        moment, found = now(), []
        deadlines = self._words[_WORDS : (self._words[_ROWS_USED] + 1) * _WORDS : _WORDS].tolist()
        for row, deadline in enumerate(deadlines, 1):
            if 0 < deadline <= moment:
                _, limit, thread, on_main, interrupted, condemned = self._words[row * _WORDS :][:6].tolist()
                task_id = bytes(self._task(row)).decode()
                if self._words[row * _WORDS] == deadline:  # The row was not reused while it was read.
                    flags = (bool(on_main), interrupted == deadline, condemned == deadline)
                    found.append(Overdue(row, deadline, task_id, limit / 1e6, thread, *flags))
        return min(((each - moment) / 1e6 for each in deadlines if each > moment), default=None), found

    def condemn(self, call: Overdue) -> None:
        """Raylet: the worker is killed at the next look, unless this call's clock has stopped already."""
        self._words[call.row * _WORDS + _CONDEMNED] = call.deadline

    def begun(self) -> list[str] | None:
        """Raylet, once the worker is dead: the calls that it had begun and not answered, if that is known."""
        tasks = (bytes(self._task(row)) for row in range(1, self._words[_ROWS_USED] + 1))
        return None if self._words[_UNSENT] else [task.decode() for task in tasks if task[0]]

    def _task(self, row: int) -> memoryview:
        return self._bytes[row * _WORDS * 8 + _TASK :][:_TASK_BYTES]
