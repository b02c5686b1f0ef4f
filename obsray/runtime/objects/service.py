"""The object store as the raylet runs it: requests from local processes and from other nodes."""

import collections
import fcntl
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from obsray.base import ids
from obsray.runtime.objects.arena import Arena
from obsray.runtime.objects.lending import Lender, OtherRaylets
from obsray.runtime.objects.orphans import Orphans
from obsray.runtime.objects.store import Copy, ObjectStore
from obsray.runtime.objects.transfer import Transfers
from obsray.runtime.objects.views import Views
from obsray.telemetry import metrics, recorder
from obsray.wire.connection import Connection
from obsray.wire.endpoint import name_of
from obsray.wire.loop import Loop
from obsray.wire.messages import objects
from obsray.wire.messages.base import Done, Message, Refused
from obsray.wire.requests import Respond, ignore, insist

Drop = objects.DropCopies | objects.AbandonResults

_SPARE_BYTES = 64 << 20
_SPARE_SECONDS = 30.0
_HANDOVERS_AT_ONCE = 8
_CHILD_SECONDS = 0.5
_NEWS_SECONDS = 10.0


class StoreService:
    """Serves requests to this node's store, and passes frees on to other nodes. Only the raylet's loop touches it."""

    def __init__(self, loop: Loop, arena: Arena, capacity: int, peers: OtherRaylets) -> None:
        self.store = ObjectStore(capacity, arena, self._record)
        self.orphans = Orphans(self.store, peers)
        self.views = Views(self.store)
        self.lender = Lender(loop, self.store, arena.fd, peers)
        self._loop, self._arena = loop, arena
        self._peers = peers
        self._transfers = Transfers(loop, self.store, arena.fd, peers)
        self._full_at = time.monotonic()
        self._handing_over: set[str] = set()
        self._handovers = 0

    def ask(self, client: Connection, job_id: str | None, request: Message, answer: Respond) -> None:
        match request:
            case objects.CreateObject():
                copy = Copy(request.object_id, request.size, request.owner, None, job_id)
                copy.call_site = request.call_site
                self.store.create(client, copy, lambda extent: answer(objects.Extents([extent])))
            case objects.OpenObjects():
                self._open_all(client, request.objects, answer)
            case objects.BorrowCopy():
                self.store.when_sealed(request.object_id, lambda: self.lender.borrow(client, request, answer))
            case objects.ReturnCopy():
                answer(self.lender.take_back(client, request.loan))
            case objects.TakeOver():
                self._fetch(request.object_id, request.source, lambda: self._keep(request.object_id, answer))
            case objects.Owners():
                answer(self.orphans.gone_among(request.worker_ids))
            case objects.KeepForChild():
                answer(self._keep_for_child(client, request.path))
            case objects.DropCopies() | objects.AbandonResults():
                self._drop(request, lambda: answer(Done()))
            case _:
                answer(Refused(f"the raylet does not take {type(request).__name__}"))

    def tell(self, client: Connection, message: Message) -> None:
        match message:
            case objects.SealObject():
                self.store.seal(client, message.handle)
            case objects.CloseExtents():
                self.store.close(client, message.handles)
            case objects.TurnOver():
                self.lender.turn_over(message)
            case objects.FreeObjects():
                self._free(message.objects)
            case objects.AbandonResults() if message.node_id == self._peers.node_id:
                self._drop(message)
            case objects.AbandonResults():
                self._deliver(message.node_id, message, int)

    def kept_here(self) -> list[Copy]:
        """Objects for which no other node answers."""
        return [copy for copy in self.store.copies.values() if copy.source is None]

    def hand_over(self, takers: list[str]) -> None:
        """While draining: ask other nodes to keep what is kept here. Called until nothing is."""
        for copy in self.kept_here():
            if not takers or len(self._handing_over) >= _HANDOVERS_AT_ONCE:
                return
            if copy.object_id not in self._handing_over:
                self._handovers += 1
                self._hand_over(copy, takers, takers[self._handovers % len(takers)])

    def trim(self) -> None:
        """Give back pages that have lain unused for a while."""
        top, now = self.store.allocator.top, time.monotonic()
        if self.store.backed - top < _SPARE_BYTES:
            self._full_at = now
        elif now - self._full_at > _SPARE_SECONDS:
            self._arena.release_from(top)
            self.store.backed = top

    def _keep_for_child(self, client: Connection, path: str) -> Message:
        try:
            fd = os.open(path, os.O_RDONLY)
        except OSError as error:
            return Refused(str(error))

        def look() -> None:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._loop.later(_CHILD_SECONDS, look)
            else:
                os.close(fd)
                self.store.drop_client(look)

        self.store.share(client, look)
        self._loop.later(_CHILD_SECONDS, look)
        return Done()

    def _hand_over(self, copy: Copy, takers: list[str], taker: str) -> None:
        def answered(answer: Message | None) -> None:
            self._handing_over.discard(copy.object_id)
            if isinstance(answer, Done):
                copy.source = taker
                self.hand_over(takers)

        if (link := self._peers.link(taker)) is not None:
            self._handing_over.add(copy.object_id)
            link.ask(objects.TakeOver(copy.object_id, self._peers.node_id), answered)

    def _keep(self, object_id: str, answer: Respond) -> None:
        copy = self.store.copies.get(object_id)
        if copy is not None:
            copy.source = None
        answer(Refused("it could not be copied") if copy is None else Done())

    def _fetch(self, object_id: str, maker: str, then: Callable[[], None]) -> None:
        def pull_if_absent() -> None:
            if object_id in self.store.copies:
                then()
            else:
                self._transfers.pull(object_id, maker, then)

        if maker == self._peers.node_id:
            self.store.when_sealed(object_id, pull_if_absent)
        else:
            pull_if_absent()

    def _open_all(self, client: Connection, wanted: list[tuple[str, str]], answer: Respond) -> None:
        extents: list[objects.Extent | None] = [None] * len(wanted)
        missing = len(wanted)

        def opened(index: int, extent: objects.Extent | None) -> None:
            nonlocal missing
            extents[index] = extent
            missing -= 1
            if not missing:
                answer(objects.Extents(extents))
                if client.closed:
                    self.store.drop_client(client)

        if not wanted:  # All that a reader was about to open may have been found lost meanwhile.
            answer(objects.Extents([]))
        for index, (object_id, maker) in enumerate(wanted):
            done = functools.partial(opened, index)
            self._fetch(object_id, maker, functools.partial(self.store.open, client, object_id, done))

    def _drop(self, message: Drop, then: Callable[[], object] = int) -> None:
        names = (
            message.object_ids
            if isinstance(message, objects.DropCopies)
            else self.store.abandon(message.runs)
        )
        self._free([(name, self._peers.node_id) for name in names], then)

    def _free(self, freed: list[tuple[str, str]], then: Callable[[], object] = int) -> None:
        """Each node passes the word to those that copied from it, and calls `then` once they have it."""
        onward = collections.defaultdict(list)
        for object_id, maker in freed:
            nodes = {*self.store.free(object_id), maker} - {self._peers.node_id}
            self._transfers.freed(object_id)
            self.lender.freed(object_id)
            for node_id in sorted(nodes):
                onward[node_id].append(object_id)
        unanswered = set(onward)

        def answered(node_id: str) -> None:
            unanswered.remove(node_id)
            if not unanswered:
                then()

        if not onward:
            then()
        for node_id, object_ids in onward.items():
            self._deliver(node_id, objects.DropCopies(object_ids), functools.partial(answered, node_id))

    def _deliver(self, node_id: str, message: Drop, then: Callable[[], object]) -> None:
        """Repeat the message until that node has answered. If it is dead, tell all the others instead."""

        def answered(answer: Message | None) -> None:
            if answer is not None:
                then()
                return
            self._drop(message)
            told = self._tell_all(message, but=[])
            # A node that took over its objects may be so new that this one has not heard of it yet.
            self._loop.later(_NEWS_SECONDS, lambda: (self._tell_all(message, but=told), then()))

        insist(functools.partial(self._peers.link, node_id), self._loop.later, message, answered)

    def _tell_all(self, message: Drop, but: list[str]) -> list[str]:
        nodes = self._peers.others()
        for node_id in sorted(set(nodes) - set(but)):
            insist(functools.partial(self._peers.link, node_id), self._loop.later, message, ignore)
        return nodes

    def _record(self, name: str, copy: Copy, fields: dict[str, Any]) -> None:
        attributes: dict[str, Any] = {"size": copy.size}
        if name == "object.created":
            attributes |= {"owner": name_of(copy.owner), "task": ids.maker_of(copy.object_id)}
            attributes |= {"call_site": copy.call_site} if copy.call_site else {}
        elif name != "object.freed":
            copy.version += 1
            attributes["version"] = copy.version
            counter = metrics.instrument(f"obsray_object_{name.removeprefix('object.')}_bytes_total")
            counter.add(copy.size, {"node_id": self._peers.node_id})
        recorder.append(
            recorder.event(
                name, ids.object_of(copy.object_id), job_id=copy.job_id, attributes=attributes, **fields
            )
        )
