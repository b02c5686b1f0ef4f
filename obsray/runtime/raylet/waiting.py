"""Requests that wait at a raylet, filed by the change that could let them go on."""

import itertools
from collections.abc import Hashable

import msgspec
from msgspec.structs import replace

from obsray.base.tables import Index
from obsray.runtime.raylet.leases import Request
from obsray.runtime.scheduling.fit_queue import FitQueue, Needs, roughly
from obsray.runtime.scheduling.outcomes import DETAILED, Busy, Infeasible
from obsray.wire.messages.base import Demand, Party


class Line:
    """One requester's equal requests. It goes to the back each time that one of them is served."""

    def __init__(self, key: Hashable, request: Request) -> None:
        self.key = key
        self.demand, self.depth = request.demand, request.depth
        self.party, self.stands_in = request.party, request.stands_in
        self.group = request.demand.group
        self.needs: Needs = tuple(units for _, units in sorted(request.demand.resources.items()))
        self.requests: dict[Request, None] = {}
        self.place = 0
        self.since = 0.0
        """When it took its place."""
        self.stuck: Busy | Infeasible | None = None
        self.kind: SimilarLines | None = None

    def first(self) -> Request:
        return next(iter(self.requests))


class SimilarLines:
    """One job's lines that wait for room on the same nodes, and differ only in their amounts."""

    def __init__(self, key: Hashable, model: Demand, line: Line) -> None:
        self.key = key
        self.party, self.stands_in = line.party, line.stands_in
        self.model = model
        self.lines: FitQueue[Line] = FitQueue()
        self.detailed: list[Line] = []
        """Those that were last told who holds what they need."""
        self._front: list[Line] | None = None

    def amounts(self, needs: Needs) -> dict[str, int]:
        return dict(zip(self.model.resources, needs, strict=True))

    def front(self) -> list[Line]:
        if self._front is None:
            self._front = list(itertools.islice(self.lines, DETAILED))
        return self._front

    def add(self, line: Line) -> None:
        self.lines.add(line.place, line.needs, line)
        self._front = None

    def remove(self, line: Line) -> None:
        self.lines.remove(line.place)
        self._front = None


class Waiting:
    """Every line is in one of three places: untried, in a `SimilarLines`, or set aside as infeasible."""

    def __init__(self) -> None:
        self.lines: dict[Hashable, Line] = {}
        self.untried: dict[Line, None] = {}
        self.kinds: dict[str | None, dict[Hashable, SimilarLines]] = {}
        """By placement group."""
        self.in_group: Index[str | None, Line] = Index()
        self.parties: Index[Party, Line] = Index()
        self._places = itertools.count()

    def add(self, request: Request) -> None:
        if (line := self.lines.get(key := _key(request))) is None:
            line = self.lines[key] = Line(key, request)
            self.in_group.add(line.group, line)
            self.parties.add(line.party, line)
            self.send_to_back(line, request.since)
        line.requests[request] = None

    def remove(self, request: Request) -> Line | None:
        """Returns its line, if others are left in it."""
        line = self.lines.get(_key(request))
        if line is None or request not in line.requests:
            return None
        del line.requests[request]
        if line.requests:
            return line
        self._unfile(line)
        del self.lines[line.key]
        self.in_group.discard(line.group, line)
        self.parties.discard(line.party, line)
        return None

    def has_like(self, request: Request) -> bool:
        return _key(request) in self.lines

    def send_to_back(self, line: Line, now: float) -> None:
        self.try_again(line)
        line.place, line.since = next(self._places), now

    def try_again(self, line: Line) -> None:
        self._unfile(line)
        self.untried[line] = None

    def file(self, line: Line, stuck: Busy | Infeasible, chosen: Hashable) -> None:
        """`chosen` stands for the nodes that its selectors choose. Every line is filed anew when the nodes change."""
        self._unfile(line)
        line.stuck = stuck
        if isinstance(stuck, Busy):
            model = _model(line.demand, stuck)
            # Selectors that are written differently and choose the same nodes are one kind.
            key = (
                line.party,
                line.stands_in,
                line.depth,
                msgspec.msgpack.encode(replace(model, selectors=[])),
                chosen,
            )
            kinds = self.kinds.setdefault(line.group, {})
            line.kind = kinds.get(key) or kinds.setdefault(key, SimilarLines(key, model, line))
            line.kind.add(line)

    def _unfile(self, line: Line) -> None:
        self.untried.pop(line, None)
        kind, line.kind, line.stuck = line.kind, None, None
        if kind is not None:
            kind.remove(line)
            if not kind.lines:
                del self.kinds[line.group][kind.key]
                if not self.kinds[line.group]:
                    del self.kinds[line.group]


def _key(request: Request) -> Hashable:
    return request.requester, request.depth, msgspec.msgpack.encode(request.demand), request.stay


def _model(demand: Demand, busy: Busy) -> Demand:
    """What decides whether any node has room for it, without what only decides among such nodes."""
    tied = demand.if_busy == "wait" and len(busy.capable) == 1 and busy.capable[0].node_id == demand.target
    model = replace(demand, resources=roughly(demand.resources), near=None)
    if demand.strategy == "GROUP" or (demand.strategy == "NODE" and tied):
        return model
    return replace(model, strategy="DEFAULT", target=None)
