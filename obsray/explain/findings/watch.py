"""Runs the detectors while the cluster runs, and records each finding when it opens and when it closes."""

import collections
import time
from typing import Any

from obsray.base import system
from obsray.explain.evidence import Evidence, Record
from obsray.explain.findings import detecting, looking, recorded
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.tracking import Tracker
from obsray.explain.findings.window import Window
from obsray.explain.model import Finding
from obsray.explain.wording import SECOND
from obsray.history.readers.history import History
from obsray.telemetry import metrics, parts, recorder

SHORTEST_PAUSE, LONGEST_PAUSE, CALM_PAUSE = 3.0, 6.0, 9.0
REST_PER_SECOND_OF_WORK = 150
_SLOW_SECONDS = 0.08
"""A detector that takes longer rests by itself, so that it does not hold up the others."""
_CALM_AFTER = 30.0
_FORGET_EVERY = 3600.0
_JOBS_A_LOOK = 3
_LOOK_BACK = 3600 * SECOND


class FindingsWatch:
    """Decides when to look, and what is news. It starts from the history, and the watcher's thread calls it."""

    def __init__(self) -> None:
        self._tracker: Tracker | None = None
        self._opened: dict[str, str | None] = {}
        """The id of each open finding's event."""
        self._results: dict[Detector, list[Finding]] = {}
        self._due: dict[Detector, float] = {}
        self._kept: dict[Any, Any] = {}
        self._reviewed_jobs: set[str] = set()
        self._cursor = 0
        self._next_look = self._changed_at = self._forgot_at = 0.0

    def tick(self, history: History) -> None:
        if time.monotonic() < self._next_look:
            return
        began, now = time.thread_time(), time.monotonic()
        self._next_look = now + SHORTEST_PAUSE
        if history.cursor != self._cursor:
            self._cursor, self._changed_at = history.cursor, now
        if now - self._forgot_at > _FORGET_EVERY:
            self._kept, self._forgot_at = {}, now
        is_busy = self.look(Evidence(history))
        system.give_back_freed_memory()
        cost = time.thread_time() - began
        is_calm = not is_busy and now - self._changed_at > _CALM_AFTER
        pause = min(max(cost * REST_PER_SECOND_OF_WORK, SHORTEST_PAUSE), LONGEST_PAUSE)
        self._next_look = now + (CALM_PAUSE if is_calm else pause)
        if not is_calm:
            metrics.instrument("obsray_detector_cpu_seconds_total").add(cost)

    def look(self, evidence: Evidence) -> bool:
        """Returns whether any call is running, or any finding is open."""
        if self._tracker is None:
            self._tracker = Tracker(recorded.findings(evidence))
            events = evidence.events(name="finding.opened", limit=recorded.MOST_READ)
            self._opened = {event.entity_id or "": event.id for event in events}
            self._count(self._tracker)
        tracker, window = self._tracker, Window(evidence, self._kept)
        ended = looking.ended_jobs(window)
        recent = (job for job in ended if (job.ended or 0) > evidence.now - _LOOK_BACK)
        for job in [job for job in recent if job.entity_id not in self._reviewed_jobs][:_JOBS_A_LOOK]:
            self._reviewed_jobs.add(job.entity_id)
            self._record(tracker.see(self._at_end_of(job, evidence), evidence.now))
        self._record(tracker.end_jobs({job.entity_id: job.ended or 0 for job in ended}))
        found = [finding for detector in detecting.detectors() for finding in self._paced(detector, window)]
        found = looking.with_their_jobs(detecting.combined(found), ended, evidence)
        self._record(tracker.see(found, evidence.now))
        self._record(tracker.clear(evidence.now))
        return bool(tracker.open()) or any(process.last.running for process in window.processes)

    def _at_end_of(self, job: Record, evidence: Evidence) -> list[Finding]:
        window, found = Window(looking.end_of(job, evidence), self._kept), []
        for detector in detecting.detectors():
            with parts.guarded(f"{detector.reason} detector"):
                found += detector.run(window)[0]
        return looking.ended_with(job, detecting.combined(found))

    def _paced(self, detector: Detector, window: Window) -> list[Finding]:
        """Its last results stand while it rests, and if it fails."""
        if time.monotonic() >= self._due.get(detector, 0.0):
            began = time.thread_time()
            with parts.guarded(f"{detector.reason} detector"):
                self._results[detector] = detector.run(window)[0]
            cost = time.thread_time() - began
            rest = cost * REST_PER_SECOND_OF_WORK if cost > _SLOW_SECONDS else 0.0
            self._due[detector] = time.monotonic() + max(rest, detector.every)
        return self._results.get(detector, [])

    def _record(self, changes: list[Finding]) -> None:
        for finding in changes:
            fields = recorded.fields_of(finding)
            if finding.open:
                self._opened[finding.id] = recorder.record("finding.opened", finding.id, **fields)
                metrics.instrument("obsray_findings_opened_total").add(1, {"reason": finding.reason})
            else:
                recorder.record(
                    "finding.closed", finding.id, caused_by=self._opened.pop(finding.id, None), **fields
                )
        if changes and self._tracker:
            self._count(self._tracker)

    @staticmethod
    def _count(tracker: Tracker) -> None:
        numbers = collections.Counter(finding.reason for finding in tracker.open())
        for reason in {detector.reason for detector in detecting.detectors()}:
            metrics.instrument("obsray_findings").set(numbers[reason], {"reason": reason})
            metrics.instrument("obsray_findings_opened_total").add(0, {"reason": reason})
        metrics.flush()
