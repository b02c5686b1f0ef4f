"""What the supervisor hears from and about the side processes, and when it gives up on one."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Mapping

from obsray.base import formatting, procfs, system
from obsray.telemetry.catalogue.history import SIDE_MEMORY, SIDE_TIMEOUT

_TIMEOUT_WHEN_STOPPING = 5.0


class SideHealth:
    """Reads what daemons send with `daemon.tell_supervisor`. A message raises SIGIO in this process."""

    def __init__(self, inbox: socket.socket) -> None:
        self.wanted: set[str] = set()
        self.done: set[str] = set()
        self.killed_for: dict[str, str] = {}
        self._inbox = inbox
        self._timeout, self._memory = SIDE_TIMEOUT.get(), SIDE_MEMORY.get()
        self._silence: dict[str, float] = {}
        self._checked_at = time.monotonic()
        fcntl.fcntl(inbox, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(inbox, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def check(self, pids: Mapping[str, int], stopping: bool) -> None:
        """Kill those of these side processes that are silent or too large."""
        now = time.monotonic()
        # If this process was paused, the others may have been too.
        elapsed, self._checked_at = min(now - self._checked_at, 1.0), now
        self._silence = {role: self._silence.get(role, 0.0) + elapsed for role in pids}
        with contextlib.suppress(BlockingIOError):
            while True:
                news, role = self._inbox.recv(256).decode().split()
                if news == "alive":
                    self._silence[role] = 0.0
                else:
                    (self.wanted if news == "wanted" else self.done).add(role)
        timeout = min(self._timeout, _TIMEOUT_WHEN_STOPPING) if stopping else self._timeout
        for role, pid in pids.items():
            if self._silence[role] > timeout:
                self.killed_for[role] = f"it did not respond for {formatting.seconds(timeout)}"
            elif procfs.resident_bytes(pid) > self._memory:
                limit = formatting.size(self._memory)
                self.killed_for[role] = f"it used more than {limit} of memory ({SIDE_MEMORY.variable})"
            if role in self.killed_for:
                system.kill_all([pid])
