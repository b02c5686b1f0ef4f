"""`put`, `get` and `wait`."""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from obsray import exceptions
from obsray.common import ids
from obsray.transport.messages.calls import Value
from obsray.worker import failures, serialization
from obsray.worker.blocking import Signal, lacking
from obsray.worker.refs import ObjectRef
from obsray.worker.serialization import INLINE_LIMIT, PLAIN, Packed

if TYPE_CHECKING:
    from obsray.worker.session import Session

Ref = ObjectRef[Any]


def content_of(value: Value, view: memoryview | None = None) -> Any:
    if value.failure is not None:
        raise failures.raised_by(value)
    return serialization.loads(view or value.data or b"")


class Objects:
    def __init__(self, session: "Session") -> None:
        self._session = session

    def new_ref(self, about: str | None = None) -> Ref:
        """For a value that no task returns. Whoever waits for it is recorded as waiting for `about`."""
        session = self._session
        if about is not None:
            return ObjectRef(about + ids.random_id(4), session.address, session)
        return ObjectRef(ids.object_id(session.task_ids.next(), 0), session.address, session)

    def put(self, value: object) -> Ref:
        if type(value) not in PLAIN:
            return self.put_packed(serialization.pack(value))
        data = pickle.dumps(value, 5)
        if len(data) > INLINE_LIMIT:
            return self.put_packed(Packed(data, [], []))
        ref = self.new_ref()
        ref._value = Value(data)
        return ref

    def put_packed(self, packed: Packed, ref: Ref | None = None) -> Ref:
        ref, store = ref or self.new_ref(), self._session.store
        value = ref._value = store.value_of(packed, ref._id, ref._owner)
        ref._inner = packed.refs
        if value.node is not None:
            store.keep_while_referenced(ref, value.node)
        return ref

    def get_one(self, ref: Ref, timeout: float | None) -> Any:
        value = ref._value
        if value is None and timeout is None:
            self.wait([ref], 1, None)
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

    def open(self, refs: Sequence[Ref], done: Callable[[dict[Ref, memoryview]], object]) -> None:
        """Get views of stored values. One that is left out was lost, and is pending again or has failed."""
        nodes = [ref._value.node if ref._value else None for ref in refs]

        def opened(views: list[memoryview | None] | None) -> None:
            found = {}
            for ref, node, view in zip(refs, nodes, views or (), strict=False):
                if view is None:
                    self._session.references.report_missing(ref, node)
                else:
                    found[ref] = view
            done(found)

        self._session.store.open(
            [(ref._id, node or "") for ref, node in zip(refs, nodes, strict=True)], opened
        )

    def wait(
        self, refs: Sequence[Ref], needed: int, timeout: float | None, *, until_error: bool = False
    ) -> None:
        """Until `needed` of these are ready, or the time is up."""
        session, enough = self._session, Signal()

        def arrived(ref: Ref) -> None:
            nonlocal needed
            needed -= 1
            if not needed or (until_error and ref._value is not None and ref._value.failure is not None):
                enough.set()

        when_ready = session.references.when_ready
        try:
            with session.lock:
                for ref in refs:
                    when_ready(ref, arrived)
            if not enough.is_set:
                session.blocking.wait(enough, timeout, lambda: lacking(refs, needed, timeout))
        finally:
            if needed or len(refs) > 1:
                with session.lock:
                    for ref in refs:
                        if (waiters := ref._waiters) and arrived in waiters:
                            waiters.remove(arrived)

    def _open_all(
        self, refs: list[Ref], views: dict[Ref, memoryview], left: float | None, timeout: float | None
    ) -> bool:
        session, opened = self._session, Signal()
        self.open(refs, opened.set)
        # What is already on this node counts as ready, however short the time-out.
        local = all(ref._value is not None and ref._value.node == session.node.node_id for ref in refs)
        if not session.blocking.wait(opened, None if left is None or local else max(left, 0.05)):
            raise exceptions.GetTimeoutError(
                f"get timed out after {timeout:g} s: the value is still being copied here"
            )
        views.update(opened.result)
        return len(opened.result) == len(refs)

    def _timed_out(self, refs: Sequence[Ref], timeout: float | None) -> exceptions.GetTimeoutError:
        pending = [ref for ref in refs if ref._value is None] or list(refs)
        with self._session.lock:
            why = self._session.tasks.describe(pending[0])
        count = f" with {len(pending)} of {len(refs)} values not ready" if len(refs) > 1 else ""
        return exceptions.GetTimeoutError(f"get timed out after {timeout:g} s{count}: {why}")
