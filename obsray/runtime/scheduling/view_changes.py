"""How the GCS tells every raylet what has changed on the other nodes, at a cost to each that has a limit."""

import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from obsray.wire.messages.base import Bundle, Holder, NodeView
from obsray.wire.messages.cluster import ViewChange, Views

VIEWS_A_SECOND = 500
"""The most that a raylet is sent. If more nodes change than that, each one's changes are joined while it waits."""
_MESSAGES_A_SECOND = 4000
"""To all raylets together. A larger cluster gets its changes in fewer, longer messages."""

T = TypeVar("T", Bundle, Holder)


def difference(old: NodeView, new: NodeView) -> ViewChange | None:
    """`None` if more has changed than a `ViewChange` can say."""
    change = ViewChange(
        new.node_id,
        old.version,
        new.version,
        {name: units for name, units in new.available.items() if old.available.get(name) != units},
        _reusing(old.bundles, new.bundles),
        _reusing(old.holders, new.holders),
        new.claimed,
        new.claimant,
        new.lasting,
    )
    return change if changed(old, change) == new else None


def changed(old: NodeView, change: ViewChange) -> NodeView:
    return replace(
        old,
        version=change.version,
        available=old.available | change.available,
        bundles=[old.bundles[each] if isinstance(each, int) else each for each in change.bundles],
        holders=[old.holders[each] if isinstance(each, int) else each for each in change.holders],
        claimed=change.claimed,
        claimant=change.claimant,
        lasting=change.lasting,
    )


def _reusing(old: list[T], new: list[T]) -> list[int | T]:
    places = {msgspec.msgpack.encode(each): place for place, each in enumerate(old)}
    return [places.get(msgspec.msgpack.encode(each), each) for each in new]


def _bundles(view: NodeView) -> list[Hashable]:
    return [(bundle.group, bundle.index) for bundle in view.bundles]


class Publisher:
    """What the raylets have been told of each node, and which nodes have changed since. For the GCS's loop only."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._told: dict[str, NodeView] = {}
        self._urgent: dict[str, NodeView] = {}
        """Nodes that have gained or lost a bundle. Work for a placement group cannot find it until this is sent."""
        self._waiting: dict[str, NodeView] = {}
        self._allowance = float(VIEWS_A_SECOND)
        self._sent_at = -float("inf")

    def __bool__(self) -> bool:
        return bool(self._urgent or self._waiting)

    def as_told(self, view: NodeView) -> NodeView:
        """What a raylet must be given first, so that the changes to come apply to it."""
        return self._told.get(view.node_id, view)

    def told(self, view: NodeView) -> None:
        """Every raylet is being sent this whole view."""
        self._urgent.pop(view.node_id, None)
        self._waiting.pop(view.node_id, None)
        self._told[view.node_id] = view
        if view.state == "DEAD":
            del self._told[view.node_id]

    def note(self, view: NodeView) -> None:
        if view.node_id in self._urgent or _bundles(view) != _bundles(self.as_told(view)):
            self._waiting.pop(view.node_id, None)
            self._urgent[view.node_id] = view
        else:
            self._waiting[view.node_id] = view

    def take(self, raylets: int) -> Views | None:
        """The next message for every raylet, if it is time for one. Whatever has waited longest goes first."""
        now = self._now()
        if now - self._sent_at < raylets / _MESSAGES_A_SECOND:
            return None
        self._allowance = min(self._allowance + (now - self._sent_at) * VIEWS_A_SECOND, VIEWS_A_SECOND)
        self._sent_at = now
        count = int(self._allowance)
        # Bundles that come and go without pause may not hold back all other news.
        urgent = list(itertools.islice(self._urgent.values(), count - min(len(self._waiting), count // 2)))
        message = Views([], [])
        for view in [*urgent, *itertools.islice(self._waiting.values(), count - len(urgent))]:
            old = self._told.get(view.node_id)
            if old is not None and (change := difference(old, view)) is not None:
                message.changes.append(change)
            else:
                message.views.append(view)
            self.told(view)
            self._allowance -= 1
        return message if message.views or message.changes else None
