"""Merged records, put into Ray's fields and states."""

from collections.abc import Sequence
from typing import Any

from obsray.explain.evidence import Event, Evidence, Record
from obsray.util.state import common

_ERROR_TYPES = {
    "EXCEPTION": "TASK_EXECUTION_EXCEPTION",
    **dict.fromkeys(("DEPENDENCY_FAILED", "TIMEOUT"), "TASK_EXECUTION_EXCEPTION"),
    "CANCELLED": "TASK_CANCELLED",
    "RUNTIME_ENV": "RUNTIME_ENV_SETUP_FAILED",
    **dict.fromkeys(("UNSCHEDULABLE", "OUT_OF_PORTS"), "TASK_UNSCHEDULABLE_ERROR"),
    **dict.fromkeys(("KILLED", "OUT_OF_SCOPE"), "ACTOR_DIED"),
    **dict.fromkeys(("JOB_ENDED", "DRIVER_DIED"), "WORKER_DIED"),
    **dict.fromkeys(("PREEMPTED", "DRAINED", "SHUTDOWN", "CLUSTER_LOST"), "NODE_DIED"),
}
_EXIT_TYPES = {
    "OUT_OF_MEMORY": "NODE_OUT_OF_MEMORY",
    "EXCEPTION": "USER_ERROR",
    **dict.fromkeys(
        ("WORKER_DIED", "NODE_DIED", "OWNER_DIED", "DRIVER_DIED", "CLUSTER_LOST"), "SYSTEM_ERROR"
    ),
    **dict.fromkeys(("KILLED", "CANCELLED"), "INTENDED_USER_EXIT"),
}


def _ms(nanoseconds: int | None) -> int | None:
    return None if nanoseconds is None else nanoseconds // 10**6


def _lacks_arguments(records: Sequence[Record], evidence: Evidence) -> set[str]:
    """No event says that arguments have become ready, so their tasks are asked."""
    waiting = {r.entity_id: r.attributes.get("arguments") or [] for r in records if r.state == "PENDING"}
    makers = evidence.several({maker for arguments in waiting.values() for maker in arguments})
    return {
        key for key, arguments in waiting.items() if any(m in makers and makers[m].open for m in arguments)
    }


def _host(node_id: str | None, evidence: Evidence) -> str | None:
    node = evidence.record(node_id or "")
    return node.attributes.get("host") if node else None


def task_type(label: str | None, of_an_actor: bool) -> str:
    if not of_an_actor:
        return "NORMAL_TASK"
    return "ACTOR_CREATION_TASK" if (label or "").endswith(".__init__") else "ACTOR_TASK"


def _task_state(state: str | None, reason: str | None) -> str:
    if state == "PENDING":
        return "PENDING_ARGS_AVAIL" if reason == "DEPENDENCY" else "PENDING_NODE_ASSIGNMENT"
    return "FAILED" if state == "CANCELLED" else state or "NIL"


def tasks(records: Sequence[Record], evidence: Evidence) -> list[common.TaskState]:
    lacking = _lacks_arguments(records, evidence)
    others = evidence.several(
        {key for r in records for key in (r.worker_id, r.attributes.get("actor")) if key}
    )

    def translate(record: Record) -> common.TaskState:
        details = record.attributes
        actor, worker = others.get(details.get("actor") or ""), others.get(record.worker_id or "")
        state = _task_state(record.state, "DEPENDENCY" if record.entity_id in lacking else None)
        if state == "PENDING_NODE_ASSIGNMENT" and actor and actor.state == "ALIVE":
            state = "SUBMITTED_TO_WORKER"
        failed = state == "FAILED"
        began = next((step.time for step in record.transitions if step.state == "RUNNING"), None)
        return common.TaskState(
            task_id=record.entity_id,
            attempt_number=record.attempt or 0,
            name=record.label,
            state=state,
            job_id=record.job_id,
            actor_id=details.get("actor"),
            type=task_type(record.label, "actor" in details),
            func_or_class_name=record.label,
            parent_task_id=details.get("parent"),
            node_id=record.node_id,
            worker_id=record.worker_id,
            worker_pid=worker.attributes.get("pid") if worker else None,
            error_type=_ERROR_TYPES.get(record.reason or "", record.reason) if failed else None,
            error_message=(details.get("traceback") or record.message) if failed else None,
            required_resources=details.get("resources") or {},
            placement_group_id=details.get("placement_group"),
            events=[
                {"state": _task_state(step.state, step.reason), "created_ms": _ms(step.time)}
                for step in record.transitions
            ],
            creation_time_ms=_ms(record.started),
            start_time_ms=_ms(details.get("started") or began),
            end_time_ms=_ms(record.ended),
        )

    return [translate(record) for record in records]


def actors(records: Sequence[Record], evidence: Evidence) -> list[common.ActorState]:
    lacking = _lacks_arguments(records, evidence)

    def translate(record: Record) -> common.ActorState:
        details, state = record.attributes, record.state or ""
        if state == "PENDING":
            state = "DEPENDENCIES_UNREADY" if record.entity_id in lacking else "PENDING_CREATION"
        return common.ActorState(
            actor_id=record.entity_id,
            class_name=details.get("class") or record.label,
            state=state,
            job_id=record.job_id,
            name=details.get("name") or "",
            pid=details.get("pid") or 0,
            node_id=record.node_id if details.get("pid") else None,
            ray_namespace=details.get("namespace"),
            required_resources=details.get("resources") or {},
            is_detached=bool(details.get("detached")),
            death_cause=_death_cause(record) if state == "DEAD" else None,
            placement_group_id=details.get("placement_group"),
            num_restarts=details.get("restarts") or 0,
        )

    return [translate(record) for record in records]


