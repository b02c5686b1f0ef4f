"""A remote driver's journal, whose files are on the head. Records wait here until the I/O thread sends them."""

import threading
from collections.abc import Callable

from obsray.telemetry.journal import Journal, framed
from obsray.telemetry.records import Record, Writer


class RemoteJournal(Journal):
    """Any thread, finalizer or signal handler may append. The proxy writes the records in the same order."""

    is_local = False

    def __init__(self, writer: Writer, send_soon: Callable[[], object]) -> None:
        self.writer = writer
        self._send_soon = send_soon
        self._lock = threading.RLock()
        self._records: list[bytes] = []
        self._taken = 0
        self._due = self._closed = False

    def append(self, record: Record) -> None:
        self._add(framed(record))

    def append_named(self, record: Record) -> str | None:
        data = framed(record)
        # A finalizer may have stopped the lock's holder, and be waiting for this thread.
        if threading.current_thread() is threading.main_thread():
            with self._lock:
                return self._add_named(data)
        if not self._lock.acquire(timeout=1.0):
            self._add(data)
            return None
        try:
            return self._add_named(data)
        finally:
            self._lock.release()

    def take(self) -> list[bytes] | None:
        """For the I/O thread: the records that wait, or `None` if it has to ask again."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            self._due = False
            records = self._records[:]
            del self._records[: len(records)]
            self._taken += len(records)
            return records
        finally:
            self._lock.release()

    def close(self) -> None:
        self._closed = True

    abandon = close

    def _add(self, data: bytes) -> None:
        if not self._closed:
            self._records.append(data)
            if not self._due:
                self._due = True
                self._send_soon()

    def _add_named(self, data: bytes) -> str | None:
        start = len(self._records)
        self._add(data)
        for index in range(start, len(self._records)):
            if self._records[index] is data:
                return f"{self.writer.id}:{self._taken + index + 1}"
        return None
