"""Placement groups, reserved by two-phase commit.

Every node is asked to prepare its bundles. One refusal releases them all. The decision to commit is
stored before any commit is sent, so a restarted GCS sends it again. After a node's death only its own
bundles are placed anew.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from obsray.base import ids, resources
from obsray.base.tables import Index
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.group_queue import Entry, GroupQueue, SimilarGroups
from obsray.runtime.gcs.limits import Headroom, LimitTable
from obsray.runtime.gcs.room import RoomKeeper
from obsray.runtime.gcs.watches import Watches
from obsray.runtime.scheduling import limits
from obsray.runtime.scheduling.bundles import Stuck, place_bundles
from obsray.runtime.scheduling.outcomes import DETAILED, Infeasible, explain
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.shares import Shares
from obsray.telemetry.recorder import event
from obsray.wire.messages import cluster
from obsray.wire.messages.base import Done, Failure, Message, NodeView, Part, Party, Refused, Wait
from obsray.wire.messages.control import GroupSpec, GroupStatus, PendingGroup
from obsray.wire.messages.sharing import Want
from obsray.wire.requests import Respond

State = Literal["PENDING", "CREATED", "RESCHEDULING", "REMOVED"]

_REMOVED_KEPT = 1000
_RETRY_SECONDS = 0.1
_PREPARE_SECONDS = 1.0
"""How long equal groups wait for the answer about the one before them."""
_WATCH_SECONDS = 60.0


class Group(Part):
    """A placement group's stored record, with how far its reservation has come."""

    spec: GroupSpec
    nodes: list[str | None]
    placements: list[int]
    """For each bundle that has a node, the placement that reserved it."""
    since: int
    state: State = "PENDING"
    version: int = 0
    placement: int = 0
    trying: dict[int, str] = {}
    committing: bool = False
    unanswered: list[str] = []
    wait: Wait | None = None


