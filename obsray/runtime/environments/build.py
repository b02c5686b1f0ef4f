"""One attempt to build an environment: its deadline, the programs that it runs, and its events."""

import contextlib
import math
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from obsray.base import formatting, ids
from obsray.runtime.environments import spec
from obsray.telemetry import metrics, recorder, spans

_LAST_LINES = 25
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[a-z]\?)\S+=\S+")


class SetupFailed(Exception):
    """The environment cannot be built. The message is for its user."""

    event_id: str | None = None
    """Of its `runtime_env.failed`."""


def without_secrets(text: str) -> str:
    """Events are shared and exported, and a URL may carry a password or a signature."""
    return _URL_SECRETS.sub("***", text)


class Build:
    """It is written down only once it has work to do: an environment that is at hand leaves no event."""

    def __init__(self, env: spec.Env, job_id: str | None, cancelled: threading.Event) -> None:
        self._id = ids.random_id()
        self._job_id = job_id
        self._digest = spec.digest(env)
        self._label = "+".join(field for field in env if field not in ("env_vars", "config")) or "env_vars"
        self._timeout = env.get("config", {}).get("setup_timeout_seconds", spec.DEFAULT_TIMEOUT)
        self._deadline = math.inf if self._timeout == -1 else time.monotonic() + self._timeout
        self._cancelled = cancelled
        self._started = time.time_ns()
        self._steps = 0
        self.doing = "preparing"

    @property
    def has_worked(self) -> bool:
        return self._steps > 0

    def step(self, doing: str) -> None:
        self.doing = recorder.clip(without_secrets(doing), 500)
        self._record("runtime_env.running", self.doing)

    def check(self) -> None:
        if self._cancelled.is_set():
            raise SetupFailed(f"The build was stopped while {self.doing}.")
        if time.monotonic() > self._deadline:
            raise SetupFailed(
                f"The runtime environment was not ready after {self._timeout} s, while {self.doing}. "
                "Raise config['setup_timeout_seconds'] if it needs longer."
            )

    def run(self, command: Sequence[str], variables: Mapping[str, str], cwd: Path | None = None) -> str:
        """Run a program to its end and return the end of its output, which a failure also carries."""
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            try:
                problem = self._wait(process)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(max(0, log.seek(0, os.SEEK_END) - 65536))
            output = log.read().decode(errors="replace")
        if problem:
            lines = [line.rstrip() for line in output.splitlines() if line.strip()][-_LAST_LINES:]
            raise SetupFailed(without_secrets("\n".join([problem, *lines])))
        return output

    def _wait(self, process: "subprocess.Popen[bytes]") -> str | None:
        try:
            while process.poll() is None:
                self.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
        except SetupFailed as error:
            return str(error)
        return (
            f"Failed while {self.doing} (exit status {process.returncode}):" if process.returncode else None
        )

    def end(self, error: SetupFailed | None) -> None:
        if error is None and not self.has_worked:
            return
        seconds = (time.time_ns() - self._started) / 1e9
        if error is None:
            state = "finished"
            self._record("runtime_env.finished", f"built in {formatting.seconds(seconds)}")
        elif self._cancelled.is_set():
            state = "stopped"
            self._record("runtime_env.stopped", str(error), "SHUTDOWN")
        else:
            state = "failed"
            error.event_id = self._record("runtime_env.failed", str(error), "RUNTIME_ENV")
        metrics.instrument("obsray_runtime_env_build_seconds").observe(seconds, {"state": state.upper()})
        attributes = {"obsray.entity_id": self._id, "obsray.label": self._label}
        spans.record_span(
            "runtime_env.build", self._started, attributes=attributes, error=str(error) if error else None
        )

    def _record(self, name: str, message: str, reason: str | None = None) -> str | None:
        self._steps += 1
        return recorder.record(
            name, self._id, label=self._label, message=message, reason=reason, job_id=self._job_id,
            attributes={"digest": self._digest, "version": self._steps},
        )  # fmt: skip