def _death_cause(actor: Record) -> dict[str, Any]:
    if actor.reason == "EXCEPTION":
        text = actor.attributes.get("traceback") or actor.message
        return {"creation_task_failure_context": {"formatted_exception_string": text}}
    reason = "RAY_KILL" if actor.reason == "KILLED" else actor.reason
    return {
        "actor_died_error_context": {
            "actor_id": actor.entity_id,
            "error_message": actor.message,
            "reason": reason,
        }
    }


def nodes(records: Sequence[Record], evidence: Evidence) -> list[common.NodeState]:
    """To Ray a draining node is ALIVE, so `state_message` says that it drains."""
    return [
        common.NodeState(
            node_id=node.entity_id,
            node_ip=details.get("host"),
            is_head_node=bool(details.get("head")),
            state="DEAD" if node.state == "DEAD" else "ALIVE",
            node_name=node.label,
            state_message=None if node.state == "ALIVE" else f"{node.reason or node.state}: {node.message}",
            resources_total=details.get("resources") or {},
            labels=details.get("labels") or {},
            start_time_ms=_ms(node.started),
            end_time_ms=_ms(node.ended) or 0,
        )
        for node in records
        for details in [node.attributes]
    ]


def jobs(records: Sequence[Record], evidence: Evidence) -> list[common.JobState]:
    def translate(job: Record) -> common.JobState:
        submitted = job.attributes.get("type") == "submission"
        driver = {
            "id": job.entity_id,
            "node_ip_address": _host(job.node_id, evidence),
            "pid": str(job.attributes.get("pid")),
        }
        return common.JobState(
            job_id=None if submitted else job.entity_id,
            submission_id=job.attributes.get("submission_id"),
            type="SUBMISSION" if submitted else "DRIVER",
            status=job.state or "",
            entrypoint=job.attributes.get("entrypoint") or job.label,
            message=job.message,
            error_type=job.reason if job.state == "FAILED" else None,
            start_time=_ms(job.started),
            end_time=_ms(job.ended),
            driver_info=None if submitted else driver,
            driver_node_id=job.node_id,
        )

    return [translate(job) for job in records]


def workers(records: Sequence[Record], evidence: Evidence) -> list[common.WorkerState]:
    return [
        common.WorkerState(
            worker_id=worker.entity_id,
            is_alive=worker.open,
            worker_type="WORKER",
            exit_type=None if worker.open else _EXIT_TYPES.get(worker.reason or "", "INTENDED_SYSTEM_EXIT"),
            node_id=worker.node_id,
            ip=_host(worker.node_id, evidence),
            pid=worker.attributes.get("pid"),
            exit_detail=None if worker.open else worker.message,
            start_time_ms=_ms(worker.started),
            end_time_ms=_ms(worker.ended),
        )
        for worker in records
    ]


def placement_groups(records: Sequence[Record], evidence: Evidence) -> list[common.PlacementGroupState]:
    def bundles(group: Record) -> list[dict[str, Any]]:
        placed = group.attributes.get("bundle_nodes") if group.state == "CREATED" else None
        return [
            {
                "bundle_id": {"placement_group_id": group.entity_id, "bundle_index": index},
                "unit_resources": resources,
                "node_id": placed[index] if placed else "",
            }
            for index, resources in enumerate(group.attributes.get("bundles") or ())
        ]

    return [
        common.PlacementGroupState(
            placement_group_id=group.entity_id,
            name=group.label or "",
            creator_job_id=group.job_id,
            state=group.state or "",
            bundles=bundles(group),
            is_detached=bool(group.attributes.get("detached")),
        )
        for group in records
    ]


def objects(records: Sequence[Record], evidence: Evidence) -> list[common.ObjectState]:
    """Those that are in a store now."""
    return [
        common.ObjectState(
            object_id=stored.entity_id,
            object_size=stored.attributes.get("size") or 0,
            task_status="FINISHED",
            reference_type="PINNED_IN_MEMORY",
            call_site="disabled",
            ip=_host(stored.node_id, evidence),
        )
        for stored in records
        if stored.state not in ("FREED", "LOST")
    ]


def runtime_envs(records: Sequence[Record], evidence: Evidence) -> list[common.RuntimeEnvState]:
    return [
        common.RuntimeEnvState(
            runtime_env=build.attributes,
            success=build.state == "FINISHED",
            node_id=build.node_id,
            creation_time_ms=_ms(build.ended and build.ended - build.started),
            error=build.message if build.state == "FAILED" else None,
        )
        for build in records
    ]


def cluster_event(event: Event) -> common.ClusterEventState:
    whole = event.to_dict()
    return common.ClusterEventState(
        severity=event.severity.upper(),
        time=whole["time"],
        source_type=event.source.upper(),
        message=event.message or event.name,
        event_id=event.id,
        custom_fields=whole,
    )
