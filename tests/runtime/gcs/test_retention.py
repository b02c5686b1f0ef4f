"""What has ended is forgotten, and stays ended."""

from obsray.runtime.gcs.retention import KEPT, LONGEST_SECONDS
from obsray.wire.messages import cluster, control
from obsray.wire.messages.base import Failure, JobConfig
from tests.runtime.scheduling.rig import NODE_TIMEOUT, Rig


def run_job(rig, name):
    rig.ask(control.StartJob(JobConfig(name, "", "node0"), f"driver-{name}", "script", {}))
    rig.ask(control.FinishJob(name))


def test_only_the_latest_ended_jobs_are_kept_and_not_for_ever():
    rig = Rig({"CPU": 1})
    rig.ask(control.StartJob(JobConfig("running", "", "node0"), "driver", "script", {}))
    names = [f"job{number}" for number in range(3 * KEPT)]
    for name in names:
        run_job(rig, name)
    rig.run(NODE_TIMEOUT)
    assert all(map(rig.gcs.jobs.has_ended, names))
    rig.run(4 * NODE_TIMEOUT)
    assert list(rig.tables["jobs"]) == ["running", *names[-KEPT:]]
    rig.start_gcs()
    rig.run(LONGEST_SECONDS + 1)
    assert list(rig.tables["jobs"]) == ["running"]


def test_a_dead_node_is_forgotten_and_cannot_come_back():
    rig = Rig({"CPU": 1}, {"CPU": 1})
    lost = rig.nodes["node1"]
    lost.in_touch = False
    rig.run(2 * NODE_TIMEOUT)
    assert list(rig.gcs.nodes.views.dead) == ["node1"]
    rig.run(LONGEST_SECONDS)
    assert (list(rig.tables["nodes"]), len(rig.gcs.nodes.statuses())) == (["node0"], 1)
    lost.in_touch, answers = True, []
    lost.report(opening=True)
    lost.core.gcs.ask(cluster.ProcessGone("worker", Failure("WORKER_DIED", "")), answers.append)
    rig.run(0.1)
    assert (lost.deaths[0].node_id, list(rig.gcs.nodes.views.live)) == ("node1", ["node0"])
    assert "dead" in answers[0].why
