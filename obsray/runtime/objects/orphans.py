"""Frees the objects whose owner has died on another node.

With each heartbeat, a node asks the nodes of its objects' owners which of them have ended. Asking, unlike being
told, also finds an object that was stored after its owner's death, and survives a lost message.
"""

import collections
import functools
from collections.abc import Iterable

from obsray.base.tables import Recent
from obsray.runtime.objects.lending import OtherRaylets
from obsray.runtime.objects.store import ObjectStore
from obsray.wire.endpoint import name_of, node_of
from obsray.wire.messages.base import Message
from obsray.wire.messages.objects import Owners

_REMEMBERED = 10_000


class Orphans:
    """The processes that have ended on this node, and the nodes being asked about theirs.

    Only the raylet's loop touches it.
    """

    def __init__(self, store: ObjectStore, peers: OtherRaylets) -> None:
        self._store, self._peers = store, peers
        self._gone: Recent[str, None] = Recent(_REMEMBERED)
        self._asking: set[str] = set()

    def process_gone(self, worker_id: str) -> None:
        """One of this node's."""
        self._gone.put(worker_id, None)

    def gone_among(self, worker_ids: Iterable[str]) -> Owners:
        return Owners([worker_id for worker_id in worker_ids if worker_id in self._gone])

    def sweep(self) -> None:
        """Ask each owner's node about it."""
        owners = collections.defaultdict(list)
        for address in {copy.owner for copy in self._store.copies.values()}:
            owners[node_of(address)].append(name_of(address))
        for node_id, worker_ids in owners.items():
            if node_id == self._peers.node_id:
                self._answered(node_id, self.gone_among(worker_ids))
            elif self._peers.is_dead(node_id):
                self._store.owner_gone(node_id=node_id)
            elif node_id not in self._asking and (link := self._peers.link(node_id)) is not None:
                self._asking.add(node_id)
                link.ask(Owners(worker_ids), functools.partial(self._answered, node_id))

    def _answered(self, node_id: str, answer: Message | None) -> None:
        self._asking.discard(node_id)
        for worker_id in answer.worker_ids if isinstance(answer, Owners) else ():
            self._store.owner_gone(worker_id=worker_id)
