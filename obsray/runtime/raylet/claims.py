"""Keeping resources, as they come free, for whatever has waited longest.

Without this, small work takes each CPU as it comes free, and large work never starts. But resources that
are kept lie idle, and the work that they are kept from may be just what a running task waits for. So a
waiter may claim only what is likely to come free. Everything counts as staying once it has held its
resources for long enough, so no claim outlasts that time unless work goes on ending.
"""

import collections
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from obsray.runtime.raylet.leases import Lease
from obsray.runtime.raylet.local_resources import Allocation, Claim, Pool
from obsray.runtime.raylet.local_task_manager import LocalTaskManager
from obsray.runtime.raylet.waiting import Kind, Line, Waiting
from obsray.runtime.scheduling.outcomes import CLAIM_AFTER

WISH_SECONDS = 2.0
"""How long a placement group's wish for room holds, unless the GCS repeats it."""


class Wish(NamedTuple):
    """A placement group, which waits in the GCS, wants this much of the node."""

    claim: Claim
    since: float
    until: float


class Claims:
    """Sets `Pool.claim`: at most one for the node, and one for each placement group."""

    def __init__(self, waiting: Waiting, local: LocalTaskManager) -> None:
        self.wish: Wish | None = None
        self.on_hopeless_wish: Callable[[str], object] = lambda _: None
        self._waiting = waiting
        self._local = local
        self._now = local.now
        self._claimed: dict[Pool, Claim] = {}

    def drop_wish(self) -> None:
        """At once, so that the node's next report does not show the room as both taken and kept."""
        node = self._local.resources.node
        if self.wish is not None and node.claim == self.wish.claim:
            node.claim = None
            del self._claimed[node]
            self._local.on_change()
        self.wish = None

    def review(self, serve: Callable[[Line, Pool], bool]) -> None:
        """`serve` starts a line's first request from a pool, if the pool has enough."""
        if self.wish is not None and self.wish.until <= self._now():
            self.wish = None
        if not (self._waiting.kinds or self.wish or self._claimed):
            return
        claimed: dict[Pool, Claim] = {}
        leases = collections.defaultdict(list)
        for lease in self._local.leases.values():
            leases[lease.allocation.pool].append(lease)
        for group in dict.fromkeys([None, *self._waiting.kinds]):
            for bundle, pool in self._local.resources.pools_of(group):
                if (claim := self._settle(group, bundle, pool, leases[pool], serve)) is not None:
                    claimed[pool] = claim
                    break
        if claimed != self._claimed:
            for pool in {*self._claimed, *claimed}:
                pool.claim = claimed.get(pool)
            self._claimed = claimed
            self._local.on_change()

    def _settle(
        self,
        group: str | None,
        bundle: int,
        pool: Pool,
        leases: list[Lease],
        serve: Callable[[Line, Pool], bool],
    ) -> Claim | None:
        wish = self._attainable_wish(pool, leases) if group is None else None
        # Deeper tasks go first because each parent that starts may block, in a process of its own. A claim
        # overrides that, so each task that started by one and then blocked makes the next wait twice as long.
        blocked = sum(lease.claimed and lease.blocked for lease in leases)
        latest = min(self._now() - CLAIM_AFTER * 2**blocked, wish.since if wish else math.inf)
        while True:
            kinds = [
                kind
                for kind in self._waiting.kinds.get(group, {}).values()
                if group is None or kind.model.bundle in (-1, bundle)
            ]
            found = [line for kind in kinds if (line := self._oldest_attainable(kind, pool, leases, latest))]
            if not found:
                return wish.claim if wish else None
            line = min(found, key=lambda line: line.place)
            request = line.first()
            if not serve(line, pool):
                return Claim(request.actor_id or "", request.label, line.demand.resources)
            assert request.lease is not None
            leases.append(request.lease)
            # Only one that overtook deeper work would not have started anyway.
            request.lease.claimed = any(each.depth > line.depth for kind in kinds for each in kind.front())
            if request.lease.claimed:
                latest = min(latest, self._now() - CLAIM_AFTER * 2 ** (blocked := blocked + 1))

    def _attainable_wish(self, pool: Pool, leases: list[Lease]) -> Wish | None:
        wish = self.wish
        if wish is not None and not self._likely_room(pool, leases, wish.since, wish.claim.amounts).fits(
            wish.claim.amounts
        ):
            self.wish = None
            self.on_hopeless_wish(wish.claim.entity_id)
        return self.wish

    def _oldest_attainable(self, kind: Kind, pool: Pool, leases: list[Lease], latest: float) -> Line | None:
        line: Line | None = kind.front()[0]
        while line is not None and line.since <= latest:
            # Those behind it have waited less, and can count on no more than it can.
            room = self._likely_room(pool, leases, line.since, line.demand.resources)
            if room.fits(line.demand.resources):
                return line
            line = _next_fitting(kind, room, line)
        return None

    def _likely_room(
        self, pool: Pool, leases: Collection[Lease], since: float, wanted: Collection[str]
    ) -> Pool:
        """The pool as it will be once all that is likely to end has ended, if the `wanted` resources are kept."""
        now, room, lifetimes = self._now(), pool.copy(), self._local.lifetimes
        ending: list[Allocation] = []
        patience = {kind: lifetimes.expected(kind, since, now) for kind in ("task", "actor", "bundle")}
        deepest = self._deepest_wanting(wanted) if any(lease.blocked for lease in leases) else 0
        for lease in leases:
            # A blocked task may be waiting for the very work that a claim would hold back, which is then deeper.
            if (
                not (lease.blocked and deepest > lease.request.depth)
                and lease.age(now) < patience[lease.kind]
            ):
                ending.append(lease.allocation)
        if pool is self._local.resources.node:
            ending += [
                each.share
                for each in self._local.resources.reservations
                if now - each.since < patience["bundle"]
            ]
        for allocation in ending:
            room.take_back(allocation)
            if allocation.lent:  # It is counted as free already.
                room.available["CPU"] -= allocation.amounts["CPU"]
        return room

    def _deepest_wanting(self, names: Collection[str]) -> int:
        kinds = [kind for kinds in self._waiting.kinds.values() for kind in kinds.values()]
        competing = [kind for kind in kinds if not kind.model.resources.keys().isdisjoint(names)]
        return max((line.depth for kind in competing for line in kind.front()), default=0)


def _next_fitting(kind: Kind, room: Pool, line: Line) -> Line | None:
    return kind.lines.first(lambda needs: room.fits(kind.amounts(needs)), after=line.place)
