"""Between a raylet and the GCS.

Either side sends again what has had no effect, so any message may be lost, late or repeated. A
`placement` numbers the GCS's attempts to place one actor or group, and tells a stale message from a fresh one.
"""

import msgspec

from obsray.base.layout import Process
from obsray.wire.messages.base import Bundle, Failure, Holder, Message, NodeView, Part, Party, Terms, Wait
from obsray.wire.messages.control import ActorSpec, Backlog
from obsray.wire.messages.leases import Output
from obsray.wire.messages.sharing import Permits


class Holdings(Part):
    """What a node has, for the GCS to check against its records after they have been out of touch."""

    actors: dict[str, int]
    bundles: list[tuple[str, int]]
    jobs: list[str]
    permits: Permits = msgspec.field(default_factory=Permits)


class Report(Message):
    """The heartbeat. The first one registers the node."""

    view: NodeView
    backlog: list[Backlog] | None = None
    """`None` leaves the last one standing. A long one is sent seldom."""
    idle: bool = False
    processes: list[Process] = []
    remaining: list[Holder] = []
    """What a drain of this node would have to wait for."""
    holdings: Holdings | None = None
    """In the first report of each session."""
    memory: tuple[int, int] | None = None
    """The bytes that are in use on the node, and its limit."""


class Welcome(Message):
    """Opens each session: every node that the GCS knows."""

    views: list[NodeView]


class ViewChange(Part):
    """Turns one version of a node's view into a later one. In a list, a number stands for the old list's item."""

    node_id: str
    follows: int
    version: int
    available: dict[str, int]
    """Only the amounts that differ."""
    bundles: list[int | Bundle]
    holders: list[int | Holder]
    claimed: dict[str, int]
    claimant: str
    lasting: dict[str, int]


class Views(Message):
    views: list[NodeView]
    changes: list[ViewChange] = []


class Leave(Message):
    """The node's last word, from its raylet or, if that has died, its supervisor."""

    node_id: str
    failure: Failure
    remaining: list[Holder] = []


class ProcessGone(Message):
    worker_id: str
    failure: Failure


class EndJob(Message):
    job_id: str
    failure: Failure


class JobCleared(Message):
    job_id: str


class ToDriver(Message):
    """Output for a job's driver, which may be on another node."""

    job_id: str
    output: Output


class StartActor(Message):
    spec: ActorSpec
    placement: int
    incarnation: int
    attempt: int
    """Of its constructor."""


class StopActor(Message):
    actor_id: str
    placement: int
    failure: Failure
    graceful: bool = False


class ActorWaiting(Message):
    actor_id: str
    placement: int
    wait: Wait


class ActorDeclined(Message):
    """This node cannot start it now, and another seems able to."""

    actor_id: str
    placement: int
    invited_to: str | None = None
    """A node that keeps room for it."""


class ActorStarted(Message):
    actor_id: str
    placement: int
    address: str
    pid: int


class ActorStopped(Message):
    actor_id: str
    placement: int
    failure: Failure
    restartable: bool = True
    init_error: bytes | None = None
    traceback: str | None = None


ActorNews = ActorWaiting | ActorDeclined | ActorStarted | ActorStopped


class PrepareBundles(Message):
    group_id: str
    placement: int
    bundles: dict[int, dict[str, int]]
    terms: Terms = msgspec.field(default_factory=Terms)


class BundlesPrepared(Message):
    group_id: str
    placement: int
    granted: bool
    permits: Permits | None = None
    """If the bundles count against a limit."""


class CommitBundles(Message):
    group_id: str
    placement: int


class BundlesCommitted(Message):
    group_id: str
    placement: int


class ReleaseBundles(Message):
    """Give back what this placement reserved; with `removed`, all that the group has, ending work inside it."""

    group_id: str
    placement: int
    removed: bool = False


class KeepRoom(Message):
    """Keep this much for a group that has waited long, as it comes free. It lapses unless it is repeated."""

    group_id: str
    label: str
    amounts: dict[str, int]
    """Empty to keep nothing any more."""
    waited: float = 0.0
    party: Party = (0, "", "")


class CannotKeepRoom(Message):
    """So much of the node is not likely to come free."""

    group_id: str
