"""Adds up what each job holds and waits for on all nodes, and tells the raylets, which decide whose turn it is.

Nothing here is stored: after a restart the nodes say it all again.
"""

from collections.abc import Callable, Hashable, Iterable

import msgspec

from obsray.base import resources
from obsray.base.resources import Amounts
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.scheduler import objection
from obsray.runtime.scheduling.shares import Excess, Shares, summed
from obsray.wire.messages.base import NodeView, Party
from obsray.wire.messages.sharing import Standing, Standings, Use, Want

_MESSAGES_A_SECOND = 1000
"""To all raylets together. A larger cluster hears less often."""
_MOST_OFFERED = 32


class SharingTable:
    """Each node's latest `Use`, for as long as the cluster has several jobs. Only the GCS's loop touches it."""

    def __init__(
        self, effects: Effects, nodes: ClusterResourceManager, groups: Callable[[], Iterable[Want]]
    ) -> None:
        self.has_news = False
        self._effects = effects
        self._nodes = nodes
        self._groups = groups
        self._several_jobs = self._contested = False
        self._uses: dict[str, Use] = {}
        self._excess = Excess()
        self._held: dict[Party, Amounts] = {}
        self._wanted: dict[Party, Amounts] = {}
        self._shares: Shares | None = None
        self._version = 0
        self._published_at = -float("inf")

    def count_jobs(self, number: int) -> None:
        if (number > 1) != self._several_jobs:
            self._several_jobs = number > 1
            self._uses, self._held, self._wanted, self._excess, self._shares = {}, {}, {}, Excess(), None
            self._tell_all()

    def node_opened(self, node_id: str) -> None:
        if self._several_jobs:
            self._version += 1
            self._effects.send(node_id, Standings(self._version, True))
            self.has_news = True

    def node_died(self, node_id: str) -> None:
        if self._uses.pop(node_id, None) is not None:
            self.changed()

    def hear(self, node_id: str, use: Use) -> None:
        if self._several_jobs and (node_id not in self._uses or use.version > self._uses[node_id].version):
            self._uses[node_id] = use
            self.changed()

    def changed(self) -> None:
        self._shares, self.has_news = None, self._several_jobs

    def tick(self) -> None:
        if self._contested or (self._several_jobs and any(self._groups())):
            self.has_news = True
        if self.has_news:
            self.publish()

    def shares(self) -> Shares:
        if self._shares is None:
            wanted = {want.party: want.demand.resources for want in self._wants()}
            self._shares = Shares(self._totals(), self._sum(), wanted, self._excess.of)
        return self._shares

    def publish(self) -> None:
        now = self._effects.now()
        if now - self._published_at < len(self._nodes.live) / _MESSAGES_A_SECOND:
            return
        self._excess.advance(self._held, self._wanted, now - self._published_at if self._contested else 0.0)
        wants, self._held, self._wanted = self._wants(), self._sum(), {}
        for want in wants:
            self._wanted.setdefault(want.party, {}).update(want.demand.resources)
        self._published_at, self.has_news, self._shares = now, False, None
        parties = sorted({*self._held, *self._wanted})
        if wants and len(parties) > 1:
            self._tell_standings(parties, wants)
        elif self._contested:
            self._tell_all()

    def _tell_all(self) -> None:
        self._contested = False
        self._version += 1
        for node_id in self._nodes.live:
            self._effects.send(node_id, Standings(self._version, self._several_jobs))

    def _tell_standings(self, parties: list[Party], wants: list[Want]) -> None:
        self._contested = True
        self._version += 1
        excess, totals = self._excess.of, self._totals()
        standings = [
            Standing(
                party, self._held.get(party, {}), self._wanted.get(party, {}),
                excess.get(party[:2], {}), excess.get(party, {}),
            )
            for party in parties
        ]  # fmt: skip
        totals = {name: totals.get(name, 0) for each in standings for name in (*each.held, *each.wanted)}
        alike: dict[Hashable, list[Want]] = {}
        for want in wants:
            if want.count:
                alike.setdefault(
                    (want.party, want.group_id or msgspec.msgpack.encode(want.demand)), []
                ).append(want)
        offers = list(alike.values())
        if len(offers) > _MOST_OFFERED:
            order = self.shares().in_order([(each[0].party, each[0].demand.resources) for each in offers])
            offers = [offers[index] for index in order[:_MOST_OFFERED]]
        for index, view in enumerate(self._nodes.live.values()):
            use = self._uses.get(view.node_id) or Use(0, [], [])
            # Nodes that have room then do not all turn to the same queue.
            chosen = (each[index % len(each)] for each in offers)
            elsewhere = [want for want in chosen if _could_move(want, view, use)]
            self._effects.send(
                view.node_id, Standings(self._version, True, totals, standings, use.held, elsewhere)
            )

    def _wants(self) -> list[Want]:
        return [*(want for use in self._uses.values() for want in use.wants), *self._groups()]

    def _sum(self) -> dict[Party, Amounts]:
        return summed(each for use in self._uses.values() for each in use.held)

    def _totals(self) -> Amounts:
        totals: Amounts = {}
        for view in self._nodes.live.values():
            resources.add(totals, view.total)
        return totals


def _could_move(want: Want, view: NodeView, use: Use) -> bool:
    """A job that has such work waiting at the node already needs none brought there."""
    demand = want.demand
    if any(own.party == want.party and own.demand.resources == demand.resources for own in use.wants):
        return False
    needed = {**demand.capacity, **demand.resources}
    return any(objection(view, needed, selector) is None for selector in demand.selectors or [{}])
