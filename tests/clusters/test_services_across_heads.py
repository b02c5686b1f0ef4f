"""Serve, submitted jobs, the autoscaler and notifications, when one head follows another."""

import urllib.request

import pytest

from obsray.job_submission import JobSubmissionClient
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import ClusterState, GetClusterState
from tests.support import heads as support
from tests.support.heads import TOKEN
from tests.support.ports import free_port
from tests.support.receiver import receiving
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)
database, machines = support.database, support.machines

APPLICATION = """
import os
from obsray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0, "resources": {"far": 0.1}})
def pid():
    return os.getpid()

app = pid.bind()
"""
CLUSTER = """
cluster_name: lasting
provider: {type: local}
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  small: {resources: {CPU: 1, object_store_memory: 50000000}, min_workers: 1, max_workers: 2}
"""


@pytest.fixture(params=["takeover", "resume"])
def heads(request, machines, tmp_path, monkeypatch):
    """A way to start the first head, and one to lose it. After a takeover, that head's disk is gone too."""
    monkeypatch.setenv("OBSRAY_TOKEN", TOKEN)
    monkeypatch.setenv("OBSRAY_HEAD_LEASE", "2s")
    monkeypatch.setenv("OBSRAY_ARCHIVE", str(tmp_path / "archive"))
    shared = request.param == "takeover"
    state = {"OBSRAY_STATE": request.getfixturevalue("database").fresh()} if shared else {}

    class Heads:
        first, second = machines("first", **state), machines("second" if shared else "first", **state)
        is_shared = shared

        def start(self, *args):
            self.first.start_head(*args, cpus=0)
            self.url, self.address = self.first.node.head.dashboard_url, self.first.address
            if shared:
                port = free_port()
                self.second.start("--head", "--port", free_port(), "--dashboard-port", port, *args, cpus=0)
                self.url += f",http://127.0.0.1:{port}"
                self.address += f",{self.second.address}"

        def replace_the_first(self):
            if shared:
                self.first.wipe()
            else:
                self.second.start("--head", "--resume")

        def nodes(self):
            with GcsClient(self.address, TOKEN, 60) as gcs:
                return [status.view for status in gcs.call(GetClusterState(), ClusterState).nodes]

    return Heads()


def fetch(url):
    with urllib.request.urlopen(url, timeout=60) as answer:
        return int(answer.read())


def test_jobs_say_what_became_of_them_and_serve_answers_throughout(heads, machines, tmp_path):
    heads.start()
    worker = machines("worker")
    worker.start("--address", heads.address, "--host", "127.0.0.2", "--resources", '{"far": 1}')
    (code := tmp_path / "code").mkdir()
    (code / "lasting.py").write_text(APPLICATION)
    (code / "serve.yaml").write_text(
        "{http_options: {port: 0}, applications: [{import_path: 'lasting:app'}]}"
    )
    worker.cli(
        "serve", "deploy", code / "serve.yaml", "--address", heads.address, "--working-dir", code, cwd=code
    )
    client = JobSubmissionClient(heads.url)

    def proxy_of(machine):
        proxy = client._json("GET", "/api/serve/applications/")["proxies"].get(machine.node.raylet_id, {})
        return proxy.get("status") == "HEALTHY" and proxy["url"]

    def submit(name, then="", **options):
        command = f"echo {name} | tee -a {tmp_path}/began; {then}"
        client.submit_job(entrypoint=command, submission_id=name, **options)

    def ending_of(name):
        return "".join(client.follow_job_logs(name)), client.get_job_status(name)

    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo on"
    submit("ended")
    submit("deleted")
    submit("on-the-head", wait)
    submit("elsewhere", wait, entrypoint_resources={"far": 0.1})
    submit("waiting", "ls lasting.py", entrypoint_resources={"late": 1}, runtime_env={"working_dir": code})
    assert (
        ending_of("ended") == ("ended\n", "SUCCEEDED")
        and ending_of("deleted")
        and client.delete_job("deleted")
    )
    wait_until(lambda: client.get_job_logs("on-the-head") and client.get_job_logs("elsewhere"))
    follower = client.follow_job_logs("elsewhere")
    assert next(follower) == "elsewhere\n"
    url = wait_until(lambda: proxy_of(worker))
    replica = fetch(url)

    heads.first.kill()
    assert fetch(url) == replica
    heads.replace_the_first()
    (tmp_path / "go").touch()

    assert "".join(follower) == "on\n"
    assert ending_of("elsewhere") == ("elsewhere\non\n", "SUCCEEDED")
    assert ending_of("ended") == ("ended\n", "SUCCEEDED")
    lost = client.get_job_info("on-the-head")
    assert lost.status == "FAILED" and "ran on the head" in lost.message
    (why,) = heads.second.json("why", "on-the-head")
    assert why["reason"] == "NODE_DIED" and "has not been run again" in why["summary"]
    assert client.get_job_status("waiting") == "PENDING"
    machines("late").start("--address", heads.address, "--resources", '{"late": 1}')
    assert ending_of("waiting") == ("waiting\nlasting.py\n", "SUCCEEDED")
    names = ["elsewhere", "ended", "on-the-head", "waiting"]
    assert sorted(filter(None, (job.submission_id for job in client.list_jobs()))) == names
    assert sorted((tmp_path / "began").read_text().split()) == ["deleted", *names]
    assert fetch(wait_until(lambda: proxy_of(heads.second))) == replica


def test_the_autoscaler_keeps_its_nodes_and_nobody_is_told_twice(heads, tmp_path, request):
    request.addfinalizer(lambda: [machine.cli("stop") for machine in (heads.first, heads.second)])
    (file := tmp_path / "cluster.yaml").write_text(CLUSTER)

    def workers():
        return [view.node_id for view in heads.nodes() if not view.head and view.state != "DEAD"]

    def fail(name):
        client.submit_job(entrypoint=f"echo {name}; exit 3", submission_id=name)
        wait_until(lambda: any(name in post["message"] for post in server.posts["/hook"]))

    def kill_all_but_the_workers():
        spared = [each for each in heads.first.processes() if "--block" in each.cmdline()]
        spared += [child for each in spared for child in each.children(recursive=True)]
        everyone = heads.first.processes
        heads.first.processes = lambda: [each for each in everyone() if each not in spared]
        heads.first.kill()
        if heads.is_shared:  # Its node has its files in that home, so only the head's own are deleted.
            heads.first.wipe = lambda: [
                path.unlink() for path in heads.first.home.glob(".private/*/machines/*")
            ]

    with receiving() as server:
        for machine in (heads.first, heads.second):
            machine.env |= {
                "OBSRAY_NOTIFY": f"json://{server.address}/hook",
                "OBSRAY_AUTOSCALER_INTERVAL": "200ms",
            }
        heads.start("--autoscaling-config", file)
        client = JobSubmissionClient(heads.url)
        before = wait_until(workers)
        fail("earlier")
        wait_until(lambda: heads.first.json("events", "--name", "telemetry.notified"))
        kill_all_but_the_workers()
        heads.replace_the_first()
        fail("later")
    assert sum("earlier" in post["message"] for post in server.posts["/hook"]) == 1
    assert len(heads.second.json("events", "--name", "autoscaler.running")) == 2
    assert len(heads.second.json("events", "--name", "autoscaler.scaled_up")) == 1
    assert workers() == before
