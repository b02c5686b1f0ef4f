"""Owning, borrowing and waiting for references.

A process that comes by another's reference tells the owner (`Borrow`), and tells it again when it has dropped
the reference (`Release`). Whoever passed the reference on keeps its own until the owner has acknowledged the
new borrower: a caller until its worker answers `Borrows`, a worker until `Adopted`, a value until its reader
releases it. Only memory waits for that, never a call. An owner forgets a borrower whose connection ends.
"""

import collections
from collections.abc import Callable, Iterable
from functools import partial

from obsray.base import exceptions, ids
from obsray.runtime.owner import failures
from obsray.runtime.owner.borrowers import Borrowers
from obsray.runtime.owner.effects import Channel, Effects
from obsray.runtime.owner.events import Events
from obsray.runtime.owner.peers import Peers
from obsray.runtime.owner.refs import Finalizer, Ref, WeakTable
from obsray.runtime.owner.task import Inputs
from obsray.wire.endpoint import name_of, node_of
from obsray.wire.messages.base import Failure, Message
from obsray.wire.messages.calls import Borrow, Borrows, Fetch, Fetched, Input, Release, Value
from obsray.wire.requests import Respond

_SUCCESSOR_SECONDS = 1.0
"""How long a departed borrower's references are kept for a process that it has just passed them to."""


class Waiter:
    """Calls `wake` once `needed` of some references are ready, or with `until_error`, once one has failed."""

    __slots__ = ("needed", "refs", "until_error", "wake")

    def __init__(self, refs: list[Ref], needed: int, wake: Callable[[], object], until_error: bool) -> None:
        self.refs, self.needed, self.wake, self.until_error = refs, needed, wake, until_error

    def __call__(self, ref: Ref) -> None:
        self.needed -= 1
        if not self.needed or (
            self.until_error and ref._value is not None and ref._value.failure is not None
        ):
            self.wake()


