"""A worker's `sys.stdout` and `sys.stderr`. Each line goes to the raylet with the task that wrote it."""

import io
import sys
import threading
import time

from obsray.runtime.session.session import Session
from obsray.telemetry import active, context, logs
from obsray.telemetry.records import LogRecord
from obsray.wire.messages.leases import Printed

_LONGEST_LINE = 64 << 10
_LINES_A_MESSAGE = 200

label = ""
"""The actor that this worker is."""
unfinished: dict[tuple["_Stream", int], str] = {}
"""What each thread has written to each stream since its last newline."""


class _Stream(io.TextIOWrapper):
    """Stands in for `sys.stdout` or `sys.stderr`, and sends whole lines to the raylet. Any thread may write."""

    def __init__(self, session: Session, stream: str, fd: int) -> None:
        super().__init__(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        self._session = session
        self._stream = stream

    def write(self, text: str) -> int:
        if self._session.ended is not None or not isinstance(text, str):
            return super().write(text)
        key = (self, threading.get_ident())
        *lines, rest = (unfinished.pop(key, "") + text).split("\n")
        if len(rest) >= _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            unfinished[key] = rest
        self.emit(lines)
        return len(text)

    def flush(self) -> None:
        self.end_line(threading.get_ident())

    def end_line(self, thread: int) -> None:
        if (rest := unfinished.pop((self, thread), None)) and self._session.ended is None:
            self.emit([rest])

    def emit(self, lines: list[str]) -> None:
        if not lines:
            return
        session, task, now = self._session, context.current(), time.time_ns()
        actor = session.executor.actor if session.executor else None
        span = active.span()
        about = (
            self._stream, "info", session.job_id, session.worker_id,
            task.task_id if task else None, task.attempt if task else None, actor.actor_id if actor else None,
            span.trace_id if span else None, span.span_id if span else None,
        )  # fmt: skip
        records = [
            LogRecord(
                now, line[start : start + _LONGEST_LINE].encode(errors="backslashreplace").decode(), *about
            )
            for line in lines
            for start in range(0, len(line) or 1, _LONGEST_LINE)
        ]
        name, store = label or (task.label if task else ""), not logs.echoing.get()
        for start in range(0, len(records), _LINES_A_MESSAGE):
            session.tell_raylet(Printed(name, records[start : start + _LINES_A_MESSAGE], store))


def capture(session: Session) -> None:
    sys.stdout, sys.stderr = _Stream(session, "stdout", 1), _Stream(session, "stderr", 2)


def flush_lines(of_all_threads: bool = False) -> None:
    for stream, thread in list(unfinished):
        if of_all_threads or thread == threading.get_ident():
            stream.end_line(thread)
