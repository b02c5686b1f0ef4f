"""Requests that wait at this raylet: run here, send to another node, or say why neither can be done.

A pass looks only at what has changed since the last one, so its cost does not grow with the number that wait.
"""

import functools
import heapq
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator

import msgspec
from msgspec.structs import replace

from obsray.base import resources
from obsray.runtime.raylet.claims import Claims
from obsray.runtime.raylet.leases import Request
from obsray.runtime.raylet.local_resources import Pool
from obsray.runtime.raylet.local_task_manager import PATIENCE, LocalTaskManager
from obsray.runtime.raylet.permits import PermitKeeper
from obsray.runtime.raylet.stand_ins import HOLD_SECONDS, StandIns
from obsray.runtime.raylet.turns import Rival, Turns
from obsray.runtime.raylet.waiting import Line, SimilarLines, Waiting
from obsray.runtime.scheduling import limits
from obsray.runtime.scheduling.fit_queue import Needs
from obsray.runtime.scheduling.outcomes import Busy, Impossible, Infeasible, Placed, explain
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler, Outcome
from obsray.wire.messages.base import Failure, Message, Party
from obsray.wire.messages.control import Backlog
from obsray.wire.messages.sharing import Invite, Standings

_LONG_QUEUE = 16
"""Behind so many lines, a wait is reported at once."""

_Turn = tuple[int, int, int, Line]


