"""Letting other nodes copy this node's objects. It moves no bytes, other than those of small objects.

A reader of a large object gets a *loan*: the object stays where it is until the reader returns it. The kernel reads
the store's pages only as the bytes leave, so they are right only if the loan lasted until the last one had arrived.
That is why a reader seals its copy only after the lender has confirmed that.

Each node that has the object sends it to one reader at a time. The node that was asked first gives out these *turns*,
and a reader that has finished is the next to send. So the number of copies doubles with each round.
"""

import os
from collections import deque
from typing import NamedTuple, Protocol

from obsray.runtime.objects.bulk import Download, opened
from obsray.runtime.objects.store import ObjectStore
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop
from obsray.wire.messages import objects
from obsray.wire.messages.base import Message, Refused
from obsray.wire.requests import Respond

INLINE_BYTES = 256 << 10
"""An object up to this size goes in the answer, to everyone at once."""
_CHECK_SECONDS = 1.0
_TURN_SECONDS, _SLOW_BYTES_A_SECOND = 2.0, 20 << 20
"""Readers do not wait longer for a turn to end than these allow. The one whose turn it was may have stalled."""
_NO_COPY = Refused("no copy here")


class OtherRaylets(Protocol):
    """What the store needs in order to reach other nodes."""

    node_id: str

    def others(self) -> list[str]:
        """Every other node that is not dead."""

    def link(self, node_id: str) -> Connection | None:
        """`None` if it is dead."""

    def download(self, node_id: str) -> Download | None:
        """`None` if it is dead."""

    def is_dead(self, node_id: str) -> bool:
        """False for one that is so new that this node has not heard of it."""


class _Asker(NamedTuple):
    client: Connection
    node_id: str
    answer: Respond


class _Loan(NamedTuple):
    asker: _Asker
    extent: objects.Extent


class _Turn(NamedTuple):
    asker: _Asker
    sender: str
    until: float


class _Broadcast:
    """The nodes that are sending one object, are free to, or are waiting for it."""

    def __init__(self, free: list[str]) -> None:
        self.free = dict.fromkeys(free)
        self.turns: dict[str, _Turn] = {}
        """By reader."""
        self.waiting: deque[_Asker] = deque()


