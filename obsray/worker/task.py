"""A task as its owner knows it."""

from typing import TYPE_CHECKING, Any, Protocol

from obsray.common import resources
from obsray.telemetry.context import TraceParent
from obsray.transport.messages.base import Wait
from obsray.transport.messages.calls import Call, Callee, Input, encode_callee
from obsray.worker.refs import ObjectRef

if TYPE_CHECKING:
    from obsray.worker.generators import Stream
    from obsray.worker.lineage import Ancestry
    from obsray.worker.links import Link

_INLINE_TOTAL = 10 << 20
_MAX_MAKERS = 100

Inputs = list[tuple[int | str | None, ObjectRef[Any]]]


class Function:
    """Pickled code, and how long it has lately taken to run."""

    def __init__(self, function_id: str, code: bytes) -> None:
        self.function_id = function_id
        self.code = code
        self.seconds: float | None = None


class Queue(Protocol):
    """Where tasks wait for a worker, or calls for their actor."""

    queue_id: str
    wait: Wait | None
    actor_id: str | None

    def admit(self, task: "Task") -> None:
        """A task was submitted whose arguments are not ready."""

    def push(self, task: "Task") -> None:
        """Its arguments are ready."""

    def withdraw(self, task: "Task") -> None:
        """It has ended without being sent."""


class Recipe:
    """What calls of one function or method with the same options share."""

    __slots__ = ("callee", "encoded", "function", "label", "recorded", "resources", "retries", "returns")

    def __init__(self, callee: Callee, retries: int, function: Function | None = None) -> None:
        self.callee = callee
        self.encoded = encode_callee(callee)
        self.label = callee.label
        self.recorded = callee.recorded
        self.returns = callee.returns
        self.resources = resources.to_floats(callee.resources)
        self.retries = retries
        self.function = function


class Task:
    # Defaults are the class's, so that making one, which happens for every call, sets few attributes.
    attempt = 0
    inputs: Inputs | None = None
    held: list[ObjectRef[Any]] | None = None
    """References inside its arguments."""
    anchor: ObjectRef[Any] | None = None
    """Keeps its actor alive."""
    stream: "Stream | None" = None
    parent: str | None = None
    depth = 0
    ready = 0
    leased: int | None = None
    sent = 0
    waits_for_arguments = False
    link: "Link | None" = None
    ticket = 0
    cancelled = False
    done = False
    ancestry: "Ancestry | None" = None
    lost: list[ObjectRef[Any]] | None = None
    """Results that this run is to make again."""

    def __init__(
        self, task_id: str, recipe: Recipe, queue: Queue, data: bytes, trace: TraceParent | None
    ) -> None:
        self.task_id = task_id
        self.recipe = recipe
        self.queue = queue
        self.data = data
        self.trace = trace
        self.retries_left = recipe.retries
        self.returns: list[ObjectRef[Any]] = []
        self.submitted = 0

    def call(self, ticket: int) -> Call:
        inputs = wire_inputs(self.inputs) if self.inputs else None
        return Call(
            self.task_id, self.attempt, self.recipe.encoded, self.data, inputs, self.trace, self.depth, ticket
        )

    def spend_retry(self) -> bool:
        if self.retries_left == 0:
            return False
        if self.retries_left > 0:
            self.retries_left -= 1
        return True


def wire_inputs(inputs: Inputs) -> list[Input]:
    """Small values go along, up to a total. The worker asks their owners for the rest."""
    wired, room = [], _INLINE_TOTAL
    for position, ref in inputs:
        value = ref._value
        if value is not None and value.data is not None:
            room -= len(value.data)
        if value is None or value.data is None or room < 0:
            ref._session.references.known[ref._id] = ref
            value = value if value is not None and value.data is None else None
        wired.append(Input(position, ref._id, ref._owner, value))
    return wired


def makers_of(inputs: Inputs, *, pending_only: bool = False) -> list[str]:
    """Ids of the tasks that make these. A `put` has index 0, and no maker."""
    refs = (
        ref for _, ref in inputs if not ref._id.endswith("00000000") and not (pending_only and ref._value)
    )
    return list(dict.fromkeys(ref._id[:32] for ref in refs))[:_MAX_MAKERS]
