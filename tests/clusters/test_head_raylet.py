"""The head's raylet dies: its own work is lost, and nothing else."""

import os
import signal
import urllib.request

import pytest

import obsray
from obsray import serve
from obsray.cluster_utils import Cluster
from obsray.job_submission import JobStatus, JobSubmissionClient
from tests.support.clusters import here
from tests.support.programs import cli_json, run_cli, run_script
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

ON_HEAD = {"label_selector": {"obsray.io/head": "true"}, "num_cpus": 0}


@pytest.fixture(scope="module")
def shared(module_home):
    """This process is a driver on the second node."""
    made = Cluster(initialize_head=True)
    other = made.add_node(num_cpus=2, resources={"far": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("obsray.runtime.node.launch.nodes_at", lambda address: [other.info])
        made.connect()
    yield made
    made.shutdown()
    assert run_cli("audit").returncode == 0


def head_id():
    return next((node["NodeID"] for node in obsray.nodes() if node["Head"] and node["Alive"]), None)


def replace_raylet(cluster, victim="raylet"):
    old = head_id()
    os.kill(cluster.head_node.pid_of(victim), signal.SIGKILL)
    return old, wait_until(lambda: (new := head_id()) != old and new)


@obsray.remote
class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count, here()


@obsray.remote
def held(gate):
    gate.wait()
    return here()


@pytest.mark.parametrize(("victim", "words"), [("raylet", "SIGKILL"), ("fork-server", "fork server died")])
def test_only_its_own_work_is_lost(shared, tmp_path, victim, words):
    gate = Gate(tmp_path)
    far = Counter.options(resources={"far": 1}).remote()
    near = Counter.options(max_restarts=1, max_task_retries=1, **ON_HEAD).remote()
    obsray.get([far.add.remote(), near.add.remote()])
    retried, lost = (held.options(max_retries=n, **ON_HEAD).remote(gate) for n in (1, 0))
    gate.reached(2)

    old, new = replace_raylet(shared, victim)
    gate.open()

    assert obsray.get(retried) == new
    with pytest.raises(obsray.exceptions.RayError):
        obsray.get(lost)
    assert obsray.get(far.add.remote()) == (2, here())
    assert obsray.get(near.add.remote()) == (1, new)
    (why,) = cli_json("why", old)
    assert why["reason"] == "NODE_DIED" and words in why["summary"]
    assert [event.node_id for event in events("task.running", entity_id=retried.task_id().hex())] == [
        old,
        new,
    ]
    (status,) = cli_json("status")
    assert [each["node_id"] for each in status["processes"] if each["role"] == "gcs"] == [new]
    obsray.kill(far)


def test_the_gcs_may_die_with_it_and_new_drivers_join_the_fresh_one(shared, tmp_path):
    os.kill(shared.head_node.pid_of("gcs"), signal.SIGSTOP)
    gcs, old = shared.head_node.pid_of("gcs"), shared.head_node.folder.node_info(shared.head_node.node_id)
    os.kill(shared.head_node.pid_of("raylet"), signal.SIGKILL)
    wait_until(lambda: shared.head_node.folder.node_info(old.node_id).replacing_raylet)
    os.kill(gcs, signal.SIGKILL)
    program = """
        import sys, obsray
        obsray.init("auto")
        loaded = obsray.remote(num_cpus=0, label_selector={"obsray.io/head": "true"})(lambda: "grpc" in sys.modules)
        print(obsray.get_runtime_context().get_node_id(), obsray.get(loaded.remote()))
    """
    assert run_script(program, tmp_path).stdout.split() == [head_id(), "False"]
    assert head_id() != old.raylet_id


def test_serve_answers_throughout_and_its_controller_comes_back(shared):
    @serve.deployment(ray_actor_options={"resources": {"far": 0.1}, "num_cpus": 0})
    def pid():
        return os.getpid()

    def ask(node_id):
        with urllib.request.urlopen(serve.api.proxy_urls()[node_id], timeout=60) as answer:
            return int(answer.read())

    serve.start(http_options={"port": 0})
    handle = serve.run(pid.bind())
    before = ask(here())
    _, new = replace_raylet(shared)
    assert handle.remote().result() == ask(here()) == before
    wait_until(lambda: new in serve.api.proxy_urls())
    assert ask(new) == before
    serve.shutdown()


@pytest.mark.parametrize("resources", [None, {"far": 0.1}])
def test_a_submitted_job_that_has_no_driver_on_the_head_goes_on(shared, tmp_path, resources):
    client = JobSubmissionClient(shared.address)
    command = f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo after"
    job = client.submit_job(entrypoint=command, entrypoint_resources=resources)
    wait_until(lambda: client.get_job_logs(job))
    replace_raylet(shared)
    (tmp_path / "go").touch()
    wait_until(lambda: client.get_job_status(job).is_terminal())
    assert (client.get_job_status(job), client.get_job_logs(job)) == (JobStatus.SUCCEEDED, "before\nafter\n")
    wait_until(lambda: obsray.available_resources().get("far") == 1)
