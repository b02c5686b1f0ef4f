"""What the Jobs API sends and receives. Field names and values are Ray's."""

import enum
from typing import Annotated, Any

import msgspec

from obsray.base import resources

_Amount = Annotated[float, msgspec.Meta(ge=0)]


class NoSuchJob(LookupError):
    pass


class JobStatus(enum.StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    def is_terminal(self) -> bool:
        return self not in (JobStatus.PENDING, JobStatus.RUNNING)


class JobType(enum.StrEnum):
    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"


class JobErrorType(enum.StrEnum):
    RUNTIME_ENV_SETUP_FAILURE = "RUNTIME_ENV_SETUP_FAILURE"
    JOB_SUPERVISOR_ACTOR_START_TIMEOUT = "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    JOB_SUPERVISOR_ACTOR_START_FAILURE = "JOB_SUPERVISOR_ACTOR_START_FAILURE"
    JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE = "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"
    JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE = "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE"
    JOB_SUPERVISOR_ACTOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
    JOB_ENTRYPOINT_COMMAND_START_ERROR = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    JOB_ENTRYPOINT_COMMAND_ERROR = "JOB_ENTRYPOINT_COMMAND_ERROR"


class JobRequest(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The body of a request to submit a job."""

    entrypoint: str
    submission_id: str | None = None
    job_id: str | None = None
    """An older name of `submission_id`."""
    runtime_env: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    entrypoint_num_cpus: _Amount | None = None
    entrypoint_num_gpus: _Amount | None = None
    entrypoint_memory: _Amount | None = None
    entrypoint_resources: dict[str, _Amount] | None = None
    entrypoint_label_selector: dict[str, str] | None = None
    user: str | None = None
    """This field and the next two are obsray's own. Without a user, the job is that of whoever started the head."""
    priority: int | None = None
    max_resources: dict[str, _Amount] | None = None

    def amounts(self) -> resources.Amounts:
        """What the entrypoint itself holds."""
        own = {
            "CPU": self.entrypoint_num_cpus,
            "GPU": self.entrypoint_num_gpus,
            "memory": self.entrypoint_memory,
        }
        return resources.to_units(
            {name: each or 0 for name, each in own.items()} | (self.entrypoint_resources or {})
        )

    def placement(self) -> dict[str, Any]:
        """Options for the actor that holds the entrypoint's resources; empty if it runs on the head."""
        names = ("num_cpus", "num_gpus", "memory", "resources", "label_selector")
        return {name: value for name in names if (value := getattr(self, f"entrypoint_{name}"))}


class DriverInfo(msgspec.Struct):
    """Which driver a job started, and where."""

    id: str
    node_ip_address: str
    pid: str


class JobDetails(msgspec.Struct, kw_only=True):
    """Times are Unix milliseconds."""

    type: JobType
    job_id: str | None = None
    """The job of its latest driver, once one has connected."""
    submission_id: str | None = None
    driver_info: DriverInfo | None = None
    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: str | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None
    driver_agent_http_address: str | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None
    user: str | None = None
    priority: int | None = None
    max_resources: dict[str, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    model_dump = to_dict


class Output(msgspec.Struct):
    """A piece of a job's output."""

    logs: str
    offset: int
    """Where the next piece starts."""
    ended: bool
    """The job has ended, and this is the last piece."""
