"""Jobs: one for each driver."""

from collections.abc import Callable
from typing import Any

from obsray.base import ids
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.nodes import NodeTable
from obsray.runtime.gcs.retention import Retention
from obsray.runtime.gcs.watches import Watches
from obsray.runtime.scheduling import terms
from obsray.telemetry.recorder import clip, event
from obsray.wire.messages.base import Done, Failure, Part
from obsray.wire.messages.cluster import EndJob, ToDriver
from obsray.wire.messages.control import HOLDER_NAMESPACE, FinishJob, StartJob
from obsray.wire.messages.leases import warning
from obsray.wire.requests import Respond

_CLEAR_SECONDS = 3.0
_LATE_NANOSECONDS = 2 * 10**9


class Job(Part):
    """A job's stored record."""

    job_id: str
    driver_id: str
    node_id: str
    label: str
    ended: bool = False
    submission_id: str | None = None
    stopping: bool = False
    cancelled_by: str | None = None
    account: str = ""
    follower: bool = False
    started: int | None = None


class JobTable:
    """Running and recently ended jobs, and the nodes that have yet to clear each. Only the GCS's loop touches it."""

    def __init__(
        self, effects: Effects, nodes: NodeTable, node_timeout: float, on_end: Callable[[str, Failure], None]
    ) -> None:
        self._effects = effects
        self._nodes = nodes
        self._on_end = on_end
        self._jobs = {job.job_id: job for job in effects.load("jobs", Job)}
        self._by_driver = {job.driver_id: job for job in self._jobs.values() if not job.ended}
        self._uncleared: dict[str, set[str]] = {}
        self.watches = Watches(effects, _CLEAR_SECONDS)
        self.forgotten: list[str] = []
        """For the server, which deletes their keys."""
        self._retention = Retention(effects.now, node_timeout)
        for job in self._jobs.values():
            if job.ended:
                self._retention.ended(job.job_id)

    def forget_old(self, has_actors: Callable[[str], bool]) -> None:
        for job_id in self._retention.due():
            if has_actors(job_id):
                self._retention.ended(job_id)
            else:
                del self._jobs[job_id]
                self._effects.forget("jobs", job_id)
                self.forgotten.append(job_id)

    def has_ended(self, job_id: str) -> bool:
        return job_id in self._jobs and self._jobs[job_id].ended

    def running(self) -> list[Job]:
        return list(self._by_driver.values())

    def start(self, request: StartJob) -> None:
        config = request.job
        if config.job_id not in self._jobs:
            job = Job(config.job_id, request.driver_id, config.driver_node, request.label)
            job.account, job.follower = config.terms.account, config.namespace == HOLDER_NAMESPACE
            job.submission_id = request.attributes.get("submission_id")
            self._jobs[job.job_id] = self._by_driver[job.driver_id] = job
            self._move(
                job, "job.running", attributes={**request.attributes, **terms.attributes(config.terms)}
            )

    def expect_stop(self, submission_id: str, cancelled_by: str | None = None) -> None:
        for job in self.running():
            if job.submission_id == submission_id:
                job.stopping, job.cancelled_by = True, job.cancelled_by or cancelled_by
                self._effects.save("jobs", job.job_id, job)

    def cancel(self, job_id: str, user: str) -> bool:
        if (job := self._jobs.get(job_id)) is not None and not job.ended:
            job.cancelled_by = user
            self.finish(FinishJob(job_id))
        return job is not None and job.cancelled_by == user

    def ending_of(self, job_id: str) -> Failure:
        """What the work of a job that has ended is ended with."""
        if (user := self._jobs[job_id].cancelled_by) is None:
            return Failure("JOB_ENDED", "its job ended")
        return Failure("CANCELLED", f"its job was cancelled by {user}", cancelled_by=user)

    def finish(self, request: FinishJob, reply: Respond | None = None) -> None:
        job = self._jobs.get(request.job_id)
        if job is not None and not job.ended:
            job.ended = True
            self._retention.ended(job.job_id)
            if job.cancelled_by is not None:
                request = FinishJob(
                    job.job_id, "STOPPED", Failure("CANCELLED", f"it was cancelled by {job.cancelled_by}")
                )
            elif job.stopping:
                request = FinishJob(job.job_id, "STOPPED", Failure("KILLED", "its submitted job was stopped"))
            elif job.follower and request.failure and request.failure.reason == "DRIVER_DIED":
                request = FinishJob(job.job_id, "STOPPED", request.failure)
            del self._by_driver[job.driver_id]
            failure = request.failure
            attributes = {"traceback": clip(request.traceback)} if request.traceback else None
            if job.cancelled_by is not None:
                attributes = {"cancelled_by": job.cancelled_by}
            cause = failure.fields() if failure else {}
            event_id = self._move(
                job, f"job.{request.state.lower()}", request.ran, attributes=attributes, **cause
            )
            died = failure is not None and failure.reason == "DRIVER_DIED"
            ending = Failure("DRIVER_DIED", "its job's driver died") if died else self.ending_of(job.job_id)
            ending.caused_by = event_id
            self._uncleared[job.job_id] = set(self._nodes.views.live)
            self._nodes.broadcast(EndJob(job.job_id, ending))
            self._on_end(job.job_id, ending)
            self.watches.add(job.job_id, lambda: self._uncleared.pop(request.job_id, None))
        if reply is not None and request.job_id in self._uncleared:
            self.watches.add(request.job_id, lambda: reply(Done()))
        elif reply is not None:
            reply(Done())

    def cleared(self, job_id: str, node_id: str) -> None:
        waiting = self._uncleared.get(job_id, set())
        waiting.discard(node_id)
        if not waiting:
            self.watches.fire(job_id)

    def process_gone(self, worker_id: str, failure: Failure) -> None:
        if (job := self._by_driver.get(worker_id)) is not None:
            self.finish(
                FinishJob(job.job_id, "FAILED", Failure("DRIVER_DIED", failure.message, failure.caused_by))
            )

    def to_driver(self, message: ToDriver) -> None:
        if (job := self._jobs.get(message.job_id)) is not None:
            self._effects.send(job.node_id, message)

    def warn(self, job_id: str, text: str) -> None:
        self.to_driver(ToDriver(job_id, warning(text)))

    def warn_account(self, account: str, text: str) -> None:
        """Every driver that shares that limit."""
        for job in self.running():
            if job.account == account:
                self.warn(job.job_id, f"{text} See `obsray why {ids.short(job.job_id)}`.")

    def _move(self, job: Job, name: str, ran: int | None = None, **fields: Any) -> str:
        """An ending that had to wait for a head or its database is dated back, by how long the job `ran`."""
        made = event(
            name,
            job.job_id,
            label=job.label,
            job_id=job.job_id,
            node_id=job.node_id,
            worker_id=job.driver_id,
            **fields,
        )
        job.started = job.started or made.time
        if ran is not None and made.time - (job.started + ran) > _LATE_NANOSECONDS:
            made.time = job.started + ran
        self._effects.save("jobs", job.job_id, job)
        return self._effects.record(made)
