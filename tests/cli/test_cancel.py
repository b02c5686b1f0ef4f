"""`obsray cancel`, against a cluster that several people use."""

import ctypes
import subprocess
import sys
import time

import pytest

import obsray
from obsray.cluster_utils import Cluster
from obsray.exceptions import ActorDiedError, TaskCancelledError
from obsray.job_submission import JobSubmissionClient
from tests.support.programs import cli_json, run_cli, start_script, write_script
from tests.support.runtime import events, events_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")

ADA = {"OBSRAY_USER": "ada"}
WAITING_DRIVER = """
    import sys, time, obsray
    obsray.init("auto")
    keeper = obsray.remote(type("Keeper", (), {})).remote()
    obsray.get(keeper.__ray_ready__.remote())
    ref = obsray.remote(lambda: time.sleep(600)).options(name=sys.argv[1], num_cpus=0).remote()
    print(obsray.get_runtime_context().get_job_id())
    obsray.get(ref)
"""


@pytest.fixture(scope="module")
def runtime(module_home):
    cluster = Cluster(True, head_node_args={"num_cpus": 4, "remote_drivers": True})
    yield obsray.init(cluster.address)
    cluster.shutdown()


def sleeper(label, **options):
    return obsray.remote(lambda *_: time.sleep(600)).options(name=label, **options)


def napper():
    return obsray.remote(type("Napper", (), {"nap": lambda _: time.sleep(600)}))


def refused(*arguments, status=1):
    done = run_cli("cancel", *arguments, check=False)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (status, "", 1), done
    return done.stderr


def until_running(label, count=1):
    wait_until(lambda: len(events("task.running", label=label)) >= count)


def test_a_label_cancels_queued_dependent_running_and_nested_tasks_and_no_others():
    other = sleeper("other", num_cpus=0).remote()
    shard = sleeper("shard", num_cpus=2)
    refs = [shard.remote() for _ in range(50)]
    refs.append(shard.remote(refs[0]))
    nested = (
        obsray.remote(lambda: obsray.wait([shard.options(num_cpus=0).remote()])).options(num_cpus=0).remote()
    )
    until_running("shard", 3)

    (answer,) = cli_json("cancel", "shard", env=ADA)
    assert (answer["cancelled"], answer["cancelled_by"]) == (52, "ada")
    for ref in refs:
        with pytest.raises(TaskCancelledError, match="cancelled by ada"):
            obsray.get(ref, timeout=0)
    obsray.get(nested)
    assert [event.attributes["cancelled_by"] for event in events("task.cancelled", label="shard")] == [
        "ada"
    ] * 52
    assert "ada ran `obsray cancel`" in obsray.why(refs[0]).summary
    assert events_of(other, "task.cancelled") == []
    assert "nothing to cancel" in refused("shard")
    assert "has ended already, as CANCELLED" in refused(refs[0].task_id().hex())
    obsray.cancel(other)


def test_a_task_that_holds_the_gil_is_killed_and_not_retried(tmp_path):
    def stuck():
        mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

    ref = obsray.remote(stuck).remote()
    until_running("stuck")
    assert (
        "Cancelled task" in run_cli("cancel", ref.task_id().hex().upper(), "--grace", "0.1", env=ADA).stdout
    )
    with pytest.raises(TaskCancelledError, match="by ada"):
        obsray.get(ref)
    assert {event.attempt for event in events_of(ref)} == {0}


def test_a_call_that_cannot_be_interrupted_points_to_its_actor_which_is_then_not_restarted():
    actors = [napper().options(max_restarts=-1).remote() for _ in range(2)]
    running, queued = (actors[0].nap.remote() for _ in range(2))
    until_running("Napper.nap")
    done = run_cli("cancel", "Napper.nap", env=ADA, check=False)
    assert (done.returncode, "Cancelled 1 task" in done.stdout) == (1, True)
    assert f"cancel its actor: {actors[0]._actor_id.hex()[:8]}" in done.stderr
    with pytest.raises(TaskCancelledError):
        obsray.get(queued)

    assert "Nothing was cancelled" in refused("Napper")
    run_cli("cancel", actors[0]._actor_id.hex(), env=ADA)
    with pytest.raises(TaskCancelledError):
        obsray.get(running)
    with pytest.raises(ActorDiedError, match="cancelled by ada"):
        obsray.get(actors[0].nap.remote())
    answer = obsray.why(actors[0])
    assert (answer.state, answer.reason, "ada ran" in answer.summary) == ("DEAD", "CANCELLED", True)
    assert obsray.get(actors[1].__ray_ready__.remote())


