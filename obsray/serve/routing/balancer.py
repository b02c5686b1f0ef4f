"""One caller's choice among replicas that answer alike. No I/O, no locks, and its randomness is handed in."""

import collections
import dataclasses
import random
from collections.abc import Collection, Iterable
from typing import Any

from obsray.serve.versioning import NEW_REQUEST, Origin
from obsray.serve.wire import Endpoint, VersionRoute


@dataclasses.dataclass(slots=True, eq=False)
class Target:
    """A replica, with what this caller knows of its load."""

    id: str
    actor: Any
    local: bool
    limit: int
    models: set[str]
    """Those that it reported, and those that this caller has sent it since."""
    reported: frozenset[str] = frozenset()
    sent: int = 0
    """This caller's unfinished requests."""
    others: int = 0
    """Other callers' requests, as of the replica's last reply."""


@dataclasses.dataclass(slots=True, eq=False)
class Ticket:
    """One request's claim on a replica."""

    model: str
    origin: Origin = NEW_REQUEST
    route: VersionRoute | None = None
    """The version that it has been given."""
    epoch: int = 0
    """See `wire.Header`."""
    balancer: "Balancer | None" = None
    queued_at: float = 0.0
    target: Target | None = None
    waker: Any = None
    error: Exception | None = None


class Balancer:
    """Gives each request a replica, or a place in the queue. Its router's lock guards it."""

    def __init__(self, randomness: random.Random, home: str | None = None) -> None:
        self.targets: list[Target] = []
        self.queue: collections.OrderedDict[Ticket, None] = collections.OrderedDict()
        self.sent = 0
        self._random = randomness.random
        self._home = home
        self._local: list[Target] = []

    def update(self, endpoints: Iterable[Endpoint], avoid: Collection[str] = ()) -> None:
        known = {target.id: target for target in self.targets}
        self.targets = []
        for endpoint in endpoints:
            if endpoint.id not in avoid:
                local = self._home is not None and endpoint.node_id == self._home
                target = known.get(endpoint.id) or Target(endpoint.id, endpoint.actor, local, 0, set())
                target.limit = endpoint.max_ongoing
                if (models := frozenset(endpoint.models)) != target.reported:
                    target.reported, target.models = models, set(models)
                self.targets.append(target)
        self._local = [target for target in self.targets if target.local]

    def take(self, ticket: Ticket) -> bool:
        """Give the ticket a replica, if one has room."""
        target = self._for_model(ticket.model) if ticket.model else self._nearest()
        if target is None:
            return False
        target.sent += 1
        self.sent += 1
        ticket.target = target
        return True

    def release(self, ticket: Ticket) -> None:
        if ticket.target is None:
            self.queue.pop(ticket, None)
        else:
            ticket.target.sent -= 1
            self.sent -= 1
            ticket.target = None

    def advance(self) -> list[Ticket]:
        """The queued tickets that now have a replica, oldest first."""
        granted = []
        while self.queue and self.take(next(iter(self.queue))):
            granted.append(self.queue.popitem(last=False)[0])
        return granted

    def _nearest(self) -> Target | None:
        if 0 < len(self._local) < len(self.targets):
            target = self._shorter_of_two(self._local)
            if target is not None and target.sent + target.others < target.limit:
                return target
            if target is not None and self._random() < 0.05:
                target.others = 0  # Only a reply tells that it has room again, so it is tried now and then.
        return self._shorter_of_two(self.targets)

    def _for_model(self, model: str) -> Target | None:
        free = [target for target in self.targets if target.sent < target.limit]
        holders = [target for target in free if model in target.models]
        if not holders and free:
            fewest = min(len(target.models) for target in free)
            holders = [target for target in free if len(target.models) == fewest]
        target = self._shorter_of_two(holders)
        if target is not None:
            target.models.add(model)
        return target

    def _shorter_of_two(self, targets: list[Target]) -> Target | None:
        count = len(targets)
        if count < 2:
            return targets[0] if count and targets[0].sent < targets[0].limit else None
        index = int(self._random() * count)
        first, second = targets[index], targets[(index + 1 + int(self._random() * (count - 1))) % count]
        if first.sent >= first.limit or second.sent >= second.limit:
            return self._shorter_of_two([target for target in targets if target.sent < target.limit])
        if second.sent + second.others < first.sent + first.others:
            first, second = second, first
        # Only replies bring news of a replica. Let the loser's old load fade, or it never wins again.
        if second.others and self._random() < 0.25:
            second.others -= 1
        return first
