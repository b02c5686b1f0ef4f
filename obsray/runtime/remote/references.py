"""A remote driver's references. The proxy owns or borrows the real ones, and holds each that is alive here.

A reference with a finalizer is one that the proxy holds. A small value needs no holding until it is passed on: this
process has all of it, and gives it to the proxy then. So a small result or `put` costs no message to free.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from obsray.base import ids
from obsray.runtime.owner.references import References
from obsray.runtime.owner.refs import Finalizer, Ref
from obsray.runtime.owner.streams import Stream
from obsray.runtime.owner.task import Inputs, Task
from obsray.runtime.remote.link import Link
from obsray.wire.messages import remote
from obsray.wire.messages.calls import Value

if TYPE_CHECKING:
    from obsray.runtime.remote.session import RemoteSession

_NOTE_SECONDS = 0.05
_UNUSED: Any = None


class _NoPeers:
    """No reference has this address as its owner, so each that lacks a value is asked for."""

    address = ""


class RemoteStream(Stream):
    """The items that have come from the proxy, and that the reader has not taken."""

    def __init__(self, session: "RemoteSession", task: Task) -> None:
        super().__init__(session, cast("Any", session), session.references, task)
        self.task_id, self._link, self._task = task.task_id, session.link, None

    def take(self) -> Ref | None:
        try:
            ref = self.items.popleft()
        except IndexError:
            return None
        if self._paced:
            self._effects.soon(self._link.send, remote.Taken(self.task_id, False))
        return ref

    def abandon(self, _: object = None) -> None:
        super().abandon()
        if not self.ended:
            self._link.send(remote.Taken(self.task_id, True))


class RemoteReferences(References):
    """Keeps the waiting of `References`, and replaces its lending. Any thread may call `export` and `adopt`."""

    def __init__(self, session: "RemoteSession", link: Link) -> None:
        super().__init__(session, cast("Any", _NoPeers), _UNUSED, 0)
        self.awaited: dict[str, Ref] = {}
        """Results that the proxy will announce unasked."""
        self.streams: dict[str, RemoteStream] = {}
        self._session, self._link = session, link
        self._unnoted = 0
        link.handlers |= {remote.Ready: self._ready, remote.StreamEnded: self._stream_ended}

    def export(self, ref: Ref, found: list[Ref] | None) -> None:
        super().export(ref, found)
        if found is None:
            self._session.post(self.share, ref)

    def adopt(self, object_id: str, owner: str, value: Value | None = None) -> Ref:
        ref = self.known.get(object_id) or self.known.add(object_id, self._session.new_ref(object_id, owner))
        if ref._finalizer is None:
            self._session.post(self.share, ref)
        return ref

    def share(self, ref: Ref) -> str:
        """Have the proxy hold it, so that a message may name it by the id that this returns."""
        unshared = [ref] if ref._finalizer is None else []
        while unshared:
            # The references inside a value go first. They may be nested too deeply for recursion.
            if inner := [each for each in unshared[-1]._inner or () if each._finalizer is None]:
                unshared += inner
            elif (last := unshared.pop())._finalizer is None:
                self._hold(last)
        return ref._id

    def share_all(self, refs: Iterable[Ref]) -> list[str]:
        return [self.share(ref) for ref in refs]

    def share_inputs(self, inputs: Inputs) -> remote.Places:
        return [(position, self.share(ref)) for position, ref in inputs]

    def mark_held(self, ref: Ref) -> None:
        """A message is about to make the proxy hold it."""
        self.known.add(ref._id, ref)
        ref._finalizer = Finalizer(self._effects, self._link.send, remote.Drop(ref._id))

    def fail_pending(self, value: Value) -> None:
        for ref in list(self.awaited.values()):
            self.resolve(ref, value)
        self.awaited.clear()
        while self.streams:
            self.streams.popitem()[1].end(value)
        super().fail_pending(value)

    def _hold(self, ref: Ref) -> None:
        self.mark_held(ref)
        value = ref._value
        small = value if value is not None and value.data is not None else None
        self._link.send(remote.Hold(ref._id, ref._owner, small, ref._link))
        # Those who wait for a reference of their own expect its value to come unasked.
        if value is None and ref._owner == self._session.address and ref._id not in self.awaited:
            self._link.send(remote.Watch(ref._id))

    def _fetch(self, ref: Ref, lost_run: int | None) -> None:
        if ref._owner != self._session.address:
            self._link.send(remote.Watch(self.share(ref)))

    def _ready(self, message: remote.Ready) -> None:
        object_id, value = message.object_id, message.value
        stream = self.streams.get(ids.maker_of(object_id)) if message.item else None
        if stream is not None:
            ref: Ref | None = self._session.new_ref(object_id, self._session.address)
        else:
            ref = self.awaited.get(object_id) or self.known.get(object_id)
        self._unnoted += 1
        if ref is not None and ref._value is None:
            ref._link = message.link
            if value.refs:
                ref._inner = self.adopt_inner(value)
                self.share_all(ref._inner or ())
            if value.data is None:
                ref._value = value
                self.share(ref)
            self.resolve(ref, value)
            if stream is not None:
                stream.next_index += 1
                stream.add(ref)
        self.awaited.pop(object_id, None)
        if value.refs or value.data is None:
            self._note()
        elif self._unnoted == 1:
            self._session.loop.once(_NOTE_SECONDS, self._note)

    def _note(self) -> None:
        if self._unnoted:
            self._link.send(remote.Noted(self._unnoted))
            self._unnoted = 0

    def _stream_ended(self, message: remote.StreamEnded) -> None:
        if (stream := self.streams.pop(message.task_id, None)) is not None:
            stream.end(None)
