"""What every message is, and the pieces that several conversations share."""

from typing import Any, Literal

import msgspec


class Part(msgspec.Struct, array_like=True):
    """A piece of a message. The GCS stores some of these, so new fields go last and have a default."""


class Message(msgspec.Struct, array_like=True, tag=True):
    """Both ends run the same version of obsray, so fields may change between releases."""


class Ask(Message):
    """A message that wants an `Answer` with the same number. No request has the number 0, so that answer is dropped."""

    number: int
    body: msgspec.Raw


class Answer(Message):
    number: int
    body: msgspec.Raw


class Done(Message):
    pass


class Refused(Message):
    why: str
    internal: bool = False
    """The handler raised: a fault of obsray's, and no answer to the request."""


class Overrun(Part):
    """What a worker was running when it was killed because a call did not stop at its `timeout_s`."""

    worker_id: str
    stacks: dict[str, str]
    """Of each call whose time was up, by task id."""
    begun: list[str] | None
    """The calls that it had begun and not answered. `None` if that is not known."""
    exited: bool = False
    """It was not killed: it ended by itself once the call had been interrupted."""


class Failure(Part):
    """Why something ended: a reason from the catalogue, in words, and the event behind it."""

    reason: str
    message: str
    caused_by: str | None = None
    overrun: Overrun | None = None
    cancelled_by: str | None = None
    """The user who ran `obsray cancel`."""

    def fields(self) -> dict[str, Any]:
        """As the keyword arguments of an event."""
        return {"reason": self.reason, "message": self.message, "caused_by": self.caused_by}


class Wait(Part):
    """Why something has not begun. The attributes are those of `queue.waiting`."""

    reason: str
    message: str
    attributes: dict[str, Any] = {}


class LogStyle(Part):
    """What `init(logging_config=...)` asks of `logging` in each process of a job."""

    as_json: bool
    level: int
    fields: list[str]


Party = tuple[int, str, str]
"""A job as the scheduler sees it: its priority, its user and its account."""


class Terms(Part):
    """Whose work a job is, how urgent it is, and the most that it may hold."""

    user: str = ""
    priority: int = 0
    limits: dict[str, int] = {}
    account: str = ""
    """What `limits` are counted over: the submitted job if there is one, else the driver's job."""

    @property
    def party(self) -> Party:
        return self.priority, self.user, self.account


class JobConfig(Part):
    job_id: str
    namespace: str
    driver_node: str
    sys_path: list[str] = []
    cwd: str = ""
    runtime_env: dict[str, Any] = {}
    log_to_driver: bool = True
    detached_actor: str | None = None
    """The detached actor that this process works for. Such a process outlives the job."""
    log_style: LogStyle | None = None
    terms: Terms = msgspec.field(default_factory=Terms)


class Demand(Part):
    """What a task or an actor asks of a node. Amounts are in `common.resources` units."""

    resources: dict[str, int]
    strategy: Literal["DEFAULT", "SPREAD", "NODE", "GROUP"] = "DEFAULT"
    target: str | None = None
    """The node or the placement group."""
    soft: bool = False
    bundle: int = -1
    selectors: list[dict[str, str]] = []
    """Label selectors, the first choice first."""
    capacity: dict[str, int] = {}
    """What the node must have in total, though it is not taken: an ordinary actor's one CPU."""
    near: str | None = None
    """The node that holds most of the arguments' bytes."""
    if_busy: Literal["wait", "spill", "fail"] = "wait"
    """What to do when the target node has no room just now."""

    @property
    def group(self) -> str | None:
        return self.target if self.strategy == "GROUP" else None


class Holder(Part):
    entity: str
    entity_id: str
    label: str
    resources: dict[str, int] = {}
    group: str | None = None
    """The placement group whose resources these are."""


class Bundle(Part):
    group: str
    index: int
    total: dict[str, int]
    available: dict[str, int]
    claimed: dict[str, int] = {}


class NodeView(Part):
    node_id: str
    total: dict[str, int]
    available: dict[str, int]
    labels: dict[str, str] = {}
    state: Literal["ALIVE", "DRAINING", "DEAD"] = "ALIVE"
    bundles: list[Bundle] = []
    holders: list[Holder] = []
    address: str = ""
    """Its raylet's."""
    host: str = ""
    hostname: str = ""
    head: bool = False
    version: int = 0
    """Rises with each report of the raylet, so that a late one is known."""
    drain_reason: str | None = None
    drain_deadline: int | None = None
    death: Failure | None = None
    drain_seconds: float = 0.0
    """The time that a drain was given. The node counts it on its own clock."""
    claimed: dict[str, int] = {}
    """What is kept, as it comes free, for the work that has waited longest."""
    claimant: str = ""
    """That work, if it is an actor or a placement group."""
    lasting: dict[str, int] = {}
    """What actors and placement groups hold."""
    joined: bool = False
    """The GCS has welcomed this node. If it has no record of it, the node died and was forgotten."""
    out_of_ports: bool = False
    """Its range of ports is used up, and no running task will free one. Work that can go elsewhere does."""
