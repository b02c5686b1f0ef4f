"""How requests and replicas move from one version of an application to another. No I/O and no clock.

A request keeps the version that it began in, so a version can be used for as long as each of its
deployments has a replica. The rules follow from that:

- The goal is the version that is being deployed, or else the current one. It gets no requests until each of
  its deployments has a replica. Its share then follows the deployment that is least far along.
- Every other version keeps replicas in proportion to its share. It keeps one of each deployment until it has
  been closed to new requests and has finished those that it had.
- If the goal can get no further without such a last replica, that version is closed. New requests wait at
  their callers until the goal can take them.
- To undo a deploy, the current version becomes the goal again, under the same rules.
"""

import math
from collections.abc import Mapping

from obsray.serve.control.deployment import STARTING, STOPPING, Aim, DeploymentState, Quota
from obsray.serve.control.records import Application, Replica, Version
from obsray.serve.control.room import Room
from obsray.serve.control.scheduling import Node
from obsray.serve.schema import ReplicaState
from obsray.serve.spec import DeploymentSpec

ROOM_WAIT_S = 2.0
"""How long a new replica waits for resources before an old replica gives up its own."""
LAUNCH_WAIT_S = 30.0
"""How long a replica that has room may take to get a process, before that room is doubted."""
RELEASE_S = 1.0
"""How long the nodes may take to show what a stopped replica has freed."""


def _up(share: float, count: int) -> int:
    return math.ceil(share * count - 1e-9)


def close(app: Application, version: Version) -> None:
    """Give it no more requests. It ends at once if none can be running, or if another version answers alike."""
    version.share = 0.0
    twin = next(
        (v for v in app.versions if v.active and v is not version and v.digest == version.digest), None
    )
    if twin is not None and twin.closed_at is None:
        twin.opened |= version.opened
        version.active = False
    elif not version.opened:
        version.active = False
    elif version.closed_at is None:
        app.epoch = version.closed_at = app.epoch + 1


