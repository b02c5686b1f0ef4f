"""One call, on the worker that runs it: from its arguments to its reply."""

import contextlib
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType, TracebackType
from typing import Any

from obsray.base import exceptions, ids
from obsray.runtime.executor import breakpoints
from obsray.runtime.owner.failures import OnLoad
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import serialization
from obsray.runtime.session.serialization import INLINE_LIMIT, PLAIN, Packed
from obsray.runtime.session.session import Session
from obsray.telemetry import recorder
from obsray.telemetry.context import TaskContext
from obsray.telemetry.records import EventRecord
from obsray.wire.connection import Connection
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Call, Callee, Raised, Value

NONE = Value(pickle.dumps(None, 5))
CANCELLED = Raised(Value(None, failure=Failure("CANCELLED", "")))
UNWANTED = Value(b"")
_END = object()
_LARGEST_ERROR = 1 << 20
_OWN_CODE = os.path.dirname(__file__)


class ActorExit(SystemExit):
    """Raised by `exit_actor`."""


class Running(TaskContext, kw_only=True, gc=False):
    """One call on this worker. It belongs to the thread that runs it; the I/O thread may cancel or pace it."""

    call: Call
    callee: Callee
    caller: Connection
    depth: int
    started: int = 0
    ended: int = 0
    cpu: float = 0.0
    peak_memory: int = 0
    maker: Any = None
    """The function that it calls, or the generator that this gave."""
    cancelled: bool = False
    clock: Any = None
    """Its `time_limits.Clock`, while it runs with `timeout_s`."""
    coroutine: Any = None
    consumed: int = 0
    """How many of its items the owner has taken."""
    on_consumed: Callable[[], object] | None = None
    storing: bool = False
    """It has begun to store a result."""
    inputs: list[Ref] | None = None
    """While its arguments are being fetched: the references among them."""
    yielded: tuple[list[Value], list[Ref]] | None = None
    """What a generator with a fixed number of results gave before it failed, and the references inside that."""


def running_for(call: Call, callee: Callee, caller: Connection, actor_id: str | None) -> Running:
    task_id, trace = call.task_id, call.trace
    span_id = ids.span_id(task_id, call.attempt) if call.attempt else task_id[16:]
    running = Running(
        task_id, call.attempt, callee.label, actor_id, task_id, span_id,
        call=call, callee=callee, caller=caller, depth=call.depth,
    )  # fmt: skip
    if trace is not None:
        running.trace_id, running.sampled, running.baggage = trace.trace_id, trace.sampled, trace.baggage
    if not callee.recorded:
        running.recorded, running.span_id = False, (trace.span_id or "") if trace else ""
    return running


def record_start(session: Session, running: Running) -> None:
    started = running.started = time.time_ns()
    if running.recorded:
        session.journal.append(
            EventRecord(started, "task.running", running.task_id, running.label, running.attempt)
        )


def pack_result(
    session: Session,
    running: Running,
    index: int,
    result: object,
    inner: list[Ref],
    inline: bool = True,
) -> Value:
    """References inside the result are added to `inner`."""
    call = running.call
    if index < call.first_new and index not in (call.again or ()):
        return UNWANTED
    if type(result) in PLAIN:
        data = pickle.dumps(result, 5)
        if len(data) <= INLINE_LIMIT and inline:
            return Value(data)
        packed = Packed(data, [], [])
    elif (packer := running.callee.packer) is not None:
        packed = serialization.loads(packer)(result, ids.object_id(running.task_id, index))
        inner += packed.refs
    else:
        packed = serialization.pack(result)
        inner += packed.refs
    if inline and packed.size <= INLINE_LIMIT:
        return Value(packed.joined(), packed.inner(), direct=packed.direct)
    digest = packed.digest() if running.callee.rebuildable else b""
    if call.again and call.again.get(index, b"") not in (b"", digest):
        return UNWANTED
    running.storing = True
    value = session.store.write(
        packed, ids.object_id(running.task_id, index), running.caller.peer, call.run, running.maker
    )
    value.digest = digest
    return value


