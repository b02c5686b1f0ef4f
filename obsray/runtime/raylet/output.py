"""A worker's output: into the journal, on to its driver, and kept for the account of its death."""

import os
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from obsray.base import system
from obsray.telemetry import recorder
from obsray.telemetry.records import LogRecord
from obsray.wire.loop import Loop
from obsray.wire.messages.leases import Output, Printed

_LONGEST_LINE = 64 << 10
_LAST_LINES = 20
_LAST_LINE_LENGTH = 500


class WorkerOutput:
    """Python's own output arrives as `Printed`, which names its task exactly. What C code and child
    processes write arrives on two pipes, and is credited to the task that the worker last began."""

    def __init__(
        self, loop: Loop, describe: Callable[[], tuple[str, LogRecord]], show: Callable[[Output], None]
    ) -> None:
        self.last_stderr: deque[str] = deque(maxlen=_LAST_LINES)
        self.pid = 0
        self._loop = loop
        self._describe = describe
        self._show = show
        self._pipes: dict[int, tuple[str, bytearray]] = {}

    def open_pipe(self, stream: str) -> int:
        """Returns the end that the worker writes to."""
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._pipes[ours] = (stream, bytearray())
        self._loop.watch(ours, lambda _: self._read(ours))
        return theirs

    def printed(self, message: Printed) -> None:
        for record in message.records:
            if message.store:
                recorder.append(record)
            if record.stream == "stderr" and not system.is_own_frame(record.body):
                self.last_stderr.append(record.body[:_LAST_LINE_LENGTH])
        if message.records:
            lines = [record.body for record in message.records]
            self._show(
                Output(
                    f"({message.label} pid={self.pid})".replace("( ", "("), message.records[0].stream, lines
                )
            )

    def drain(self) -> None:
        """Bounded, since a child of the worker may go on writing."""
        for fd in list(self._pipes):
            for _ in range(16):
                if not self._read(fd):
                    break

    def close(self) -> None:
        self.drain()
        for fd in list(self._pipes):
            self._close(fd)

    def _read(self, fd: int) -> bool:
        stream, pending = self._pipes[fd]
        try:
            data = os.read(fd, _LONGEST_LINE)
        except BlockingIOError:
            return False
        if not data:
            self._close(fd)
            return False
        pending += data
        end = pending.rfind(b"\n") + 1 or (len(pending) if len(pending) >= _LONGEST_LINE else 0)
        self._emit(stream, pending[:end])
        del pending[:end]
        return True

    def _close(self, fd: int) -> None:
        self._emit(*self._pipes.pop(fd))
        self._loop.unwatch(fd)
        os.close(fd)

    def _emit(self, stream: str, data: bytearray) -> None:
        if data:
            label, model = self._describe()
            lines = data.decode(errors="replace").removesuffix("\n").split("\n")
            self.printed(
                Printed(
                    label, [replace(model, time=time.time_ns(), body=line, stream=stream) for line in lines]
                )
            )
