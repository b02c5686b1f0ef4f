"""One submitted job's folder on the head, which outlives both the REST server and the job's runner.

state.json   `State`. Only the holder of the lock writes it.
lock         Locked by the runner for as long as it lives.
stop         Asks the runner to stop the job. It holds the user who cancelled it, if any.
output.N     What the entrypoint printed.
output-owed  An earlier head's copy of the output has yet to be fetched from the registry.
"""

import fcntl
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from obsray.base import layout
from obsray.jobs.model import JobErrorType, JobRequest, JobStatus
from obsray.runtime.scheduling import terms
from obsray.telemetry import metrics, recorder, spans
from obsray.wire.messages.base import Terms

if TYPE_CHECKING:
    from obsray.jobs.registry import Registry


class State(msgspec.Struct):
    """What is stored of a submitted job."""

    submission_id: str
    entity_id: str
    """Its id in events."""
    request: JobRequest
    submitted: int
    status: JobStatus = JobStatus.PENDING
    message: str = ""
    error_type: JobErrorType | None = None
    ended: int | None = None
    node_id: str | None = None
    exit_code: int | None = None
    format: int = 1
    reason: str | None = None
    actor_id: str | None = None
    """The actor that holds its resources."""
    epoch: int = 1
    """That of the head which last ran it."""
    request_key: str | None = None
    """Tells a request that is sent again from another with the same `submission_id`."""
    started: int | None = None
    """When its command started."""

    def terms(self) -> Terms:
        request = self.request
        limits = terms.check_limits(request.max_resources)
        return Terms(request.user or "", request.priority or 0, limits, self.entity_id)

    def terms_for_drivers(self) -> dict[str, Any]:
        """Their part of `OBSRAY_JOB_CONFIG`."""
        asked = {name: getattr(self.request, name) for name in ("user", "priority", "max_resources")}
        return {**asked, "account": self.entity_id}


class Submission:
    """Reads and changes the stored state of one submitted job."""

    def __init__(self, folder: Path, registry: "Registry | None" = None) -> None:
        self.folder = folder
        self.registry = registry
        self.output_owed_path = folder / "output-owed"
        self.lock_path = folder / "lock"
        self.stop_path = folder / "stop"

    def load(self) -> State | None:
        return layout.read_json(self.folder / "state.json", State)

    def write(self, state: State) -> None:
        layout.write_json(self.folder / "state.json", state)

    def fetch_output(self) -> None:
        if self.registry is not None and self.output_owed_path.exists():
            self.registry.restore_output(self.folder)
            self.output_owed_path.unlink(missing_ok=True)

    def current(self, on_abandoned: Callable[[State], bool] = lambda _: True) -> State | None:
        """The state, after ending a job whose runner died without a word, if `on_abandoned` agrees."""
        state = self.load()
        if state is None or state.status.is_terminal():
            return state
        try:
            with open(self.lock_path) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                state = self.load()
                if state is not None and not state.status.is_terminal() and on_abandoned(state):
                    errors = (self.folder / "runner.err").read_text(errors="replace")[-2000:]
                    state.error_type = JobErrorType.JOB_SUPERVISOR_ACTOR_DIED
                    message = f"The process that ran the job died, and the job with it. {errors}".strip()
                    self.move(state, JobStatus.FAILED, message, "DRIVER_DIED")
        except (BlockingIOError, FileNotFoundError):
            pass
        return state

    def move(
        self,
        state: State,
        status: JobStatus,
        message: str,
        reason: str | None = None,
        caused_by: str | None = None,
        **more: Any,
    ) -> None:
        """The one way that a status changes: in the registry, then as an event, and only then for all to see."""
        state.status, state.message, state.reason = status, message, reason
        if status.is_terminal():
            state.ended = state.ended or time.time_ns()
        elif status is JobStatus.RUNNING:
            state.started = state.started or time.time_ns()
        if self.registry is not None:
            self.registry.put("state", self.folder, msgspec.json.encode(state))
        self.announce(state, caused_by, **more)
        self.write(state)

    def end_as_asked(self, state: State) -> None:
        if user := self.stop_path.read_text("utf-8"):
            self.move(
                state, JobStatus.STOPPED, f"The job was cancelled by {user}.", "CANCELLED", cancelled_by=user
            )
        else:
            self.move(state, JobStatus.STOPPED, "The job was stopped.", "KILLED")

    def announce(self, state: State, caused_by: str | None = None, **more: Any) -> None:
        """The event has the time of the start or the end, even if a later head is the one to write it."""
        status, message = state.status, state.message
        attributes = {"type": "submission", "submission_id": state.submission_id, **more}
        attributes |= terms.attributes(state.terms())
        if state.exit_code is not None:
            attributes["exit_code"] = state.exit_code
        made = recorder.event(
            f"job.{status.lower()}",
            state.entity_id,
            label=state.submission_id,
            reason=state.reason,
            message=message,
            caused_by=caused_by,
            attributes=attributes,
            job_id=state.entity_id,
            node_id=state.node_id,
        )
        made.time = state.ended or state.started or made.time
        if (journal := recorder.journal()) is not None:
            journal.append_named(made)
        if status.is_terminal():
            metrics.instrument("obsray_job_submissions_total").add(1, {"state": str(status)})
            error = message if status is JobStatus.FAILED else None
            spans.record_span(
                "job", state.submitted, attributes={"obsray.label": state.submission_id}, error=error
            )
