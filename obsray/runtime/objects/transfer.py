"""Copying objects to this node: finding one that has a copy, and ending with the whole object or with none of it."""

import functools
import time
from collections import deque
from collections.abc import Callable

from obsray.base import ids
from obsray.runtime.objects.bulk import write_into
from obsray.runtime.objects.lending import OtherRaylets
from obsray.runtime.objects.store import Copy, ObjectStore
from obsray.runtime.objects.writing import NO_ROOM, ROOM_SECONDS
from obsray.telemetry import metrics, recorder, spans
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop
from obsray.wire.messages import objects
from obsray.wire.messages.base import Message, Refused

RANGE_BYTES = 8 << 20
"""Objects that come from one node take turns, a range at a time."""
_WINDOW = 3
_RETRY_SECONDS = 0.3
_PATIENCE_SECONDS = 600.0


class Transfers:
    """The objects that are being copied to this node. Only the raylet's loop touches it."""

    def __init__(self, loop: Loop, store: ObjectStore, arena_fd: int, peers: OtherRaylets) -> None:
        self.loop, self.store, self.arena_fd, self.peers = loop, store, arena_fd, peers
        self._pulls: dict[str, _Pull] = {}

    def pull(self, object_id: str, first_choice: str, then: Callable[[], None]) -> None:
        """Fetch a copy from whichever node has one. `then` is called whether or not one had."""
        if object_id in self._pulls:
            self._pulls[object_id].waiters.append(then)
            return

        def ended() -> None:
            for waiter in self._pulls.pop(object_id).waiters:
                waiter()

        pull = self._pulls[object_id] = _Pull(self, object_id, first_choice, ended)
        pull.waiters.append(then)
        pull.begin()

    def freed(self, object_id: str) -> None:
        """The word comes by another connection than an answer does, and may have overtaken one."""
        if (pull := self._pulls.get(object_id)) is not None:
            pull.overtaken = True


class _Pull:
    """Asks the nodes in turn. One that cannot be reached is asked again until it is declared dead."""

    def __init__(self, transfers: Transfers, object_id: str, first: str, ended: Callable[[], None]) -> None:
        self.waiters: list[Callable[[], None]] = []
        self.overtaken = False
        self.transfers, self.object_id = transfers, object_id
        self._ended = ended
        self._began = time.time_ns()
        self._trouble_since: float | None = None
        self._full_since: float | None = None
        self._unasked = deque(sorted(transfers.peers.others(), key=lambda node_id: node_id != first))
        self._ask_again = False
        """A node has failed, and may first have given the object to one that had none when it was asked."""
        self._failed: set[str] = set()
        """Nodes whose copy could not be read, or could not be stored here."""

    def begin(self) -> None:
        self.overtaken, peers = False, self.transfers.peers
        while True:
            if not self._unasked and self._ask_again:
                self._ask_again = False
                self._unasked += (node_id for node_id in peers.others() if node_id not in self._failed)
            if (
                not self._unasked
                or time.monotonic() - (self._trouble_since or float("inf")) > _PATIENCE_SECONDS
            ):
                self._ended()
                return
            if self._ask(self._unasked[0], sent_here=False):
                return
            self._unasked.popleft()

    def waits_for_room(self, error: OSError) -> bool:
        """Whether a copy that could not be written here is to be tried again."""
        self._full_since = self._full_since or time.monotonic()
        if error.errno in NO_ROOM and time.monotonic() - self._full_since < ROOM_SECONDS:
            return True
        message = (
            f"a copy of object {ids.short(self.object_id)} cannot be stored on this node: {error.strerror}"
        )
        recorder.record("node.warning", self.transfers.peers.node_id, message=message)
        return False

    def _ask(self, node_id: str, sent_here: bool) -> bool:
        peers = self.transfers.peers
        if (link := peers.link(node_id)) is not None:
            request = objects.BorrowCopy(self.object_id, peers.node_id, sent_here)
            link.ask(request, functools.partial(self._answered, node_id, link))
        return link is not None

    def _answered(self, sender: str, link: Connection, answer: Message | None) -> None:
        if isinstance(answer, objects.AskInstead):
            if not self._ask(answer.node_id, sent_here=True):
                self._attempt_ended(answer.node_id, True, None)
        elif isinstance(answer, objects.Lent):
            copy = Copy(self.object_id, answer.size, answer.owner, self._unasked[0], None)
            ended = functools.partial(self._attempt_ended, sender, answer.loan is not None)
            _Attempt(self, sender, link, answer, ended).begin(copy)
        elif answer is not None and sender == self._unasked[0]:
            self._unasked.popleft()
            self.begin()
        else:
            self._attempt_ended(sender, sender != self._unasked[0], None)

    def _attempt_ended(self, sender: str, had_turn: bool, outcome: int | Refused | None) -> None:
        """`outcome` is the size of the copy that was made, or `None` if it is worth trying again."""
        asked, peers = self._unasked[0], self.transfers.peers
        if had_turn and (link := peers.link(asked)) is not None:
            link.send(objects.TurnOver(self.object_id, peers.node_id, sender, isinstance(outcome, int)))
        if isinstance(outcome, int):
            attributes = {
                "obsray.object_id": ids.object_of(self.object_id),
                "obsray.bytes": outcome,
                "obsray.from": sender,
            }
            spans.record_span("transfer object", self._began, attributes=attributes)
            metrics.instrument("obsray_object_transferred_bytes_total").add(
                outcome, {"node_id": peers.node_id}
            )
            self._ended()
        elif sender != asked or (outcome is None and self.overtaken):
            self.begin()  # The node that was asked decides who else may send, and whether the object is still there.
        elif outcome is None:
            self._trouble_since = self._trouble_since or time.monotonic()
            self._ask_again = True
            self._unasked.rotate(-1)
            self.transfers.loop.later(_RETRY_SECONDS, self.begin)
        else:
            self._failed.add(self._unasked.popleft())
            self.begin()