def test_a_label_of_two_jobs_needs_a_choice_and_a_cancelled_driver_is_told(tmp_path):
    mine = sleeper("train", num_cpus=0).remote()
    with start_script(WAITING_DRIVER, tmp_path, "train", stderr=subprocess.PIPE) as driver:
        job_id = driver.stdout.readline().strip()
        until_running("train", 2)
        assert f"1 task of job {job_id}" in refused("train")
        run_cli("cancel", "train", "--job", obsray.get_runtime_context().get_job_id())
        with pytest.raises(TaskCancelledError):
            obsray.get(mine)
        assert driver.poll() is None

        run_cli("cancel", job_id, env=ADA)
        assert f"RaySystemError: job {job_id} was cancelled by ada" in driver.communicate(timeout=60)[1]
    for name in ("job.stopped", "actor.dead", "task.cancelled"):
        (ending,) = events(name, job=job_id)
        assert (ending.reason, ending.attributes["cancelled_by"]) == ("CANCELLED", "ada")
        assert "ada" in obsray.why(ending.entity_id).summary
    wait_until(lambda: len(events("worker.dead", job=job_id)) == len(events("worker.alive", job=job_id)))


def test_a_submitted_job_is_stopped_with_its_driver(runtime, tmp_path):
    client = JobSubmissionClient(f"http://{runtime.dashboard_url}")
    script = write_script(WAITING_DRIVER.replace('"auto"', ""), tmp_path)
    client.submit_job(entrypoint=f"{sys.executable} {script} epoch", submission_id="nightly")
    until_running("epoch")
    run_cli("cancel", "nightly", env=ADA)
    assert client.get_job_status("nightly") == "STOPPED"

    def stopped():
        return [event for event in events("job.stopped") if event.label in ("nightly", script.name)]

    wait_until(lambda: len(stopped()) == 2)
    assert {(event.reason, event.attributes["cancelled_by"]) for event in stopped()} == {("CANCELLED", "ada")}
    assert "cancelled by ada" in obsray.why("nightly").summary


def test_what_cannot_be_cancelled_gets_one_line(runtime):
    assert "has the id or label" in refused("no_such_label")
    assert "Name a task, an actor or a job" in refused(runtime["node_id"])
    assert "give an id or a label" in refused(" ", status=2)
    assert "not a duration" in refused("x", "--grace", "soon", status=2)


def test_a_word_that_happens_to_begin_an_id_cancels_nothing():
    ref = sleeper("precious", num_cpus=0).remote()
    until_running("precious")
    task_id = ref.task_id().hex()
    assert f"If you mean task precious, give {task_id[:8]}" in refused(task_id[:7])
    assert "Cancelled task" in run_cli("cancel", task_id[:8]).stdout


def test_a_remote_drivers_calls_time_out_and_it_hears_that_its_job_was_cancelled(runtime, tmp_path):
    source = """
        import sys, time, obsray
        obsray.init(sys.argv[1])
        nap = obsray.remote(time.sleep).options(name="far", num_cpus=0, max_retries=0)
        for limit in (0.1, None, None):
            try:
                obsray.get(nap.options(timeout_s=limit).remote(600))
            except obsray.exceptions.RayError as error:
                print(type(error).__name__, "ada" in str(error))
    """
    with start_script(source, tmp_path, f"ray://{runtime['address']}") as driver:
        until_running("far", 2)
        (answer,) = cli_json("cancel", "far", env=ADA)
        until_running("far", 3)
        run_cli("cancel", answer["job_id"], env=ADA)
        lines = driver.communicate(timeout=60)[0].splitlines()
    assert lines[0] == "TaskTimeoutError False"
    assert lines[1:] == ["RayTaskError(TaskCancelledError) True", "RaySystemError True"]
