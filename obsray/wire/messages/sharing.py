"""Between a raylet and the GCS: who holds what, and what a job with limits may take.

`Use` and `Permits` each say all there is to say of one node, so the latest replaces those before it. A cluster
with one job sends no `Use`, and one without limits no `Permits`.
"""

from obsray.wire.messages.base import Demand, Holder, Message, Part, Party, Terms


class Want(Part):
    """Work of one job that waits for the same resources."""

    party: Party
    demand: Demand
    count: int
    """How much of it could move to another node, up to a small number."""
    node_id: str = ""
    """Where it waits. A placement group waits in the GCS."""
    group_id: str = ""


class Use(Message):
    version: int
    held: list[tuple[Party, dict[str, int]]]
    wants: list[Want]


class Standing(Part):
    """One job, in the whole cluster."""

    party: Party
    held: dict[str, int]
    wanted: dict[str, int]
    """What one of its waiting requests needs."""
    user_excess: dict[str, float]
    job_excess: dict[str, float]
    """For both, see `scheduling.shares.Excess`."""


class Standings(Message):
    """It has no `parties` unless work waits, and several jobs hold or want something."""

    version: int
    several_jobs: bool
    totals: dict[str, int] = {}
    parties: list[Standing] = []
    yours: list[tuple[Party, dict[str, int]]] = []
    """This node's part of what is held."""
    elsewhere: list[Want] = []
    """Work that waits on other nodes, and could run on this one."""


class Invite(Message):
    """This node keeps room for a moment, for work that waits elsewhere. The GCS passes the word on."""

    node_id: str
    want: Want


class Permit(Part):
    """One lease's or bundle's part of its job's limit. A node never uses a number twice."""

    number: int
    terms: Terms
    amounts: dict[str, int]
    holder: Holder
    source: int = 0
    """Equal for the requests of one queue of tasks, which gain nothing by taking turns with each other."""
    depth: int = 0
    lasting: bool = False
    """It is not likely to end soon."""
    blocked: bool = False
    resumes: bool = False
    """A task asks for the CPU that it gave up while it was blocked."""


class Permits(Message):
    version: int = 0
    held: list[Permit] = []
    asked: list[Permit] = []


class LimitUse(Part):
    account: str
    held: dict[str, int]
    holders: list[tuple[str, Holder]]
    """The first few, each with its node."""


class PermitNews(Message):
    """A grant counts against the limit until the node's `Permits` no longer has its number."""

    granted: list[int]
    refused: list[int]
    """For now: they keep their places."""
    wanted: list[int]
    """Other work of the same job waits for these."""
    uses: list[LimitUse]
