"""`breakpoint()` and post-mortems in a worker: pdb, on a socket that `obsray debug` attaches to."""

import contextlib
import dis
import io
import os
import pdb
import select
import socket
import sys
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from obsray.base import ids
from obsray.telemetry import context, recorder
from obsray.telemetry.catalogue.incidents import DEBUG_HOST
from obsray.telemetry.profiling.frames import storable
from obsray.wire import debugging
from obsray.wire.endpoint import join_host

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

_OWN_CODE = os.path.dirname(__file__)
_CHECK_SECONDS = 0.2


class _Terminal(io.TextIOBase):
    """What pdb reads and writes, on the thread that has stopped. If its client goes, it waits for another."""

    def __init__(self, session: "Session", frame: FrameType, line: int, error: str | None) -> None:
        self._id, self._version, self._token = ids.random_id(8), 0, session.token
        self._task = context.current()
        self._client: socket.socket | None = None
        self._typed = b""
        self._unsent = ""
        host = DEBUG_HOST.get()
        self._listener = session.node.ports.listen(host)
        reachable = session.node.host if host in ("0.0.0.0", "::") else host
        self._label = self._task.label if self._task else storable(frame.f_code.co_qualname)
        self._about = {
            "task": self._task and self._task.task_id,
            "actor": self._task and self._task.actor_id,
            "place": f"{storable(frame.f_code.co_filename)}:{line}",
            "address": join_host(reachable, self._listener.getsockname()[1]),
            "error": error,
        }
        self._record("waiting", **self._about)
        what = f"raised {error}, and waits" if error else "waits"
        print(
            f"obsray: {self._label} {what} for a debugger at {self._about['place']}. "
            f"Run: obsray debug {ids.short(self._id)}",
            file=sys.stderr,
        )

    def write(self, text: str) -> int:
        self._unsent += text.replace(debugging.PROMPT, "\\x00")
        return len(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        """A task that is cancelled quits its debugger."""
        with contextlib.suppress(KeyboardInterrupt):
            prompt = self._unsent.rpartition("\n")[2]
            self._send(debugging.PROMPT)
            while b"\n" not in self._typed and not getattr(self._task, "cancelled", False):
                self._wait_for_input(prompt)
            if b"\n" in self._typed:
                line, _, self._typed = self._typed.partition(b"\n")
                return f"{line.decode(errors='replace')}\n"
        return "quit\n"

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._send("")
            self._listener.close()
            if self._client is not None:
                self._client.close()
            self._record("ended")

    def _wait_for_input(self, prompt: str) -> None:
        poll = select.poll()
        poll.register(self._client or self._listener, select.POLLIN)
        if not poll.poll(_CHECK_SECONDS * 1000):
            return
        if self._client is None:
            with contextlib.suppress(OSError, ValueError):
                self._client = debugging.authenticated(self._listener.accept()[0], self._token, self._id)
                self._record("attached")
                self._send(debugging.PROMPT)
            return
        data = b""
        with contextlib.suppress(OSError):
            data = self._client.recv(1 << 16)
        self._typed += data
        if not data:
            self._client.close()
            self._client, self._typed, self._unsent = None, b"", prompt
            self._record("waiting", **self._about)

    def _send(self, ending: str) -> None:
        if self._client is not None:
            text, self._unsent = self._unsent + ending, ""
            with contextlib.suppress(OSError):
                self._client.sendall(text.encode(errors="backslashreplace"))

    def _record(self, name: str, **attributes: object) -> None:
        self._version += 1
        recorder.record(
            f"breakpoint.{name}", self._id, label=self._label, reason=None if name == "ended" else "BREAKPOINT",
            attributes={"version": self._version, **attributes},
        )  # fmt: skip


class _Debugger(pdb.Pdb):
    """Follows one call, and never the worker's own code or its next call."""

    def __init__(self, terminal: Any, frame: FrameType) -> None:
        super().__init__(stdin=terminal, stdout=terminal, skip=["obsray.*"], nosigint=True, readrc=False)
        self.terminal = terminal
        while frame.f_back is not None and not frame.f_back.f_code.co_filename.startswith(_OWN_CODE):
            frame = frame.f_back
        self._outermost = frame

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            return super().trace_dispatch(frame, event, arg)
        finally:
            if self.quitting or (event == "return" and frame is self._outermost and not _yields(frame)):
                self.clear_all_breaks()
                self.set_continue()

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, current = super().get_stack(f, t)
        first = next((number for number, (frame, _) in enumerate(stack) if frame is self._outermost), 0)
        return stack[first:], max(current - first, 0)

    def set_continue(self) -> None:
        super().set_continue()
        if not self.breaks:
            self.terminal.close()

    def do_quit(self, arg: str) -> bool:
        """Newer Pythons would ask first, or end the process."""
        self.set_quit()
        return True

    do_q = do_exit = do_quit


def _yields(frame: FrameType) -> bool:
    """A generator or a coroutine seems to return each time that it is suspended."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")


def stop_at(session: "Session", frame: FrameType) -> None:
    """The debugger takes over as soon as this returns to `frame`."""
    earlier = getattr(sys.gettrace(), "__self__", None)
    terminal = earlier.terminal if isinstance(earlier, _Debugger) else None
    _Debugger(terminal or _Terminal(session, frame, frame.f_lineno, None), frame).set_trace(frame)


def post_mortem(session: "Session", frames: TracebackType, error: str) -> None:
    last = frames
    while last.tb_next is not None:
        last = last.tb_next
    with _Terminal(session, last.tb_frame, last.tb_lineno, error) as terminal:
        terminal.write(f"{error}\n")
        debugger = _Debugger(terminal, frames.tb_frame)
        debugger.reset()
        debugger.interaction(None, frames)
