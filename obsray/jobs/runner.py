"""The process on the head that sees one job through. It needs nothing of the REST server that started it."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from obsray.base import daemon
from obsray.base.daemon import DaemonConfig
from obsray.jobs import registry
from obsray.jobs.model import JobErrorType, JobStatus
from obsray.jobs.observability.catalogue import OUTPUT_LIMIT, START_TIMEOUT
from obsray.jobs.output import OutputWriter
from obsray.jobs.places import InActor, JobFailed, OnHead, Place, release
from obsray.jobs.registry import HeadEnded
from obsray.jobs.submission import State, Submission
from obsray.runtime.environments import spec
from obsray.telemetry import recorder, setup

_POLL = 0.2
_QUEUE_POLL = 2.0
_QUEUED = "It is queued, since other work holds the entrypoint's resources."
_LAST_LINES = 15
_SAVE_OUTPUT_EVERY = 2.0


class Runner:
    """Starts one job, keeps its output, and records how it ends."""

    def __init__(self, config: DaemonConfig, submission: Submission, state: State) -> None:
        self._config = config
        self._submission = submission
        self._state = state
        submission.fetch_output()
        self._output = OutputWriter(submission.folder, OUTPUT_LIMIT.get())
        self._saved, self._saving = self._output.offset, threading.Lock()
        self._stopped_for: str | None = None

    def cluster_is_ending(self) -> None:
        self._stopped_for = self._stopped_for or "SHUTDOWN"

    def run(self) -> None:
        """Raises `HeadEnded` if the job is left to the next head."""
        state = self._state
        place: Place = (InActor if state.request.placement() else OnHead)(
            self._config, state, self._variables()
        )
        if self._submission.registry is not None:
            threading.Thread(target=self._keep_saving_output, daemon=True).start()
        try:
            if state.status is JobStatus.RUNNING or self._wait_for_start(place):
                state.exit_code = self._follow(place)
            self._save_output()
            self._end()
        except JobFailed as failure:
            self._output.write(f"{failure}\n".encode())
            self._save_output()
            state.error_type = failure.error_type
            self._submission.move(state, JobStatus.FAILED, str(failure), failure.reason, failure.caused_by)
        finally:
            if state.status.is_terminal() and not self._config.head_ending():
                release(self._config, place.actor_id)
            place.close()

    def _keep_saving_output(self) -> None:
        with contextlib.suppress(HeadEnded):
            while True:
                time.sleep(_SAVE_OUTPUT_EVERY)
                self._save_output()

    def _save_output(self) -> None:
        with self._saving:
            if self._submission.registry is not None and (offset := self._output.offset) != self._saved:
                self._submission.registry.save_output(self._submission.folder)
                self._saved = offset

    def _variables(self) -> dict[str, str]:
        request, name = self._state.request, self._state.submission_id
        metadata = {"job_submission_id": name, "job_name": name, **(request.metadata or {})}
        job = {"submission_id": name, "runtime_env": request.runtime_env or {}, "metadata": metadata}
        job |= self._state.terms_for_drivers()
        address, token = self._config.head.address, self._config.token
        return {
            "OBSRAY_ADDRESS": address,
            "OBSRAY_TOKEN": token,
            "OBSRAY_USER": request.user or "",
            "OBSRAY_JOB_CONFIG": json.dumps(job),
        }

    def _should_stop(self) -> bool:
        if self._stopped_for is None and self._submission.stop_path.exists():
            self._stopped_for = "KILLED"
        if (ending := self._config.head_ending()) == "head":
            raise HeadEnded
        if ending:
            self.cluster_is_ending()
        return self._stopped_for is not None

    def _wait_for_start(self, place: Place) -> bool:
        """RUNNING is stored before the command starts, so a job that the next head finds PENDING has never run."""
        state, limit = self._state, START_TIMEOUT.get()
        if not state.request.placement() and (env := state.request.runtime_env or {}).keys() - {"env_vars"}:
            message = "Its runtime environment is being built."
            self._submission.move(
                state, JobStatus.PENDING, message, "RUNTIME_ENV", runtime_env=spec.digest(env)
            )
        deadline, next_look = time.monotonic() + limit, 0.0
        while not self._should_stop():
            node_id = place.ready(_POLL)
            if place.actor_id != state.actor_id:
                state.actor_id = place.actor_id
                message = "It waits for a node with the entrypoint's resources."
                self._submission.move(
                    state, JobStatus.PENDING, message, "RESOURCES_BUSY", actor=place.actor_id
                )
            if node_id:
                state.node_id = node_id
                self._submission.move(state, JobStatus.RUNNING, "The entrypoint is running.")
                return True
            if place.actor_id and time.monotonic() > min(next_look, deadline):
                next_look = time.monotonic() + _QUEUE_POLL
                if self._is_queued(place):
                    deadline = time.monotonic() + limit
            if place.actor_id and time.monotonic() > deadline:
                message = (
                    f"No node had the entrypoint's resources within {limit:g} s ({START_TIMEOUT.variable})."
                )
                raise JobFailed(message, "UNSCHEDULABLE", JobErrorType.JOB_SUPERVISOR_ACTOR_START_TIMEOUT)
        return False

    def _is_queued(self, place: Place) -> bool:
        """Whether it only waits its turn, which it may do for any length of time."""
        wait = place.wait()
        if wait is None or wait.reason not in ("RESOURCES_BUSY", "JOB_LIMIT"):
            return False
        if self._state.message != _QUEUED:
            self._submission.move(self._state, JobStatus.PENDING, _QUEUED, wait.reason, actor=place.actor_id)
        return True

    def _follow(self, place: Place) -> int | None:
        while True:
            start, data, exit_code = place.read(self._output.offset, _POLL)
            if data:
                self._output.skip_to(start)
                self._output.write(data)
            if exit_code is not None:
                return exit_code
            if self._should_stop():
                place.stop()
                if place.actor_id and self._config.head_ending():
                    return None  # Its node ends with the cluster, and may no longer answer.

    def _end(self) -> None:
        state, move = self._state, self._submission.move
        if self._stopped_for == "KILLED":
            self._submission.end_as_asked(state)
        elif self._stopped_for:
            move(state, JobStatus.STOPPED, "Its cluster was shut down.", self._stopped_for)
        elif state.exit_code == 0:
            move(state, JobStatus.SUCCEEDED, "The entrypoint exited with code 0.")
        else:
            state.error_type = JobErrorType.JOB_ENTRYPOINT_COMMAND_ERROR
            lines = self._output.tail.decode(errors="replace").splitlines()[-_LAST_LINES:]
            message = (
                f"The entrypoint exited with code {state.exit_code}{_signal_named(state.exit_code or 0)}."
            )
            move(
                state,
                JobStatus.FAILED,
                "\n".join([message + " Its last lines:" * bool(lines), *lines]),
                "EXIT_CODE",
            )


def _signal_named(exit_code: int) -> str:
    names = {128 + number: number.name for number in signal.Signals}
    return f" ({names[exit_code]})" if exit_code in names else ""


def main() -> None:
    config = daemon.read_config()
    submission = Submission(Path(sys.argv[1]), registry.of(config))
    state = submission.load()
    assert state is not None
    os.environ["OBSRAY_TOKEN"] = config.token
    sys.argv[:] = [f"resources of {state.submission_id}"]
    setup.open_daemon_journal(config.folder, config.node_id, "jobs", state.entity_id)
    try:
        with contextlib.suppress(HeadEnded):
            runner = Runner(config, submission, state)
            daemon.on_stop(runner.cluster_is_ending)
            runner.run()
    finally:
        recorder.close_journal()


if __name__ == "__main__":
    main()
