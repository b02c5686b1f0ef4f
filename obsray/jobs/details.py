"""A job as the API describes it: a submission's own state, joined with what events say of drivers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from obsray.jobs.model import DriverInfo, JobDetails, JobStatus, JobType
from obsray.jobs.submission import State
from obsray.wire.messages.control import HOLDER_NAMESPACE

if TYPE_CHECKING:
    from obsray.events import Record
    from obsray.history.readers.history import History


def of_submission(state: State, history: "History") -> JobDetails:
    drivers = _drivers(history, {"submission_id": state.submission_id})
    return _submission(state, drivers, _hosts(history) if drivers else {})


def of_driver(record: "Record", history: "History") -> JobDetails:
    return _driver(record, _hosts(history))


def of_all(states: Sequence[State], history: "History") -> list[JobDetails]:
    hosts = _hosts(history)
    by_submission: dict[str | None, list[Record]] = {}
    for record in _drivers(history, {}):
        by_submission.setdefault(record.attributes.get("submission_id"), []).append(record)
    jobs = [_submission(state, by_submission.get(state.submission_id, []), hosts) for state in states]
    jobs += [_driver(record, hosts) for record in by_submission.get(None, [])]
    return sorted(jobs, key=lambda job: job.start_time or 0)


def _drivers(history: "History", where: dict[str, str]) -> list["Record"]:
    return [
        record
        for record in history.records("job", where=where)
        if record.attributes.get("type") != "submission"
        and record.attributes.get("namespace") != HOLDER_NAMESPACE
    ]


def _hosts(history: "History") -> dict[str | None, str]:
    return {node.entity_id: node.attributes.get("host", "") for node in history.records("node")}


def _submission(state: State, drivers: Sequence["Record"], hosts: dict[str | None, str]) -> JobDetails:
    # An id may be used again once its job is deleted.
    latest = next((record for record in reversed(drivers) if record.started >= state.submitted), None)
    return JobDetails(
        type=JobType.SUBMISSION,
        job_id=latest.entity_id if latest else None,
        submission_id=state.submission_id,
        driver_info=_driver_info(latest, hosts) if latest else None,
        status=state.status,
        entrypoint=state.request.entrypoint,
        message=state.message,
        error_type=state.error_type,
        start_time=_milliseconds(state.submitted),
        end_time=_milliseconds(state.ended),
        metadata=state.request.metadata or {},
        runtime_env=state.request.runtime_env or {},
        driver_node_id=state.node_id,
        driver_exit_code=state.exit_code,
        user=state.request.user,
        priority=latest.attributes.get("priority") if latest else state.request.priority or 0,
        max_resources=latest.attributes.get("max_resources") if latest else state.request.max_resources,
    )


def _driver(record: "Record", hosts: dict[str | None, str]) -> JobDetails:
    return JobDetails(
        type=JobType.DRIVER,
        job_id=record.entity_id,
        driver_info=_driver_info(record, hosts),
        status=JobStatus(record.state or "RUNNING"),
        entrypoint=record.label or "",
        message=record.message,
        start_time=_milliseconds(record.started),
        end_time=_milliseconds(record.ended),
        metadata=record.attributes.get("metadata") or {},
        runtime_env={},
        driver_node_id=record.node_id,
        user=record.attributes.get("user"),
        priority=record.attributes.get("priority"),
        max_resources=record.attributes.get("max_resources"),
    )


def _driver_info(record: "Record", hosts: dict[str | None, str]) -> DriverInfo:
    return DriverInfo(record.entity_id, hosts.get(record.node_id, ""), str(record.attributes.get("pid", "")))


def _milliseconds(nanoseconds: int | None) -> int | None:
    return None if nanoseconds is None else nanoseconds // 1_000_000
