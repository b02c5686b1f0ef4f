"""The findings that `why` shows, and what it can say it has checked.

`why` does not rely on the watcher, which may not have started or may have died. It runs the detectors itself,
on the present and on the end of the latest jobs, and adds what they find to what was recorded.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from obsray.explain import wording
from obsray.explain.answers import Explanation
from obsray.explain.evidence import Evidence, Record
from obsray.explain.findings import detecting, looking, recorded
from obsray.explain.findings.tracking import Tracker
from obsray.explain.findings.window import LATELY, SUSTAINED, Window
from obsray.explain.model import Check, Finding, Link

RECENT = 3600 * wording.SECOND
"""While a cluster runs, older trouble is no longer what is wrong with it now."""
_LATEST_JOBS = 3
_MOST_REMARKS = 3
_SAMPLED_WITHIN = 3


class Review(NamedTuple):
    findings: list[Finding]
    """Open and closed, oldest first."""
    checked: list[Check]


class _Looks:
    """Runs the detectors on some windows, and gathers what they could not check. One thread uses it."""

    def __init__(self) -> None:
        self.checks: dict[str, Check] = {}
        for detector in detecting.detectors():
            self.checks.setdefault(detector.reason, Check(detector.reason, detector.what))
        self._kept: dict[Any, Any] = {}
        self._is_first = True

    def at(self, evidence: Evidence) -> list[Finding]:
        """Remarks are taken from the first look alone, which is at the latest moment."""
        window, found = Window(evidence, self._kept), []
        blind = _blind_spots(window)
        for detector in detecting.detectors():
            check = self.checks[detector.reason]
            try:
                findings, remarks = detector.run(window)
            except Exception as error:
                _note(check, f"Its detector failed: {type(error).__name__}: {error}", complete=False)
                continue
            found += findings
            if detector.needs in blind and (not detector.entity or evidence.has(f"{detector.entity}.")):
                _note(check, blind[detector.needs or ""], complete=False)
            for remark in remarks[:_MOST_REMARKS] if self._is_first else ():
                _note(check, remark)
        youngest = max((job.started for job in window.records("job", "RUNNING")), default=0)
        if self._is_first and youngest > window.ago(SUSTAINED):
            _note(
                self.checks["MEMORY_GROWTH"],
                f"Leaks and stalls take {SUSTAINED} s to show, and the newest job has had less.",
            )
        self._is_first = False
        return detecting.combined(found)


def _note(check: Check, text: str, complete: bool = True) -> None:
    check.complete &= complete
    if text not in check.note:
        check.note = wording.paragraph(check.note, text)


def _blind_spots(window: Window) -> dict[str, str]:
    """For `samples` and `usage`, why the table says nothing of some of the work."""
    evidence = window.evidence
    starts = (job.started for job in window.records("job", "RUNNING") if "pid" in job.attributes)
    began = min(starts, default=window.now)
    if not window.processes and began < window.ago(LATELY):
        return dict.fromkeys(("usage", "samples"), "The history has no recent figures of the processes.")
    if not evidence.history.snapshot.last("samples") and began < window.ago(_SAMPLED_WITHIN):
        return {"samples": "No stacks were sampled. OBSRAY_PROFILING=0 turns sampling off."}
    calling = {
        process.last.worker_id: process.last.label or "a task"
        for process in window.processes
        if process.last.task_id
        and any(
            row.task_id == process.last.task_id and row.time < window.ago(_SAMPLED_WITHIN)
            for row in process.rows
        )
    }
    sampled = (
        window.rows("samples", LATELY, ["worker_id"])["worker_id"].unique().to_pylist() if calling else []
    )
    if silent := sorted({label for worker_id, label in calling.items() if worker_id not in sampled}):
        return {
            "samples": f"No stacks arrive from {wording.listing(silent)}: it is paused, or has OBSRAY_PROFILING=0."
        }
    return {}


def review(evidence: Evidence) -> Review:
    known, looks = recorded.findings(evidence), _Looks()
    tracker, ended = Tracker(known), looking.ended_jobs(Window(evidence))
    is_running = evidence.history.live or any(node.open for node in evidence.records("node"))
    present = looking.with_their_jobs(looks.at(evidence), ended, evidence) if is_running else []
    changes = []
    for job in ended[:_LATEST_JOBS]:
        if not is_running or (job.ended or 0) > evidence.now - RECENT:
            found = looks.at(looking.end_of(job, evidence))
            changes += tracker.see(looking.ended_with(job, found), evidence.now)
            if not is_running and job is ended[0]:
                present += [_cut_off(each, evidence) for each in found if each.job_id is None]
    if not is_running and _outlived_its_jobs(ended, evidence):
        found = looks.at(evidence.at(evidence.before_the_end(None, evidence.now)))
        present += [_cut_off(each, evidence) for each in looking.with_their_jobs(found, ended, evidence)]
    changes += tracker.end_jobs({job.entity_id: job.ended or 0 for job in ended})
    changes += tracker.see(present, evidence.now)
    by_id = {finding.id: finding for finding in (*known, *changes, *tracker.latest.values())}
    return Review(list(by_id.values()), [*looks.checks.values(), *_gaps(evidence)])


def _outlived_its_jobs(ended: list[Record], evidence: Evidence) -> bool:
    """Detached actors may have worked on."""
    return bool(ended) and evidence.now - (ended[0].ended or 0) > SUSTAINED * wording.SECOND // 4


def _cut_off(finding: Finding, evidence: Evidence) -> Finding:
    ending = evidence.history.snapshot.manifest.ended or "SHUTDOWN"
    return replace(finding, until=evidence.now, ending=ending) if finding.open else finding


def _gaps(evidence: Evidence) -> list[Check]:
    """What limits every detector."""
    gaps = [Check(None, "the whole history", False, note) for note in evidence.history.notes]
    failures = evidence.events(name="telemetry.part_failed") if evidence.has("telemetry.part_failed") else []
    recent = [e for e in failures if not evidence.live or e.time > evidence.now - RECENT]
    if down := [
        e for e in recent if e.label in ("watcher", "findings watch") or (e.label or "").endswith(" detector")
    ]:
        note = (
            f"The {down[-1].label} failed at {wording.clock(down[-1].time)}. Trouble that began and ended while "
            "it was down has no finding, and nobody was told of it."
        )
        gaps.append(Check(None, "the time in which nothing watched", False, note))
    return gaps


def about(record: Record, evidence: Evidence) -> list[Finding]:
    """The findings that name an entity, its actor or its worker. A job or a node has all those within it."""
    ids: set[str | None] = {record.entity_id}
    if record.entity in ("task", "actor") and record.open:
        ids |= {record.attributes.get("actor"), record.attributes.get("queue"), record.worker_id} - {None}
    return [
        finding
        for finding in evidence.once(review).findings
        if record.entity_id in (finding.job_id, finding.node_id)
        or not (ids if finding.open else {record.entity_id}).isdisjoint(
            [finding.entity_id, *finding.affected]
        )
    ]


def repeats(finding: Finding, links: Iterable[Link]) -> bool:
    """`why` explains infeasible work at once, as a wait. The finding is for those who do not ask."""
    return finding.reason == "INFEASIBLE" and any(link.reason == finding.reason for link in links)


def add_to(answer: Explanation, record: Record, evidence: Evidence) -> None:
    """Give an answer the findings of its subject, and the open ones of what that waits for."""
    if record.entity == "finding":
        return
    whole, causes = evidence.once(review), {link.entity_id for link in answer.chain[1:]}
    found = [*about(record, evidence), *(each for each in whole.findings if each.entity_id in causes)]
    found = [each for each in found if not repeats(each, answer.chain)]
    answer.findings, answer.checked = list({each.id: each for each in found}.values()), whole.checked
    if answer.findings and record.state != "CANCELLED" and not any(link.trouble for link in answer.chain):
        answer.advice = max(answer.findings, key=lambda each: (each.open, each.since)).advice
