"""Whose turn it is on this node, from what jobs hold here now and what the GCS last said they hold elsewhere.

While the node knows of one job only, none of this is worked out. If the GCS falls silent, the node goes by what is
held here alone.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from obsray.base import resources
from obsray.base.resources import Amounts
from obsray.base.tables import Recent
from obsray.runtime.raylet.leases import Lease, Request
from obsray.runtime.raylet.local_task_manager import TIME_SLICE, LocalTaskManager
from obsray.runtime.raylet.waiting import SimilarLines, Waiting
from obsray.runtime.scheduling.outcomes import DETAILED
from obsray.runtime.scheduling.shares import Key, Shares, summed
from obsray.wire.messages.base import Message, Party
from obsray.wire.messages.sharing import Standings, Use, Want

JOB_SLICE = 0.1
"""How long a lease goes on taking new tasks while it is another job's turn."""
_STANDINGS_SECONDS = 3.0
_REPORT_SECONDS = 0.02
_MOST_MOVED = 16
_MOST_WANTS = 8
"""Of one job."""
_MOST_TOLD = 8
"""So many jobs are kept up to date on who holds what they need."""
_SERVED_KEPT = 1000
_NONE = Standings(0, False)


class Rival(NamedTuple):
    """Something that waits for resources."""

    requester: Hashable
    party: Party
    amounts: Amounts
    stands_in: bool = False
    has_claim: bool = False
    """Resources lie idle for it until it has them all."""


