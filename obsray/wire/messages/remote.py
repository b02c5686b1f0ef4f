"""Between a remote driver and the head: first its gateway, and then the driver's proxy.

A reference is named by its object's id, and only while the proxy holds it for the driver: see `Hold`.
"""

from typing import Any

import msgspec

from obsray.telemetry.context import TraceParent
from obsray.telemetry.records import Writer
from obsray.wire.messages.base import Demand, Failure, JobConfig, Message
from obsray.wire.messages.calls import Cancel, Value
from obsray.wire.messages.control import ActorSpec, KillActor
from obsray.wire.messages.leases import NodeFacts

Places = list[tuple[int | str | None, str]]
"""The references that stand for whole arguments: each one's position, and its id."""


class StartProxy(Message):
    """Asked of the gateway, and answered with `ProxyStarted` or `Refused`."""

    job: JobConfig
    hostname: str
    timeout: float


class ProxyStarted(Message):
    address: str
    node: NodeFacts
    frame_limit: int


class ReadHistory(Message):
    """Asked of the gateway, and answered with a `Blob`, which is empty if there is no such file."""

    name: str
    start: int
    end: int


class CatchUpHistory(Message):
    """Asked of the gateway, and answered with a `Flag`."""

    timeout: float


class Segment(Message, tag="s", gc=False):
    """All that travels between a driver and its proxy. The other messages are framed inside `data`."""

    number: int
    """From 1. A heartbeat has 0."""
    received: int
    data: bytes


class Route(Message):
    """The ends of the driver's newest connection, as its own machine sees them."""

    source: tuple[str, int]
    destination: tuple[str, int]


class OpenJournal(Message):
    writer: Writer


class Records(Message):
    """For the driver's journal, each as `journal.framed` makes it."""

    framed: list[bytes]


class Introduction(Message):
    """The job's files are uploaded, and the proxy may now greet its raylet."""

    runtime_env: dict[str, Any]


class Ended(Message):
    """The session is over, with this pickled error. Either side may say so."""

    failure: Failure
    error: bytes


class NewFunction(Message):
    number: int
    function_id: str
    code: bytes
    refs: list[str]


class NewTaskQueue(Message):
    number: int
    demand: Demand
    env: dict[str, Any]


class NewActorQueue(Message):
    number: int
    actor_id: str
    label: str
    ordered: bool
    concurrency: int


class Forget(Message):
    """A function or a queue."""

    number: int


class Submit(Message, tag="t", gc=False):
    """The proxy says `Ready` for each of its results, unasked."""

    task_id: str
    callee: bytes
    retries: int
    function: int
    """0 for an actor's method."""
    queue: int
    data: bytes
    trace: TraceParent | None
    anchor: str | None = None
    inputs: Places | None = None
    held: list[str] | None = None


class Ready(Message, tag="v", gc=False):
    """The proxy holds the reference until this is `Noted`. A value without `data` has to be `Read`."""

    object_id: str
    value: Value
    link: tuple[str, str] | None
    item: bool = False
    """A generator has yielded it."""


class Noted(Message):
    """The driver has handled this many more of `Ready`, and has sent `Hold` for what it needs kept."""

    count: int


class Hold(Message):
    """Keep this reference until a `Drop`. A small value comes along, since the driver may have the only copy."""

    object_id: str
    owner: str
    value: Value | None
    link: tuple[str, str] | None


class Drop(Message):
    object_id: str


class Watch(Message):
    """Say `Ready` for a reference that is held."""

    object_id: str


class StreamEnded(Message):
    task_id: str


class Taken(Message):
    """The reader of a generator has taken an item, or has abandoned the generator."""

    task_id: str
    abandoned: bool


class Read(Message):
    """Asked, and answered with `Piece`."""

    object_id: str
    offset: int


class Piece(Message):
    """Part of a value's bytes; or the error that the value has turned into."""

    size: int
    data: bytes
    error: Value | None = None


class Store(Message):
    """Hold a new large value, whose bytes follow in `Write`. Asked, and answered with `Fetched` once it is stored."""

    object_id: str
    size: int
    refs: list[str]
    call_site: str | None


class Write(Message):
    """Asked, and answered once the bytes are in the store. Without `pieces`, the driver has given up."""

    object_id: str
    pieces: list[tuple[int, bytes]] | None
    last: bool


class NewAnchor(Message):
    """Hold a new reference, which keeps an actor alive."""

    object_id: str
    value: Value
    ending: KillActor


class CreateActor(Message):
    """Asked. Without `data`, the arguments follow in `GiveArguments`."""

    queue: int
    spec: ActorSpec
    data: bytes | None
    inputs: Places
    held: list[str]


class GiveArguments(Message):
    actor_id: str
    data: bytes
    inputs: Places


class CountCalls(Message):
    """Asked with an actor's queue, and answered with `Count`."""

    queue: int


class Count(Message):
    count: int


class CancelTask(Message):
    """Asked, and answered with a `Flag`: false if force cannot be used on it."""

    request: Cancel
    owner: str


class Describe(Message):
    """Asked, and answered with a `Blob` of the text that says why it is not ready."""

    object_id: str


class WhenPlaced(Message):
    """The proxy says `Ready` with this value, once the placement group is placed."""

    object_id: str
    group_id: str
    value: Value


class GroupRemoved(Message):
    group_id: str


class ReturnIdle(Message):
    pass


class AskPeer(Message):
    """Asked, for another process of the cluster."""

    address: str
    body: msgspec.Raw


class FileRequest(Message):
    """From a worker to a proxy, and on to its driver: use the driver's disk. Answered with a pickle in a `Blob`."""

    action: str
    paths: list[str]
    options: list[Any]
    data: bytes