class ClusterTaskManager:
    """The queue of one raylet.

    `Turns` chooses among jobs. Within a job deeper tasks go first; at one depth, whoever was served longest ago.
    """

    def __init__(
        self,
        node_id: str,
        scheduler: ClusterResourceScheduler,
        local: LocalTaskManager,
        refresh_view: Callable[[], None],
        tell_gcs: Callable[[Message], object],
    ) -> None:
        self._node_id = node_id
        self._nodes = scheduler.nodes
        self._scheduler = scheduler
        self._local = local
        self._now = local.now
        self._refresh_view = refresh_view
        self._waiting = Waiting()
        self.turns = Turns(node_id, local, self._waiting, tell_gcs)
        self.claims = Claims(self._waiting, local, self.turns)
        self.permits = PermitKeeper(local, tell_gcs, self._enqueue, self._waiting.has_like)
        self.stand_ins = StandIns(node_id, local, tell_gcs, self.add, self.withdraw)
        self._invitations: list[tuple[Invite, float]] = []
        self._untold: list[tuple[float, int, Line]] = []
        self._order = itertools.count()
        self._outdated: dict[str | None, None] = {}
        """Placement groups, or `None` for the nodes themselves, whose holders may have changed."""
        self._retold_at = 0.0
        self._first_few: set[Party] | None = None

    def __len__(self) -> int:
        return len(self._waiting.lines)

    def add(self, request: Request) -> None:
        request.since = self._now()
        terms, demand = request.job.terms, request.demand
        if terms.limits and (why := limits.beyond(terms, limits.counted(terms, demand))):
            request.failed(Failure("UNSCHEDULABLE", why))
        elif request.stands_in or not self._takes_kept_room(request):
            self._enqueue(request)

    def withdraw(self, request: Request) -> None:
        self.permits.withdraw(request)
        if (line := self._waiting.remove(request)) is not None:
            self._tell_soon(line)

    def requests(self) -> list[Request]:
        queued = [request for line in self._waiting.lines.values() for request in line.requests]
        return queued + self.permits.parked()

    def hear_standings(self, standings: Standings) -> None:
        self.turns.hear(standings)
        self._outdated[None] = None

    def invited(self, invite: Invite) -> None:
        """The work may not be here just now, if its owner is about to ask again."""
        self._invitations.append((invite, self._now() + HOLD_SECONDS / 2))

    def schedule(self) -> bool:
        """True while anything waits."""
        unsettled = self.permits.in_use and self.permits.review()
        self.turns.review(self.claims.group_claim and self.claims.group_claim.claim.party)
        self.stand_ins.review(self.turns.standings.elsewhere)
        changed = self._take_changes()
        self.claims.review(lambda line, pool: self._start(line.first(), pool))
        self._serve(changed | self._take_changes())
        if self._invitations:
            self._invitations = [
                (invite, until)
                for invite, until in self._invitations
                if self._now() < until and not self._accept(invite)
            ]
        self._explain()
        if self._waiting.kinds or self.claims.group_claim:
            self._ask_for_leases()
        self.permits.report()
        unsettled |= self.turns.report()
        return unsettled or bool(self._waiting.lines or self.claims.group_claim or self.stand_ins.offers)

    def backlog(self) -> Iterator[Backlog]:
        entries: dict[tuple[bytes, str], Backlog] = {}
        for line in self._waiting.lines.values():
            if line.stands_in:
                continue
            reason = "RESOURCES_BUSY"
            if isinstance(line.stuck, Infeasible):
                reason = "INFEASIBLE" if line.group is None else "PLACEMENT_GROUP"
            entry = _backlog(line.first(), 0, reason)
            entry = entries.setdefault((msgspec.msgpack.encode((line.demand, entry.terms)), reason), entry)
            entry.count += max(request.backlog for request in line.requests)
        return itertools.chain(entries.values(), self._behind_starting_workers(), self.permits.backlog())

    def _enqueue(self, request: Request) -> None:
        self.turns.meet(request.party)
        self._waiting.add(request)

    def _takes_kept_room(self, request: Request) -> bool:
        kept = bool(self.stand_ins.offers) and self.stand_ins.make_way(request.party, request.demand)
        return kept and self._start(request, self._local.resources.node)

    def _accept(self, invite: Invite) -> bool:
        if (node := self._nodes.live.get(invite.node_id)) is None:
            return True
        for kind in self._waiting.kinds.get(None, {}).values():
            for line in kind.front() if kind.party == invite.want.party and not kind.stands_in else ():
                if replace(line.demand, near=None) == invite.want.demand:
                    self.withdraw(request := next(reversed(line.requests)))
                    request.invited(node)
                    return True
        return False

    def _behind_starting_workers(self) -> Iterator[Backlog]:
        """An owner asks for more leases only once it has one. Its other tasks still wait, and need their nodes."""
        starting: dict[Hashable, list[Request]] = {}
        for lease in self._local.leases.values():
            if (
                lease.worker is None
                and lease.request.backlog > 1
                and not self._waiting.has_like(lease.request)
            ):
                starting.setdefault(lease.request.requester, []).append(lease.request)
        for requests in starting.values():
            if (count := max(request.backlog for request in requests) - len(requests)) > 0:
                yield _backlog(requests[0], count, "RESOURCES_BUSY")

    def _take_changes(self) -> dict[str | None, None]:
        """Returns the placement groups in which there may be more room, and `None` for the nodes."""
        self._refresh_view()
        changes, waiting = self._nodes.take_changes(), self._waiting
        for line in waiting.lines.values() if changes.nodes else ():
            waiting.try_again(line)
        for group in sorted(changes.groups_moved):
            for line in waiting.in_group.get(group, ()):
                waiting.try_again(line)
        changed: dict[str | None, None] = dict.fromkeys(sorted(changes.groups_used & waiting.kinds.keys()))
        if changes.room:
            changed[None] = None
        self._outdated |= changed
        return changed

    def _serve(self, changed: dict[str | None, None]) -> None:
        waiting = self._waiting
        turns: dict[tuple[Party, bool], list[_Turn]] = {}
        refused: dict[SimilarLines, list[Needs]] = {}

        def enter(line: Line | None) -> None:
            if line is not None:
                own = turns.setdefault((line.party, line.group is None), [])
                heapq.heappush(own, (-line.depth, line.place, next(self._order), line))

        for line in waiting.untried:
            enter(line)
        for group in changed:
            for each in waiting.kinds.get(group, {}).values():
                enter(self._next_with_room(each, -1, []))
        while turns:
            key = self._whose_turn(turns) if len(turns) > 1 else next(iter(turns))
            _, place, _, line = heapq.heappop(turns[key])
            if not turns[key]:
                del turns[key]
            if not line.requests or line.place != place:
                continue
            kind = line.kind
            if self._advance(line):
                enter(line if line.requests else None)
            elif kind is not None:
                refused.setdefault(kind, []).append(line.needs)
            if kind is not None:
                enter(self._next_with_room(kind, place, refused.get(kind, [])))

    def _whose_turn(self, turns: dict[tuple[Party, bool], list[_Turn]]) -> tuple[Party, bool]:
        """Work inside placement groups takes nothing from work outside, so it is dealt with first."""
        firsts = sorted((own[0][-1] for own in turns.values()), key=lambda line: line.place)
        firsts = [line for line in firsts if line.group is not None] or firsts
        order = self.turns.in_order(firsts[0].group, [(line.party, line.demand.resources) for line in firsts])
        return firsts[order[0]].party, firsts[0].group is None

    def _next_with_room(self, kind: SimilarLines, after: int, refused: list[Needs]) -> Line | None:
        """`refused` are amounts that seemed to fit and did not, as when free GPU fractions are on two devices."""

        def fits(needs: Needs) -> bool:
            if any(all(map(operator.ge, needs, each)) for each in refused):
                return False
            return self._scheduler.obstacle(replace(kind.model, resources=kind.amounts(needs))) is None

        self._refresh_view()
        return kind.lines.first(fits, after)

    def _advance(self, line: Line) -> bool:
        """Deal with the line's first request. False if it has to wait."""
        self._refresh_view()
        request = line.first()
        outcome = self._scheduler.place(request.demand, self._node_id, stay=request.stay)
        if isinstance(outcome, Placed) and outcome.node_id == self._node_id:
            if self._start(request):
                return True
            outcome = self._short_of_a_device()
        if isinstance(outcome, Impossible):
            self._served(request)
            request.failed(Failure("UNSCHEDULABLE", outcome.why))
        elif (node_id := self._elsewhere(line, outcome)) is not None:
            self._spill(request, node_id)
        else:
            assert not isinstance(outcome, Placed)
            if line.kind is None or isinstance(outcome, Infeasible):
                self._waiting.file(line, outcome, self._scheduler.chosen_by(line.demand))
                self._tell_soon(line)
                if self.turns.several and isinstance(outcome, Busy):
                    request.contested()
            return False
        return True

    def _start(self, request: Request, claimed: Pool | None = None) -> bool:
        """False if it has to stay in the queue."""
        limited = bool(request.job.terms.limits and limits.counted(request.job.terms, request.demand))
        if not (limited and self.permits.park_if_behind(request)):
            if (lease := self._local.allocate(request, claimed)) is None:
                return False
            if request.stands_in:
                self.stand_ins.admit(lease)
            elif limited:
                self.permits.admit(lease)
            else:
                self._local.find_worker(lease)
        self._served(request)
        return True

    def _served(self, request: Request) -> None:
        if (line := self._waiting.remove(request)) is not None:
            self._waiting.send_to_back(line, self._now())

    def _spill(self, request: Request, node_id: str) -> None:
        self._served(request)
        if request.demand.strategy != "GROUP":
            self._nodes.debit(node_id, request.demand.resources, self._now())
        self.turns.sent_away(request)
        request.spilled(self._nodes.live[node_id])

    def _short_of_a_device(self) -> Busy:
        return Busy([self._nodes.live[self._node_id]], {self._node_id: "GPU busy"})

    def _elsewhere(self, line: Line, outcome: Placed | Busy | Infeasible) -> str | None:
        """A request waits at a node that could run it, since only that node can make room for it."""
        if isinstance(outcome, Placed):
            return outcome.node_id
        if isinstance(outcome, Busy):
            node_id = self._scheduler.where_to_wait(line.demand, outcome, self._node_id)
            return None if node_id == self._node_id else node_id
        if self._nodes.live[self._node_id].state != "ALIVE":
            return next((node.node_id for node in self._nodes.live.values() if node.state == "ALIVE"), None)
        return None

    def _ask_for_leases(self) -> None:
        """Of the owners whose resources others wait for, and would get."""
        rivals_in = functools.cache(self._rivals)
        for lease in list(self._local.leases.values()):
            if lease.worker is not None and lease.request.actor_id is None:
                time_slice = self.turns.slice_for(lease, rivals_in(lease.request.demand.group))
                if time_slice is not None:
                    self._local.ask_back(lease, time_slice)

    def _rivals(self, group: str | None) -> list[Rival]:
        """A few that stand for all that wait for this placement group's resources, or for the node's."""
        kinds = self._waiting.kinds.get(group, {}).values()
        view = self._nodes.live[self._node_id]
        free_of_tasks = resources.less(view.total, view.lasting)
        waiters = [
            Rival(line.first().requester, line.party, line.demand.resources, line.stands_in)
            for kind in kinds
            for line in kind.front()
            if not line.stands_in or resources.lacking(free_of_tasks, line.demand.resources) is None
        ]
        if group is None and (group_claim := self.claims.group_claim) is not None:
            waiters.append(
                Rival(group_claim.claim.entity_id, group_claim.claim.party, group_claim.claim.amounts)
            )
        gathering = [(claim.party, claim.amounts) for claim in self.claims.gathering]
        return [each._replace(has_claim=(each.party, each.amounts) in gathering) for each in waiters]

    def _tell_soon(self, line: Line) -> None:
        sure_to_wait = isinstance(line.stuck, Infeasible) and line.group is None
        patience = 0.0 if sure_to_wait or len(self) > _LONG_QUEUE else PATIENCE
        heapq.heappush(self._untold, (line.first().since + patience, next(self._order), line))

    def _explain(self) -> None:
        """Each line is told once why it waits. Only those at the front are kept up to date on who holds what."""
        now = self._now()
        while self._untold and (self._untold[0][0] <= now or not self._waiting.lines):
            self._tell(heapq.heappop(self._untold)[2])
        if now - self._retold_at < PATIENCE:
            return
        outdated, self._outdated, self._retold_at = self._outdated, {}, now
        if None in outdated:
            self._first_few = self.turns.first_few()
        for group in outdated:
            for kind in list(self._waiting.kinds.get(group, {}).values()):
                for line in dict.fromkeys([*self._front(kind), *kind.detailed]):
                    if line.kind is kind and now - line.first().since >= PATIENCE:
                        self._tell(line)

    def _front(self, kind: SimilarLines) -> list[Line]:
        far_back = self._first_few is not None and kind.party not in self._first_few
        return [] if far_back and kind.model.group is None else kind.front()

    def _tell(self, line: Line) -> None:
        if line.stuck is None or line.stands_in:
            return
        demand, kind = line.demand, line.kind
        outcome: Outcome | None = line.stuck if kind is None else self._scheduler.obstacle(demand)
        if not isinstance(outcome, Busy | Infeasible):
            outcome = self._short_of_a_device()
        elif kind is not None and (node_id := self._elsewhere(line, outcome)) is not None:
            # Actors have since taken so much of this node that another is the better place to wait.
            self._spill(line.first(), node_id)
            self._outdated[line.group] = None
            return
        detailed = kind is not None and line in self._front(kind)
        if kind is not None:
            others = [each for each in kind.detailed if each.kind is kind and each is not line]
            kind.detailed = [*others, line] if detailed else others
        wanted = {**demand.capacity, **demand.resources}
        wait = explain(outcome, wanted, line.group, detailed=detailed)
        if self.turns.several and detailed and line.group is None and wait.reason == "RESOURCES_BUSY":
            wait = self.turns.shares().explained(wait, line.party, demand.resources)
        line.first().tell(wait)


def _backlog(request: Request, count: int, reason: str) -> Backlog:
    terms = request.job.terms
    return Backlog(request.demand, count, reason, request.label, terms if terms.limits else None)
