"""Which replica and which request the calling code runs in."""

import asyncio
import dataclasses
import time
from contextvars import ContextVar
from typing import Any, Protocol

from obsray.serve.exceptions import RayServeException

DEFAULT_APP = "default"

STOPS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)
"""These stop a request. Anything else that is raised is its error, even if it is no `Exception`."""


@dataclasses.dataclass(frozen=True)
class DeploymentID:
    name: str
    app_name: str = DEFAULT_APP

    def __str__(self) -> str:
        whole = f"application {self.app_name!r}"
        return f"deployment {self.name!r} of {whole}" if self.name else whole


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


@dataclasses.dataclass(slots=True, eq=False)
class RequestContext:
    """What is known of the request that the current code serves."""

    request_id: str = ""
    route: str = ""
    multiplexed_model_id: str = ""
    tag: str = ""
    """Names the version of this replica's application that serves it."""
    calls: set[Cancellable] = dataclasses.field(default_factory=set)
    """Unfinished handle calls that this request made. They are cancelled with it."""
    finished: bool = False
    cancelled: bool = False
    waited: float = 0.0
    """Seconds in which at least one of its handle calls was unfinished."""
    _waiting_since: float = 0.0

    def call_began(self, call: Cancellable) -> None:
        if not self.calls:
            self._waiting_since = time.perf_counter()
        self.calls.add(call)

    def call_ended(self, call: Cancellable) -> None:
        self.calls.discard(call)
        if not self.calls:
            self.waited += time.perf_counter() - self._waiting_since
            if self.finished:
                running.pop(self, None)

    def finish(self) -> float:
        """Returns how long it has waited for other deployments."""
        self.finished = True
        if self.calls:
            return self.waited + time.perf_counter() - self._waiting_since
        running.pop(self, None)
        return self.waited


request: ContextVar[RequestContext | None] = ContextVar("obsray_serve_request", default=None)
running: dict[RequestContext, None] = {}
"""This replica's requests that run or have unfinished calls, oldest first. Each use is one atomic operation."""
replica: ReplicaContext | None = None
variant = ""
"""The variant that this replica is, or is becoming."""
local_replica: ContextVar[ReplicaContext | None] = ContextVar("obsray_serve_local_replica", default=None)
"""In local testing mode, many replicas share a process."""


def get_replica_context() -> ReplicaContext:
    if (found := local_replica.get() or replica) is None:
        raise RayServeException("serve.get_replica_context() works only inside a deployment's replica.")
    return found


def get_multiplexed_model_id() -> str:
    """The model that the current request asked for, or an empty string."""
    current = request.get()
    return current.multiplexed_model_id if current else ""
