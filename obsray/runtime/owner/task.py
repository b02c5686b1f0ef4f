"""A task as its owner knows it."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from obsray.base import resources
from obsray.runtime.owner.refs import Finalizer, Ref, WeakTable
from obsray.telemetry.context import TraceParent
from obsray.wire.endpoint import name_of
from obsray.wire.messages.base import Wait
from obsray.wire.messages.calls import Call, Callee, Value, encode_callee

if TYPE_CHECKING:
    from obsray.runtime.owner.links import Link
    from obsray.runtime.owner.streams import Stream

_MAX_MAKERS = 100

Inputs = list[tuple[int | str | None, Ref]]


class TaskState(enum.IntEnum):
    NEW = 0
    SUBMITTED = 1
    WAITING = 2
    """For its arguments."""
    QUEUED = 3
    SENT = 4
    CANCELLING = 5
    """Its worker has been asked to stop it."""
    RETRYING = 6
    """An attempt has failed, and the next has not been submitted."""
    FINISHED = 7
    FAILED = 8
    CANCELLED = 9


NEW, SUBMITTED, WAITING, QUEUED, SENT, CANCELLING, RETRYING, FINISHED, FAILED, CANCELLED = TaskState

NEXT = {
    NEW: {SUBMITTED},
    SUBMITTED: {WAITING, QUEUED, SENT, FAILED, CANCELLED},
    WAITING: {QUEUED, FAILED, CANCELLED},
    QUEUED: {SENT, FAILED, CANCELLED},
    SENT: {QUEUED, CANCELLING, RETRYING, FINISHED, FAILED, CANCELLED},
    CANCELLING: {FINISHED, FAILED, CANCELLED},
    RETRYING: {SUBMITTED},
    FINISHED: {SUBMITTED},  # to make a lost result again
    FAILED: set(),
    CANCELLED: set(),
}


class Function:
    """Pickled code, the references inside it, and how long it has lately taken to run."""

    def __init__(self, function_id: str, code: bytes, refs: list[Ref]) -> None:
        self.function_id = function_id
        self.code = code
        self.refs = refs
        self.seconds: float | None = None
        self.finalizer: Finalizer | None = None


class Queue(Protocol):
    """Where tasks wait for a worker, or calls for their actor."""

    queue_id: str
    wait: Wait | None
    actor_id: str | None

    def idle_link(self, task: "Task") -> "tuple[Link, int] | None":
        """The link and ticket that `push` would send this on at once. It only reads, so any thread may ask."""

    def sent_early(self, task: "Task") -> None:
        """In place of `push`: its caller's thread has sent it as `idle_link` said."""

    def push(self, task: "Task") -> None:
        """It was submitted with its arguments ready."""

    def hold(self, task: "Task") -> None:
        """It was submitted, and waits for its arguments."""

    def release(self, task: "Task") -> None:
        """The arguments of a task that was held are ready."""

    def withdraw(self, task: "Task") -> None:
        """It has ended without being sent."""

    def runs_one_at_a_time_in(self, address: str) -> bool:
        """Whether its tasks can only run in that process, and only when the process is doing nothing else."""


class Recipe:
    """What calls of one function or method with the same options share."""

    __slots__ = ("callee", "encoded", "function", "label", "recorded", "resources", "retries", "returns")

    def __init__(self, callee: Callee, retries: int, function: Function | None = None) -> None:
        self.callee = replace(callee, rebuildable=retries != 0)
        self.encoded = encode_callee(self.callee)
        self.label = callee.label
        self.recorded = callee.recorded
        self.returns = callee.returns
        self.resources = resources.to_floats(callee.resources)
        self.retries = retries
        self.function = function


class Origin:
    """Where a stored result came from, and what it must be if it is made again. It outlives the result's `Ref`
    for as long as something made from the result may have to be made again."""

    __slots__ = ("__weakref__", "ancestors", "digest", "index", "seen", "task")

    def __init__(self, task: "Task", index: int) -> None:
        self.task = task
        self.index = index
        self.digest = b""
        # Results of one task may belong together, and those that travel inline are read without the owner's knowing.
        self.seen = task.recipe.returns != 1
        """Someone could have read it."""
        self.ancestors: WeakTable[Ancestor] = WeakTable()


