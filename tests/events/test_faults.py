"""What the history says after drivers, nodes and whole clusters end badly."""

import subprocess
import time

import psutil
import pytest

import obsray
import obsray.events
from obsray.base import layout
from tests.support import leaks
from tests.support.otlp import Receiver
from tests.support.programs import cli_json, run_cli, run_script, start_script
from tests.support.waiting import wait_until


def processes_of(node):
    supervisor = psutil.Process(node.supervisor_pid)
    return [supervisor, *supervisor.children(recursive=True)]


def tasks(label):
    return list(obsray.events.open_history().records("task", where={"label": label}))


def test_after_sigkill_of_everything_each_task_that_was_got_is_in_the_history(tmp_path):
    source = """
        import time, obsray
        obsray.init(num_cpus=2)
        stuck = obsray.remote(lambda: time.sleep(600)).options(name="stuck").remote()
        work = obsray.remote(lambda: 1)
        while True:
            ref = work.remote()
            obsray.get(ref)
            print(ref.task_id().hex())
    """
    with start_script(source, tmp_path) as driver:
        got = [driver.stdout.readline().strip() for _ in range(500)]
        (node,) = layout.running_nodes()
        leaks.kill_all([psutil.Process(driver.pid), *processes_of(node)])
        got += [line.strip() for line in driver.stdout if line.endswith("\n")]
    done = run_cli("list", "tasks", "--filter", "label=stuck")
    assert "CLUSTER_LOST" in done.stdout and "incomplete" in done.stderr
    history = obsray.events.open_history()
    assert set(got) <= {event.entity_id for event in history.events(name="task.finished")}
    assert not any(record.open for record in history.merged())


def test_a_program_that_exits_at_once_has_delivered_its_tasks_and_its_end(tmp_path):
    source = """
        import obsray
        work = obsray.remote(lambda: 1)
        obsray.get([work.remote() for _ in range(100)])
    """
    with Receiver() as collector:
        run_script(source, tmp_path, env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
        names = [event.event_name for event in collector.events()]
    assert (names.count("obsray.task.finished"), names.count("obsray.job.succeeded")) == (100, 1)
    history = obsray.events.open_history()
    assert (history.name_counts()["task.finished"], history.live, history.notes) == (100, False, [])


def test_a_killed_driver_and_one_that_exits_early_leave_nothing_running(cluster, tmp_path):
    source = """
        import sys, time, obsray
        obsray.init(address=sys.argv[1])
        ref = obsray.remote(lambda: time.sleep(600)).options(name=sys.argv[2]).remote()
        sys.stdin.read()
    """
    cluster.add_node(num_cpus=2)
    with (
        start_script(source, tmp_path, cluster.address, "killed", stdin=subprocess.PIPE) as killed,
        start_script(source, tmp_path, cluster.address, "left", stdin=subprocess.PIPE) as leaving,
    ):
        wait_until(lambda: [task.state for task in tasks("killed") + tasks("left")] == ["RUNNING"] * 2)
        killed.kill()
        leaving.stdin.close()
    wait_until(lambda: not any(task.open for task in tasks("killed") + tasks("left")))
    (lost,), (left,) = tasks("killed"), tasks("left")
    assert (lost.state, lost.reason, lost.inferred) == ("FAILED", "DRIVER_DIED", True)
    assert (left.state, left.reason, left.inferred) == ("CANCELLED", "JOB_ENDED", False)
    wait_until(lambda: not list(obsray.events.open_history().records("job", open=True)))
    jobs = {job.entity_id: job.state for job in obsray.events.open_history().records("job")}
    assert (jobs[lost.job_id], jobs[left.job_id]) == ("FAILED", "SUCCEEDED")


def test_a_task_that_dies_with_its_owners_node_has_one_inferred_ending(cluster, monkeypatch):
    @obsray.remote(resources={"far": 1})
    def inner():
        time.sleep(600)

    @obsray.remote(resources={"far": 1}, max_retries=0)
    def outer():
        return obsray.get(inner.remote())

    monkeypatch.setenv("OBSRAY_NODE_TIMEOUT", "4s")
    cluster.add_node(num_cpus=1)
    cluster.add_node(num_cpus=2, resources={"far": 2})
    obsray.init(address=cluster.address)
    ref = outer.remote()
    wait_until(lambda: [task.state for task in tasks("inner")] == ["RUNNING"])
    leaks.kill_all(
        processes_of(next(node for node in layout.running_nodes() if node.node_id != node.head.node_id))
    )
    with pytest.raises(obsray.exceptions.RayError):
        obsray.get(ref)

    wait_until(lambda: not tasks("inner")[0].open)
    obsray.shutdown()
    cluster.shutdown()
    (task,) = tasks("inner")
    assert (task.state, task.reason, task.inferred) == ("FAILED", "NODE_DIED", True)
    history = obsray.events.open_history()
    assert [e.name for e in history.events(entity_id=task.entity_id, severity="info")] == ["task.failed"]
    assert history.event(task.caused_by).name == "node.dead"


def test_a_driver_on_another_machine_reads_through_the_aggregator(cluster, tmp_path):
    source = """
        import obsray, obsray.events
        obsray.init(address="auto")
        @obsray.remote(resources={"far": 1})
        def look():
            obsray.events.emit("far.away")
            history = obsray.events.open_history()
            return history.folder, [e.name for e in history.events(entity="user")], "grpc" in sys.modules
        import sys
        print(obsray.get(look.remote()), len(list(obsray.events.query(name="task.finished"))))
    """
    cluster.add_node(num_cpus=1)
    far = {"OBSRAY_HOME": str(tmp_path / "far"), "OBSRAY_TOKEN": layout.clusters()[0].token()}
    run_cli("start", "--address", cluster.address, "--resources", '{"far": 1}', env=far)
    try:
        assert run_script(source, tmp_path, env=far).stdout == "(None, ['user.far.away'], False) 1\n"
    finally:
        run_cli("stop", env=far)
    elsewhere = {**far, "OBSRAY_HOME": str(tmp_path / "laptop")}
    (event,) = cli_json("events", "--entity", "user", "--address", cluster.address, env=elsewhere)
    assert event["name"] == "user.far.away"


def test_a_journal_that_cannot_grow_stops_no_task_and_leaves_a_gap(tmp_path):
    source = """
        import resource, time, obsray
        obsray.init(num_cpus=1)
        work = obsray.remote(lambda: 1)
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        obsray.get(work.remote())
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]))
        print(sum(obsray.get([work.remote() for _ in range(1000)])))
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        while obsray.events.emit("room.again") is None:
            time.sleep(0.05)
    """
    assert run_script(source, tmp_path).stdout == "1000\n"
    history = obsray.events.open_history()
    gaps, report = list(history.events(name="telemetry.gap")), history.audit()
    assert {gap.reason for gap in gaps} == {"NO_ROOM"}
    assert (
        sum(gap.attributes["count"] for gap in gaps) == report["lost"] == report["written"] - report["stored"]
    )
    assert history.name_counts()["user.room.again"] == 1
    assert list(history.records("task", open=True)) == []
