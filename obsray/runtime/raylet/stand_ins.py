"""Lets work that waits on another node take its turn on this one.

A request waits at one raylet, but its job's turn may come at any. So each raylet queues a stand-in for the work
that waits elsewhere. When a stand-in gets resources, it keeps them for a moment, and the raylet where the work waits
is invited to send it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from obsray.runtime.raylet.leases import Lease, Request
from obsray.runtime.raylet.local_task_manager import LocalTaskManager
from obsray.wire.messages.base import Demand, Failure, JobConfig, Message, NodeView, Party, Terms, Wait
from obsray.wire.messages.sharing import Invite, Want

HOLD_SECONDS = 0.4
"""How long resources are kept for work that has been invited."""
_LAST_CALL_SECONDS = 0.1
"""How much longer, once that work no longer waits: it may be on its way here."""
_DISTRUST_SECONDS = 1.0


class StandIn(Request):
    """Queues for one request that waits elsewhere. Nobody needs to hear what becomes of it."""

    stands_in = True

    def __init__(self, key: Hashable, want: Want, node_id: str) -> None:
        priority, user, account = want.party
        job = JobConfig("", "", "", terms=Terms(user, priority, {}, account))
        super().__init__(key, Demand(want.demand.resources, "NODE", node_id), "", job, {})

    def waiting(self, wait: Wait) -> None:
        pass

    def spilled(self, node: NodeView) -> None:
        pass

    def failed(self, failure: Failure) -> None:
        pass


class _Hold(NamedTuple):
    lease: Lease
    until: float


class _Offer:
    """One `Want`, with its stand-in and the resources that are kept for it."""

    def __init__(self, want: Want) -> None:
        self.want = want
        self.left = 0
        self.queued: StandIn | None = None
        self.holds: list[_Hold] = []
        self.answered_at = self.distrusted_until = -float("inf")


class StandIns:
    """Keeps one stand-in queued for each `Want` of other nodes. Only the raylet's loop touches it."""

    def __init__(
        self,
        node_id: str,
        local: LocalTaskManager,
        tell_gcs: Callable[[Message], object],
        queue: Callable[[Request], None],
        withdraw: Callable[[Request], None],
    ) -> None:
        self.offers: dict[Hashable, _Offer] = {}
        self._node_id, self._local, self._now = node_id, local, local.now
        self._tell_gcs, self._queue, self._withdraw = tell_gcs, queue, withdraw
        self._wants: Sequence[Want] = ()

    def review(self, wants: Sequence[Want]) -> None:
        now = self._now()
        if wants is not self._wants:
            self._renew(wants)
        for key, offer in list(self.offers.items()):
            for hold in [hold for hold in offer.holds if hold.until <= now]:
                offer.holds.remove(hold)
                self._local.give_back(hold.lease)
                if offer.answered_at < hold.lease.since:  # Its node may be frozen, and not yet declared dead.
                    offer.distrusted_until = now + _DISTRUST_SECONDS
            self._keep_queued(key, offer)
            if not (offer.left or offer.holds):
                del self.offers[key]

    def admit(self, lease: Lease) -> None:
        offer = self.offers[key := lease.request.requester]
        offer.queued, offer.left = None, offer.left - 1
        offer.holds.append(_Hold(lease, self._now() + HOLD_SECONDS))
        self._tell_gcs(Invite(self._node_id, offer.want))
        self._keep_queued(key, offer)

    def make_way(self, party: Party, demand: Demand, group_id: str = "") -> bool:
        """The invited work has come. False if nothing was kept for it."""
        offer = self.offers.get(_key(party, replace(demand, near=None), group_id))
        if offer is None or not offer.holds:
            return False
        offer.answered_at, lease = self._now(), offer.holds.pop(0).lease
        kept = lease.number in self._local.leases
        self._local.give_back(lease)
        return kept

    def _renew(self, wants: Sequence[Want]) -> None:
        self._wants = wants
        fresh = {_key(want.party, want.demand, want.group_id): want for want in wants}
        for key, want in fresh.items():
            offer = self.offers.setdefault(key, _Offer(want))
            offer.want, offer.left = want, max(0, want.count - len(offer.holds))
        last_call = self._now() + _LAST_CALL_SECONDS
        for key, offer in self.offers.items():
            if key not in fresh:
                offer.left = 0
                offer.holds = [_Hold(lease, min(until, last_call)) for lease, until in offer.holds]

    def _keep_queued(self, key: Hashable, offer: _Offer) -> None:
        needed = offer.left > 0 and offer.distrusted_until <= self._now()
        if needed and offer.queued is None:
            offer.queued = StandIn(key, offer.want, self._node_id)
            self._queue(offer.queued)
        elif not needed and offer.queued is not None:
            self._withdraw(offer.queued)
            offer.queued = None


def _key(party: Party, demand: Demand, group_id: str) -> Hashable:
    return party, group_id or msgspec.msgpack.encode(demand)
