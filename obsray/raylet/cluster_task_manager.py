"""Requests that wait at this raylet: run here, send to another node, or say why neither can be done."""

from collections.abc import Callable, Hashable, Iterator

import msgspec

from obsray.raylet.leases import Request
from obsray.raylet.local_task_manager import PATIENCE, LocalTaskManager
from obsray.scheduling.outcomes import Busy, Impossible, Infeasible, Placed, explain
from obsray.scheduling.resource_manager import ClusterResourceManager
from obsray.scheduling.scheduler import ClusterResourceScheduler
from obsray.transport.messages.base import Failure
from obsray.transport.messages.control import Backlog

_Shape = tuple[int, bytes, bool]


class _Line:
    """Requests of one shape. Requesters take turns."""

    def __init__(self) -> None:
        self.by_requester: dict[Hashable, list[Request]] = {}
        self.stuck: Busy | Infeasible | None = None

    def first(self) -> Request:
        return next(iter(self.by_requester.values()))[0]

    def remove(self, request: Request) -> bool:
        requests = self.by_requester.get(request.requester, [])
        if request not in requests:
            return False
        requests.remove(request)
        del self.by_requester[request.requester]
        if requests:
            self.by_requester[request.requester] = requests
        return True


class ClusterTaskManager:
    def __init__(
        self,
        node_id: str,
        nodes: ClusterResourceManager,
        scheduler: ClusterResourceScheduler,
        local: LocalTaskManager,
        now: Callable[[], float],
        refresh_view: Callable[[], None],
    ) -> None:
        self._node_id = node_id
        self._nodes = nodes
        self._scheduler = scheduler
        self._local = local
        self._now = now
        self._refresh_view = refresh_view
        self._lines: dict[_Shape, _Line] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, request: Request) -> None:
        request.since = self._now()
        line = self._lines.setdefault(_shape(request), _Line())
        line.by_requester.setdefault(request.requester, []).append(request)

    def withdraw(self, request: Request) -> None:
        line = self._lines.get(_shape(request))
        if line is not None and line.remove(request) and not line.by_requester:
            del self._lines[_shape(request)]

    def requests(self) -> list[Request]:
        return [
            each
            for line in self._lines.values()
            for waiting in line.by_requester.values()
            for each in waiting
        ]

    def schedule(self) -> None:
        """The deepest tasks go first: their parents wait for them, each in a process of its own.

        At one depth, the line that was served longest ago goes first.
        """
        competing: list[Request] = []
        for shape in sorted(self._lines, key=lambda shape: -shape[0]):
            line = self._lines.get(shape)
            while line is not None and line.by_requester and self._advance(line):
                pass
            if line is not None and line.by_requester:
                self._report(line)
                if isinstance(line.stuck, Busy) and any(
                    n.node_id == self._node_id for n in line.stuck.capable
                ):
                    competing += [waiting[0] for waiting in line.by_requester.values()]
        if competing:
            self._local.share_with(competing)

    def backlog(self) -> Iterator[Backlog]:
        for line in self._lines.values():
            first = line.first()
            count = sum(max(each.backlog for each in waiting) for waiting in line.by_requester.values())
            reason = "RESOURCES_BUSY"
            if isinstance(line.stuck, Infeasible):
                reason = "PLACEMENT_GROUP" if first.demand.strategy == "GROUP" else "INFEASIBLE"
            yield Backlog(first.demand, count, reason, first.label)

    def _advance(self, line: _Line) -> bool:
        self._refresh_view()
        request = line.first()
        outcome = self._scheduler.place(request.demand, self._node_id, stay=request.stay)
        if isinstance(outcome, Placed) and outcome.node_id == self._node_id:
            if self._local.dispatch(request):
                self.withdraw(request)
                if line.by_requester:
                    self._lines[_shape(request)] = self._lines.pop(_shape(request))
                return True
            outcome = Busy([self._nodes.live[self._node_id]], {self._node_id: "GPU busy"})
        if isinstance(outcome, Impossible):
            self.withdraw(request)
            request.failed(Failure("UNSCHEDULABLE", outcome.why))
        elif (node_id := self._elsewhere(request, outcome)) is not None:
            self.withdraw(request)
            self._nodes.debit(node_id, request.demand.resources, self._now())
            request.spilled(self._nodes.live[node_id])
        else:
            assert not isinstance(outcome, Placed)
            line.stuck = outcome
            return False
        return True

    def _elsewhere(self, request: Request, outcome: Placed | Busy | Infeasible) -> str | None:
        """A request waits at a node that could run it, since only that node can recall leases for it."""
        if isinstance(outcome, Placed):
            return outcome.node_id
        here = self._nodes.live[self._node_id]
        if isinstance(outcome, Busy) and all(node.node_id != self._node_id for node in outcome.capable):
            return outcome.capable[0].node_id
        if isinstance(outcome, Infeasible) and here.state != "ALIVE":
            return next((node.node_id for node in self._nodes.live.values() if node.state == "ALIVE"), None)
        return None

    def _report(self, line: _Line) -> None:
        if line.stuck is None:
            return
        demand = line.first().demand
        group = demand.target if demand.strategy == "GROUP" else None
        patience = 0.0 if isinstance(line.stuck, Infeasible) and group is None else PATIENCE
        due = [
            waiting[0] for waiting in line.by_requester.values() if self._now() - waiting[0].since >= patience
        ]
        if due:
            wait = explain(line.stuck, {**demand.capacity, **demand.resources}, group)
            for request in due:
                request.tell(wait)


def _shape(request: Request) -> _Shape:
    return request.depth, msgspec.msgpack.encode(request.demand), request.stay
