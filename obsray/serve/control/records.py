"""The controller's stored state. With these records alone, a new controller carries on."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct, field

from obsray.serve.config import HTTPOptions
from obsray.serve.schema import ApplicationStatus, DeploymentStatus, DeploymentStatusTrigger, ReplicaState
from obsray.serve.spec import ApplicationSpec, DeploymentSpec

FORMAT = 1

SERVING = frozenset(
    (ReplicaState.RUNNING, ReplicaState.UPDATING, ReplicaState.RECOVERING, ReplicaState.PENDING_MIGRATION)
)


class Recorder(Protocol):
    """Writes an event and returns its id."""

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
    config_unknown: bool = field(default=False, name="tainted")
    """Its `reconfigure` raised, so its config is unknown."""
    stop_by: float | None = None
    reason: str | None = None
    models: list[str] = []
    changes: int = 0


class Deployment(Struct, kw_only=True):
    """One deployment's target, status and replicas."""

    id: str
    app: str
    app_id: str
    spec: DeploymentSpec
    good: DeploymentSpec | None = None
    """The last spec that was rolled out in full. It serves on if `spec` is given up."""
    wanted: int = 0
    status: DeploymentStatus = DeploymentStatus.UPDATING
    trigger: DeploymentStatusTrigger = DeploymentStatusTrigger.CONFIG_UPDATE_STARTED
    message: str = ""
    rolling: bool = True
    proven: bool = False
    """Whether some replica has come up with `spec`."""
    given_up: bool = False
    deleting: bool = False
    failures: int = 0
    """Starts that have failed in a row."""
    retry_at: float = 0.0
    fault: str = ""
    """What last went wrong with a replica, until the deployment is healthy again."""
    fault_event: str | None = None
    fault_replica: str | None = None
    replicas: dict[str, Replica] = {}
    changes: int = 0
    format: int = FORMAT


class Application(Struct, kw_only=True):
    """One application's target and status."""

    id: str
    spec: ApplicationSpec
    deployed: float
    serving: str
    """The deployment that gets the traffic. A new ingress takes over once the application runs."""
    status: ApplicationStatus = ApplicationStatus.DEPLOYING
    message: str = ""
    changes: int = 0
    format: int = FORMAT


class Settings(Struct, kw_only=True):
    """What Serve was started with."""

    id: str
    http: HTTPOptions
    pack: bool = False
    format: int = FORMAT
