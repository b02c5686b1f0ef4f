"""What drivers, workers, commands and the autoscaler ask of the GCS.

Each request may arrive twice, after a restart of the GCS, and is written so that this does no harm.
"""

from typing import Any, Literal

import msgspec

from obsray.base.layout import HeadInfo, Process
from obsray.telemetry.context import TraceParent
from obsray.wire.messages.base import Demand, Failure, JobConfig, Message, NodeView, Part, Terms, Wait
from obsray.wire.messages.calls import Arguments

ARGUMENTS_NAMESPACE = "actor_arguments"
JOB_NAMESPACE = "jobs_own"
"""Its keys begin with `<job id>/`, and are deleted when the GCS forgets that job."""


class GetHead(Message):
    """Answered with `Head`. A node asks before it starts, and is `Refused` if its versions differ."""

    obsray_version: str
    python_version: str


class Head(Message):
    """The GCS also sends it to a raylet unasked: first in each session and, with a lease, once a second."""

    info: HeadInfo
    trouble: str = ""
    """Why the GCS cannot reach its database, if it cannot. Another head may then have taken over."""


class Elsewhere(Message):
    """A standby's answer to everything."""

    address: str
    """The head that holds the lease."""


class GetClusterState(Message):
    pass


class Backlog(Part):
    """`count` tasks or actors that wait for the same thing."""

    demand: Demand
    count: int
    reason: str
    label: str
    terms: Terms | None = None
    """If their job has limits."""


class PendingGroup(Part):
    group_id: str
    strategy: str
    bundles: list[dict[str, int]]
    selectors: list[dict[str, str]]


class NodeStatus(Part):
    view: NodeView
    idle_seconds: float
    """How long it has had no lease, actor, bundle, driver or stored object; 0 if it has one."""
    processes: list[Process]
    memory: tuple[int, int] | None = None
    """The bytes that are in use on the node, and its limit."""


class ClusterState(Message):
    head: HeadInfo
    nodes: list[NodeStatus]
    backlog: list[Backlog]
    pending_groups: list[PendingGroup]
    limited: dict[str, dict[str, int]] = {}
    """By account: what each job with limits holds of the resources that they name."""
    standbys: list[str] = []
    """Their addresses."""
    trouble: str = ""
    """As in `Head`."""


class DrainNode(Message):
    """`Done`, or `Refused` for the head, an unknown or dead node, or a busy one with `only_if_idle`."""

    node_id: str
    reason: str = ""
    deadline_seconds: float | None = None
    only_if_idle: bool = False


class KvPut(Message):
    """Answered with `Flag`: whether the key was already there."""

    namespace: str
    key: bytes
    value: bytes
    overwrite: bool = True


class KvGet(Message):
    namespace: str
    key: bytes


class KvDelete(Message):
    """Answered with the `Keys` that were deleted."""

    namespace: str
    key: bytes
    by_prefix: bool = False


class KvKeys(Message):
    namespace: str
    prefix: bytes = b""


class Flag(Message):
    value: bool


class Blob(Message):
    value: bytes | None


class Keys(Message):
    keys: list[bytes]


class GetStack(Message):
    worker_id: str


class Stack(Message):
    text: str | None
    error: str | None = None


HOLDER_NAMESPACE = "_obsray_job_resources"
"""Of the drivers that only follow a submitted job's command. The next head starts others, so none of them fails."""


class StartJob(Message):
    job: JobConfig
    driver_id: str
    label: str
    attributes: dict[str, Any]


class FinishJob(Message):
    """Answered once every node has passed on the job's last output."""

    job_id: str
    state: Literal["SUCCEEDED", "FAILED", "STOPPED"] = "SUCCEEDED"
    failure: Failure | None = None
    traceback: str | None = None
    ran: int | None = None
    """Nanoseconds since its start was answered. The request may wait for a head, and clocks differ."""


