"""`put`, `get` and `wait`."""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from obsray.base import exceptions, ids
from obsray.runtime.owner.references import Waiter
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import serialization
from obsray.runtime.session.blocking import Signal, lacking
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.serialization import INLINE_LIMIT, PLAIN, Packed
from obsray.wire.messages.calls import Value

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

Opened = dict[Ref, memoryview] | Exception


def raised_by(value: Value) -> BaseException:
    error: BaseException = serialization.loads(value.data or b"")
    return error.as_instanceof_cause() if isinstance(error, exceptions.RayTaskError) else error


def content_of(value: Value, view: memoryview | None = None) -> Any:
    if value.failure is not None:
        raise raised_by(value)
    return serialization.loads(view or value.data or b"")


class Objects:
    """The user's threads' way to values. It keeps no state of its own."""

    def __init__(self, session: "Session") -> None:
        self._session, self._loop, self._references = session, session.loop, session.references

    def new_ref(self, about: str | None = None) -> ObjectRef[Any]:
        """For a value that no task returns. Whoever waits for it is recorded as waiting for `about`."""
        session = self._session
        if about is not None:
            return ObjectRef(about + ids.random_id(4), session.address, session)
        return ObjectRef(ids.object_id(session.task_ids.next(), 0), session.address, session)

    def put(self, value: object) -> ObjectRef[Any]:
        if type(value) not in PLAIN:
            return self.put_packed(serialization.pack(value))
        data = pickle.dumps(value, 5)
        if len(data) > INLINE_LIMIT:
            return self.put_packed(Packed(data, [], []))
        ref = self.new_ref()
        ref._value = Value(data)
        return ref

    def put_packed(self, packed: Packed, ref: ObjectRef[Any] | None = None) -> ObjectRef[Any]:
        ref, session = ref or self.new_ref(), self._session
        ref._inner = packed.refs
        if packed.size <= INLINE_LIMIT:
            ref._value = Value(packed.joined(), packed.inner(), direct=packed.direct)
        else:
            session.owner.results.free_with(ref, ref._id, session.node.node_id)
            ref._value = session.store.write(packed, ref._id, ref._owner)
        return ref

    def get_one(self, ref: Ref, timeout: float | None) -> Any:
        value = ref._value
        # That wait is not counted against the timeout, so a short one must do without it.
        if (
            value is None
            and (timeout is None or timeout >= 1)
            and (direct_calls := self._session.direct_calls)
        ):
            direct_calls.await_reply(ref)
            value = ref._value
        if value is None and timeout is None:
            self.when_ready(ref, (ready := Signal()).set)
            self._session.blocking.wait(ready, None, lambda: lacking([ref], 1, None))
            value = ref._value
        if value is not None and value.data is not None:
            return content_of(value)
        return self.get([ref], timeout)[0]

    def get(self, refs: Sequence[Ref], timeout: float | None) -> list[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        views: dict[Ref, memoryview] = {}
        while True:
            left = None if deadline is None else deadline - time.monotonic()
            pending = [ref for ref in refs if ref._value is None]
            if pending and not any(ref._value is not None and ref._value.failure is not None for ref in refs):
                self.wait(pending, len(pending), left, until_error=True)
            values = [ref._value for ref in refs]
            for value in values:
                if value is not None and value.failure is not None:
                    content_of(value)
            stored = {
                ref: value
                for ref, value in zip(refs, values, strict=True)
                if value is None or value.data is None
            }
            if not stored:
                return [serialization.loads(value.data) for value in values]  # type: ignore[union-attr, arg-type]
            if None in stored.values():
                if deadline is not None and time.monotonic() >= deadline:
                    raise self._timed_out(refs, timeout)
            elif self._open_all([ref for ref in stored if ref not in views], views, left, timeout):
                return [
                    content_of(value, views.get(ref))
                    for ref, value in zip(refs, values, strict=True)
                    if value
                ]

    def bytes_of(self, ref: Ref) -> bytes | memoryview:
        """Its value as it was serialized. Raises what `get` would."""
        views: dict[Ref, memoryview] = {}
        while ref not in views:
            if (value := ref._value) is None:
                self.wait([ref], 1, None)
            elif value.failure is not None:
                raise raised_by(value)
            elif value.data is not None:
                return value.data
            else:
                self._open_all([ref], views, None, None)
        return views[ref]

    def open(self, refs: Sequence[Ref], done: Callable[[Opened], object]) -> None:
        """On the I/O thread: get views of stored values. One that is left out was lost, or is stored no longer."""
        stored = {ref: value for ref in refs if (value := ref._value) is not None and value.node is not None}

        def opened(views: list[memoryview | None] | Exception) -> None:
            if isinstance(views, Exception):
                done(views)
                return
            found = {}
            for (ref, value), view in zip(stored.items(), views, strict=True):
                if view is None:
                    self._references.report_missing(ref, value.run)
                elif ref._value is value:
                    self._references.hand_out(ref)
                    found[ref] = view
            done(found)

        wanted = [(ids.stored_name(ref._id, value.run), value.node or "") for ref, value in stored.items()]
        self._session.store.open(wanted, opened)

    def when_ready(self, ref: Ref, then: Callable[[Ref], object]) -> None:
        """Have the I/O thread call `then`."""
        loop = self._loop
        if ref._owner != self._session.address:
            loop.post(self._references.when_ready, ref, then)
            return
        # The loop need not be woken for this: it runs its commands before it reads the message that ends the wait.
        loop.inbox.append((self._references.when_ready, (ref, then)))
        if loop.reader or loop.muted or ref._value is not None:
            loop.post(int)

    def wait(
        self, refs: Sequence[Ref], needed: int, timeout: float | None, *, until_error: bool = False
    ) -> None:
        """Until `needed` of these are ready, or the time is up."""
        session, enough = self._session, Signal()
        if timeout is not None and timeout <= 0:
            if self._loop.muted:
                self._loop.post(int)
            # Only a borrowed reference needs to be asked for in order to become ready.
            refs = [ref for ref in refs if ref._owner != session.address and ref._waiters is None]
            if not refs:
                return
        waiter = Waiter(list(refs), needed, enough.set, until_error)
        try:
            if len(refs) == 1:
                self.when_ready(refs[0], waiter)
            else:
                self._loop.post(self._references.start_waiting, waiter)
            session.blocking.wait(enough, timeout, lambda: lacking(refs, waiter.needed, timeout))
        finally:
            if not enough.is_set or len(refs) > 1:
                self._loop.post(self._references.stop_waiting, waiter)

    def _open_all(
        self, refs: list[Ref], views: dict[Ref, memoryview], left: float | None, timeout: float | None
    ) -> bool:
        session, opened = self._session, Signal()
        session.post(self.open, refs, opened.set)
        # What is already on this node counts as ready, however short the time-out.
        local = {ref._value and ref._value.node for ref in refs} <= {session.node.node_id}
        if not session.blocking.wait(opened, None if left is None or local else max(left, 0.05)):
            raise exceptions.GetTimeoutError(
                f"get timed out after {timeout:g} s: the value is still being copied here"
            )
        if isinstance(opened.result, Exception):
            raise opened.result
        views.update(opened.result)
        return len(opened.result) == len(refs)

    def _timed_out(self, refs: Sequence[Ref], timeout: float | None) -> exceptions.GetTimeoutError:
        pending = [ref for ref in refs if ref._value is None] or list(refs)
        why = self._session.work.describe(pending[0])
        count = f" with {len(pending)} of {len(refs)} values not ready" if len(refs) > 1 else ""
        return exceptions.GetTimeoutError(f"get timed out after {timeout:g} s{count}: {why}")
