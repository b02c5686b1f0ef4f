"""Requests to a node's object store, from its own processes and from other nodes.

The stores know an object by its `ids.stored_name`, and one name never stands for two values.
"""

from obsray.wire.messages.base import Message, Part


class Extent(Part):
    """Where an object's bytes are: in the arena, or in a file. It is the asker's until it is closed."""

    handle: int
    size: int
    offset: int = 0
    path: str | None = None
    backed: bool = True
    """False if part of it has never been written, so that its pages may not exist."""


class Extents(Message):
    extents: list[Extent | None]
    """`None` for an object that no node has."""


class CreateObject(Message):
    """Answered with `Extents` of one, or `Refused` if there is no room even on disk."""

    object_id: str
    size: int
    owner: str
    call_site: str | None = None


class SealObject(Message):
    handle: int


class OpenObjects(Message):
    objects: list[tuple[str, str]]
    """Id, and the node that made it."""


class CloseExtents(Message):
    """Closing an extent that was never sealed gives it up."""

    handles: list[int]


class FreeObjects(Message):
    objects: list[tuple[str, str]]


class AbandonResults(Message):
    """Free what these runs have stored on that node, or still will, and have not reported to their owner."""

    node_id: str
    runs: list[tuple[str, int, int]]
    """The task, the run, and the index of the last result that it reported."""


class KeepForChild(Message):
    """The asker is about to fork. What it has open stays in place for as long as this file is locked."""

    path: str


class DropCopies(Message):
    """Between raylets: these objects were freed. If asked, answered with `Done` once passed on."""

    object_ids: list[str]


class Owners(Message):
    """Between raylets: which of these processes of yours have ended? Answered with those."""

    worker_ids: list[str]


class BorrowCopy(Message):
    """Between raylets. Answered with `Lent`, with `AskInstead`, or with `Refused` if this node has no copy."""

    object_id: str
    reader: str
    sent_here: bool
    """By an `AskInstead`, so it is this reader's turn."""


class AskInstead(Message):
    node_id: str


class Lent(Message):
    size: int
    owner: str
    data: bytes = b""
    loan: int | None = None
    """For an object that is too large for `data`: what to name in `ReadRange` and `ReturnCopy`."""


class ReadRange(Message):
    """On a connection of its own. The answer is the bare bytes."""

    loan: int
    start: int
    end: int


class ReturnCopy(Message):
    """Answered with `Returned`, or `Refused` if the lender could not read its copy."""

    loan: int


class Returned(Message):
    held: bool
    """The loan had lasted until now. Otherwise the bytes that were read may be another object's."""


class TurnOver(Message):
    """From a reader of a large object, to the node that it asked first."""

    object_id: str
    reader: str
    sender: str
    whole: bool


class TakeOver(Message):
    """From a draining raylet: copy this object and keep it. Answered with `Done` or `Refused`."""

    object_id: str
    source: str
