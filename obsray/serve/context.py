"""Which replica and which request the calling code runs in."""

import dataclasses
from contextvars import ContextVar
from typing import Any, Protocol

from obsray.serve.exceptions import RayServeException

DEFAULT_APP = "default"


@dataclasses.dataclass(frozen=True)
class DeploymentID:
    name: str
    app_name: str = DEFAULT_APP

    def __str__(self) -> str:
        return f"deployment {self.name!r} of application {self.app_name!r}"


@dataclasses.dataclass(frozen=True)
class ReplicaID:
    unique_id: str
    deployment_id: DeploymentID


@dataclasses.dataclass(frozen=True)
class ReplicaRank:
    rank: int


@dataclasses.dataclass
class ReplicaContext:
    """What `serve.get_replica_context()` returns."""

    replica_id: ReplicaID
    rank: ReplicaRank
    world_size: int
    code_version: str
    servable_object: Any = None

    @property
    def app_name(self) -> str:
        return self.replica_id.deployment_id.app_name

    @property
    def deployment(self) -> str:
        return self.replica_id.deployment_id.name

    @property
    def replica_tag(self) -> str:
        return self.replica_id.unique_id


class Cancellable(Protocol):
    def cancel(self) -> None: ...


@dataclasses.dataclass(slots=True)
class RequestContext:
    """What is known of the request that the current code serves."""

    request_id: str = ""
    route: str = ""
    multiplexed_model_id: str = ""
    calls: set[Cancellable] = dataclasses.field(default_factory=set)
    """Unfinished handle calls that this request made. They are cancelled with it."""


request: ContextVar[RequestContext | None] = ContextVar("obsray_serve_request", default=None)
replica: ReplicaContext | None = None


def get_replica_context() -> ReplicaContext:
    if replica is None:
        raise RayServeException("serve.get_replica_context() works only inside a deployment's replica.")
    return replica


def get_multiplexed_model_id() -> str:
    """The model that the current request asked for, or an empty string."""
    current = request.get()
    return current.multiplexed_model_id if current else ""