class Lender:
    """This node's loans, and the turns for each object that is wanted from it. Only the raylet's loop touches it."""

    def __init__(self, loop: Loop, store: ObjectStore, arena_fd: int, peers: OtherRaylets) -> None:
        self.arena_fd = arena_fd
        self._loop, self._store, self._peers = loop, store, peers
        self._loans: dict[int, _Loan] = {}
        self._unreadable: dict[int, str] = {}
        self._broadcasts: dict[str, _Broadcast] = {}
        self._checking = False
        self._clock = 0.0
        """Counts the checks, so it stands still while this process does."""

    def borrow(self, client: Connection, request: objects.BorrowCopy, answer: Respond) -> None:
        object_id, asker = request.object_id, _Asker(client, request.reader, answer)
        if (copy := self._store.copies.get(object_id)) is None:
            answer(_NO_COPY)
        elif request.sent_here:
            self._lend(object_id, asker)
        elif copy.size <= INLINE_BYTES:
            copy.readers.add(asker.node_id)
            self._lend(object_id, asker)
        else:
            if object_id not in self._broadcasts:
                # Earlier readers may have dropped theirs. Whoever is sent to one of those comes back.
                self._broadcasts[object_id] = _Broadcast([self._peers.node_id, *sorted(copy.readers)])
                # Even a copy that could be dropped stays for those that wait.
                self._store.hold((self, object_id), object_id)
            self._end_turn(broadcast := self._broadcasts[object_id], asker.node_id)
            broadcast.waiting.append(asker)
            self._give_turns(object_id)

    def take_back(self, client: Connection, loan: int) -> Message:
        held = self.extent_of(loan) is not None and self._loans[loan].asker.client is client
        why = self._unreadable.get(loan)
        if held:
            self._end_loan(loan)
        return objects.Returned(held) if why is None else Refused(why)

    def turn_over(self, report: objects.TurnOver) -> None:
        if (broadcast := self._broadcasts.get(report.object_id)) is not None:
            self._end_turn(broadcast, report.reader)
            if report.whole:
                sending = {turn.sender for turn in broadcast.turns.values()}
                broadcast.free |= {
                    node: None for node in (report.sender, report.reader) if node not in sending
                }
            self._give_turns(report.object_id)

    def freed(self, object_id: str) -> None:
        if object_id in self._broadcasts:
            self._give_turns(object_id)

    def extent_of(self, loan: int) -> objects.Extent | None:
        """The store lets go of all that a connection holds when that closes."""
        found = self._loans.get(loan)
        return None if found is None or found.asker.client.closed else found.extent

    def cannot_read(self, loan: int, why: str) -> None:
        self._unreadable[loan] = why

    def _give_turns(self, object_id: str) -> None:
        broadcast, copy = self._broadcasts[object_id], self._store.copies.get(object_id)
        while broadcast.waiting and (copy is None or broadcast.free):
            asker = broadcast.waiting.popleft()
            if copy is None:
                asker.answer(_NO_COPY)
            elif not self._has_gone(asker):
                broadcast.free.pop(asker.node_id, None)
                sender = next((node for node in broadcast.free if not self._peers.is_dead(node)), None)
                if sender is None:
                    broadcast.free.clear()
                    broadcast.waiting.appendleft(asker)
                    break
                del broadcast.free[sender]
                self._end_turn(broadcast, asker.node_id)
                until = self._clock + _TURN_SECONDS + copy.size / _SLOW_BYTES_A_SECOND
                broadcast.turns[asker.node_id] = _Turn(asker, sender, until)
                # This node passes the free on, since the sender may drop its own copy before then.
                copy.readers.add(asker.node_id)
                if sender == self._peers.node_id:
                    self._lend(object_id, asker)
                else:
                    asker.answer(objects.AskInstead(sender))
        if copy is None or not (broadcast.waiting or broadcast.turns):
            del self._broadcasts[object_id]
            self._store.drop_client((self, object_id))
        self._check_soon()

    def _end_turn(self, broadcast: _Broadcast, reader: str) -> None:
        """Another sender is not used again unless its reader says that all went well."""
        turn = broadcast.turns.pop(reader, None)
        if turn is not None and turn.sender == self._peers.node_id:
            broadcast.free[turn.sender] = None

    def _lend(self, object_id: str, asker: _Asker) -> None:
        owner, extent = self._store.copies[object_id].owner, self._store.hold(asker.client, object_id)
        if extent.size > INLINE_BYTES:
            self._loans[extent.handle] = _Loan(asker, extent)
            asker.answer(objects.Lent(extent.size, owner, loan=extent.handle))
            self._check_soon()
            return
        answer: Message = Refused(f"{extent.path} is shorter than the object")
        try:
            with opened(self.arena_fd, extent) as fd:
                if len(data := os.pread(fd, extent.size, extent.offset)) == extent.size:
                    answer = objects.Lent(extent.size, owner, data)
        except OSError as error:
            answer = Refused(str(error))
        self._close(asker.client, extent.handle)
        asker.answer(answer)

    def _end_loan(self, loan: int) -> None:
        self._unreadable.pop(loan, None)
        self._close(self._loans.pop(loan).asker.client, loan)

    def _close(self, client: Connection, handle: int) -> None:
        self._store.close(client, [handle])
        if client.closed:
            self._store.drop_client(client)

    def _has_gone(self, asker: _Asker) -> bool:
        return asker.client.closed or self._peers.is_dead(asker.node_id)

    def _check_soon(self) -> None:
        if not self._checking and (self._loans or self._broadcasts):
            self._checking = True
            self._loop.later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._checking = False
        self._clock += _CHECK_SECONDS
        for loan in [loan for loan, each in self._loans.items() if self._has_gone(each.asker)]:
            self._end_loan(loan)
        for object_id, broadcast in list(self._broadcasts.items()):
            for reader, turn in list(broadcast.turns.items()):
                if turn.until <= self._clock or self._has_gone(turn.asker):
                    self._end_turn(broadcast, reader)
            if object_id in self._broadcasts:
                self._give_turns(object_id)
        self._check_soon()
