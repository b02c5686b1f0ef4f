"""The states of Serve's parts, and what `serve.status()` returns."""

import dataclasses
import enum


class _Named(enum.StrEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    def __repr__(self) -> str:
        return repr(self.value)


class ReplicaState(_Named):
    STARTING = enum.auto()
    UPDATING = enum.auto()
    RECOVERING = enum.auto()
    RUNNING = enum.auto()
    PENDING_MIGRATION = enum.auto()
    STOPPING = enum.auto()
    STOPPED = enum.auto()


class DeploymentStatus(_Named):
    UPDATING = enum.auto()
    HEALTHY = enum.auto()
    UNHEALTHY = enum.auto()
    DEPLOY_FAILED = enum.auto()
    UPSCALING = enum.auto()
    DOWNSCALING = enum.auto()


class DeploymentStatusTrigger(_Named):
    UNSPECIFIED = enum.auto()
    CONFIG_UPDATE_STARTED = enum.auto()
    CONFIG_UPDATE_COMPLETED = enum.auto()
    UPSCALE_COMPLETED = enum.auto()
    DOWNSCALE_COMPLETED = enum.auto()
    AUTOSCALING = enum.auto()
    REPLICA_STARTUP_FAILED = enum.auto()
    HEALTH_CHECK_FAILED = enum.auto()
    DELETING = enum.auto()


class ApplicationStatus(_Named):
    NOT_STARTED = enum.auto()
    DEPLOYING = enum.auto()
    DEPLOY_FAILED = enum.auto()
    RUNNING = enum.auto()
    UNHEALTHY = enum.auto()
    DELETING = enum.auto()


class ProxyStatus(_Named):
    STARTING = enum.auto()
    HEALTHY = enum.auto()
    UNHEALTHY = enum.auto()
    DRAINING = enum.auto()


@dataclasses.dataclass
class DeploymentStatusOverview:
    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    replica_states: dict[ReplicaState, int]
    message: str
    target_num_replicas: int


@dataclasses.dataclass
class ApplicationStatusOverview:
    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]
    route_prefix: str | None
    version: int | None = None
    """The last version that was deployed in full."""


class VersionState(_Named):
    DEPLOYING = enum.auto()
    CANARY = enum.auto()
    CURRENT = enum.auto()
    REPLACED = enum.auto()
    FAILED = enum.auto()
    ABANDONED = enum.auto()


@dataclasses.dataclass
class VersionOverview:
    """One line of `obsray serve versions`."""

    version: int
    state: VersionState
    deployed_time_s: float
    share: float
    changes: list[str]
    message: str


@dataclasses.dataclass
class ServeStatus:
    proxies: dict[str, ProxyStatus] = dataclasses.field(default_factory=dict)
    applications: dict[str, ApplicationStatusOverview] = dataclasses.field(default_factory=dict)
    target_capacity: float | None = None
