"""Between a raylet and drivers or workers: joining, leases, the life of a worker, and output."""

from typing import Any

import msgspec

from obsray.base import system
from obsray.base.layout import HeadInfo
from obsray.telemetry.context import TraceParent
from obsray.telemetry.records import LogRecord
from obsray.wire.messages.base import Demand, Failure, JobConfig, Message, Part, Wait
from obsray.wire.messages.control import ActorSpec
from obsray.wire.ports import Ports

STACK_SIGNAL = system.SPARE_SIGNAL
LIMIT_SIGNAL = system.SECOND_SPARE_SIGNAL
SETUP_FAILED = 78
"""The exit code of a worker whose setup hook raised."""
NO_PORT = 75
"""The exit code of a worker that found no free port in its node's range."""


class NodeFacts(Message):
    """What a process needs to take part in a node."""

    node_id: str
    host: str
    raylet_address: str
    history: str
    head: HeadInfo
    store_path: str
    store_size: int
    folder_id: str
    """Names the node's folders. It differs from `node_id` on a head whose raylet has been replaced."""
    ports: Ports = Ports()


class WorkerConfig(Part):
    worker_id: str
    node: NodeFacts
    token: str
    job: JobConfig
    progress_path: str
    slot: int
    gpu_ids: list[str] = []
    runtime_env: dict[str, Any] = {}
    sys_path: list[str] = []
    cwd: str | None = None
    env_vars: dict[str, str] = {}
    threads: int = 1


class Hello(Message):
    """The first message to a raylet, from its own workers and drivers and from other nodes' owners."""

    address: str
    job: JobConfig
    pid: int
    driver: bool
    stack_fd: int = -1
    """The file to which a worker appends its stacks at `STACK_SIGNAL`."""


class GetNodeFacts(Message):
    """Answered with `NodeFacts`, or `Refused` if the versions differ."""

    obsray_version: str
    python_version: str


class Goodbye(Message):
    """A driver leaves. Its connection stays open for as long as it has views of the store."""


class ForGcs(Message):
    """Asked. The raylet passes the body on, again after a restart of the GCS if need be."""

    body: msgspec.Raw


class RequestLease(Message):
    request: int
    demand: Demand
    label: str
    runtime_env: dict[str, Any] = {}
    depth: int = 0
    backlog: int = 1
    sent_here: bool = False
    """Another raylet chose this node."""
    retriable: bool = True
    trace: TraceParent | None = None


class SetBacklog(Message):
    request: int
    backlog: int


class WithdrawRequest(Message):
    request: int


class LeaseGranted(Message):
    request: int
    lease: int
    worker: str
    allocated: int | None
    """When resources were found, if a worker then had to be started."""


class LeaseSpilled(Message):
    request: int
    raylet: str


class LeaseWaiting(Message):
    request: int
    wait: Wait


class RequestMore(Message):
    """Other jobs wait too. This queue gets a turn only while it has a request in, so it should keep many in."""

    request: int


class LeaseFailed(Message):
    request: int
    failure: Failure


class ReturnLease(Message):
    lease: int


class LeaseWanted(Message):
    """Others wait: return it as soon as it is idle."""

    lease: int


class RecallLease(Message):
    """Owner to raylet: let no further call begin under this lease."""

    lease: int


class LeaseRecalled(Message):
    """Calls after the `started`th will never run. Each of the others gets a `Reply` or `Skipped`."""

    lease: int
    started: int


class KillLease(Message):
    lease: int
    failure: Failure
    only_call: int = 0
    """If set, kill the worker only if it is running this call."""


class WorkerLost(Message):
    lease: int
    started: int
    failure: Failure


class NodeDied(Message):
    node_id: str
    failure: Failure


class JobCancelled(Message):
    """Raylet to driver."""

    failure: Failure


class Blocked(Message):
    """The worker's task waits, so its CPU is free; or it has stopped waiting."""

    blocked: bool


class WatchDeadlines(Message):
    """Worker to raylet: a clock has started in the table of deadlines that is behind this descriptor."""

    fd: int


class LimitReached(Message):
    """Raylet to worker: some call's time is up."""


class StackAtLimit(Message):
    task_id: str
    stack: str


class Resume(Message):
    """Asked in place of `Blocked(False)` if the job has a limit on CPUs, and answered when the task may go on."""


class BecomeActor(Message):
    spec: ActorSpec
    incarnation: int
    attempt: int


class ActorReady(Message):
    pass


class ActorEnding(Message):
    """The actor is about to exit, and is not to be restarted."""

    failure: Failure
    init_error: bytes | None = None
    traceback: str | None = None


class Retire(Message):
    """Raylet to worker: exit once nobody needs what you own. Worker to raylet: lease me no more."""


class IsDispensable(Message):
    """Asked of a worker, and answered with `Flag`: whether it owns nothing that others need."""


class ExitActor(Message):
    """Finish the calls that have arrived, then exit."""


class Printed(Message):
    label: str
    records: list[LogRecord]
    store: bool = True
    """False for a log handler's lines, which the worker has journaled itself."""


class Output(Message):
    """Lines for a driver's terminal."""

    prefix: str
    stream: str
    lines: list[str]


def warning(text: str) -> Output:
    return Output("obsray:", "warning", text.splitlines())


def lines_not_shown(count: int) -> Output:
    return warning(f"{count} lines were not shown; see `obsray logs`")


class Spawn(Message):
    """Raylet to fork server, with descriptors for the worker's config, standard output and standard error."""

    worker_id: str
    python: str | None = None
    """If set, the worker is started afresh with this interpreter."""


class Spawned(Message):
    worker_id: str
    pid: int


class Exited(Message):
    worker_id: str
    code: int
    """Negative for a signal."""
    peak_memory: int
    cpu_seconds: float | None = None
