"""REGRESSION: a job that takes much longer than the earlier runs of its script did.

Time without a CPU does not count, so a run is not blamed for a busy machine.
"""

import functools
import itertools
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import Window
from obsray.explain.model import Finding
from obsray.explain.profiles import comparison, runs
from obsray.explain.profiles.runs import Run

RATIO, LEAST_SECONDS = 1.5, 1.5
_COMPARED, _SEARCHED = 3, 25


def _earlier(run: Run) -> list[Run]:
    """The latest that succeeded; if any had the same arguments, only those."""
    older = (
        other
        for other in runs.newest_first(run.evidence, archived=False)
        if other.job.started < run.job.started
    )
    successes = (other for other in itertools.islice(older, _SEARCHED) if other.job.state == "SUCCEEDED")
    same = list(itertools.islice(filter(run.is_of_same_script, successes), 2 * _COMPARED))
    return ([other for other in same if _same_arguments(other, run)] or same)[:_COMPARED]


def _same_arguments(before: Run, after: Run) -> bool:
    return bool(before.job.attributes.get("arguments") == after.job.attributes.get("arguments"))


def _is_slower(before: float, after: float) -> bool:
    return after >= max(RATIO * before, before + LEAST_SECONDS)


def _own_seconds(run: Run) -> float:
    """Computing and waiting in its tasks, and computing in its driver, which may also wait for a person."""
    if not run.profile.spent:
        return sum(work.run_seconds for work in run.work.values())
    waiting = min(
        sum(each.waiting_seconds for each in run.profile.spent),
        sum(work.run_seconds for work in run.work.values()),
    )
    return sum(each.cpu_seconds for each in run.profile.spent) + waiting


def _has_regressed(before: Run, after: Run) -> bool:
    tasks = [sum(work.attempts - work.retries for work in run.work.values()) for run in (before, after)]
    # With other arguments, more tasks are more work that was asked for.
    scale = 1.0 if _same_arguments(before, after) else max(tasks[1] / max(tasks[0], 1), 1.0)
    return _is_slower(scale * _own_seconds(before), _own_seconds(after))


def find(window: Window) -> Iterator[Finding]:
    for job in window.records("job", "RUNNING"):
        run = Run(job, window.evidence)
        if run.seconds < LEAST_SECONDS or not job.attributes.get("script"):
            continue
        earlier = window.keep(("earlier runs", job.entity_id), functools.partial(_earlier, run))
        slowest = max(earlier, key=lambda other: other.seconds, default=None)
        if (
            slowest is None
            or not _is_slower(slowest.seconds, run.seconds)
            or not _has_regressed(slowest, run)
        ):
            continue
        diff = comparison.diff(earlier[0], run)
        diff.changes = [change for change in diff.changes if change.kind != "state"]
        yield Finding(
            key="job",
            entity="job",
            entity_id=job.entity_id,
            label=job.label,
            job_id=job.entity_id,
            since=job.started + int(slowest.seconds * wording.SECOND),
            summary=comparison.summary(diff),
            advice=f"`obsray diff {earlier[0].job.entity_id} {job.entity_id}` shows every difference.",
            evidence={
                "seconds": round(run.seconds, 1),
                "earlier_seconds": round(earlier[0].seconds, 1),
                "earlier_job": earlier[0].job.entity_id,
            },
        )


DETECTORS = [Detector("REGRESSION", "slowdowns against earlier runs", find, "job", every=10)]
