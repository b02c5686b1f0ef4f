"""The owner's ways to the rest of the cluster."""

from collections.abc import Callable
from functools import partial

from obsray.base.tables import Recent
from obsray.runtime.owner.effects import Channel, Effects
from obsray.wire import messages
from obsray.wire.endpoint import CONTROL, node_of
from obsray.wire.messages.base import Failure, Message
from obsray.wire.messages.calls import Introduce
from obsray.wire.messages.leases import ForGcs
from obsray.wire.requests import OnAnswer, ignore, insist

_DEAD_NODES_KEPT = 10_000


class Peers:
    """Who this process is, its connections to its raylet and to other workers, and which nodes are dead."""

    def __init__(self, effects: Effects, address: str, raylet: Channel) -> None:
        self.address = address
        self.node_id = node_of(address)
        self.raylet = raylet
        self.dead_nodes: Recent[str, Failure] = Recent(_DEAD_NODES_KEPT)
        self._effects = effects
        self._channels: dict[str, Channel] = {}

    def to(self, address: str) -> Channel:
        """The connection on which this process asks things of another worker or driver."""
        channel = self._channels.get(address)
        if channel is None or channel.closed:
            channel = self._channels[address] = self.connect(address, CONTROL)
            channel.on_close = partial(self._forget, channel)
        return channel

    def connect(self, address: str, kind: int, greeting: Message | None = None) -> Channel:
        channel = self._effects.connect(address, kind)
        channel.send(greeting or Introduce(self.address))
        if node_of(address) in self.dead_nodes:
            channel.close("its node died")
        return channel

    def insist(
        self, address: str, request: Message, needed: Callable[[], bool], then: OnAnswer = ignore
    ) -> None:
        """Ask another worker, and again whenever the connection breaks first, while the request is `needed`."""
        insist(partial(self.to, address), self._effects.later, request, then, needed)

    def ask_gcs(self, request: Message, on_answer: OnAnswer = ignore) -> None:
        self.raylet.ask(ForGcs(messages.raw(request)), on_answer)

    def _forget(self, channel: Channel) -> None:
        if self._channels.get(channel.peer) is channel:
            del self._channels[channel.peer]