class ExpectStop(Message):
    """The drivers of this submitted job are about to be killed, and that is no failure."""

    submission_id: str
    cancelled_by: str | None = None


class CancelJob(Message):
    """Ends a driver's job. Answered with `Flag`: false if it had ended in another way."""

    job_id: str
    user: str


class CancelTasks(Message):
    """Passed on to one owner, for its task with this id or its tasks with this label."""

    owner: str
    task_id: str | None
    label: str | None
    user: str
    grace: float
    """Seconds after which the worker of a task that has not stopped is killed."""


class TasksCancelled(Message):
    cancelled: int = 0
    running: int = 0
    """How many have not stopped yet."""
    actors: list[str] = []
    """Those that run them."""
    answered: bool = True


class ActorSpec(Part):
    actor_id: str
    class_name: str
    job: JobConfig
    owner: str
    """The creator's address."""
    demand: Demand
    code: bytes = b""
    handle: bytes = b""
    """What `get_actor` makes a handle from."""
    name: str | None = None
    namespace: str = ""
    detached: bool = False
    max_restarts: int = 0
    max_concurrency: int = 1
    concurrency_groups: dict[str, int] = {}
    is_async: bool = False
    runtime_env: dict[str, Any] = {}
    captured_group: str | None = None
    recorded: bool = True
    task_id: str = ""
    """Its constructor's."""
    trace: TraceParent | None = None
    parent: str | None = None
    makers: list[str] = []
    arguments: Arguments | None = None
    """`None` until they are ready."""
    kept_arguments: list[str] = []
    """Objects whose bytes are in `ARGUMENTS_NAMESPACE`, under `<object id>/<chunk>`, for as long as it lives."""


class RegisterActor(Message):
    """`Done`, or `Refused` if the name is taken."""

    spec: ActorSpec


class ProvideArguments(Message):
    actor_id: str
    arguments: Arguments


class KillActor(Message):
    """Answered with the `ActorStatus` that results."""

    actor_id: str
    failure: Failure
    restart: bool = False
    graceful: bool = False
    request_id: str = ""
    init_error: bytes | None = None


class WatchActor(Message):
    """Answered with `ActorStatus` once its version is above `after`."""

    actor_id: str
    after: int


class ActorStatus(Message):
    version: int
    state: Literal["PENDING", "ALIVE", "RESTARTING", "DEAD"]
    incarnation: int = 0
    address: str | None = None
    failure: Failure | None = None
    """Why its last process ended."""
    wait: Wait | None = None
    init_error: bytes | None = None


class FindActor(Message):
    """Answered with the `Blob` of its handle."""

    name: str
    namespace: str


class ListActorNames(Message):
    pass


class ActorNames(Message):
    names: list[tuple[str, str]]
    """Namespace and name."""


GroupStrategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


class GroupSpec(Part):
    group_id: str
    job_id: str
    bundles: list[dict[str, int]]
    strategy: GroupStrategy = "PACK"
    selectors: list[dict[str, str]] = []
    """One for each bundle, or none."""
    name: str = ""
    namespace: str = ""
    detached: bool = False
    detached_actor: str | None = None
    """The detached actor that it ends with, in place of its job."""
    trace: TraceParent | None = None
    terms: Terms = msgspec.field(default_factory=Terms)


class CreateGroup(Message):
    spec: GroupSpec


class RemoveGroup(Message):
    group_id: str


class WatchGroup(Message):
    """Answered with `GroupStatus` once its version is above `after`."""

    group_id: str
    after: int


class GroupStatus(Message):
    spec: GroupSpec
    version: int
    state: Literal["PENDING", "CREATED", "RESCHEDULING", "REMOVED"]
    nodes: list[str | None]
    wait: Wait | None = None


class ListLiving(Message):
    """A `Blob` of MessagePack: for each node, job, actor and group that has not ended, events that describe it."""


class ListGroups(Message):
    pass


class Groups(Message):
    groups: list[GroupStatus]
