"""One process's view of every node."""

import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from obsray.base import resources
from obsray.runtime.scheduling.node_index import NodeIndex
from obsray.runtime.scheduling.view_changes import VIEWS_A_SECOND, changed
from obsray.wire.messages.base import Bundle, Holder, NodeView
from obsray.wire.messages.cluster import ViewChange

_RANK = {"ALIVE": 0, "DRAINING": 1, "DEAD": 2}
DEBIT_SECONDS = 0.5
_SPARE_SLOTS = 64

_Groups = dict[str, tuple[list[Bundle], list[Holder]]]


class Changes:
    """What has happened that could let waiting work go on."""

    def __init__(self) -> None:
        self.nodes = False
        """One has joined, begun to drain or died, or has run out of ports or has some again."""
        self.room = False
        """What is free or held on some node."""
        self.groups_moved: set[str] = set()
        """Placement groups that have gained or lost a bundle."""
        self.groups_used: set[str] = set()
        """Placement groups in which something else is now free or held."""


class ClusterResourceManager:
    """The latest view of each node, and what has changed since the scheduler last asked."""

    def __init__(self) -> None:
        self.live: dict[str, NodeView] = {}
        """Alive and draining nodes, less what has been sent to them since they last reported."""
        self.dead: dict[str, NodeView] = {}
        self._reported: dict[str, tuple[NodeView, float]] = {}
        self._groups: dict[str, _Groups] = {}
        self._changes = Changes()
        self._index = NodeIndex()
        self._unindexed: dict[str, NodeView] = {}

    def index(self) -> NodeIndex:
        """Brought up to date only now, so that a raylet which places nothing does not pay for it."""
        if self._unindexed:
            for view in self._unindexed.values():
                self._index.put(view)
            self._unindexed = {}
        return self._index

    def get(self, node_id: str) -> NodeView | None:
        return self.live.get(node_id) or self.dead.get(node_id)

    def reported(self, node_id: str) -> NodeView:
        """The node as it last described itself."""
        debited = self._reported.get(node_id)
        return debited[0] if debited else self.live.get(node_id) or self.dead[node_id]

    def bundles(self, node_id: str, group: str) -> list[Bundle]:
        found = self._groups[node_id].get(group)
        return found[0] if found else []

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        return changes

    def update(self, view: NodeView) -> bool:
        """Take a view, unless it is stale. A node never goes back from DEAD or from DRAINING."""
        known = self.get(view.node_id)
        if known is not None:
            if known.state == "DEAD":
                return False
            if _RANK[view.state] < _RANK[known.state]:
                view = replace(
                    view,
                    state=known.state,
                    drain_reason=known.drain_reason,
                    drain_deadline=known.drain_deadline,
                )
            if view.state == known.state and view.version <= known.version:
                return False
        self._reported.pop(view.node_id, None)
        self._changes.room = True
        self._changes.nodes |= view.state != (known.state if known else "DEAD")
        self._changes.nodes |= known is not None and view.out_of_ports != known.out_of_ports
        if view.state == "DEAD":
            self.live.pop(view.node_id, None)
            self._groups.pop(view.node_id, None)
            self.dead[view.node_id] = view
            self._unindexed.pop(view.node_id, None)
            self._index.remove(view.node_id)
            if len(self._index.views) > 2 * len(self.live) + _SPARE_SLOTS:
                self._index, self._unindexed = NodeIndex(), dict(self.live)
        else:
            self._set(view)
            self._index_groups(view)
        return True

    def apply(self, change: ViewChange) -> None:
        """One that does not follow on is a repeat, or comes after a loss. A loss ends in a new `Welcome`."""
        if change.node_id in self.live and (known := self.reported(change.node_id)).version == change.follows:
            self.update(changed(known, change))

    def debit(self, node_id: str, amounts: Mapping[str, int], now: float) -> None:
        """Count work that was just sent to a node, so that the next does not blindly follow it."""
        view, reported = self.live[node_id], self.reported(node_id)
        self._reported.pop(node_id, None)
        # In a large cluster, the node's next report may have to wait for those of all the others.
        self._reported[node_id] = (reported, now + max(DEBIT_SECONDS, len(self.live) / VIEWS_A_SECOND))
        self._set(replace(view, available=resources.add(dict(view.available), amounts, -1)))

    def expire_debits(self, now: float) -> None:
        """Work that was withdrawn on its way changes nothing at the node, so no report corrects its debit."""
        for view, _ in list(itertools.takewhile(lambda debit: debit[1] <= now, self._reported.values())):
            del self._reported[view.node_id]
            self._set(view)
            self._changes.room = True

    def _set(self, view: NodeView) -> None:
        self.live[view.node_id] = self._unindexed[view.node_id] = view

    def _index_groups(self, view: NodeView) -> None:
        groups: _Groups = {}
        for bundle in view.bundles:
            groups.setdefault(bundle.group, ([], []))[0].append(bundle)
        for holder in view.holders:
            if holder.group in groups:
                groups[holder.group][1].append(holder)
        before, self._groups[view.node_id] = self._groups.get(view.node_id, {}), groups
        self._changes.groups_moved |= before.keys() ^ groups.keys()
        for group in before.keys() & groups.keys():
            if before[group] != groups[group]:
                self._changes.groups_used.add(group)
                if [each.index for each in before[group][0]] != [each.index for each in groups[group][0]]:
                    self._changes.groups_moved.add(group)