class Turns:
    """Orders the jobs that wait at this raylet, and reports their holdings. Only the raylet's loop touches it."""

    def __init__(
        self, node_id: str, local: LocalTaskManager, waiting: Waiting, tell_gcs: Callable[[Message], object]
    ) -> None:
        self.several = False
        """Whether there may be more than one job to choose from."""
        self.standings = _NONE
        self._node_id, self._local, self._waiting, self._tell_gcs = node_id, local, waiting, tell_gcs
        self._now = local.now
        self._only: Party | None = None
        self._heard_at = self._reported_at = -float("inf")
        self._sent_away: list[tuple[Party, Amounts]] = []
        self._served: Recent[Key, None] = Recent(_SERVED_KEPT)
        self._shares: Shares | None = None
        self._reported: Use | None = None
        self._version = 0

    def meet(self, party: Party) -> None:
        if party != self._only:
            self.several, self._only = self.several or self._only is not None, party

    def hear(self, standings: Standings) -> None:
        if standings.version > self.standings.version:
            self.standings, self._heard_at, self._sent_away = standings, self._now(), []
            self.several |= bool(standings.parties)
            self._reported = self._reported if standings.several_jobs else None
            self.outdate()

    def session_opened(self) -> None:
        """It may be with a new GCS, which knows nothing."""
        self.standings, self._reported = _NONE, None

    def outdate(self) -> None:
        self._shares = None

    def sent_away(self, request: Request) -> None:
        if self.standings.parties and request.demand.group is None:
            self._sent_away.append((request.party, request.demand.resources))
            self.outdate()

    def review(self, group_claimant: Party | None) -> None:
        if not self.several:
            return
        self.outdate()
        if self.standings.parties and self._now() - self._heard_at > _STANDINGS_SECONDS:
            self.standings = Standings(self.standings.version, True)
        if not self.standings.parties:
            parties = {lease.request.party for lease in self._local.leases.values()}
            parties.update(each.terms.party for each in self._local.resources.reservations)
            parties.update(self._waiting.parties, [group_claimant] if group_claimant else [])
            self.several, self._only = len(parties) > 1, next(iter(parties), None)

    def in_order(self, group: str | None, waiting: Sequence[tuple[Party, Amounts]]) -> list[int]:
        """Inside a placement group only the priority counts: what the group holds is its creator's."""
        if group is not None or len(waiting) < 2:
            return sorted(range(len(waiting)), key=lambda index: -waiting[index][0][0])
        return self.shares().in_order(waiting)

    def first_few(self) -> set[Party] | None:
        """The jobs whose turns come soonest, if many wait."""
        if len(self._waiting.parties) <= _MOST_TOLD:
            return None
        waiting = [(kind.party, kind.front()[0].demand.resources) for kind in self._kinds()]
        return {waiting[index][0] for index in self.in_order(None, waiting)[:_MOST_TOLD]}

    def slice_for(self, lease: Lease, rivals: Sequence[Rival]) -> float | None:
        """How long the lease may go on taking tasks. `None` if no rival would get what it holds."""
        holder, found = lease.request, None
        for rival in rivals:
            if rival.amounts.keys().isdisjoint(holder.demand.resources):
                continue
            if rival.party == holder.party:
                if rival.requester != holder.requester and not rival.stands_in:
                    found = TIME_SLICE
            elif holder.demand.group is not None:
                if rival.has_claim or rival.party[0] >= holder.party[0]:
                    found = TIME_SLICE
            elif rival.has_claim or self.shares().would_get(
                rival.party, rival.amounts, holder.party, lease.holder().resources
            ):
                return JOB_SLICE
        return found

    def shares(self) -> Shares:
        if self._shares is None:
            self._shares = self._work_out()
        return self._shares

    def report(self, at_once: bool = False) -> bool:
        """True if it is too soon after the last one."""
        if not self.standings.several_jobs:
            return False
        if not at_once and self._now() - self._reported_at < _REPORT_SECONDS:
            return True
        use = Use(self._version, sorted(summed(self._held_here()).items()), list(self._wants()))
        if use != self._reported:
            self._version = use.version = self._version + 1
            self._reported, self._reported_at = use, self._now()
            self._tell_gcs(use)
        return False

    def _held_here(self) -> Iterator[tuple[Party, Amounts]]:
        for lease in self._local.leases.values():
            if lease.request.demand.group is None and (amounts := lease.holder().resources):
                yield lease.request.party, amounts
        for each in self._local.resources.reservations:
            yield each.terms.party, each.share.amounts

    def _kinds(self) -> Iterator[SimilarLines]:
        return (kind for kind in self._waiting.kinds.get(None, {}).values() if not kind.stands_in)

    def _wants(self) -> Iterator[Want]:
        counts: dict[Party, int] = {}
        for kind in self._kinds():
            counts[kind.party] = counts.get(kind.party, 0) + 1
            if counts[kind.party] <= _MOST_WANTS:
                front = kind.front()
                count = sum(len(line.requests) for line in front) if len(front) < DETAILED else _MOST_MOVED
                movable = min(count, _MOST_MOVED) if kind.model.strategy == "DEFAULT" else 0
                yield Want(kind.party, replace(front[0].demand, near=None), movable, self._node_id)

    def _work_out(self) -> Shares:
        standings, here = self.standings, list(self._held_here())
        for party, _ in here:
            self._served.put(party, None)
            self._served.put(party[:2], None)
        held = summed([*((each.party, each.held) for each in standings.parties), *here, *self._sent_away])
        for party, amounts in standings.yours:
            resources.add(held[party], amounts, -1)
        wanted = {each.party: each.wanted for each in standings.parties if each.wanted}
        wanted.update((kind.party, kind.front()[0].demand.resources) for kind in self._kinds())
        # What was held when the GCS spoke has gone on adding to the excess.
        seconds, excess = self._now() - self._heard_at, dict[Key, dict[str, float]]()
        for each in standings.parties:
            user = excess.setdefault(each.party[:2], dict(each.user_excess))
            job = excess[each.party] = dict(each.job_excess)
            for into, (name, units) in ((into, item) for into in (user, job) for item in each.held.items()):
                into[name] = into.get(name, 0.0) + units * seconds
        totals = {**self._local.resources.node.total, **standings.totals}
        return Shares(totals, held, wanted, excess, self._served)
