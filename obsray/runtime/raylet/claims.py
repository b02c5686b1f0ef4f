"""Keeping resources, as they come free, for the longest waiter of the job whose turn it is.

Without this, small work takes each CPU as it comes free, and large work never starts. But resources that
are kept lie idle, and the work that they are kept from may be just what a running task waits for. So a
waiter may claim only what is likely to come free. Everything counts as staying once it has held its
resources for long enough, so no claim outlasts that time unless work goes on ending.
"""

import collections
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from obsray.base import resources
from obsray.runtime.raylet.leases import Lease
from obsray.runtime.raylet.local_resources import Allocation, Claim, Pool
from obsray.runtime.raylet.local_task_manager import LocalTaskManager
from obsray.runtime.raylet.turns import Turns
from obsray.runtime.raylet.waiting import Line, SimilarLines, Waiting
from obsray.runtime.scheduling.outcomes import CLAIM_AFTER
from obsray.wire.messages.base import Party

GROUP_CLAIM_SECONDS = 2.0
"""How long a placement group's claim holds, unless the GCS repeats it."""


class GroupClaim(NamedTuple):
    """A placement group, which waits in the GCS, wants this much of the node."""

    claim: Claim
    since: float
    until: float


class Claims:
    """Sets `Pool.claim`: at most one for the node, and one for each placement group."""

    def __init__(self, waiting: Waiting, local: LocalTaskManager, turns: Turns) -> None:
        self.group_claim: GroupClaim | None = None
        self.on_hopeless_group_claim: Callable[[str], object] = lambda _: None
        self._waiting = waiting
        self._local = local
        self._turns = turns
        self._now = local.now
        self._claimed: dict[Pool, Claim] = {}
        self.gathering: list[Claim] = []
        """Claims for which something lies idle already. Only a higher priority takes that from them."""

    def drop_group_claim(self) -> None:
        """At once, so that the node's next report does not show the room as both taken and kept."""
        node = self._local.resources.node
        if self.group_claim is not None and node.claim == self.group_claim.claim:
            node.claim = None
            del self._claimed[node]
            self._local.on_change()
        self.group_claim = None

    def suspend(self) -> None:
        """Until the next review, so that work can take the room that its stand-in has just left."""
        node = self._local.resources.node
        node.claim = None
        self._claimed.pop(node, None)

    def review(self, serve: Callable[[Line, Pool], bool]) -> None:
        """`serve` starts a line's first request from a pool, if the pool has enough."""
        if self.group_claim is not None and self.group_claim.until <= self._now():
            self.group_claim = None
        if not (self._waiting.kinds or self.group_claim or self._claimed or self.gathering):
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
        self.gathering = [
            claim for pool, claim in claimed.items() if claim in self.gathering or _has_some(pool, claim)
        ]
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
        group_claim = self._attainable_group_claim(pool, leases) if group is None else None
        # Deeper tasks go first because each parent that starts may block, in a process of its own. A claim
        # overrides that, so each task that started by one and then blocked makes the next wait twice as long.
        blocked = sum(lease.claimed and lease.blocked for lease in leases)
        latest = self._now() - CLAIM_AFTER * 2**blocked
        while True:
            kinds = [
                kind
                for kind in self._waiting.kinds.get(group, {}).values()
                if group is None or kind.model.bundle in (-1, bundle)
            ]
            if self._turns.several:
                line = self._next_in_turn(group, kinds, group_claim, pool, leases, latest)
            else:
                line = self._oldest(kinds, group_claim, pool, leases, latest)
            if not isinstance(line, Line):
                return line.claim if line else None
            request = line.first()
            if not serve(line, pool):
                return _claim_of(line)
            if request.lease is None:  # Its job's limit holds it back.
                continue
            kinds = [kind for kind in kinds if kind.party == line.party]
            leases.append(request.lease)
            # Only one that overtook deeper work would not have started anyway.
            request.lease.claimed = any(each.depth > line.depth for kind in kinds for each in kind.front())
            if request.lease.claimed:
                latest = min(latest, self._now() - CLAIM_AFTER * 2 ** (blocked := blocked + 1))

    def _oldest(
        self,
        kinds: list[SimilarLines],
        group_claim: GroupClaim | None,
        pool: Pool,
        leases: list[Lease],
        latest: float,
    ) -> Line | GroupClaim | None:
        latest = min(latest, group_claim.since if group_claim else math.inf)
        found = [line for kind in kinds if (line := self._oldest_attainable(kind, pool, leases, latest))]
        return min(found, key=lambda line: line.place) if found else group_claim

    def _next_in_turn(
        self,
        group: str | None,
        kinds: list[SimilarLines],
        group_claim: GroupClaim | None,
        pool: Pool,
        leases: list[Lease],
        latest: float,
    ) -> Line | GroupClaim | None:
        """No job claims what one that goes before it waits for, even if that one has not waited long.

        Work that has not waited long claims only to keep another job's smaller work from taking its turn.
        """
        parties: dict[Party, list[SimilarLines]] = {group_claim.claim.party: []} if group_claim else {}
        at_most = self._likely_room(pool, leases, -math.inf, ())
        for kind in sorted(kinds, key=lambda kind: kind.front()[0].place):
            if _next_fitting(kind, at_most, -1) is not None:
                parties.setdefault(kind.party, []).append(kind)
        hopes: list[tuple[Claim, Line | GroupClaim | None]] = []
        young: dict[Party, Line] = {}
        for party, own in parties.items():
            own_group = group_claim if group_claim and group_claim.claim.party == party else None
            ripe = self._oldest([kind for kind in own if not kind.stands_in], own_group, pool, leases, latest)
            if (hope := ripe or self._oldest(own, None, pool, leases, math.inf)) is not None:
                hopes.append((_claim_of(hope) if isinstance(hope, Line) else hope.claim, ripe))
                if ripe is None and isinstance(hope, Line) and _may_claim_early(hope, own):
                    young[party] = hope
        order = self._turns.in_order(group, [(claim.party, claim.amounts) for claim, _ in hopes])
        hopes = [hopes[index] for index in order]
        for index, (claim, _) in enumerate(hopes if group is None else ()):
            if claim.party in young and (
                claim in self.gathering
                or any(self._must_not_pass(other, claim) for other, _ in hopes[index + 1 :])
            ):
                hopes[index] = claim, young[claim.party]
        hopes.sort(key=lambda hope: (-hope[0].party[0], not (hope[1] and hope[0] in self.gathering)))
        wanted_ahead: set[str] = set()
        for claim, ripe in hopes:
            if ripe is not None and wanted_ahead.isdisjoint(claim.amounts):
                return ripe
            wanted_ahead.update(claim.amounts)
        return None

    def _must_not_pass(self, small: Claim, large: Claim) -> bool:
        """A moment of being passed keeps resources in use, but only a job that has had its share can afford it."""
        smaller = [name for name, units in large.amounts.items() if small.amounts.get(name, units) < units]
        return bool(smaller) and self._turns.shares().is_owed(large.party, small.party, smaller)

    def _attainable_group_claim(self, pool: Pool, leases: list[Lease]) -> GroupClaim | None:
        group_claim = self.group_claim
        if group_claim is not None and not self._likely_room(
            pool, leases, group_claim.since, group_claim.claim.amounts
        ).fits(group_claim.claim.amounts):
            self.group_claim = None
            self.on_hopeless_group_claim(group_claim.claim.entity_id)
        return self.group_claim

    def _oldest_attainable(
        self, kind: SimilarLines, pool: Pool, leases: list[Lease], latest: float
    ) -> Line | None:
        line: Line | None = kind.front()[0]
        while line is not None and line.since <= latest:
            # Those behind it have waited less, and can count on no more than it can.
            room = self._likely_room(pool, leases, line.since, line.demand.resources)
            if room.fits(line.demand.resources):
                return line
            line = _next_fitting(kind, room, line.place)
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


def _claim_of(line: Line) -> Claim:
    request = line.first()
    return Claim(request.actor_id or "", request.label, line.demand.resources, line.party)


def _may_claim_early(line: Line, own: list[SimilarLines]) -> bool:
    """Not ahead of its own job's deeper tasks."""
    return not line.stands_in and all(kind.front()[0].depth <= line.depth for kind in own)


def _has_some(pool: Pool, claim: Claim) -> bool:
    short_of = resources.lacking(pool.available, claim.amounts)
    return short_of is None or pool.available.get(short_of, 0) > 0


def _next_fitting(kind: SimilarLines, room: Pool, after: int) -> Line | None:
    return kind.lines.first(lambda needs: room.fits(kind.amounts(needs)), after)
