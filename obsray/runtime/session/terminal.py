"""Showing workers' output on the driver, without ever making the driver wait for whoever reads it."""

import contextlib
import queue
import select
import sys
import threading
import time
from typing import TextIO

from obsray.base.terminal import safe
from obsray.telemetry import logs
from obsray.wire.messages.leases import Output, lines_not_shown

_BACKLOG_BYTES = 32 << 20
_PIECE = select.PIPE_BUF // 4
"""Characters that a pipe with any room takes at once, in any encoding."""
_PATIENCE_SECONDS = 3.0


class Terminal:
    """Lines on their way to the driver's streams. The I/O thread adds them; a thread of its own writes them."""

    def __init__(self) -> None:
        self._outputs: queue.SimpleQueue[Output | None] = queue.SimpleQueue()
        self._added = self._written = 0  # one writer each
        self._withheld = 0
        self._closed_at: float | None = None
        self._thread = threading.Thread(target=self._run, name="obsray-output", daemon=True)
        self._thread.start()

    def show(self, output: Output) -> None:
        if self._added - self._written > _BACKLOG_BYTES:
            self._withheld += len(output.lines)
            return
        self._admit_withheld()
        self._add(output)

    def close(self) -> None:
        """Write what is left, for as long as somebody goes on reading."""
        self._admit_withheld()
        self._closed_at = time.monotonic()
        self._outputs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _add(self, output: Output) -> None:
        self._added += _size(output)
        self._outputs.put(output)

    def _admit_withheld(self) -> None:
        if self._withheld:
            self._add(lines_not_shown(self._withheld))
            self._withheld = 0

    def _run(self) -> None:
        logs.echoing.set(True)  # These lines are in the history already, as their workers'.
        unread: set[bool] = set()
        skipped = 0
        while (output := self._outputs.get()) is not None:
            is_stdout = output.stream == "stdout"
            if is_stdout in unread or not self._write(output):
                unread.add(is_stdout)
                skipped += len(output.lines)
            self._written += _size(output)
        if skipped and False not in unread:
            self._write(lines_not_shown(skipped))

    def _write(self, output: Output) -> bool:
        """False if the session has ended and nobody reads."""
        stream = sys.stdout if output.stream == "stdout" else sys.stderr
        prefix, encoding = safe(output.prefix), getattr(stream, "encoding", None) or "utf-8"
        text = "".join(f"{prefix} {safe(line, lines=True)}\n" for line in output.lines)
        text, start = text.encode(encoding, "backslashreplace").decode(encoding), 0
        # Without a terminal any more, the lines are still in the history.
        with contextlib.suppress(Exception):
            while start < len(text):
                if not self._has_room(stream):
                    return False
                end = text.rfind("\n", start, start + _PIECE) + 1 or start + _PIECE
                stream.write(text[start:end])
                stream.flush()
                start = end
        return True

    def _has_room(self, stream: TextIO) -> bool:
        """A write that blocked would hold the stream's lock, which Python needs in order to exit."""
        poll, since = select.poll(), time.monotonic()
        try:
            poll.register(stream.fileno(), select.POLLOUT)
        except (AttributeError, OSError, ValueError):
            return True
        while not poll.poll(100):
            if self._closed_at and time.monotonic() - max(since, self._closed_at) > _PATIENCE_SECONDS:
                return False
        return True


def _size(output: Output) -> int:
    return sum(map(len, output.lines)) + 64 * len(output.lines)
