"""Every reason, on a real cluster: asked while it runs, and again of a copy of its files afterwards."""

import contextlib
import shutil
from types import SimpleNamespace

import cloudpickle
import pytest

import obsray
from obsray.base import layout
from obsray.cluster_utils import Cluster
from obsray.explain import subjects
from obsray.telemetry.catalogue import core
from tests.explain import scenarios
from tests.explain.scenarios import SCENARIOS
from tests.support import leaks
from tests.support.programs import start_script
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)


def reasons(answer):
    return [link.reason for link in answer.chain if link.trouble or link is answer.chain[0]]


def settled(case):
    """The answer once it is the expected one, or else the last that was given."""
    answers = []

    def is_expected():
        with contextlib.suppress(obsray.events.HistoryError):
            answers.append(obsray.why(case.subject))
            return reasons(answers[-1]) == case.reasons and all(w in said(answers[-1]) for w in case.words)

    with contextlib.suppress(AssertionError):
        wait_until(is_expected, 40)
    return answers[-1]


def said(answer):
    return " ".join(str(answer).split())


@pytest.fixture(scope="module")
def played(module_home, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("OBSRAY_WORKER_START_TIMEOUT", "600s")
        cluster = Cluster(True, True, {"num_cpus": 2, "resources": scenarios.HEAD_RESOURCES})
        stack.callback(cluster.shutdown)
        # Importing the module in each worker would cost more than everything else here.
        cloudpickle.register_pickle_by_value(scenarios)
        stack.callback(cloudpickle.unregister_pickle_by_value, scenarios)
        stage = scenarios.Stage(cluster, tmp_path_factory.mktemp("stage"))
        plays = {
            name: stack.enter_context(contextlib.closing(play(stage))) for name, play in SCENARIOS.items()
        }
        for play in plays.values():
            next(play)
        cases, live = {}, {}
        for name, play in plays.items():
            cases[name] = next(play)
            live[name] = settled(cases[name])
        report = obsray.why()
        history = cluster.head_node.folder.history
    copy = shutil.copytree(history, tmp_path_factory.mktemp("elsewhere") / "copied")
    return SimpleNamespace(cases=cases, live=live, report=report, copy=str(copy))


def test_every_reason_has_a_scenario():
    assert {spec.name for spec in core.REASONS} - SCENARIOS.keys() == {"CLUSTER_LOST"}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_root_cause_while_the_cluster_runs(played, name):
    case, answer = played.cases[name], played.live[name]
    assert reasons(answer) == case.reasons, str(answer)
    assert name in [*case.reasons, "LABEL"]
    assert [word for word in case.words if word not in said(answer)] == [], str(answer)
    assert answer.advice


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_same_root_cause_from_the_files_alone(played, name):
    case, live = played.cases[name], played.live[name]
    answer = obsray.why(subjects.name_of(case.subject), cluster=played.copy)
    assert (answer.root.entity_id, answer.root.reason) == (live.root.entity_id, case.reasons[-1]), str(answer)
    assert [word for word in case.words if word not in said(answer)] == [], str(answer)


def test_five_ways_to_be_blocked_give_five_answers_that_name_the_blocker(played):
    blockers = {
        "INFEASIBLE": "no GPU",
        "RESOURCES_BUSY": "Sleeper",
        "DEPENDENCY": "clean",
        "LABEL": "zone",
        "PLACEMENT_GROUP": "gang",
    }
    for name in blockers:
        named = [other for other, blocker in blockers.items() if blocker in played.live[name].summary]
        assert named == [name]


def test_the_whole_cluster_is_reported_by_root_cause_live_and_afterwards(played):
    for report in (played.report, obsray.why(cluster=played.copy)):
        found = [problem.reason for problem in report.problems]
        assert found[0] == "DEADLOCK", str(report)
        assert {"INFEASIBLE", "RESOURCES_BUSY", "EXCEPTION", "OUT_OF_MEMORY", "HEARTBEAT_LOST"} <= set(found)
        (preemption,) = [problem for problem in report.problems if problem.reason == "PREEMPTED"]
        assert {group.example.entity for group in preemption.affected} >= {"task", "actor", "node"}


def test_of_all_those_waits_only_the_deadlock_raised_an_alarm(played):
    alarms = obsray.events.query(cluster=played.copy, reason="DEADLOCK")
    assert [(event.name, event.label) for event in alarms] == [("task.deadlocked", "outer")]


def test_a_cluster_that_is_killed_whole_still_says_what_was_waiting(tmp_path, monkeypatch):
    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path))
    source = """
        import sys, obsray
        obsray.init(num_cpus=1)
        ref = obsray.remote(lambda: 1).options(name="train", num_gpus=1).remote()
        while obsray.why(ref).reason != "INFEASIBLE":
            pass
        print("waiting")
        sys.stdin.read()
    """
    with start_script(source, tmp_path, stdin=-1, env={leaks.MARK: tmp_path.name}) as driver:
        assert driver.stdout.readline() == "waiting\n"
        leaks.kill_all(leaks.marked_processes(tmp_path.name))
    wait_until(lambda: not layout.running_nodes() and not leaks.marked_processes(tmp_path.name))
    answer = obsray.why("train")
    assert reasons(answer) == ["CLUSTER_LOST", "INFEASIBLE"]
    assert "inferred" in answer.summary
