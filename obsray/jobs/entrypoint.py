"""A job's command while it runs: in the runner on the head, or in an actor that holds its resources."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

import obsray
from obsray.base import current, settings
from obsray.jobs.observability.catalogue import OUTPUT_LIMIT, STOP_GRACE

_KEPT_BYTES = 1 << 20
_PIECE_BYTES = 1 << 18


class JobEntrypoint:
    """Starts a job's command, reads its output, and stops it."""

    def __init__(self) -> None:
        self._keeper: subprocess.Popen[bytes] | None = None

    def start(self, command: str, variables: Mapping[str, str], cwd: str | None, python: str | None) -> None:
        """`python` is what the command should find by that name."""
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **variables}
        env["PATH"] = os.pathsep.join(
            [os.path.dirname(python or sys.executable), env.get("PATH", os.defpath)]
        )
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "obsray.jobs.keeper"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
        assert self._keeper.stdin is not None
        order = {"command": command, "env": env, "cwd": cwd, "grace": STOP_GRACE.get()}
        self._keeper.stdin.write(json.dumps(order).encode() + b"\n")
        self._keeper.stdin.flush()

    def read(self, timeout: float) -> tuple[bytes, int | None]:
        """New output; or, after the last of it, the exit code."""
        assert self._keeper is not None and self._keeper.stdout is not None
        ended = self._keeper.poll() is not None
        if not select.select([self._keeper.stdout], [], [], 0 if ended else timeout)[0]:
            return b"", self._keeper.returncode
        data = os.read(self._keeper.stdout.fileno(), 1 << 16)
        return data, None if data else self._keeper.wait()

    def stop(self) -> None:
        if self._keeper is not None and self._keeper.stdin is not None:
            with contextlib.suppress(OSError):
                self._keeper.stdin.close()


class JobHolder:
    """The actor that holds a command's resources and runs it. Each call may be repeated, by any head's runner."""

    def __init__(self, command: str, variables: Mapping[str, str]) -> None:
        self._command, self._variables = command, variables
        self._entrypoint: JobEntrypoint | None = None
        self._kept, self._end = bytearray(), 0
        """The latest output, for a runner whose predecessor did not store it; and the offset after it."""
        self._asked_at, self._asked_for = 0.0, 0
        self._exit: tuple[int, float] | None = None
        """The exit code, and when it came."""
        self._changed = threading.Condition()

    def locate(self) -> str:
        return obsray.get_runtime_context().get_node_id()

    def read(self, offset: int, timeout: float, stop: bool) -> tuple[int, bytes, tuple[int, float] | None]:
        """Output from `offset` or later, with where it starts; after the last of it, the exit code and its age.

        The first call starts the command.
        """
        self._asked_at = time.monotonic()
        if self._entrypoint is None:
            self._entrypoint = JobEntrypoint()
            assert current.session is not None
            # As this node knows the heads, which stays true when another takes over.
            variables = {**self._variables, "OBSRAY_ADDRESS": current.session.head.addresses}
            self._entrypoint.start(self._command, variables, None, None)
            threading.Thread(target=self._end_when_abandoned, daemon=True).start()
            threading.Thread(target=self._take_output, args=(self._entrypoint,), daemon=True).start()
        if stop:
            self._entrypoint.stop()
        with self._changed:
            self._asked_for = offset
            first = self._end - len(self._kept)
            del self._kept[: max(0, offset - _KEPT_BYTES - first)]
            self._changed.notify_all()
            self._changed.wait_for(lambda: offset < self._end or self._exit, timeout)
            if offset < self._end:
                first = self._end - len(self._kept)
                skipped = max(0, offset - first)
                return first + skipped, bytes(self._kept[skipped : skipped + _PIECE_BYTES]), None
            return self._end, b"", self._exit and (self._exit[0], time.monotonic() - self._exit[1])

    def _take_output(self, entrypoint: JobEntrypoint) -> None:
        """Also while there is no head to ask for it, since a full pipe would stop the command."""
        room = max(OUTPUT_LIMIT.get(), _KEPT_BYTES)
        while self._exit is None:
            data, exit_code = entrypoint.read(1.0)
            with self._changed:
                self._kept += data
                self._end += len(data)
                self._exit = None if exit_code is None else (exit_code, time.monotonic())
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._end - self._asked_for < room)

    def _end_when_abandoned(self) -> None:
        """A detached actor has no owner to end with. The command ends with this process."""
        while (left := self._asked_at + 2 * settings.GCS_TIMEOUT.get() - time.monotonic()) > 0:
            time.sleep(left)
        os._exit(1)
