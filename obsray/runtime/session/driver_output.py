"""Recording what a driver prints, as a worker's output is.

`sys.stdout` and `sys.stderr` stay the objects that they were. Only their `write` is wrapped, so code that kept
a stream from before `init`, or that asks whether it is a terminal, sees no difference.
"""

import contextlib
import sys
import threading
import time
from typing import Any

from obsray.telemetry import active, logs
from obsray.telemetry.journal import Journal
from obsray.telemetry.records import LogRecord

_LONGEST_LINE = 64 << 10


class Recorded:
    """One stream's `write`. Any thread may call it."""

    def __init__(self, journal: Journal, name: str, token: str) -> None:
        self._secret = f"token={token}"
        """`init` prints a link to the dashboard, and a history must be safe to hand on."""
        self._journal, self._name, self._stream = journal, name, getattr(sys, name)
        self._unfinished: dict[int, str] = {}
        self._closed = False
        # A stream may be `None`, or take no attributes.
        with contextlib.suppress(AttributeError, TypeError):
            self._write, self._own = self._stream.write, vars(self._stream).get("write")
            if not (
                isinstance(self._own, Recorded) and self._own._journal is journal
            ):  # Both may be one stream.
                self._stream.write = self

    def __call__(self, text: Any) -> Any:
        written = self._write(text)
        if isinstance(text, str) and not self._closed and not logs.echoing.get():
            thread = threading.get_ident()
            *lines, rest = (self._unfinished.pop(thread, "") + text).split("\n")
            if len(rest) >= _LONGEST_LINE:
                lines.append(rest)
            elif rest:
                self._unfinished[thread] = rest
            self.record(lines)
        return written

    def record(self, lines: list[str]) -> None:
        span = active.span()
        for line in (line.replace(self._secret, "token=***") for line in lines):
            for start in range(0, len(line) or 1, _LONGEST_LINE):
                record = LogRecord(time.time_ns(), line[start : start + _LONGEST_LINE], self._name)
                if span is not None:
                    record.trace_id, record.span_id = span.trace_id, span.span_id
                self._journal.append(record)

    def close(self) -> None:
        """If something has wrapped this in turn, it stays, and only passes text on."""
        self._closed = True
        self.record(list(self._unfinished.copy().values()))
        if getattr(self._stream, "write", None) is self:
            if self._own is None:
                del self._stream.write
            else:
                self._stream.write = self._own
