"""The controller's stored state. With these records alone, a new controller carries on.

An application is one record, with its deployments and the events that their last changes caused. So a
controller that is killed has stored all of a step or none of it.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from obsray.serve.canary import Tally
from obsray.serve.config import HTTPOptions
from obsray.serve.schema import (
    ApplicationStatus,
    DeploymentStatus,
    DeploymentStatusTrigger,
    ReplicaState,
    VersionState,
)
from obsray.serve.spec import ApplicationSpec, DeploymentSpec, digest

FORMAT = 2

SERVING = frozenset(
    (ReplicaState.RUNNING, ReplicaState.UPDATING, ReplicaState.RECOVERING, ReplicaState.PENDING_MIGRATION)
)


class Recorder(Protocol):
    """Takes an event, and returns an id for a later one's `caused_by`."""

    def __call__(
        self,
        name: str,
        entity_id: str,
        *,
        label: str,
        reason: str | None = None,
        message: str | None = None,
        caused_by: str | None = None,
        severity: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        node_id: str | None = None,
    ) -> str | None: ...


class PendingEvent(Struct):
    """An event that is to be written once the change that it tells of has been stored."""

    id: str
    name: str
    entity_id: str
    fields: dict[str, Any]


def recorder(unwritten: list[PendingEvent], new_id: Callable[[], str]) -> Recorder:
    def record(name: str, entity_id: str, **fields: Any) -> str:
        unwritten.append(PendingEvent(new_id(), name, entity_id, fields))
        return unwritten[-1].id

    return record


class Replica(Struct, kw_only=True):
    """One replica's state, stored inside its deployment's record."""

    id: str
    spec: DeploymentSpec
    """What it runs or, while it starts or updates, is about to."""
    rank: int
    created: float
    state: ReplicaState = ReplicaState.STARTING
    launched: bool = False
    planned_node: str | None = None
    actor_id: str | None = None
    node_id: str | None = None
    pid: int | None = None
    served: bool = False
    """Whether it has been given traffic, and so must be drained before it stops."""
    ready_as: str = ""
    """The variant that it answers as. Empty while it starts or takes a `user_config`, or if that raised."""
    stuck: bool = False
    """It still ran a request when that request's version ended, so it can take no other `user_config`."""
    stop_by: float | None = None
    reason: str | None = None
    models: list[str] = []
    changes: int = 0


class Deployment(Struct, kw_only=True):
    """One deployment's target, status and replicas. During a deploy these are of several variants."""

    id: str
    app: str
    app_id: str
    spec: DeploymentSpec
    """What it aims for, or last aimed for."""
    wanted: int = 0
    enough: int | None = None
    """How many replicas complete a deploy, if that is fewer than `wanted`."""
    given_way: int = 0
    """Old replicas that this deploy has stopped or reconfigured, and that must not be started again."""
    status: DeploymentStatus = DeploymentStatus.UPDATING
    trigger: DeploymentStatusTrigger = DeploymentStatusTrigger.CONFIG_UPDATE_STARTED
    message: str = ""
    rolling: bool = True
    config_refused: bool = False
    """Whether a `reconfigure` has raised for `spec`."""
    rejected: str = ""
    """Why the application's last deploy failed, if this deployment was the cause."""
    deleting: bool = False
    failures: dict[str, int] = {}
    """Starts that have failed in a row, by variant."""
    retry_at: dict[str, float] = {}
    crashes: int = 0
    """Replicas in a row that failed before they had lived long."""
    fault: str = ""
    """What last went wrong with a replica, until the deployment is healthy again."""
    fault_event: str | None = None
    fault_replica: str | None = None
    replicas: dict[str, Replica] = {}
    changes: int = 0


class Version(Struct, kw_only=True):
    """One deploy of an application."""

    number: int
    spec: ApplicationSpec
    deployed: float
    changes: list[str] = []
    previous: int | None = None
    """The version that a rollback from this one restores."""
    state: VersionState = VersionState.DEPLOYING
    message: str = ""
    active: bool = True
    """Whether requests may still run in it."""
    share: float = 0.0
    """Of the new requests."""
    opened: bool = False
    """Whether it has had a share since it became active."""
    closed_at: int | None = None
    """The epoch from which it gets no new requests. It stays active until it has finished the others."""
    counts: dict[str, int] = {}
    """Each deployment's number of replicas when a newer version began to take over."""

    @property
    def digest(self) -> str:
        return digest(self.spec.ingress, sorted(spec.variant for spec in self.spec.deployments))

    @property
    def tag(self) -> str:
        return f"{self.number}:{self.digest}"


class Trial(Struct, kw_only=True):
    """A canary's trial, from the deploy until the verdict."""

    id: str
    began: float | None = None
    """When it got its share."""
    tallies: dict[str, dict[str, dict[str, Tally]]] = {}
    """By the deployment that was called, the caller, and the version's tag."""


class Failure(Struct, kw_only=True):
    """Why the last deploy failed. The next deploy clears it."""

    version: int
    reason: str
    message: str
    time: float
    deployment: str | None = None
    """The id of the deployment that was the cause."""
    event: str | None = None


class Application(Struct, kw_only=True):
    """One application's versions, deployments and status."""

    id: str
    name: str
    versions: list[Version] = []
    """The recent ones, oldest first."""
    current: int | None = None
    """The last version that was deployed in full."""
    candidate: int | None = None
    """The version that is being deployed."""
    epoch: int = 1
    cut_short: list[str] = []
    trial: Trial | None = None
    failure: Failure | None = None
    deployments: dict[str, Deployment] = {}
    status: ApplicationStatus = ApplicationStatus.DEPLOYING
    message: str = ""
    gone: bool = False
    changes: int = 0
    unwritten: list[PendingEvent] = []
    format: int = FORMAT


class Settings(Struct, kw_only=True):
    """What Serve was started with, and which proxies it has."""

    id: str
    http: HTTPOptions
    pack: bool = False
    proxies: dict[str, str] = {}
    """By node id, the entity id of each proxy that has not been recorded as stopped."""
    stopped_proxies: int = 0
    unwritten: list[PendingEvent] = []
    format: int = FORMAT