def pack_results(session: Session, running: Running, result: Any, inner: list[Ref]) -> list[Value]:
    count = running.callee.returns
    if type(result) is GeneratorType and count:
        return _pack_yielded(session, running, result, inner)
    if count == 1:
        return [NONE if result is None else pack_result(session, running, 1, result, inner)]
    if count == 0:
        return []
    if not isinstance(result, Iterable):
        raise ValueError(f"Task returned a {type(result).__name__}, but num_returns={count}.")
    results = list(result)
    if len(results) != count:
        raise ValueError(f"Task returned {len(results)} objects, but num_returns={count}.")
    values, room = [], session.inline_limit
    for index, each in enumerate(results, 1):
        values.append(pack_result(session, running, index, each, inner, inline=room > 0))
        room -= len(values[-1].data or b"")
    return values


def _pack_yielded(
    session: "Session", running: Running, items: Iterator[Any], inner: list[Ref]
) -> list[Value]:
    """Each result is stored as it comes, so the task holds one at a time. A failure takes only those still to come."""
    values: list[Value] = []
    count, room = running.callee.returns, session.inline_limit
    while True:
        try:
            item = next(items, _END)
            if (item is _END) != (len(values) == count):
                made = len(values) if item is _END else f"more than {count}"
                raise ValueError(f"Task returned {made} objects, but num_returns={count}.")
        except Exception:
            running.yielded = (values, list(inner))
            if len(values) == count:  # No reference is left to carry the error.
                traceback.print_exc()
            raise
        if item is _END:
            return values
        values.append(pack_result(session, running, len(values) + 1, item, inner, inline=room > 0))
        room -= len(values[-1].data or b"")
        del item


def describe_error(
    session: Session, running: Running, error: BaseException, inner: list[Ref] | None
) -> Raised:
    """The exception as its owner will hand it on, and whether it calls for a retry.

    `inner` gets the references inside it. Without it, this process is about to end and cannot keep anything.
    """
    cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    frames = _users_part(error.__traceback__)
    try:
        text = "".join(traceback.format_exception(type(error), error, frames))
        summary = traceback.format_exception_only(cause)[-1].strip()
    except Exception:  # The user's class may answer any attribute or operator with an error.
        summary = f"{type(cause).__name__}: (it could not be formatted)"
        text = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames), summary])
    wrapped = exceptions.RayTaskError(running.label, text, cause, pid=os.getpid(), ip=session.node.host)
    failure, missing = Failure("EXCEPTION", recorder.clip(summary, 2000)), None
    for ref in running.inputs or ():
        if ref._value is not None and (lost := ref._value.failure) is not None:
            failure, missing = (
                Failure("DEPENDENCY_FAILED", f"an argument failed: {lost.message}", lost.caused_by),
                ref._id,
            )
    allowed = running.callee.retry_exceptions
    retry = isinstance(cause, serialization.loads(allowed)) if isinstance(allowed, bytes) else allowed
    kind = type(cause)
    name = (
        kind.__qualname__
        if kind.__module__ in ("builtins", "__main__")
        else f"{kind.__module__}.{kind.__qualname__}"
    )
    # MessagePack refuses lone surrogates, which a file name may have.
    text, failure.message = (
        each.encode(errors="backslashreplace").decode() for each in (text, failure.message)
    )
    packed = serialization.pack(wrapped)
    if missing is None and cause is error:  # Another task's error has had its post-mortem there.
        breakpoints.after_error(session, frames, failure.message)
    if packed.size > min(_LARGEST_ERROR, session.inline_limit):
        outline = exceptions.outline_of(wrapped, recorder.clip(text), failure.message)
        whole = None
        if inner is not None:
            with contextlib.suppress(exceptions.RayError, OSError):
                whole = session.objects.put_packed(packed)
        packed = serialization.pack(outline if whole is None else OnLoad(_whole_error, whole, outline))
    if inner is not None:
        inner[:] = packed.refs
    value = Value(packed.joined(), packed.inner(), failure=failure)
    return Raised(value, name, recorder.clip(text), retry and missing is None, missing)


def _whole_error(whole: Ref, outline: BaseException) -> Any:
    """A large exception stays in the store of the worker that raised it, and is lost with that worker."""
    try:
        return whole._session.objects.get_one(whole, None)
    except exceptions.ObjectLostError:
        return outline


def _users_part(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    return frames
