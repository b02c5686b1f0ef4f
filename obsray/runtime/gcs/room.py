"""Has nodes keep room for the placement group that has waited longest, of the job whose turn it is.

Tasks are scheduled by raylets, so a stream of them would never leave the GCS a node with room. Only one
group has room kept at a time: two could each keep a part of what the other needs. Nothing here is stored,
since a raylet forgets a request that is not repeated.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from obsray.base import ids, resources
from obsray.base.backoff import Backoff
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.group_queue import Entry, GroupQueue
from obsray.runtime.scheduling.bundles import fit, unplaced_room
from obsray.runtime.scheduling.outcomes import CLAIM_AFTER
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.shares import Shares
from obsray.wire.messages.base import NodeView
from obsray.wire.messages.cluster import KeepRoom

_AFTER_REFUSAL = Backoff(CLAIM_AFTER, 30.0)


class _Refusal(NamedTuple):
    at: float
    delay: float
    number: int


class RoomKeeper:
    """Which group room is kept for and where, and which nodes have said that they cannot."""

    def __init__(
        self,
        effects: Effects,
        nodes: ClusterResourceManager,
        queue: GroupQueue,
        waited: Callable[[Entry], float],
        shares: Callable[[], Shares],
    ) -> None:
        self.entry: Entry | None = None
        self._effects = effects
        self._nodes = nodes
        self._queue = queue
        self._waited, self._shares = waited, shares
        self._amounts: dict[str, dict[str, int]] = {}
        self._refusals: dict[str, dict[str, _Refusal]] = {}
        """By group and node."""

    def renew(self) -> None:
        self._choose()
        if (entry := self.entry) is not None:
            group_id = entry.spec.group_id
            label = f"placement group {entry.spec.name or ids.short(group_id)}"
            for node_id, amounts in self._amounts.items():
                self._effects.send(
                    node_id, KeepRoom(group_id, label, amounts, self._waited(entry), entry.party)
                )

    def refused(self, group_id: str, node_id: str) -> None:
        if self.entry is not None and self.entry.spec.group_id == group_id:
            refusals = self._refusals.setdefault(group_id, {})
            count = refusals[node_id].number + 1 if node_id in refusals else 1
            refusals[node_id] = _Refusal(self._effects.now(), _AFTER_REFUSAL.delay(count), count)
            self.release()

    def forget(self, group_id: str) -> None:
        self._refusals.pop(group_id, None)
        if self.entry is not None and self.entry.spec.group_id == group_id:
            self.release()

    def release(self) -> None:
        if self.entry is not None:
            for node_id in self._amounts:
                self._effects.send(node_id, KeepRoom(self.entry.spec.group_id, "", {}))
        self.entry, self._amounts = None, {}

    def _candidates(self) -> Iterator[Entry]:
        for kind in self._queue.kinds.values():
            yield from {entry.needs: entry for entry in reversed(kind.front())}.values()

    def _choose(self) -> None:
        """Once room is kept for a group, only one with a higher priority takes its place."""
        current, passed = self.entry, []
        candidates = [each for each in self._candidates() if not current or each.party[0] > current.party[0]]
        for entry in self._queue.in_turn(candidates):
            if self._waited(entry) < CLAIM_AFTER and not self._shares().comes_first(
                entry.party, entry.amounts
            ):
                continue
            if not (plan := self._plan(entry, self._not_refusing(entry), likely_only=current is not None)):
                passed.append(entry)
                continue
            # Nodes that would do for this one are first asked again about those with a higher priority.
            for other in passed if current is None else ():
                nodes = self._not_refusing(other, CLAIM_AFTER)
                if other.party[0] > entry.party[0] and (better := self._plan(other, nodes, likely_only=True)):
                    self._keep(other, better)
                    return
            self._keep(entry, plan)
            return

    def _keep(self, entry: Entry, plan: Mapping[int, str]) -> None:
        self.release()
        self.entry = entry
        for index, node_id in plan.items():
            resources.add(self._amounts.setdefault(node_id, {}), entry.spec.bundles[index])

    def _not_refusing(self, entry: Entry, within: float | None = None) -> list[NodeView]:
        """Leaves out nodes that refused `within` that many seconds; by default, for longer after each refusal."""
        now, refusals = self._effects.now(), self._refusals.get(entry.spec.group_id, {})
        return [
            node
            for node in self._nodes.live.values()
            if (refusal := refusals.get(node.node_id)) is None
            or now >= refusal.at + (within or refusal.delay)
        ]

    def _plan(self, entry: Entry, nodes: list[NodeView], *, likely_only: bool) -> Mapping[int, str]:
        """Where only tasks are in the way, if there is such a place. Each raylet judges for itself."""
        rooms: list[Mapping[str, Mapping[str, int]]] = [
            {node.node_id: resources.less(node.total, node.lasting) for node in nodes}
        ]
        if not likely_only:
            rooms.append(unplaced_room(entry.spec, entry.placed, nodes))
        for room in rooms:
            if isinstance(plan := fit(entry.spec, entry.placed, nodes, room), dict):
                return plan
        return {}
