"""Records in Ray's field names. Each can also be read as a dictionary."""

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass
class StateSchema:
    """The base of every record that the state API returns."""

    def __getitem__(self, key: str) -> Any:
        if key not in self.columns():
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)

    def asdict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def columns(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)}


@dataclass
class TaskState(StateSchema):
    task_id: str
    attempt_number: int
    name: str | None
    state: str
    job_id: str | None
    actor_id: str | None
    type: str
    func_or_class_name: str | None
    parent_task_id: str | None
    node_id: str | None
    worker_id: str | None
    worker_pid: int | None
    error_type: str | None
    error_message: str | None
    required_resources: dict[str, float]
    placement_group_id: str | None
    events: list[dict[str, Any]]
    creation_time_ms: int | None
    start_time_ms: int | None
    end_time_ms: int | None
    language: str = "PYTHON"


@dataclass
class ActorState(StateSchema):
    actor_id: str
    class_name: str | None
    state: str
    job_id: str | None
    name: str
    node_id: str | None
    pid: int
    ray_namespace: str | None
    required_resources: dict[str, float]
    death_cause: dict[str, Any] | None
    is_detached: bool
    placement_group_id: str | None
    num_restarts: int
    repr_name: str = ""


@dataclass
class NodeState(StateSchema):
    node_id: str
    node_ip: str | None
    is_head_node: bool
    state: str
    state_message: str | None
    node_name: str | None
    resources_total: dict[str, float]
    labels: dict[str, str]
    start_time_ms: int | None
    end_time_ms: int | None


@dataclass
class JobState(StateSchema):
    job_id: str | None
    submission_id: str | None
    type: str
    status: str
    entrypoint: str | None
    message: str | None
    error_type: str | None
    start_time: int | None
    end_time: int | None
    driver_info: dict[str, Any] | None
    driver_node_id: str | None


@dataclass
class WorkerState(StateSchema):
    worker_id: str
    is_alive: bool
    worker_type: str
    exit_type: str | None
    node_id: str | None
    ip: str | None
    pid: int | None
    exit_detail: str | None
    start_time_ms: int | None
    end_time_ms: int | None


@dataclass
class PlacementGroupState(StateSchema):
    placement_group_id: str
    name: str
    creator_job_id: str | None
    state: str
    bundles: list[dict[str, Any]]
    is_detached: bool


@dataclass
class ObjectState(StateSchema):
    object_id: str
    object_size: int
    task_status: str
    reference_type: str
    call_site: str
    ip: str | None


@dataclass
class RuntimeEnvState(StateSchema):
    runtime_env: dict[str, Any]
    success: bool
    creation_time_ms: float | None
    node_id: str | None
    error: str | None


@dataclass
class ClusterEventState(StateSchema):
    severity: str
    time: str
    source_type: str
    message: str
    event_id: str
    custom_fields: dict[str, Any]
