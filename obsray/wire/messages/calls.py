"""Between drivers and workers: calls and their replies, and what owners and borrowers tell each other."""

import msgspec

from obsray.telemetry.context import TraceParent
from obsray.wire.messages.base import Failure, Message, Part


class Value(Part, gc=False):
    """An object's content: inline `data`, or `size` bytes in the store of `node`."""

    data: bytes | None
    refs: list[tuple[str, str]] | None = None
    """Id and owner of each reference inside it."""
    size: int = 0
    node: str | None = None
    failure: Failure | None = None
    """Set if `data` is an exception to raise."""
    direct: bool = False
    """Loading it pulls tensors from another process, and so blocks."""
    run: int = 0
    """Which run of its task stored it."""
    digest: bytes = b""
    """A hash of the stored bytes, if its task may be run again."""


class Input(Part, gc=False):
    """An argument that was passed as a reference. Without a value, the worker asks the owner for it."""

    position: int | str | None
    """`None` for the other arguments together, when they are too large to travel inline."""
    object_id: str
    owner: str
    value: Value | None


class Arguments(Part, gc=False):
    data: bytes
    inputs: list[Input] | None = None


STREAMING = -1
DYNAMIC = -2


class Callee(msgspec.Struct, array_like=True, frozen=True):
    """What calls of one function or method with the same options share. It is encoded once."""

    label: str
    target: str
    """A function's id, or a method's name."""
    returns: int = 1
    """A count, `STREAMING` or `DYNAMIC`."""
    recorded: bool = True
    max_calls: int = 0
    retry_exceptions: bool | bytes = False
    backpressure: int = 0
    group: str | None = None
    resources: dict[str, int] = {}
    placement_group: str | None = None
    capture_children: bool = False
    function_name: str = ""
    packer: bytes | None = None
    """With a tensor transport: a pickled function of the result and its id, that packs it."""
    rebuildable: bool = False
    """It has retries, so a lost result may be made again."""
    timeout: float = 0.0
    """`timeout_s`, or 0 for no limit."""


class Introduce(Message):
    """The first message on a connection between two workers."""

    address: str


class DefineFunction(Message):
    function_id: str
    code: bytes


class ForgetFunction(Message):
    function_id: str


class Call(Message, tag="c", gc=False):
    task_id: str
    attempt: int
    callee: bytes
    data: bytes
    inputs: list[Input] | None
    trace: TraceParent | None
    depth: int
    ticket: int
    """The lease's number in the high half, and this call's place under it in the low. 0 for an actor."""
    run: int = 0
    """How often it has been sent before."""
    first_new: int = 0
    """Results with a lower index have been given already, and are wanted only if they are in `again`."""
    again: dict[int, bytes] | None = None
    """By index, the digest that the result must have, or nothing if any will do."""


class Raised(Part):
    value: Value
    error_type: str = ""
    traceback: str = ""
    retry: bool = False
    missing: str | None = None
    """The argument that could not be had, if that is what went wrong."""
    left_results: bool = False
    """It had begun to store results that it has not reported."""


class Reply(Message, tag="r", gc=False):
    task_id: str
    started: int
    ended: int
    values: list[Value]
    raised: Raised | None = None
    handoff: int = 0
    """If set, the worker holds the references inside the values until it hears `Adopted`."""
    retiring: bool = False
    borrowing: bool = False
    """Some owner does not know yet of a reference that the worker has. The caller keeps its own, and asks `Borrows`."""
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    """0 if it is not known."""
    blocked_seconds: float = 0.0


class Yielded(Message):
    task_id: str
    index: int
    value: Value
    handoff: int = 0


class Skipped(Message):
    """The call's lease was recalled before it began."""

    task_id: str
    ticket: int


class Adopted(Message):
    handoff: int


class Consumed(Message):
    """Asked, so that the owner knows if it was lost: the generator would wait for ever."""

    task_id: str
    count: int


class Interrupt(Message):
    """Owner to worker: stop this task. Answered with a `Flag`: false if it is not running, and now never will."""

    task_id: str
    recursive: bool
    user: str | None = None


class Cancel(Message):
    """Borrower to owner."""

    task_id: str
    force: bool
    recursive: bool
    user: str | None = None
    """Who ran `obsray cancel`."""


class Borrow(Message):
    """Asked. The owner keeps these until they are released or the connection ends."""

    object_ids: list[str]


class Borrows(Message):
    """Asked of a worker, and answered once the owners know of every reference that it has come by so far."""


class TryTray(Message):
    """Asked of an actor's worker: can it read this process's trays of arguments? Answered with `Flag`."""

    pointer: bytes


class Release(Message):
    object_ids: list[str]


class Fetch(Message):
    """Asked, and answered with `Fetched` once the object is ready."""

    object_id: str
    lost_run: int | None = None
    """The asker found no copy of the value that this run stored."""


class Fetched(Message):
    value: Value
    link: tuple[str, str] | None = None
    """The trace and span of the task that made it."""


class TensorRequest(Message):
    """Asked of the process that holds a value's tensors, and answered with `TensorAnswer`."""

    key: str
    action: str
    """`send` them by their transport, `copy` them to the object store, or drop a copy that was `copied`."""
    payload: bytes = b""


class TensorAnswer(Message):
    error: str = ""
    copy: str = ""


encode_callee = msgspec.msgpack.Encoder().encode
decode_callee = msgspec.msgpack.Decoder(Callee).decode
