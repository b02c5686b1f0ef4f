"""A drill for each finding, side by side on one real cluster: asked live, after the fault, and after the end."""

import contextlib
import os
import signal
import socket
import time
import urllib.request
from types import SimpleNamespace

import cloudpickle
import pytest

import obsray
from obsray.base import layout
from obsray.runtime.node import launch
from obsray.telemetry.catalogue import findings
from tests.explain.findings import drills, library_drills
from tests.support.ports import free_port
from tests.support.programs import cli_json, run_cli

pytestmark = pytest.mark.timeout(600)

EXPECTED = {
    ("MEMORY_GROWTH", "Hoarder"): ["a second", "runs out in", "`leak` (drills.py:"],
    ("STORE_HELD", "Collector"): ["drills.py:", "actor Collector"],
    ("STALLED", "fetch_rates"): ["`fetch_rates` (drills.py:"],
    ("STALLED", "Feed.listen"): ["`listen` (drills.py:"],
    ("CPU_STARVED", "hash_everything"): ["threads busy", "num_cpus=0"],
    ("STRAGGLER", "shard"): ["input is to blame", "`shard` (drills.py:"],
    ("STARVED", "large"): ["passed over by tasks of small"],
    ("IDLE_RESERVATION", "Squatter"): ["GPU: 1"],
    ("CRASH_LOOP", "Fragile"): ["code 7"],
    ("ERROR_RATE", "Lookup.find"): ["KeyError"],
    **library_drills.EXPECTED,
}
CURED = {"Hoarder", "Collector", "fetch_rates", "Feed.listen", "hash_everything", "shard", "Squatter"}


def found(report):
    return {(p.reason, p.root.label): p for p in report.problems if p.finding}


def recorded(name):
    return [(event.reason, event.label) for event in obsray.events.query(name=name)]


def scrape(status):
    headers = {"Authorization": f"Bearer {launch.folder_of(layout.running_nodes()[0]).token()}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(status["metrics_url"], headers=headers)) as answer:
        return answer.read().decode()


def patiently(condition, seconds):
    """What is still missing then fails in the test that is about it."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(2)


@pytest.fixture(scope="module")
def played(module_home, tmp_path_factory):
    stop = tmp_path_factory.mktemp("drills") / "stop"
    with contextlib.ExitStack() as stack:
        for module in (drills, library_drills):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        resources = {"licence": 3, "spare": 1}
        obsray.init(num_cpus=4, num_gpus=1, resources=resources, object_store_memory=100 << 20)
        stack.callback(obsray.shutdown)
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port, kept = silent.getsockname()[1], [drills.healthy()]
        hoarder, feed, collector, squatter, lookup = (
            each.remote()
            for each in (drills.Hoarder, drills.Feed, drills.Collector, drills.Squatter, drills.Lookup)
        )
        kept += [hoarder.leak.remote(stop), feed.listen.remote(port), drills.fetch_rates.remote(port)]
        kept += [
            collector.collect.remote(88),
            drills.Fragile.remote(stop),
            drills.hash_everything.remote(stop),
        ]
        kept += [[drills.shard.remote(number, stop) for number in range(8)], drills.Licensee.remote()]
        obsray.get(kept[-1].__ray_ready__.remote())
        kept.append(drills.large.remote())
        stack.enter_context(drills.repeating(lambda: obsray.wait([drills.small.remote()], timeout=5), 0.2))
        stack.enter_context(drills.repeating(lambda: [lookup.find.remote(key) for key in (0, 1)], 0.5))
        library_drills.start(stack, free_port())

        patiently(lambda: EXPECTED.keys() <= set(recorded("finding.opened")), 150)
        live, of_actor = obsray.why(), obsray.why(hoarder)
        (status,) = cli_json("status")
        patiently(lambda: 'opened_total{reason="STALLED"} 2' in scrape(status), 20)  # It follows the events.
        metrics = scrape(status)
        os.kill(
            next(each["pid"] for each in status["processes"] if each["role"] == "watcher"), signal.SIGKILL
        )
        stop.touch()
        silent.close()
        obsray.get(collector.collect.remote(0))
        obsray.kill(squatter)
        patiently(lambda: {label for _, label in recorded("finding.closed")} >= CURED, 90)
        later = obsray.why()
    return SimpleNamespace(live=live, metrics=metrics, of_actor=of_actor, later=later, ended=obsray.why())


def test_every_reason_has_a_drill():
    assert {spec.name for spec in findings.REASONS} == {reason for reason, _ in EXPECTED} | {
        "REGRESSION",
        "SKEW",
    }


@pytest.mark.parametrize("when", ["live", "ended"])
@pytest.mark.parametrize("case", EXPECTED, ids="-".join)
def test_the_bare_why_names_the_culprit(played, when, case):
    report = getattr(played, when)
    assert case in found(report), str(report)
    problem = found(report)[case]
    assert [word for word in EXPECTED[case] if word not in problem.summary] == [], problem.summary
    assert problem.advice and problem.finding.evidence


def test_healthy_work_has_no_finding(played):
    assert set(recorded("finding.opened")) | found(played.ended).keys() == EXPECTED.keys(), str(played.ended)


def test_each_opens_once_though_the_watcher_was_killed_and_each_closes(played):
    assert sorted(recorded("finding.opened")) == sorted(EXPECTED)
    opened, closed = (
        {e.entity_id for e in obsray.events.query(name=f"finding.{n}")} for n in ("opened", "closed")
    )
    assert opened == closed


def test_what_is_cured_is_no_longer_a_problem(played):
    assert {label for _, label in found(played.later)} & CURED == set(), str(played.later)
    assert {finding.label for finding in played.later.earlier} >= CURED
    assert any("watcher failed" in check.note for check in played.later.checked if not check.complete)


def test_why_of_one_entity_has_its_findings(played):
    assert [finding.reason for finding in played.of_actor.findings] == ["MEMORY_GROWTH"]
    assert "never emptied" in played.of_actor.advice
    assert "keeps growing" in obsray.why(played.of_actor.findings[0].id).summary


def test_open_findings_are_counted(played):
    assert 'obsray_findings{reason="STALLED"} 2' in played.metrics
    assert 'obsray_findings_opened_total{reason="STALLED"} 2' in played.metrics


def test_the_command_prints_them(played):
    assert "Stalled: task fetch_rates (reason STALLED)" in run_cli("why").stdout
    (report,) = cli_json("why")
    assert {check["reason"] for check in report["checked"]} >= {spec.name for spec in findings.REASONS}