class _Attempt:
    """One node's bytes on their way into the store. The extent is kept until no range can still be written to it."""

    def __init__(
        self,
        pull: _Pull,
        sender: str,
        link: Connection,
        lent: objects.Lent,
        ended: Callable[[int | Refused | None], None],
    ) -> None:
        self._pull, self._transfers = pull, pull.transfers
        self._sender, self._link, self._lent, self._ended = sender, link, lent, ended
        self._asked_for = self._written = self._ranges = 0
        self._cut = False
        self._error: OSError | None = None

    def begin(self, copy: Copy) -> None:
        if self._pull.overtaken:
            self._return_loan(None)
        else:
            self._transfers.store.create(self, copy, self._fill if self._lent.loan is None else self._read_on)

    def _fill(self, extent: objects.Extent) -> None:
        try:
            write_into(self._transfers.arena_fd, extent, 0, self._lent.data)
            self._written = len(self._lent.data)
        except OSError as error:
            self._error = error
        self._return_loan(extent)

    def _read_on(self, extent: objects.Extent) -> None:
        transfers, loan = self._transfers, self._lent.loan or 0
        while self._ranges < _WINDOW and self._asked_for < extent.size:
            stopped = self._cut or self._error or self._pull.overtaken
            if stopped or (download := transfers.peers.download(self._sender)) is None:
                break
            start, self._asked_for = self._asked_for, min(self._asked_for + RANGE_BYTES, extent.size)
            self._ranges += 1
            done = functools.partial(self._range_ended, extent, self._asked_for - start)
            download.read(objects.ReadRange(loan, start, self._asked_for), transfers.arena_fd, extent, done)
        if not self._ranges:
            self._return_loan(extent)

    def _range_ended(self, extent: objects.Extent, count: int, came: bool, error: OSError | None) -> None:
        self._ranges -= 1
        self._written += count if came and error is None else 0
        self._cut, self._error = self._cut or not came, self._error or error
        self._read_on(extent)

    def _return_loan(self, extent: objects.Extent | None) -> None:
        if self._lent.loan is None:
            self._returned(extent, objects.Returned(held=True))
        else:
            self._link.ask(objects.ReturnCopy(self._lent.loan), functools.partial(self._returned, extent))

    def _returned(self, extent: objects.Extent | None, answer: Message | None) -> None:
        outcome: int | Refused | None = answer if isinstance(answer, Refused) else None
        if self._error is not None:
            outcome = None if self._pull.waits_for_room(self._error) else Refused(str(self._error))
        elif extent is not None and self._written == extent.size and answer == objects.Returned(held=True):
            self._transfers.store.seal(self, extent.handle)
            outcome = extent.size
        self._transfers.store.drop_client(self)
        self._ended(outcome)