class References:
    """Which references this process has lent and borrowed, and who waits for which.

    Any thread may call `export`, `adopt` and `borrowing`. The rest is for the owner's thread.
    """

    def __init__(self, effects: Effects, peers: Peers, events: Events, inline_limit: int) -> None:
        self.known: WeakTable[Ref] = WeakTable()
        """References that can be asked for by id: those that have left this process or come into it."""
        self.on_lost: Callable[[Ref, str], object] = lambda ref, node_id: None
        self._effects, self._peers, self._events = effects, peers, events
        self._inline_limit = inline_limit
        self._pinned: set[Ref] = set()
        self._lent: dict[Channel, collections.Counter[Ref]] = {}
        self._borrowers = Borrowers(effects, self._loan)
        self._passing_on = 0
        self._unannounced: collections.deque[Ref] = collections.deque()
        self._unacknowledged: dict[object, list[Callable[[], None]]] = {}
        """For each `Borrow` that is not answered yet, what waits for the answer."""
        self._due: collections.deque[tuple[Ref, list[Callable[[Ref], object]]]] = collections.deque()
        self._notifying = False

    @property
    def needed_by_others(self) -> bool:
        address = self._peers.address
        owns_pinned = any(ref._owner == address for ref in self._pinned.copy())
        return owns_pinned or self._passing_on > 0 or any(self._lent.values())

    def borrowing(self) -> bool:
        """Whether some owner does not know yet that this process has its reference."""
        return bool(self._unannounced or self._unacknowledged)

    def export(self, ref: Ref, found: list[Ref] | None) -> None:
        """It is being pickled: by obsray, which collects it in `found`, or by somebody who may keep it for ever."""
        self.known.add(ref._id, ref)
        if found is None:
            self._pinned.add(ref)
        else:
            found.append(ref)

    def adopt(self, object_id: str, owner: str, value: Value | None = None) -> Ref:
        """The reference to an object whose id has reached this process, perhaps together with its value."""
        foreign = owner != self._peers.address
        if (ref := self.known.get(object_id)) is None:
            ref = self._effects.new_ref(object_id, owner)
            ref._value = value if foreign else _freed(object_id)
            ref = self.known.add(object_id, ref)
        if foreign and ref._finalizer is None:
            self._unannounced.append(ref)
            self._effects.soon(self._announce)
        return ref

    def adopt_inner(self, value: Value) -> list[Ref] | None:
        return [self.adopt(*pair) for pair in value.refs] if value.refs else None

    def after_borrows(self, then: Callable[[], object]) -> None:
        """Call `then` once every owner knows of what has been adopted so far."""
        self._announce()
        waiting = len(self._unacknowledged)

        def count() -> None:
            nonlocal waiting
            waiting -= 1
            if not waiting:
                then()

        for waiters in self._unacknowledged.values():
            waiters.append(count)
        if not waiting:
            then()

    def keep_until_borrowed(self, address: str, given: object) -> None:
        """Hold what was given to the process at `address`, until the owners of its references know that."""
        self._passing_on += 1

        def answered(_: object, kept: object = given) -> None:
            self._passing_on -= 1

        self._peers.to(address).ask(Borrows(), answered)

    def hand_out(self, ref: Ref) -> Value | None:
        """Its value, for somebody who may read it. From here on it is that value or an error."""
        if ref._origin is not None and ref._value is not None:
            ref._origin.seen = True
        return ref._value

    def wire(self, inputs: Inputs) -> list[Input]:
        """Small values go along with the call, up to a total. The worker asks their owners for the rest."""
        wired, room = [], self._inline_limit
        for position, ref in inputs:
            value = self.hand_out(ref)
            if value is not None and value.data is not None:
                room -= len(value.data)
                if room < 0 or value.failure is not None:
                    value = None
            if value is None or value.data is None:
                self.known.add(ref._id, ref)
            wired.append(Input(position, ref._id, ref._owner, value))
        return wired

    def resolve(self, ref: Ref, value: Value) -> None:
        ref._value = value
        if (waiters := ref._waiters) is None:
            return
        ref._waiters = None
        if len(waiters) == 1 and type(waiters[0]) is Waiter:  # It only wakes a thread.
            waiters[0](ref)
            return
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

    def when_ready(self, ref: Ref, waiter: Callable[[Ref], object]) -> None:
        if ref._value is not None:
            waiter(ref)
        elif ref._waiters is not None:
            ref._waiters.append(waiter)
        else:
            ref._waiters = [waiter]
            if ref._owner != self._peers.address:
                self._fetch(ref, None)

    def when_all_ready(self, refs: Iterable[Ref], then: Callable[[], object]) -> None:
        """Or as soon as one of them is an error."""
        missing = dict.fromkeys(ref for ref in refs if ref._value is None or ref._value.failure is not None)

        def arrived(ref: Ref) -> None:
            if ref in missing:
                del missing[ref]
                if not missing or (ref._value is not None and ref._value.failure is not None):
                    missing.clear()
                    then()

        if not missing:
            then()
        for ref in list(missing):
            if missing:
                self.when_ready(ref, arrived)

    def start_waiting(self, waiter: Waiter) -> None:
        for ref in waiter.refs:
            self.when_ready(ref, waiter)

    def stop_waiting(self, waiter: Waiter) -> None:
        for ref in waiter.refs:
            if ref._waiters and waiter in ref._waiters:
                ref._waiters.remove(waiter)

    def report_missing(self, ref: Ref, run: int) -> None:
        """No node has what that run stored. The reference is pending again until its owner has dealt with that."""
        if (value := ref._value) is None or value.node is None or value.run != run:
            return
        ref._value = None
        if ref._owner == self._peers.address:
            self.on_lost(ref, value.node)
        else:
            ref._waiters = []
            self._fetch(ref, run)

    def lend(self, borrower: Channel, message: Borrow) -> None:
        self._lent.setdefault(borrower, collections.Counter()).update(
            filter(None, map(self.known.get, message.object_ids))
        )
        self._borrowers.changed(borrower, message.object_ids)

    def take_back(self, borrower: Channel, message: Release) -> None:
        lent = self._lent.get(borrower, collections.Counter())
        for ref in filter(None, map(self.known.get, message.object_ids)):
            lent[ref] -= 1
            if lent[ref] <= 0:
                del lent[ref]
        self._borrowers.changed(borrower, message.object_ids)

    def borrower_gone(self, borrower: Channel) -> None:
        if borrower in self._lent:
            self._effects.later(_SUCCESSOR_SECONDS, partial(self._forget_borrower, borrower))

    def serve(self, ref: Ref | None, object_id: str, answer: Respond) -> None:
        if ref is None:
            answer(Fetched(_freed(object_id)))
            return

        def send(ready: Ref) -> None:
            if (value := self.hand_out(ready)) is None:
                self.when_ready(ready, send)  # An earlier waiter has found it lost.
            else:
                answer(Fetched(value, ready._link))

        self.when_ready(ref, send)

    def fail_pending(self, value: Value) -> None:
        for ref in self.known.values():
            if ref._value is None:
                self.resolve(ref, value)
        self._pinned.clear()
        self._lent.clear()

    def _forget_borrower(self, borrower: Channel) -> None:
        self._borrowers.changed(borrower, [ref._id for ref in self._lent.pop(borrower, ())])

    def _loan(self, borrower: Channel, object_id: str) -> Ref | None:
        ref = self.known.get(object_id)
        return ref if ref in self._lent.get(borrower, ()) else None

    def _fetch(self, ref: Ref, lost_run: int | None) -> None:
        channel = self._peers.to(ref._owner)

        def fetched(answer: Message | None) -> None:
            if ref._value is not None:
                return  # The session has ended.
            if not isinstance(answer, Fetched):
                self.resolve(ref, self._unanswered(ref, channel, answer))
                return
            ref._link, ref._inner = answer.link, self.adopt_inner(answer.value)
            if ref._inner:
                self.after_borrows(lambda: ref)
            self.resolve(ref, answer.value)

        channel.ask(Fetch(ref._id, lost_run), fetched)

    def _unanswered(self, ref: Ref, channel: Channel, answer: Message | None) -> Value:
        owner = f"its owner, the process that created it ({ids.short(name_of(ref._owner))}),"
        if channel.refused or answer is not None:
            why = getattr(answer, "why", channel.error)
            failure = Failure(
                "OUT_OF_DESCRIPTORS" if channel.refused else "OWNER_DIED",
                f"{owner} could not be asked for it: {why}",
            )
            return failures.object_error(exceptions.ObjectLostError, ref._id, failure)
        death = self._peers.dead_nodes.get(node_of(ref._owner))
        failure = Failure("OWNER_DIED", f"{owner} has gone")
        if death is not None:
            failure = Failure("OWNER_DIED", f"{failure.message}: {death.message}", death.caused_by)
        failure = self._events.object_lost(ref._id, failure, False, owner=name_of(ref._owner))
        return failures.object_error(exceptions.OwnerDiedError, ref._id, failure)

    def _announce(self) -> None:
        if not self._unannounced:
            return
        # Another thread may look at `borrowing` meanwhile, and must not find it false.
        self._unacknowledged[self] = []
        by_owner: dict[str, list[Ref]] = {}
        while self._unannounced:
            ref = self._unannounced.popleft()
            if ref._finalizer is None:
                ref._finalizer = Finalizer(self._effects, self._release, (ref._id, ref._owner))
                by_owner.setdefault(ref._owner, []).append(ref)
        for owner, refs in by_owner.items():
            self._unacknowledged[asking := object()] = []
            self._peers.to(owner).ask(Borrow([ref._id for ref in refs]), partial(self._acknowledged, asking))
        del self._unacknowledged[self]

    def _acknowledged(self, asking: object, answer: Message | None) -> None:
        for then in self._unacknowledged.pop(asking):
            then()

    def _release(self, borrowed: tuple[str, str]) -> None:
        self._announce()
        self._peers.to(borrowed[1]).post(Release([borrowed[0]]))


def _freed(object_id: str) -> Value:
    failure = Failure("OUT_OF_SCOPE", "its owner had freed it before this reference was known")
    return failures.object_error(exceptions.ObjectFreedError, object_id, failure)
