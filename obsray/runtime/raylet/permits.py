"""The permits that work on this node needs from the GCS, if its job has `max_resources`.

A request first wins its turn and its resources, and then asks. So no permit is tied up by work that no node could
start, and no turn is lost while the GCS answers. If it is refused, it gives the resources back and is parked until
the GCS grants it one. A permit belongs to a lease, so the tasks that run under the lease pay nothing.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from obsray.runtime.raylet.leases import Lease, Request
from obsray.runtime.raylet.local_task_manager import PATIENCE, TIME_SLICE, LocalTaskManager
from obsray.runtime.scheduling import limits
from obsray.runtime.scheduling.fit_queue import roughly
from obsray.wire.messages.base import Holder, Message, Wait
from obsray.wire.messages.control import Backlog
from obsray.wire.messages.sharing import LimitUse, Permit, PermitNews, Permits

_ANSWER_SECONDS = 1.0
"""How long a request keeps its resources while the GCS is silent."""
_ASKING = 8
"""Of the parked requests of one kind, those of this many requesters are made known to the GCS."""


class _Spare(NamedTuple):
    """A permit whose request is back in the queue. Any request of the same requester may use it."""

    request: Request
    until: float


class _Resuming(NamedTuple):
    lease: Lease
    go_on: Callable[[], object]


class PermitKeeper:
    """Asks for permits, and tells the GCS which are in use. Only the raylet's loop touches it."""

    def __init__(
        self,
        local: LocalTaskManager,
        tell_gcs: Callable[[Message], object],
        requeue: Callable[[Request], None],
        is_queued: Callable[[Request], bool],
    ) -> None:
        self.in_use = False
        """Some job with limits has work here."""
        self._local, self._now = local, local.now
        self._tell_gcs, self._requeue, self._is_queued = tell_gcs, requeue, is_queued
        self._numbers = itertools.count(1)
        self._trying: dict[int, Lease] = {}
        self._parked: dict[Hashable, dict[Hashable, dict[Request, None]]] = {}
        """By kind, then by requester. A request that is known to the GCS stays so until it leaves."""
        self._parked_by_number: dict[int, Request] = {}
        self._spare: dict[int, _Spare] = {}
        self._resuming: dict[int, _Resuming] = {}
        self._wanted: dict[int, float] = {}
        self._uses: dict[str, LimitUse] = {}
        self._untold: collections.deque[Request] = collections.deque()
        self._retold_at = 0.0
        self._reported = Permits()

    def parked(self) -> list[Request]:
        return list(self._parked_by_number.values())

    def park_if_behind(self, request: Request) -> bool:
        """Whether it was parked without asking, because work like it has been refused already."""
        if behind := _kind(request) in self._parked and self._spare_for(request) is None:
            self._park(request)
        return behind

    def admit(self, lease: Lease) -> None:
        """The lease has its resources. It gets a worker once it has its permit too."""
        self.in_use = True
        if (number := self._spare_for(lease.request)) is not None:
            del self._spare[number]
            lease.request.permit = number
            self._local.find_worker(lease)
        else:
            lease.request.permit = next(self._numbers)
            self._trying[lease.request.permit] = lease

    def withdraw(self, request: Request) -> None:
        if self._parked_by_number.get(request.permit) is request:
            self._unpark(request)

    def resume(self, lease: Lease, go_on: Callable[[], object]) -> None:
        """A blocked task's wait has ended. It goes on once its job may hold its CPU again."""
        if lease.allocation.lent and "CPU" in limits.counted(lease.request.job.terms, lease.request.demand):
            self._resuming[next(self._numbers)] = _Resuming(lease, go_on)
            self._local.on_change()
        else:
            self._local.set_blocked(lease, False)
            go_on()

    def stop_resuming(self, lease: Lease) -> None:
        for number in [number for number, each in self._resuming.items() if each.lease is lease]:
            self._resuming.pop(number).go_on()

    def hear(self, news: PermitNews) -> None:
        self._uses.update((use.account, use) for use in news.uses)
        for number in news.wanted:
            self._wanted.setdefault(number, self._now())
        for number in news.granted:
            self._grant(number)
        for number in news.refused:
            self._refuse(number)

    def review(self) -> bool:
        """True while something here depends on the time."""
        now, leases = self._now(), self._local.leases
        for number, lease in list(self._trying.items()):
            if lease.number not in leases or now - lease.since > _ANSWER_SECONDS:
                self._refuse(number)
        for number, spare in list(self._spare.items()):
            if now > spare.until or not self._is_queued(spare.request):
                del self._spare[number]
        for resuming in [each for each in self._resuming.values() if each.lease.number not in leases]:
            self.stop_resuming(resuming.lease)
        wanted, self._wanted = self._wanted, {}
        for lease in list(leases.values()) if wanted else ():
            if (number := lease.request.permit) in wanted:
                self._wanted[number] = wanted[number]
                self._local.ask_back(lease, TIME_SLICE)
        self._wanted |= {number: wanted[number] for number in wanted.keys() & self._spare.keys()}
        self._explain()
        return bool(self._trying or self._spare or self._wanted or self._parked)

    def report(self) -> None:
        before = self._reported
        if self.in_use and self.state() is not before:
            self._tell_gcs(self._reported)

    def state(self) -> Permits:
        held, asked = list(self._held()), list(self._asked())
        if (held, asked) != (self._reported.held, self._reported.asked):
            self._reported = Permits(self._reported.version + 1, held, asked)
        self.in_use = bool(held or asked)
        accounts = {permit.terms.account for permit in asked}
        self._uses = {account: use for account, use in self._uses.items() if account in accounts}
        return self._reported

    def backlog(self) -> Iterator[Backlog]:
        for requesters in self._parked.values():
            first = next(iter(next(iter(requesters.values()))))
            count = sum(max(each.backlog for each in requests) for requests in requesters.values())
            yield Backlog(first.demand, count, "JOB_LIMIT", first.label, first.job.terms)

    def _grant(self, number: int) -> None:
        if (lease := self._trying.pop(number, None)) is not None:
            if lease.number in self._local.leases:
                self._local.find_worker(lease)
        elif (request := self._parked_by_number.get(number)) is not None:
            self._unpark(request)
            self._spare[number] = _Spare(request, self._now() + limits.SPARE_SECONDS)
            self._requeue(request)
        elif (resuming := self._resuming.pop(number, None)) is not None:
            if resuming.lease.number in self._local.leases:
                self._local.set_blocked(resuming.lease, False)
            resuming.go_on()

    def _refuse(self, number: int) -> None:
        if (lease := self._trying.pop(number, None)) is not None and lease.number in self._local.leases:
            self._local.give_back(lease)
            lease.request.lease = None
            self._park(lease.request)

    def _park(self, request: Request) -> None:
        """Under a new number, since a grant of the old one may be on its way, and will not be counted."""
        request.permit = next(self._numbers)
        self._parked_by_number[request.permit] = request
        requests = self._parked.setdefault(_kind(request), {}).setdefault(request.requester, {})
        if not requests:
            self._untold.append(request)
        requests[request] = None

    def _unpark(self, request: Request) -> None:
        del self._parked_by_number[request.permit]
        request.permit = 0
        requesters = self._parked[kind := _kind(request)]
        requests = requesters[request.requester]
        if request is next(iter(requests)):
            requesters[request.requester] = requesters.pop(request.requester)
        del requests[request]
        if not requests:
            del requesters[request.requester]
        if not requesters:
            del self._parked[kind]

    def _spare_for(self, request: Request) -> int | None:
        for number, spare in self._spare.items():
            if spare.request.requester == request.requester and spare.request.demand == request.demand:
                return number
        return None

    def _front(self) -> Iterator[Request]:
        for requesters in self._parked.values():
            yield from (next(iter(requests)) for requests in itertools.islice(requesters.values(), _ASKING))

    def _held(self) -> Iterator[Permit]:
        now, local = self._now(), self._local
        for lease in local.leases.values():
            if (number := lease.request.permit) and number not in self._trying:
                permit = _permit(number, lease.request, lease.holder())
                permit.amounts = limits.limited(permit.terms, permit.holder.resources)
                permit.blocked = lease.blocked
                if lease.kind == "actor":
                    permit.lasting = not lease.leaving
                elif lease.blocked:
                    permit.lasting = True
                elif (since := self._wanted.get(number)) is not None:
                    permit.lasting = lease.age(now) >= local.lifetimes.expected("task", since, now)
                yield permit
        for number, spare in self._spare.items():
            yield _permit(number, spare.request)
        for each in local.resources.reservations:
            if amounts := limits.limited(each.terms, each.share.amounts):
                yield Permit(0, each.terms, amounts, Holder("placement_group", each.group_id, ""))

    def _asked(self) -> Iterator[Permit]:
        for request in (*(lease.request for lease in self._trying.values()), *self._front()):
            yield _permit(request.permit, request)
        for number, (lease, _) in self._resuming.items():
            cpu = {"CPU": lease.allocation.amounts.get("CPU", 0)}
            yield Permit(number, lease.request.job.terms, cpu, lease.holder(), source=-1, resumes=True)

    def _explain(self) -> None:
        """Each requester is told once. Only those at the front are kept up to date on who holds the limit."""
        now = self._now()
        if now - self._retold_at < PATIENCE:
            return
        self._retold_at, front = now, dict.fromkeys(self._front())
        while self._untold and now - self._untold[0].since >= PATIENCE:
            request = self._untold.popleft()
            if request not in front and self._parked_by_number.get(request.permit) is request:
                request.tell(_wait(request, None, in_line=True))
        for request in front:
            if now - request.since >= PATIENCE:
                request.tell(_wait(request, self._uses.get(request.job.terms.account)))


def _kind(request: Request) -> Hashable:
    terms = request.job.terms
    amounts = roughly(limits.counted(terms, request.demand))
    return terms.account, tuple(amounts.items()), request.depth, request.actor_id is None


def _permit(number: int, request: Request, holder: Holder | None = None) -> Permit:
    terms, is_actor = request.job.terms, request.actor_id is not None
    holder = holder or Holder("actor" if is_actor else "worker", request.actor_id or "", request.label)
    amounts = limits.counted(terms, request.demand)
    return Permit(number, terms, amounts, holder, request.source, request.depth, lasting=is_actor)


def _wait(request: Request, use: LimitUse | None, *, in_line: bool = False) -> Wait:
    terms = request.job.terms
    return limits.explain(terms, limits.counted(terms, request.demand), use, in_line=in_line)
