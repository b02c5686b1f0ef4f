"""Owning and borrowing.

A process that comes by another's reference tells the owner (`Borrow`), and tells it again when it has
dropped the reference (`Release`). Whoever passed the reference on keeps its own until the owner has
acknowledged the new borrower: a caller until the reply, which waits for `after_borrows`; a worker
until `Adopted`; a value until its reader releases it. An owner forgets a borrower whose connection ends.
"""

import collections
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from obsray import exceptions
from obsray.common import ids
from obsray.telemetry.recorder import record
from obsray.transport.connection import Connection
from obsray.transport.endpoint import name_of, node_of
from obsray.transport.messages.base import Failure, Message
from obsray.transport.messages.calls import Borrow, Fetch, Fetched, Release, Value
from obsray.worker import failures
from obsray.worker.refs import Finalizer, ObjectRef

if TYPE_CHECKING:
    from obsray.worker.session import Session

Ref = ObjectRef[Any]
Waiter = Callable[[Ref], object]


class _Borrowing:
    def __init__(self) -> None:
        self.object_ids: list[str] = []
        self.then: list[Callable[[], None]] = []


class References:
    """Called with the session's lock held, unless a method takes it."""

    def __init__(self, session: "Session") -> None:
        self.known: weakref.WeakValueDictionary[str, Ref] = weakref.WeakValueDictionary()
        """References that can be asked for by id: those that have left this process or come into it."""
        self.unacknowledged: set[_Borrowing] = set()
        self._session = session
        self._pinned: set[Ref] = set()
        self._lent: dict[Connection, collections.Counter[Ref]] = {}
        self._unsent: dict[str, _Borrowing] = {}
        self._due: collections.deque[tuple[Ref, list[Waiter]]] = collections.deque()
        self._notifying = False

    @property
    def needed_by_others(self) -> bool:
        return any(self._lent.values()) or any(ref._owner == self._session.address for ref in self._pinned)

    def export(self, ref: Ref, found: list[Ref] | None) -> None:
        """It is being pickled: by obsray, which collects it in `found`, or by somebody who may keep it for ever."""
        self._session.check_alive(ref)
        self.known[ref._id] = ref
        if found is None:
            self._pinned.add(ref)
        else:
            found.append(ref)

    def adopt(self, object_id: str, owner: str) -> Ref:
        session = self._session
        with session.lock:
            if (ref := self.known.get(object_id)) is not None:
                return ref
            ref = self.known[object_id] = ObjectRef(object_id, owner, session)
            if owner == session.address:
                ref._value = _freed(object_id)
                return ref
            ref._finalizer = Finalizer(session, self._release, (object_id, owner))
            if (borrowing := self._unsent.get(owner)) is None:
                borrowing = self._unsent[owner] = _Borrowing()
                self.unacknowledged.add(borrowing)
                session.loop.soon(self._send_borrows)
            borrowing.object_ids.append(object_id)
            return ref

    def adopt_inner(self, value: Value) -> list[Ref] | None:
        return [self.adopt(*pair) for pair in value.refs] if value.refs else None

    def after_borrows(self, then: Callable[[], object]) -> None:
        """Call `then` once every owner knows of what has been adopted so far."""
        waiting = len(self.unacknowledged)

        def count() -> None:
            nonlocal waiting
            waiting -= 1
            if not waiting:
                then()

        for borrowing in self.unacknowledged:
            borrowing.then.append(count)
        if not waiting:
            then()

    def resolve(self, ref: Ref, value: Value) -> None:
        ref._value = value
        if (waiters := ref._waiters) is None:
            return
        ref._waiters = None
        # One failure may fail a chain of thousands, so waiters are run from a queue and not by recursion.
        self._due.append((ref, waiters))
        if self._notifying:
            return
        self._notifying = True
        try:
            while self._due:
                ready, waiters = self._due.popleft()
                for waiter in waiters:
                    waiter(ready)
        finally:
            self._notifying = False

    def when_ready(self, ref: Ref, waiter: Waiter) -> None:
        if ref._value is not None:
            waiter(ref)
        elif ref._waiters is not None:
            ref._waiters.append(waiter)
        else:
            ref._waiters = [waiter]
            if ref._owner != self._session.address:
                self._fetch(ref, None)

    def when_all_ready(self, refs: Iterable[Ref], then: Callable[[], object]) -> None:
        """Or as soon as one of them is an error."""
        missing = {ref for ref in refs if ref._value is None or ref._value.failure is not None}

        def arrived(ref: Ref) -> None:
            if ref in missing:
                missing.remove(ref)
                if not missing or (ref._value is not None and ref._value.failure is not None):
                    missing.clear()
                    then()

        if not missing:
            then()
        for ref in list(missing):
            self.when_ready(ref, arrived)

    def report_missing(self, ref: Ref, maker_node: str | None) -> None:
        """No node has the stored value. The reference is pending again until its owner has dealt with that."""
        if ref._value is None or ref._value.node != maker_node or maker_node is None:
            return
        ref._value = None
        if ref._owner == self._session.address:
            self._session.lineage.rebuild(ref, maker_node)
        else:
            ref._waiters = []
            self._fetch(ref, maker_node)

    def lend(self, borrower: Connection, message: Borrow) -> None:
        self._lent.setdefault(borrower, collections.Counter()).update(
            filter(None, map(self.known.get, message.object_ids))
        )

    def take_back(self, borrower: Connection, message: Release) -> None:
        lent = self._lent.get(borrower, collections.Counter())
        for ref in filter(None, map(self.known.get, message.object_ids)):
            lent[ref] -= 1
            if lent[ref] <= 0:
                del lent[ref]

    def borrower_gone(self, borrower: Connection) -> None:
        self._lent.pop(borrower, None)

    def serve(self, request: Fetch, answer: Callable[[Message], None]) -> None:
        if (ref := self.known.get(request.object_id)) is None:
            answer(Fetched(_freed(request.object_id)))
            return
        self.report_missing(ref, request.lost_from)
        self.when_ready(ref, lambda ready: answer(Fetched(ready._value or _freed(ready._id), ready._link)))

    def fail_pending(self, value: Value) -> None:
        for ref in list(self.known.values()):
            if ref._value is None:
                self.resolve(ref, value)
        self._pinned.clear()
        self._lent.clear()

    def _fetch(self, ref: Ref, lost_from: str | None) -> None:
        def fetched(answer: Fetched | None) -> None:
            if answer is None:
                self.resolve(ref, self._owner_died(ref))
                return
            ref._link, ref._inner = answer.link, self.adopt_inner(answer.value)
            if ref._inner:
                self.after_borrows(lambda: ref)
            self.resolve(ref, answer.value)

        self._session.peer(ref._owner).ask(Fetch(ref._id, lost_from), fetched)

    def _owner_died(self, ref: Ref) -> Value:
        death = self._session.dead_nodes.get(node_of(ref._owner))
        message = f"its owner, the process that created it ({ids.short(name_of(ref._owner))}), has gone"
        failure = Failure(
            "OWNER_DIED",
            f"{message}: {death.message}" if death else message,
            death.caused_by if death else None,
        )
        if self._session.ended is None:
            attributes = {"task": ids.maker_of(ref._id), "will_rebuild": False, "owner": name_of(ref._owner)}
            failure.caused_by = record(
                "object.lost", ref._id, reason=failure.reason, message=failure.message,
                caused_by=failure.caused_by, attributes=attributes,
            )  # fmt: skip
        return failures.object_error(exceptions.OwnerDiedError, ref._id, failure)

    def _send_borrows(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for owner, borrowing in unsent.items():
            self._session.peer(owner).ask(
                Borrow(borrowing.object_ids), partial(self._acknowledged, borrowing)
            )

    def _acknowledged(self, borrowing: _Borrowing, answer: Message | None) -> None:
        self.unacknowledged.discard(borrowing)
        for then in borrowing.then:
            then()

    def _release(self, borrowed: tuple[str, str]) -> None:
        self._send_borrows()
        self._session.peer(borrowed[1]).post(Release([borrowed[0]]))


def _freed(object_id: str) -> Value:
    failure = Failure("OUT_OF_SCOPE", "its owner had freed it before this reference was known")
    return failures.object_error(exceptions.ObjectFreedError, object_id, failure)