class GroupManager:
    """Places, reserves and removes placement groups. Only the GCS's loop touches it."""

    def __init__(
        self,
        effects: Effects,
        nodes: ClusterResourceManager,
        warn: Callable[[str, str], None],
        on_removed: Callable[[str, Failure], None],
        permits: LimitTable,
        shares: Callable[[], Shares],
    ) -> None:
        self.watches = Watches(effects, _WATCH_SECONDS)
        self._effects = effects
        self._nodes = nodes
        self._warn = warn
        self._on_removed = on_removed
        stored = sorted(effects.load("groups", Group), key=lambda group: group.since)
        self._live: dict[str, Group] = {}
        self._named: set[tuple[str, str]] = set()
        self._kept_by: Index[str, str] = Index()
        self._removed = {group.spec.group_id: group for group in stored if group.state == "REMOVED"}
        self._queue = GroupQueue(shares)
        self._permits, self._shares = permits, shares
        self._over_limit: dict[str, Group] = {}
        """They are out of the queue until they have their permits."""
        self._spare_until: dict[str, float] = {}
        """For groups that have their permits, and no bundles yet."""
        self.room = RoomKeeper(effects, nodes, self._queue, self._waited, shares)
        self._held: dict[Hashable, tuple[float, Entry]] = {}
        """Kinds of which no group is tried before that time, so that none overtakes that entry."""
        for group in stored:
            if group.state != "REMOVED":
                self._index(group)
            if group.state in ("CREATED", "RESCHEDULING") or (group.state == "PENDING" and group.trying):
                permits.admit(group.spec, already=True)
            if group.state in ("PENDING", "RESCHEDULING"):
                self._admit(group)

    def living(self) -> list[Group]:
        return list(self._live.values())

    def is_removed(self, group_id: str | None) -> bool:
        return group_id not in self._live

    def create(self, spec: GroupSpec) -> Message:
        if spec.group_id in self._live or spec.group_id in self._removed:
            return Done()
        if spec.name and (spec.namespace, spec.name) in self._named:
            return Refused(f"a placement group named {spec.name!r} already exists")
        count = len(spec.bundles)
        self._index(group := Group(spec, [None] * count, [0] * count, self._effects.wall_ns()))
        self._move(group, "PENDING", attributes_of(spec))
        self._admit(group)
        self._file(group)
        self.place_waiting()
        return Done()

    def detached_actor_died(self, actor_id: str, failure: Failure) -> None:
        for group_id in self._kept_by.pop(actor_id, ()):
            self.remove(group_id, failure)

    def remove_all(self, chosen: Callable[[GroupSpec], bool], failure: Failure) -> None:
        for group_id in [group_id for group_id, group in self._live.items() if chosen(group.spec)]:
            self.remove(group_id, failure)

    def remove(self, group_id: str, failure: Failure) -> None:
        if (group := self._live.pop(group_id, None)) is None:
            return
        self._removed[group_id] = group
        self._named.discard((group.spec.namespace, group.spec.name))
        self._kept_by.discard(group.spec.detached_actor or "", group_id)
        self._stop_holding(group)
        self._queue.forget(group_id)
        self.room.forget(group_id)
        self._over_limit.pop(group_id, None)
        self._permits.release(group.spec)
        event_id = self._move(group, "REMOVED", {}, **failure.fields())
        self._on_removed(
            group_id, Failure("KILLED", f"its placement group {ids.short(group_id)} was removed", event_id)
        )
        for node_id in sorted({*filter(None, group.nodes), *group.trying.values()}):
            self._effects.send(node_id, cluster.ReleaseBundles(group_id, group.placement, removed=True))
        if len(self._removed) > _REMOVED_KEPT:
            self._effects.forget("groups", self._removed.pop(next(iter(self._removed))).spec.group_id)

    def hear(self, node_id: str, news: cluster.BundlesPrepared | cluster.BundlesCommitted) -> None:
        group = self._live.get(news.group_id)
        committed = isinstance(news, cluster.BundlesCommitted)
        if group is None or (group.placement, group.committing) != (news.placement, committed):
            return
        if node_id not in group.unanswered:
            return
        if isinstance(news, cluster.BundlesPrepared) and not news.granted:
            self._abort(group)
            return
        group.unanswered.remove(node_id)
        if not group.unanswered and committed:
            self._settle(group)
        elif not group.unanswered:
            self._begin_phase(group, committing=True)
            self._stop_holding(group)
            self.place_waiting()

    def nodes_changed(self) -> None:
        """What could never be placed may now be, and the other way about."""
        self.room.release()
        for group_id in self._queue.entries:
            if not (group := self._live[group_id]).trying:
                self._file(group)

    def place_waiting(self) -> None:
        """Try the first group of each kind for which there is room."""
        now, queue = self._effects.now(), self._queue
        self._held = {key: hold for key, hold in self._held.items() if hold[0] > now}
        while self._permits.admitted_groups:
            if (group := self._over_limit.get(self._permits.admitted_groups.pop())) is not None:
                self._spare_until[group.spec.group_id] = now + limits.SPARE_SECONDS
                self._file(group)
        if (favoured := self.room.entry) is not None and favoured.key not in self._held:
            self._try_kept_room(favoured)
        nodes = self._views() if queue.kinds else []
        several = len({kind.front()[0].party for kind in queue.kinds.values()}) > 1
        kinds = [kind for key, kind in queue.kinds.items() if several or key not in self._held]
        firsts = [entry for kind in kinds if (entry := kind.first_with_room(nodes)) is not None]
        # Equal groups are tried one at a time, and no other job's may take the room that the next one needs.
        ahead: dict[str, Party] = {}
        for entry in queue.in_turn(firsts):
            if any(ahead.get(name, entry.party) != entry.party for name in entry.amounts):
                continue
            if entry.key not in self._held:
                self._try(entry, self._views())
            if entry.key in self._held and entry.key in queue.kinds:
                ahead.update(dict.fromkeys(entry.amounts, entry.party))
        for key, kind in queue.kinds.items():
            if key not in self._held and kind.untold:
                self._explain(kind, list(kind.untold))

    def tick(self) -> None:
        self.room.renew()
        for kind in self._queue.kinds.values():
            self._explain(kind, kind.front())
        for group in itertools.islice(self._over_limit.values(), DETAILED):
            self._wait_for_limit(group, detailed=True)
        for group_id in [key for key, until in self._spare_until.items() if until <= self._effects.now()]:
            del self._spare_until[group_id]
            if (unplaced := self._live.get(group_id)) and unplaced.state == "PENDING" and not unplaced.trying:
                self._permits.release(unplaced.spec)

    def wants(self) -> list[Want]:
        return [entry.want() for kind in self._queue.kinds.values() for entry in kind.front()]

    def invited(self, node_id: str, want: Want) -> None:
        """That node keeps room for the whole group, which its view does not show as free."""
        entry, node = self._queue.entries.get(want.group_id), self._nodes.live.get(node_id)
        if entry is not None and node is not None and not self._live[want.group_id].trying:
            self._try(entry, [replace(node, available=dict(want.demand.resources), claimed={})])

    def reconcile(self, node_id: str, held: list[tuple[str, int]]) -> None:
        for group_id, placement in held:
            group = self._live.get(group_id)
            if group is None:
                self._effects.send(node_id, cluster.ReleaseBundles(group_id, placement, removed=True))
            elif placement not in group.placements and not (group.trying and placement == group.placement):
                self._effects.send(node_id, cluster.ReleaseBundles(group_id, placement))
        for group in self._live.values():
            if node_id in group.unanswered:
                self._ask(group, node_id)

    def node_died(self, node_id: str, failure: Failure) -> None:
        for group in self._live.values():
            if node_id in group.trying.values():
                self._abort(group)
            if node_id in group.nodes:
                group.nodes = [None if each == node_id else each for each in group.nodes]
                group.since = self._effects.wall_ns()
                self.room.forget(group.spec.group_id)
                self._move(group, "RESCHEDULING", {}, **failure.fields())
                self._admit(group)

    def watch(self, group_id: str, after: int, reply: Respond) -> None:
        group = self._live.get(group_id) or self._removed.get(group_id)
        if group is None:
            reply(GroupStatus(GroupSpec(group_id, "", []), after + 1, "REMOVED", []))
        elif group.version > after or group.state == "REMOVED":
            reply(_status(group))
        else:
            self.watches.add(group_id, lambda: reply(_status(group)))

    def statuses(self) -> list[GroupStatus]:
        return [_status(group) for group in (*self._removed.values(), *self._live.values())]

    def pending(self, headroom: Headroom) -> Iterable[PendingGroup]:
        """Those that a node could help."""
        for group in self._live.values():
            spec, missing = (
                group.spec,
                [index for index, node_id in enumerate(group.nodes) if node_id is None],
            )
            if not missing or group.trying:
                continue
            if self._permits.has_permit(spec) or headroom.take(spec.terms, limits.of_group(spec)):
                selectors = [spec.selectors[index] if spec.selectors else {} for index in missing]
                yield PendingGroup(
                    spec.group_id, spec.strategy, [spec.bundles[i] for i in missing], selectors
                )

    def _index(self, group: Group) -> None:
        spec = group.spec
        self._live[spec.group_id] = group
        if spec.name:
            self._named.add((spec.namespace, spec.name))
        if spec.detached_actor and not spec.detached:
            self._kept_by.add(spec.detached_actor, spec.group_id)

    def _views(self) -> list[NodeView]:
        return list(self._nodes.live.values())

    def _try_kept_room(self, favoured: Entry) -> None:
        """A group with a higher priority takes the room, if that is enough for it."""
        group_id, nodes = favoured.spec.group_id, self._views()
        others = [kind for kind in self._queue.kinds.values() if kind.front()[0].party != favoured.party]
        if others and not any(node.claimant == group_id for node in nodes):
            return  # It is another job's turn at those nodes.
        freed = [replace(node, claimed={}) if node.claimant == group_id else node for node in nodes]
        higher = (
            kind.first_with_room(freed) for kind in others if kind.front()[0].party[0] > favoured.party[0]
        )
        if better := self._queue.in_turn(filter(None, higher)):
            self.room.release()
            self._try(better[0], freed)
        else:
            self._try(favoured, nodes)

    def _waited(self, entry: Entry) -> float:
        return (self._effects.wall_ns() - self._live[entry.spec.group_id].since) / 1e9

    def _admit(self, group: Group) -> None:
        self._queue.admit(group.spec, group.nodes, urgent=group.state == "RESCHEDULING")

    def _file(self, group: Group) -> None:
        self._over_limit.pop(group.spec.group_id, None)
        plan = place_bundles(group.spec, group.nodes, self._views())
        hopeless = plan if isinstance(plan, Stuck) and isinstance(plan.outcome, Infeasible) else None
        self._queue.file(self._queue.entries[group.spec.group_id], feasible=hopeless is None)
        if hopeless is not None:
            self._wait(group, hopeless)

    def _try(self, entry: Entry, nodes: list[NodeView]) -> None:
        group, now = self._live[entry.spec.group_id], self._effects.now()
        if isinstance(plan := place_bundles(group.spec, group.nodes, nodes), Stuck):
            return
        if not self._permits.admit(group.spec):
            self._queue.take_out(entry)
            self.room.forget(group.spec.group_id)
            self._over_limit[group.spec.group_id] = group
            self._wait_for_limit(group, detailed=len(self._over_limit) <= DETAILED)
            return
        self._over_limit.pop(group.spec.group_id, None)
        for index, node_id in plan.items():
            self._nodes.debit(node_id, group.spec.bundles[index], now)
        self._queue.take_out(entry)
        self._held[entry.key] = (now + _PREPARE_SECONDS, entry)
        group.placement += 1
        group.trying = plan
        self._begin_phase(group, committing=False)
        self.room.forget(group.spec.group_id)

    def _stop_holding(self, group: Group) -> None:
        entry = self._queue.entries.get(group.spec.group_id)
        if entry is not None and self._held.get(entry.key, (0, None))[1] is entry:
            del self._held[entry.key]

    def _explain(self, kind: SimilarGroups, entries: list[Entry]) -> None:
        front, nodes = kind.front(), self._views()
        for entry in entries:
            group = self._live[entry.spec.group_id]
            if isinstance(stuck := place_bundles(group.spec, group.nodes, nodes), Stuck):
                kind.untold.pop(entry, None)
                self._wait(group, stuck, detailed=entry in front)

    def _wait(self, group: Group, stuck: Stuck, *, detailed: bool = True) -> None:
        wait = explain(stuck.outcome, stuck.wanted, detailed=detailed)
        wait.message = f"bundle {stuck.bundle} {wait.message}"
        if detailed and wait.reason == "RESOURCES_BUSY":
            wait = self._shares().explained(wait, group.spec.terms.party, stuck.wanted)
        before, group.wait = group.wait, wait
        if before == wait:
            return
        hopeless = wait.reason == "INFEASIBLE"
        self._announce(
            group, "placement_group.waiting", {**wait.attributes, "bundle": stuck.bundle},
            reason=wait.reason, message=wait.message, severity="warning" if hopeless else None,
        )  # fmt: skip
        if hopeless and before is None:
            name = group.spec.name or ids.short(group.spec.group_id)
            self._warn(
                group.spec.job_id, f"placement group {name}: {wait.message}. It waits for a node that fits."
            )

    def _wait_for_limit(self, group: Group, *, detailed: bool) -> None:
        terms = group.spec.terms
        use = self._permits.use(terms.account) if detailed and self._permits.knows_all else None
        if (
            wait := limits.explain(terms, limits.of_group(group.spec), use, in_line=not detailed)
        ) != group.wait:
            group.wait = wait
            self._announce(
                group, "placement_group.waiting", wait.attributes, reason=wait.reason, message=wait.message
            )

    def _begin_phase(self, group: Group, committing: bool) -> None:
        group.committing = committing
        group.unanswered = sorted(set(group.trying.values()))
        self._save(group)
        for node_id in group.unanswered:
            self._ask(group, node_id)

    def _ask(self, group: Group, node_id: str) -> None:
        group_id = group.spec.group_id
        if group.committing:
            self._effects.send(node_id, cluster.CommitBundles(group_id, group.placement))
        else:
            bundles = {
                index: group.spec.bundles[index] for index, each in group.trying.items() if each == node_id
            }
            prepare = cluster.PrepareBundles(group_id, group.placement, bundles, group.spec.terms)
            self._effects.send(node_id, prepare)

    def _abort(self, group: Group) -> None:
        for node_id in sorted(set(group.trying.values())):
            self._effects.send(node_id, cluster.ReleaseBundles(group.spec.group_id, group.placement))
        group.trying, group.unanswered, group.committing = {}, [], False
        entry = self._queue.entries[group.spec.group_id]
        self._held[entry.key] = (self._effects.now() + _RETRY_SECONDS, entry)
        self._spare_until[group.spec.group_id] = self._effects.now() + limits.SPARE_SECONDS
        self._save(group)
        self._file(group)

    def _settle(self, group: Group) -> None:
        for index, node_id in group.trying.items():
            group.nodes[index], group.placements[index] = node_id, group.placement
        group.trying, group.committing = {}, False
        self._save(group)
        if None in group.nodes:
            self._admit(group)
            self._file(group)
        else:
            self._queue.forget(group.spec.group_id)
            self._move(group, "CREATED", {"bundle_nodes": list(group.nodes)})
            attributes = {"obsray.placement_group_id": group.spec.group_id}
            self._effects.span("place group", group.since, group.spec.trace, attributes, None)

    def _move(self, group: Group, state: State, attributes: dict[str, Any], **fields: Any) -> str:
        group.state, group.wait = state, None
        return self._announce(group, f"placement_group.{state.lower()}", attributes, **fields)

    def _announce(self, group: Group, name: str, attributes: dict[str, Any], **fields: Any) -> str:
        spec = group.spec
        group.version += 1
        self._save(group)
        attributes = {**attributes, "version": group.version}
        made = event(
            name, spec.group_id, label=spec.name or None, job_id=spec.job_id, attributes=attributes, **fields
        )
        self.watches.fire(spec.group_id)
        return self._effects.record(made)

    def _save(self, group: Group) -> None:
        self._effects.save("groups", group.spec.group_id, group)


def _status(group: Group) -> GroupStatus:
    return GroupStatus(group.spec, group.version, group.state, list(group.nodes), group.wait)


def attributes_of(spec: GroupSpec) -> dict[str, Any]:
    """Those of its first event."""
    bundles = [resources.to_floats(bundle) for bundle in spec.bundles]
    return {"bundles": bundles, "strategy": spec.strategy, "detached": spec.detached}