class Rollout:
    """The way to one goal. It stores nothing of its own: a new controller makes a new one."""

    def __init__(self, app: Application, goal: Version, deployments: Mapping[str, DeploymentState]) -> None:
        self.goal = goal
        self.lacking = ""
        """The replicas that would have no node even if every old one gave way."""
        self.lacking_since: float | None = None
        self.awaited: set[str] = set()
        """Deployments that one of the goal's own replicas has called in vain, perhaps from its constructor."""
        self._app = app
        self._deployments = deployments
        self._measured = False
        self._quiet_at = 0.0
        self._made_room: tuple[float, list[Replica]] = (0.0, [])
        """Until when to expect that one of these replicas takes the room that has been made."""

    @property
    def _members(self) -> list[tuple[DeploymentState, DeploymentSpec]]:
        return [(self._deployments[spec.name], spec) for spec in self.goal.spec.deployments]

    @property
    def others(self) -> list[Version]:
        return [version for version in self._app.versions if version.active and version is not self.goal]

    @property
    def _open(self) -> list[Version]:
        return [version for version in self.others if version.share]

    def can_serve(self, version: Version) -> bool:
        states = ((self._deployments[spec.name], spec) for spec in version.spec.deployments)
        return all(state.serving(spec.variant) or not state.stored.wanted for state, spec in states)

    def is_up(self) -> bool:
        """Whether the goal has all the replicas that it needs, or that its canary needs."""
        return all(len(state.serving(spec.variant)) >= self._needed(state) for state, spec in self._members)

    def _is_shared(self, spec: DeploymentSpec) -> bool:
        specs = [version.spec.deployment(spec.name) for version in self._open]
        return all(other is not None and other.variant == spec.variant for other in specs)

    def _portion(self, state: DeploymentState, count: int) -> int:
        canary = self.goal.spec.canary if self._app.trial else None
        return count if canary is None or self._is_shared(state.stored.spec) else _up(canary.share, count)

    def _needed(self, state: DeploymentState) -> int:
        return self._portion(state, state.needed)

    @property
    def under_way(self) -> bool:
        return bool(self._app.candidate or self.others)

    def is_lacking(self, now: float) -> bool:
        """Whether room has been lacking for longer than it takes the nodes to show a change."""
        return self.lacking_since is not None and now >= self.lacking_since + ROOM_WAIT_S

    def advance(self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> None:
        """Set each version's share and each deployment's aim."""
        if not self._measured:
            for version in self.others:
                # Replicas cannot tell its requests from the goal's, so it would never be seen to finish.
                if version.closed_at is not None and version.digest == self.goal.digest:
                    close(self._app, version)
            self._set_aims(now)
        if self.under_way:
            self._measure_room(now, nodes, per_node)
        self._measured = True
        self._divide_requests(now)
        self._set_aims(now)

    def _divide_requests(self, now: float) -> None:
        goal, others, trial = self.goal, self._open, self._app.trial
        if not goal.share and not self.can_serve(goal):
            share = 0.0
        elif not others:
            share = 1.0
        elif self.lacking and not goal.share and goal.number == self._app.candidate:
            share = 0.0
        elif trial is not None and goal.spec.canary is not None:
            if trial.began is None and self.is_up():
                trial.began = now
            share = 0.0 if trial.began is None else goal.spec.canary.share
        else:
            progress = [
                len(state.serving(spec.variant)) / state.needed
                for state, spec in self._members
                if state.needed and not self._is_shared(spec)
            ]
            share = max(goal.share, min([1.0, *progress]))
        goal.share, goal.opened = share, goal.opened or share > 0
        before = sum(version.share for version in others)
        for version in others:
            if share == 1:
                close(self._app, version)
            else:
                version.share = (1 - share) * (version.share / before)

    def _set_aims(self, now: float) -> None:
        # Another `reconfigure` may not undo all that a failed version's has done.
        in_place = self._app.trial is None and self._app.failure is None
        aims = {name: Aim(in_place=in_place) for name in self._deployments}
        goals = {spec.variant for spec in self.goal.spec.deployments}
        for version in self._app.versions:
            # Until the goal takes requests, what is left of the current version is kept, to go back to.
            kept = version.number == self._app.current and not self.goal.share
            for spec in version.spec.deployments if version.active or kept else ():
                if spec.variant not in goals:
                    quota, old = self._old_quota(version, spec), aims[spec.name].old
                    twin = old.setdefault(spec.variant, quota)
                    twin.least, twin.most = max(twin.least, quota.least), max(twin.most, quota.most)
                    twin.in_use |= quota.in_use
        # A node autoscaler must see all that is lacking. And if requests will have to wait for a last
        # replica to be reconfigured, everything else should be up by then.
        all_at_once = self.is_lacking(now)
        all_at_once |= any(state.stored.wanted == 1 and state.reserved() for state, _ in self._members)
        for state, spec in self._members:
            aim, count = aims[spec.name], self._portion(state, state.stored.wanted)
            if self._app.trial and self._is_shared(spec):
                count = max([count, *(self._count(version, spec) for version in self._open)])
            elif aim.old and self._open and not self._app.trial:
                aim.at_once = math.floor(self.goal.share * state.needed + 1e-9) + state.step
            aim.goal = Quota(spec, count if all_at_once else int(min(count, aim.at_once)), count)
        for name, aim in aims.items():
            self._deployments[name].aim = aim

    def _count(self, version: Version, spec: DeploymentSpec) -> int:
        wanted = self._deployments[spec.name].stored.wanted
        return wanted if spec.options.autoscaling_config else version.counts.get(spec.name, wanted)

    def _old_quota(self, version: Version, spec: DeploymentSpec) -> Quota:
        state, count = self._deployments[spec.name], self._count(version, spec)
        serving, one = len(state.serving(spec.variant)), min(1, count)
        if not version.active:
            return Quota(spec, 0, serving)
        if not version.share and not self.goal.share:
            return Quota(spec, one, max(one, serving), in_use=True)
        most = count if self._app.trial else max(one, _up(version.share, count))
        return Quota(spec, max(one, min(most, count - state.stored.given_way)), most, in_use=True)

    def _replicas(self) -> list[tuple[DeploymentState, Replica]]:
        return [(state, r) for state in self._deployments.values() for r in state.stored.replicas.values()]

    def _room(self, nodes: Mapping[str, Node]) -> Room:
        return Room(nodes, [replica for _, replica in self._replicas()], self.goal.spec.deployments)

    def _old(self) -> list[tuple[DeploymentState, Replica]]:
        """The replicas that the goal has no use for."""
        used = {
            replica.id
            for state, spec in self._members
            for replica in (*state.by_variant()[spec.variant], *state.reserved())
        }
        return [(state, replica) for state, replica in self._replicas() if replica.id not in used]

    def _is_launching(self, replica: Replica, now: float) -> bool:
        return replica.planned_node is not None and now < replica.created + LAUNCH_WAIT_S

    def _in_flux(self, now: float) -> bool:
        """Whether the nodes' free resources are about to change."""
        if any(replica.state is STOPPING for _, replica in self._replicas()):
            self._quiet_at = now + RELEASE_S
        until, waiting = self._made_room
        expected = now < until and all(r.state is STARTING and r.node_id is None for r in waiting)
        return now < self._quiet_at or expected

    def _measure_room(self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> None:
        if self._in_flux(now) and self._measured:
            return
        room, old, whole, part = self._room(nodes), self._old(), [], []
        # A deployment that shrinks frees room too: at once, or when the canary has passed.
        freed_now, freed_in_the_end = [], []
        for state, spec in self._members:
            placed = sum(
                bool(r.node_id) or self._is_launching(r, now) for r in state.by_variant()[spec.variant]
            )
            whole += [spec] * (state.needed - placed - len(state.reserved()))
            part += [spec] * (self._needed(state) - placed)
            assert state.aim.goal is not None
            freed_now += state.surplus(state.aim.goal.most, nodes, per_node)
            freed_in_the_end += state.surplus(state.stored.wanted, nodes, per_node)
        lacking = room.lacking(whole, [replica for _, replica in old] + freed_in_the_end)
        self.lacking = (
            lacking
            and f"There is no room for {lacking}{', even if the old replicas give way' if old else ''}."
        )
        if self._app.trial and not lacking:
            last = {replica.ready_as: replica for _, replica in old if replica.state is not STOPPING}
            lacking = room.lacking(part, [r for _, r in old if last.get(r.ready_as) is not r] + freed_now)
            self.lacking = (
                lacking and f"A canary runs beside the old version, and there is no room for {lacking}."
            )
        if not lacking or self.lacking_since is None:
            self.lacking_since = now if lacking else None

    def starves_the_current(self) -> bool:
        """Whether the current version cannot serve, because it has given way or waits for a node."""
        return not self._open or any(
            quota.in_use
            and not state.serving(variant)
            and any(not r.node_id for r in state.by_variant()[variant])
            for state in self._deployments.values()
            for variant, quota in state.aim.old.items()
        )

    def make_room(self, now: float, nodes: Mapping[str, Node]) -> bool:
        """Stop one old replica, or close the old versions, if the goal needs that. Returns whether it did."""
        if self.lacking or not self.under_way:
            return False
        in_flux, room = self._in_flux(now), self._room(nodes)
        old = [] if in_flux else self._old()
        blocked, moving = set(), in_flux
        for state, spec in self._members:
            own = state.by_variant()[spec.variant]
            placed = [replica for replica in own if replica.node_id or self._is_launching(replica, now)]
            waiting = [r for r in own if not r.node_id and not self._is_launching(r, now)]
            moving |= now < state.stored.retry_at.get(spec.variant, 0)
            moving |= any(replica.state is not ReplicaState.RUNNING for replica in placed)
            if len(placed) >= state.aim.at_once:
                continue
            if (reserved := state.reserved()) and not state.can_spare(reserved[0]):
                blocked.add(spec.name)
            if not waiting or in_flux:
                continue
            if now < waiting[0].created + ROOM_WAIT_S or room.has_room_for(spec):
                moving = True
            elif self._stop_one(spec, old, room, now):
                return True
            elif room.in_the_way(spec, [replica for _, replica in old]):
                blocked.add(spec.name)
        if self._app.trial or not self._open or not (blocked & self.awaited if moving else blocked):
            return False
        for version in self._open:
            close(self._app, version)
        return True

    def _stop_one(
        self, spec: DeploymentSpec, old: list[tuple[DeploymentState, Replica]], room: Room, now: float
    ) -> bool:
        # Its own deployment's go first. Of each variant that is in use, one must stay.
        last = {replica.ready_as: replica for state, replica in old if state.is_in_use(replica.ready_as)}
        spare = [replica for _, replica in old if last.get(replica.ready_as) is not replica]
        spare.sort(key=lambda replica: replica.spec.name != spec.name)
        if (replica := room.in_the_way(spec, spare)) is None:
            return False
        self._deployments[replica.spec.name].give_way(
            replica, f"Version {self.goal.number} needs its resources."
        )
        if not room.lacking([spec], [replica]):
            waiting = [r for _, r in self._replicas() if r.state is STARTING and r.node_id is None]
            self._made_room = now + replica.spec.options.graceful_shutdown_timeout_s + LAUNCH_WAIT_S, waiting
        return True
