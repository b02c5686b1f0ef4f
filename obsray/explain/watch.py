"""Looks for deadlocks from inside the aggregator, and reports each once.

No deadlock exists without a task that is blocked with no time-out. Until there is one, a batch costs a
dictionary look-up. After that the history is read on a thread of its own, less and less often while the
blocked tasks stay the same, and never for more than a fiftieth of the time.
"""

import json
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from obsray.aggregator.component import Component, Context
from obsray.base.backoff import Backoff
from obsray.history.writing.incoming import Batch
from obsray.telemetry import logs, recorder

if TYPE_CHECKING:
    from obsray.explain.deadlock import Step

PAUSE = Backoff(1.0, 15.0)
REST_PER_SECOND_OF_WORK = 50

_NEW_WAITS = ("task.blocked", "queue.waiting", "actor.waiting", "placement_group.waiting")
_Knot = frozenset[tuple[str, str]]


class DeadlockWatch(Component):
    def __init__(self, context: Context) -> None:
        self._context = context
        saved = context.saved("explain")
        self._saved = saved
        self._reported = {frozenset(map(tuple, knot)) for knot in json.loads(saved or "[]")}
        self._suspected: set[_Knot] = set()
        # After a restart, tasks may already be blocked.
        self._blockings = int(saved is not None)
        self._ruled_out = 0
        self._fresh_rows = True
        self._looks = 0
        self._last_look = self._rest_until = 0.0
        self._thread: threading.Thread | None = None

    def ingest(self, batch: Batch) -> None:
        if batch.names.get("task.blocked"):
            self._blockings += 1
        if self._blockings > self._ruled_out and batch.names:
            self._fresh_rows = True
            if any(batch.names.get(name) for name in _NEW_WAITS):
                self._looks = 0

    def state(self) -> bytes | None:
        if not self._blockings:
            return None
        now = json.dumps(sorted(sorted(knot) for knot in self._reported)).encode()
        before, self._saved = self._saved, now
        return None if now == before else now

    def tick(self) -> None:
        wanted = self._blockings > self._ruled_out and (self._fresh_rows or self._suspected)
        due = time.monotonic() >= max(self._last_look + PAUSE.delay(self._looks + 1), self._rest_until)
        if wanted and due and not (self._thread and self._thread.is_alive()):
            self._fresh_rows = False
            self._looks += 1
            self._thread = threading.Thread(target=self._look, name="deadlock-watch", daemon=True)
            self._thread.start()

    def _look(self) -> None:
        try:
            self._examine()
        except Exception:
            logs.get_logger(__name__).exception("looking for deadlocks failed")
        self._last_look = time.monotonic()

    def _examine(self) -> None:
        from obsray.explain.deadlock import Deadlocks
        from obsray.explain.evidence import Evidence
        from obsray.history.readers.history import History

        # One node's events may be ahead of another's, so a cycle counts only if it is seen again, with the
        # same blocked calls, after every node has been heard from.
        if self._suspected and not self._context.catch_up():
            return
        began, blockings = time.thread_time(), self._blockings
        evidence = Evidence(History(self._context.snapshot()))
        evidence.configured_to_grow = "autoscaler" in self._context.config.daemons
        blocked = evidence.blocked()
        cycles = {
            frozenset((key, blocked[key].id if key in blocked else "") for key in _members(cycle)): cycle
            for cycle in Deadlocks(evidence).cycles()
        }
        if all(event.attributes.get("timeout") is not None for event in blocked.values()):
            self._ruled_out = blockings
        known = {member for knot in self._reported & cycles.keys() for member in knot}
        for knot in cycles.keys() & self._suspected:
            if not knot & known:
                self._report(cycles[knot])
        self._reported = (self._reported | self._suspected) & cycles.keys()
        self._suspected = cycles.keys() - self._reported
        if self._suspected:
            self._looks = 0
        else:
            self._rest_until = time.monotonic() + (time.thread_time() - began) * REST_PER_SECOND_OF_WORK

    def _report(self, cycle: "Sequence[Step]") -> None:
        from obsray.explain import deadlock, render, wording
        from obsray.wire.gcs_client import GcsClient
        from obsray.wire.messages.control import WarnDriver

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
        warning = (
            f"DEADLOCK: {steps} {deadlock.advice(cycle)} See `obsray why {wording.short(task.entity_id)}`."
        )
        config = self._context.config
        with GcsClient(config.head.address, config.token) as gcs:
            for job_id in {waiter.job_id for waiter in waiters if waiter.job_id}:
                gcs.call(WarnDriver(job_id, render.harmless(warning)))


def _members(cycle: "Sequence[Step]") -> list[str]:
    return [step.wait.record.entity_id for step in cycle]


def create(context: Context) -> Component | None:
    return None if context.config.ingest_only else DeadlockWatch(context)
