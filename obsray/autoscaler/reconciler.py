"""The autoscaler's decisions: what the cluster and the provider report goes in, instructions come out.

It does no I/O, and needs no memory of an earlier life: a restarted autoscaler adopts the machines it finds,
and the nodes of an earlier head's machines that its provider does not know.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import msgspec

from obsray.autoscaler import demand, reports
from obsray.autoscaler.config import ClusterConfig
from obsray.autoscaler.machines import MACHINE_LABEL, TYPE_LABEL, Machine
from obsray.autoscaler.reports import Report
from obsray.autoscaler.scheduler import Demand, Kind, Node, Plan, ResourceDemandScheduler
from obsray.base import resources
from obsray.base.backoff import Backoff
from obsray.wire.messages.control import ClusterState, NodeStatus

RELAUNCH = Backoff(2.0, 300.0)
LINGER = 15.0
"""How long a machine whose node has gone is left to ship its journals and end by itself."""
RETRY_TERMINATION = 15.0
IDLE = "idle"
SURPLUS = "beyond the cluster file's limits"


class Launch(msgspec.Struct, frozen=True):
    """An instruction to start a machine of one node type."""

    machine_id: str
    kind: str


class Drain(msgspec.Struct, frozen=True):
    """An instruction to let a node finish its work and take no more."""

    node_id: str
    why: str
    report: Report
    """To be written if the node accepts."""


class Terminate(msgspec.Struct, frozen=True):
    """An instruction to end a machine."""

    machine_id: str


Instruction = Launch | Drain | Terminate | Report


class _Tracked(msgspec.Struct):
    """What the reconciler remembers of a machine between steps."""

    machine: Machine
    since: float
    joined: bool = False
    node_gone: float | None = None
    terminated: float | None = None


class _LaunchFailures(msgspec.Struct):
    """The failed launches of one node type, and when it may be tried again."""

    failures: int
    since: float
    until: float
    cause: str


class Reconciler:
    """Compares the machines that exist with those that are needed, and says what to do."""

    def __init__(self, config: ClusterConfig, new_id: Callable[[], str]) -> None:
        self.config = config
        self._new_id = new_id
        self._tracked: dict[str, _Tracked] = {}
        self._backoff: dict[str, _LaunchFailures] = {}
        self._measured: dict[str, resources.Amounts] = {}
        self._blocked: set[str] | None = None
        self._first_step = True
        self._ever_listed: set[str] = set()
        self.nodes: list[Node] = []
        self.plan = Plan()

    def step(
        self, now: float, state: ClusterState, machines: Sequence[Machine], requested: Sequence[Demand] = ()
    ) -> list[Instruction]:
        statuses = {s.view.labels[MACHINE_LABEL]: s for s in state.nodes if MACHINE_LABEL in s.view.labels}
        machines = [*machines, *self._strays(machines, statuses)]
        instructions = list(self._follow_machines(now, machines, statuses))
        kinds = self._kinds()
        self.nodes = list(self._nodes(state, statuses, kinds))
        scheduler = ResourceDemandScheduler(
            kinds.values(), self.config.max_workers, self.config.upscaling_speed
        )
        backing_off = {kind for kind, backoff in self._backoff.items() if now < backoff.until}
        waiting = demand.waiting(state, kinds.values())
        self.plan = scheduler.plan(self.nodes, waiting, demand.groups(state), requested, backing_off)
        instructions += self._scale_up(now)
        instructions += self._scale_down(statuses)
        instructions += self._report_blocked()
        self._first_step = False
        return instructions

    def _strays(self, machines: Sequence[Machine], statuses: dict[str, NodeStatus]) -> list[Machine]:
        """They count towards the limits, and end by themselves once they are drained."""
        self._ever_listed = (self._ever_listed & statuses.keys()) | {machine.id for machine in machines}
        return [
            Machine(machine_id, status.view.labels.get(TYPE_LABEL, ""))
            for machine_id, status in statuses.items()
            if machine_id not in self._ever_listed and status.view.state != "DEAD"
        ]

    def _follow_machines(
        self, now: float, machines: Sequence[Machine], statuses: dict[str, NodeStatus]
    ) -> Iterator[Instruction]:
        listed = {machine.id: machine for machine in machines}
        for machine in machines:
            joined_earlier = self._first_step and machine.id in statuses
            self._tracked.setdefault(machine.id, _Tracked(machine, now, joined_earlier))
        for machine_id, tracked in list(self._tracked.items()):
            before = tracked.machine
            note = (before.note if tracked.joined else "") or "its machine was removed"
            tracked.machine = listed.get(machine_id) or msgspec.structs.replace(before, ended=True, note=note)
            if tracked.terminated is None:
                status = statuses.get(machine_id)
                if status is None and not tracked.joined:
                    yield from self._follow_launch(now, tracked, before)
                else:
                    yield from self._follow_node(now, tracked, status)
            if machine_id not in listed:
                del self._tracked[machine_id]
            elif tracked.terminated is not None and now >= tracked.terminated:
                tracked.terminated = now + RETRY_TERMINATION
                yield Terminate(machine_id)

    def _follow_launch(self, now: float, tracked: _Tracked, before: Machine) -> Iterator[Report]:
        machine = tracked.machine
        if not machine.ended and now - tracked.since <= self.config.launch_timeout:
            if machine.note and machine.note != before.note:
                yield reports.launch_waiting(machine)
            return
        cause = machine.note
        if not machine.ended:
            cause = f"it did not join in {self.config.launch_timeout:g} s (launch_timeout_s). {cause}".strip()
        backoff = self._backoff.get(machine.kind)
        # Launches that set out together and fail together are one failure.
        if backoff is None or tracked.since >= backoff.since:
            failures = backoff.failures + 1 if backoff else 1
            pause = RELAUNCH.delay(failures)
            backoff = self._backoff[machine.kind] = _LaunchFailures(failures, now, now + pause, cause)
        tracked.terminated = now
        yield reports.launch_failed(machine, cause, backoff.failures, max(0.0, backoff.until - now))

    def _follow_node(self, now: float, tracked: _Tracked, status: NodeStatus | None) -> Iterator[Report]:
        machine = tracked.machine
        if status is not None:
            detected = ("CPU", "GPU", "memory")
            self._measured[machine.kind] = {k: v for k, v in status.view.total.items() if k in detected and v}
            if not tracked.joined:
                tracked.joined = True
                self._backoff.pop(machine.kind, None)
                yield reports.joined(machine, status.view.node_id, now - tracked.since)
        if tracked.node_gone is None and (status is None or status.view.state == "DEAD"):
            tracked.node_gone = now
        if machine.ended or (tracked.node_gone is not None and now - tracked.node_gone >= LINGER):
            tracked.terminated = now
            if status is None or not (status.view.drain_reason or "").startswith(reports.DRAIN_PREFIX):
                yield reports.lost(machine, status.view if status else None)

    def _kinds(self) -> dict[str, Kind]:
        """What a type does not declare, such as its memory, is taken from a node of it that has joined."""
        kinds = {}
        for name, given in self.config.workers.items():
            amounts = self._measured.get(name, {}) | resources.to_units(given.resources or {})
            if not amounts and not given.resources:
                amounts = resources.to_units({"CPU": 1})
            labels = {**given.labels, TYPE_LABEL: name}
            kinds[name] = Kind(name, amounts, labels, given.min_workers, given.max_workers, given.priority)
        return kinds

    def _nodes(
        self, state: ClusterState, statuses: dict[str, NodeStatus], kinds: dict[str, Kind]
    ) -> Iterator[Node]:
        for view in (status.view for status in state.nodes):
            if view.state == "ALIVE" and MACHINE_LABEL not in view.labels:
                yield Node(view.node_id, None, view.total, view.available, view.labels)
        for machine_id, tracked in self._tracked.items():
            name, status = tracked.machine.kind, statuses.get(machine_id)
            if tracked.terminated is None and status is not None and status.view.state == "ALIVE":
                view = status.view
                yield Node(view.node_id, name, view.total, view.available, view.labels)
            elif tracked.terminated is None and not tracked.joined and name in kinds:
                kind = kinds[name]
                yield Node(machine_id, name, kind.resources, kind.resources, kind.labels, launching=True)
            else:
                yield Node(machine_id, name, {}, {}, leaving=True)

    def _scale_up(self, now: float) -> Iterator[Instruction]:
        for kind, launch in self.plan.launches.items():
            machine_ids = [self._new_id() for _ in range(launch.count)]
            yield reports.scaled_up(self.config.workers[kind], machine_ids, launch.demands)
            for machine_id in machine_ids:
                self._tracked[machine_id] = _Tracked(Machine(machine_id, kind), now)
                yield Launch(machine_id, kind)

    def _scale_down(self, statuses: dict[str, NodeStatus]) -> Iterator[Drain]:
        by_node = {status.view.node_id: status for status in statuses.values()}
        running = [
            (n.kind, by_node[n.id]) for n in self.nodes if n.kind and not n.launching and not n.leaving
        ]
        counts, needed = Counter(kind for kind, _ in running), self.plan.needed
        for name, status in sorted(running, key=lambda pair: -pair[1].idle_seconds):
            kind = self.config.workers.get(name)
            above_minimum = kind is None or counts[name] > kind.min_workers
            too_many = (
                kind is None or counts[name] > kind.max_workers or counts.total() > self.config.max_workers
            )
            idle = kind is not None and status.idle_seconds > kind.idle_timeout
            if above_minimum and (too_many or (idle and status.view.node_id not in needed)):
                counts[name] -= 1
                why = SURPLUS if too_many else IDLE
                yield Drain(status.view.node_id, why, reports.scaled_down(name, status, why))

    def _report_blocked(self) -> Iterator[Report]:
        """Once for each change in what is blocked and why, however the counts move."""
        blocked = {repr((each.demand.shape, each.demand.source, each.reason)) for each in self.plan.blocked}
        if blocked != self._blocked:
            self._blocked = blocked
            failures = {kind: backoff.cause for kind, backoff in self._backoff.items()}
            yield reports.blocked(self.plan.blocked, self.config, failures)
