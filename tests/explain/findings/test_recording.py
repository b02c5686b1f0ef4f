"""From the detectors' results to events and answers: once each, whenever the watcher starts or dies."""

import itertools
import random

import pytest

from obsray.explain.findings import detecting, recorded, watch
from obsray.explain.findings.tracking import Tracker
from obsray.explain.model import Finding
from tests.explain.findings.scene import Scene
from tests.explain.story import JOB

SECOND = 10**9


def test_each_spell_of_a_problem_is_one_finding_across_restarts_and_missed_looks():
    for seed in range(200):
        rng, changes, tracker = random.Random(seed), [], Tracker([])
        spells = rng.randint(1, 4)
        looks = []
        for _ in range(spells):
            looks += [True, *itertools.chain(*rng.choices([[True], [False, True]], k=5)), *[False] * 8]
        for number, is_seen in enumerate(looks):
            now = number * 3 * SECOND + 1
            if number % 4 == 0 and rng.random() < 0.3:
                tracker = Tracker({each.id: each for each in changes}.values())
            found = Finding(key="k", summary="", advice="", entity="task", entity_id="t", since=now)
            changes += tracker.see([found] * is_seen, now) + tracker.clear(now)
        assert [each.open for each in changes] == [True, False] * spells, seed
        assert [each.id for each in changes[::2]] == [each.id for each in changes[1::2]]
        assert len({each.id for each in changes}) == spells


@pytest.fixture
def scene(monkeypatch):
    """A job with a stalled task."""
    scene = Scene()
    monkeypatch.setattr(watch.recorder, "record", scene.add)
    scene.add("job.running", JOB, label="etl.py", attributes={"pid": 1})
    scene.task = scene.run("fetch")
    scene.wait(30)
    scene.process("fetch", task=scene.task)
    scene.sample(scene.task, stuck=True)
    return scene


def events(scene):
    return [(event.name, event.reason) for event in scene.history().events(name="finding.*")]


def end_job(scene):
    scene.add("task.cancelled", scene.task, attempt=0, reason="JOB_ENDED")
    scene.add("job.succeeded", JOB)
    scene.wait(1)


def test_why_needs_no_watcher_and_agrees_with_it(scene):
    (before,) = scene.why().problems
    for _ in range(2):
        watch.FindingsWatch().look(scene.evidence())
    (after,) = scene.why().problems
    assert events(scene) == [("finding.opened", "STALLED")]
    assert before.finding == after.finding == recorded.open_findings(scene.evidence())[0]
    assert scene.why("fetch").findings == [after.finding]


@pytest.mark.parametrize("was_watched", [True, False])
def test_a_job_that_has_ended_keeps_its_finding(scene, was_watched):
    if was_watched:
        watch.FindingsWatch().look(scene.evidence())
    end_job(scene)
    for _ in range(3):
        (problem,) = scene.why().problems
        assert (problem.root.label, problem.finding.ending) == ("fetch", "JOB_ENDED")
        watch.FindingsWatch().look(scene.evidence())
    assert events(scene) == [("finding.opened", "STALLED"), ("finding.closed", "STALLED")]
    scene.add("job.running", "0b000002", label="next.py", attributes={"pid": 2})
    assert scene.why().problems == [] and len(scene.why().earlier) == 1


def unchecked(report):
    assert "not everything could be checked" in report.summary
    return {check.reason: check.note for check in report.checked if not check.complete}


def test_why_says_what_it_could_not_check(monkeypatch):
    scene = Scene()
    scene.add("job.running", JOB, label="etl.py", attributes={"pid": 1})
    task = scene.run("fetch")
    scene.wait(30)
    assert {"MEMORY_GROWTH", "STALLED", "CPU_STARVED"} <= unchecked(scene.why()).keys()
    scene.process("fetch", task=task, cpu_seconds=1.0)
    assert "OBSRAY_PROFILING=0" in unchecked(scene.why()).pop("STALLED")
    scene.sample(scene.new_id())
    assert "No stacks arrive from fetch" in unchecked(scene.why())["STALLED"]
    scene.sample(task, cpu=1.0, waiting=0.0)
    assert "Checked: waits, deadlocks, failures" in str(scene.why())
    assert all(check.complete for check in scene.why().checked)

    broken = detecting.Detector("SKEW", "heavy keys", lambda window: [1 / 0])
    monkeypatch.setattr(detecting, "detectors", lambda: [broken])
    assert "ZeroDivisionError" in unchecked(scene.why())["SKEW"]


def test_a_burst_of_errors_is_remembered_by_its_peak():
    tracker = Tracker([])
    for now, errors in enumerate((30, 116, 15), 1):
        figures = {"summary": f"{errors} failed", "evidence": {"errors": errors}}
        tracker.see([Finding(key="k", advice="", entity="task", entity_id="t", since=1, **figures)], now)
    assert tracker.open()[0].summary == "15 failed"
    (closed,) = tracker.clear(10 * SECOND) + tracker.clear(20 * SECOND)
    assert (closed.summary, closed.evidence) == ("116 failed", {"errors": 116})
