"""A job's command while it runs: in the runner on the head, or in an actor that holds its resources."""

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Mapping

from obsray.jobs.observability.catalogue import STOP_GRACE
from obsray.telemetry import recorder


class JobEntrypoint:
    """Starts a job's command, reads its output, and stops it."""

    def __init__(self) -> None:
        self._keeper: subprocess.Popen[bytes] | None = None

    def start(
        self, command: str, variables: Mapping[str, str], cwd: str | None, python: str | None
    ) -> str | None:
        """Returns this node's id, when in an actor. `python` is what the command should find by that name."""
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
        writer = recorder.journal()
        return writer.writer.node_id if writer else None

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
