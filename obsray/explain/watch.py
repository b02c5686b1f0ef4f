"""Looks for deadlocks while the cluster runs, and reports each once.

No deadlock exists without a task that is blocked with no time-out. While there is one, the history is read
less and less often as long as the waits stay the same, and never for more than a fiftieth of the time.
"""

import time
from collections.abc import Mapping, Sequence

from obsray.base import ids
from obsray.base.backoff import Backoff
from obsray.base.daemon import DaemonConfig
from obsray.explain import deadlock, render
from obsray.explain.deadlock import Deadlocks, Step
from obsray.explain.evidence import Evidence
from obsray.history import liveness
from obsray.history.model import Event
from obsray.history.readers.history import History
from obsray.telemetry import catalogue, recorder
from obsray.wire.messages import cluster, leases

PAUSE = Backoff(1.0, 15.0)
REST_PER_SECOND_OF_WORK = 50

_CATCH_UP_SECONDS = 10.0
_NEW_WAITS = ("task.blocked", "queue.waiting", "actor.waiting", "placement_group.waiting")
_Cycle = frozenset[tuple[str, str]]
"""The id of each member, with the id of the event that says it is blocked, if there is one."""


class DeadlockWatch:
    """Decides when to look, and remembers the cycles that it has seen once. The watcher's thread calls it."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self._suspected: set[_Cycle] = set()
        self._waits: list[int] = []
        self._ruled_out = self._examined = 0
        """The cursors up to which no task is blocked for good, and up to which the last look went."""
        self._looks = 0
        self._last_look = self._rest_until = 0.0

    def tick(self, history: History) -> None:
        if (waits := [history.name_counts().get(name, 0) for name in _NEW_WAITS]) != self._waits:
            self._waits, self._looks = waits, 0
        due = time.monotonic() >= max(self._last_look + PAUSE.delay(self._looks + 1), self._rest_until)
        if not (due and (self._suspected or history.cursor > self._examined)):
            return
        self._examined = history.cursor
        if not history.count_events(name="task.blocked", after=self._ruled_out):
            self._ruled_out = history.cursor
            return
        self._looks += 1
        try:
            # One node's events may be ahead of another's, so a cycle counts only if it is seen again, with
            # the same blocked calls, after every node has been heard from.
            if not self._suspected or liveness.catch_up(self._config.folder, _CATCH_UP_SECONDS):
                self._examine(history.refreshed())
        finally:
            self._last_look = time.monotonic()

    def _examine(self, history: History) -> None:
        began, evidence = time.thread_time(), Evidence(history)
        evidence.configured_to_grow = bool(catalogue.listed("NODE_STARTERS") & self._config.daemons.keys())
        blocked = evidence.blocked()
        cycles = {
            frozenset((key, blocked[key].id if key in blocked else "") for key in _members(cycle)): cycle
            for cycle in Deadlocks(evidence).cycles()
        }
        if all(event.attributes.get("timeout") is not None for event in blocked.values()):
            self._ruled_out = history.cursor
        reports = list(history.events(name="task.deadlocked")) if cycles else []
        told = [key for key in cycles if any(_tells_of(report, cycles[key], blocked) for report in reports)]
        known = {member for key in told for member in key}
        new = {key for key in cycles if not key & known}
        for key in new & self._suspected:
            self._report(cycles[key])
        self._suspected = new - self._suspected
        if self._suspected:
            self._looks = 0
        else:
            self._rest_until = time.monotonic() + (time.thread_time() - began) * REST_PER_SECOND_OF_WORK

    def _report(self, cycle: Sequence[Step]) -> None:
        task, steps = cycle[0].wait.record, " ".join(map(str, cycle))
        waiters = [step.wait.record for step in cycle]
        members = [
            {"entity": each.entity, "entity_id": each.entity_id, "label": each.label} for each in waiters
        ]
        recorder.record(
            "task.deadlocked", task.entity_id, label=task.label, attempt=task.attempt, reason="DEADLOCK",
            message=steps, attributes={"cycle": members},
            job_id=task.job_id, node_id=task.node_id, worker_id=task.worker_id,
        )  # fmt: skip
        warning = f"DEADLOCK: {steps} {deadlock.advice(cycle)} See `obsray why {ids.short(task.entity_id)}`."
        self._warn({waiter.job_id for waiter in waiters if waiter.job_id}, warning)

    def _warn(self, job_ids: set[str], warning: str) -> None:
        from obsray.wire.gcs_client import GcsClient

        with GcsClient(self._config.head.address, self._config.token) as gcs:
            for job_id in job_ids:
                gcs.call(cluster.ToDriver(job_id, leases.warning(render.harmless(warning))))


def _members(cycle: Sequence[Step]) -> list[str]:
    return [step.wait.record.entity_id for step in cycle]


def _tells_of(report: Event, cycle: Sequence[Step], blocked: Mapping[str, Event]) -> bool:
    """Whether this is the report of these members, made since they last blocked."""
    members = set(_members(cycle))
    same = members == {member["entity_id"] for member in report.attributes["cycle"]}
    return same and all(blocked[key].cursor < report.cursor for key in members & blocked.keys())