class Ancestor:
    """What finished tasks keep of one argument, in place of its `Ref`, which would keep its value in the store."""

    __slots__ = ("__weakref__", "inline", "object_id", "origin", "owner", "remade")

    def __init__(self, ref: Ref, inline: Value | None) -> None:
        self.object_id, self.owner, self.origin = ref._id, ref._owner, ref._origin
        self.inline = inline
        self.remade: Ref | None = None
        """Once it has been made again, it is kept for the other tasks that share this, which may be lost too."""


class Ancestry(NamedTuple):
    """What is needed to run a finished task again."""

    inputs: list[tuple[int | str | None, Ancestor]]
    held: list[Ancestor]
    by_value: list[Ref]


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Task:
    """One call, through all of its attempts. Only `Tasks.move` changes its state."""

    task_id: str
    recipe: Recipe
    queue: Queue
    data: bytes
    trace: TraceParent | None
    attempt: int = 0
    inputs: Inputs | None = None
    held: list[Ref] | None = None
    """References inside its arguments."""
    anchor: Ref | None = None
    """Keeps its actor alive."""
    stream: "Stream | None" = None
    parent: str | None = None
    cancelled_by: str | None = None
    depth: int = 0
    ready: int = 0
    leased: int | None = None
    sent: int = 0
    link: "Link | None" = None
    ticket: int = 0
    run: int = -1
    """Counts the times that it was sent, from 0. Each run stores its results under names of its own."""
    heard: int = 0
    """The index of the last item that this run has yielded."""
    origins: WeakTable[Origin] | None = None
    """Its stored results that may still be needed, by index."""
    wanted: set[int] | None = None
    """Results that an earlier run gave, and that this run was asked to give again and has not yet."""
    lost: dict[int, Ref] | None = None
    """Results that somebody is waiting to have made again."""
    ancestry: Ancestry | None = None
    charge: Finalizer | None = None
    """Set while its ancestry counts against the limit. Dropping it gives the room back."""
    state: TaskState = NEW
    submitted: int = 0
    retries_left: int = field(init=False)
    returns: list[Ref] = field(init=False)

    def __post_init__(self) -> None:
        self.retries_left, self.returns = self.recipe.retries, []

    @property
    def done(self) -> bool:
        return self.state >= FINISHED

    @property
    def rebuilding(self) -> bool:
        """Whether it has finished before, and runs now to make a lost result again."""
        return self.lost is not None and not self.returns

    def first_call(self, ticket: int) -> Call:
        """What `Tasks.depart` will make of a new task with no references as arguments."""
        return Call(
            self.task_id, self.attempt, self.recipe.encoded, self.data, None, self.trace, self.depth, ticket
        )

    def spend_retry(self) -> bool:
        if self.retries_left == 0:
            return False
        if self.retries_left > 0:
            self.retries_left -= 1
        return True

    def let_go(self) -> None:
        """It has ended, and keeps nothing in the store."""
        self.returns, self.lost, self.inputs, self.held = [], None, None, None
        self.anchor = self.stream = self.wanted = None


def owners_of(refs: Iterable[Ref], address: str) -> list[str]:
    """The other processes from which the values of these references have yet to come."""
    lacking = (name_of(ref._owner) for ref in refs if ref._value is None and ref._owner != address)
    return list(dict.fromkeys(lacking))[:_MAX_MAKERS]


def makers_of(inputs: Inputs, *, pending_only: bool = False) -> list[str]:
    """Ids of the tasks that make these. A `put` has index 0, and no maker."""
    refs = (
        ref for _, ref in inputs if not ref._id.endswith("00000000") and not (pending_only and ref._value)
    )
    return list(dict.fromkeys(ref._id[:32] for ref in refs))[:_MAX_MAKERS]
