"""A history that outlives its head, with real processes, a real PostgreSQL and a real S3 server."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.parse
import urllib.request

import pytest

import obsray
import obsray.util.state
from obsray.base.layout import ClusterFolder
from obsray.history.archive import progress
from obsray.history.writing.succession import CURSORS_PER_EPOCH
from tests.support import heads, s3
from tests.support.programs import Program, cli_json, run_cli, run_script
from tests.support.waiting import wait_until

database, machines, s3_server = heads.database, heads.machines, s3.s3_server
pytestmark = pytest.mark.timeout(400)

SCRIPT = """
    import os
    import time

    import obsray

    @obsray.remote
    def spin(number):
        print(f"line {number} {os.environ.get('OBSRAY_ARCHIVE')}")
        until = time.process_time() + 0.1
        while time.process_time() < until:
            pass
        return 1 / number

    obsray.init(num_cpus=1)
    obsray.wait([spin.options(max_retries=0).remote(number) for number in range(3)], num_returns=3)
"""


@pytest.fixture(scope="module")
def warm_bucket(s3_server):
    return s3_server.new_bucket(warm=True)


@pytest.fixture
def bucket(warm_bucket, tmp_path):
    """With a prefix of this test's own."""
    return f"{warm_bucket}/{tmp_path.name}"


@pytest.fixture
def connect(monkeypatch):
    def init(machine, address):
        for name, value in machine.env.items():
            monkeypatch.setenv(name, value)
        obsray.init(address)

    yield init
    obsray.shutdown()


def work(label, count=20):
    """The ids of some tasks that have run on the node."""
    function = obsray.remote(resources={"node": 1})(lambda: None).options(name=label)
    refs = [function.remote() for _ in range(count)]
    obsray.get(refs, timeout=120)
    return {ref.task_id().hex() for ref in refs}


def folder_of(machine):
    return ClusterFolder(machine.home / machine.node.head.cluster_id)


def audit_of(machine, *args):
    return json.loads(machine.cli("audit", "--format", "json", *args, check=False).stdout)


def await_upload(head):
    cursor = head.json("events", "--limit", "1")[-1]["cursor"]
    wait_until(lambda: (done := progress.load(folder_of(head))) and done.cursors.get("events", 0) >= cursor)


def fetch(url, opener=None):
    with (opener or urllib.request.build_opener(urllib.request.ProxyHandler({}))).open(url) as answer:
        return answer.read().decode()


def test_any_machine_reads_the_archive_and_the_login_is_nowhere(s3_server, bucket, tmp_path):
    secret = s3_server.environment["AWS_SECRET_ACCESS_KEY"]
    url = f"s3://test-key:{secret}@{bucket}/runs?endpoint_override=127.0.0.1:{s3_server.port}&scheme=http"
    env = {
        "OBSRAY_ARCHIVE": url,
        "AWS_SECRET_ACCESS_KEY": "not-the-one",
        "OBSRAY_HOME": str(tmp_path / "head"),
    }
    script = tmp_path / "job.py"
    script.write_text(textwrap.dedent(SCRIPT))
    for _ in range(2):
        ran = subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, text=True)
        assert ran.returncode == 0 and "archive" not in ran.stderr and secret not in ran.stdout + ran.stderr
    own, events = cli_json("audit", env=env)[0], cli_json("events", env=env)
    assert own["archive"]["settled"] and own["archive"]["name"].startswith(f"s3://{bucket}/runs?")
    assert not any(
        secret.encode() in path.read_bytes() for path in (tmp_path / "head").rglob("*") if path.is_file()
    )
    assert secret not in json.dumps(events)

    env["OBSRAY_HOME"] = str(tmp_path / "laptop")
    listed = cli_json("list", "clusters", env=env)
    assert [(each["state"], each["reason"]) for each in listed] == [("ENDED", "SHUTDOWN")] * 2
    assert cli_json("events", "--cluster", listed[1]["cluster_id"][:6], env=env) == events
    assert cli_json("audit", env=env) == [{**own, "archive": None}]
    assert "ZeroDivisionError" in run_cli("why", env=env, check=False).stdout
    assert cli_json("sql", "select count(*) as n from tasks where label like '%spin'", env=env) == [{"n": 3}]
    assert "spin" in run_cli("profile", env=env).stdout and "spin" in run_cli("diff", env=env).stdout
    assert "line 2 None" in run_cli("logs", env=env).stdout
    run_cli("report", "-o", tmp_path / "report.html", env=env)
    run_cli("export", "--to", f"file://{tmp_path}/replay.jsonl", env=env)
    assert "task.failed" in (tmp_path / "replay.jsonl").read_text()

    command = [sys.executable, "-m", "obsray", "dashboard", "--port", "0"]
    with Program(command, env=os.environ | env, stdout=subprocess.PIPE, text=True) as dashboard:
        link = dashboard.stdout.readline().strip()
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        )
        root, other = link.partition("/?")[0], listed[0]["cluster_id"]
        assert "job.py" in fetch(link, opener) and other in fetch(f"{root}/clusters", opener)
        assert "spin" in fetch(f"{root}/cluster/{other}/tasks", opener)
        query = urllib.parse.quote("select count(*) * 41 * 101 from tasks")
        assert "12,423" in (page := fetch(f"{root}/sql?query={query}", opener)) or "12423" in page
        dashboard.kill()


def test_an_archive_that_hangs_is_owed_and_paid_later(s3_server, bucket, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        away = f"s3://{bucket}?endpoint_override=http://127.0.0.1:{silent.getsockname()[1]}"
        ran = run_script(SCRIPT, tmp_path, env={"OBSRAY_ARCHIVE": away})
    assert "The archive is still owed" in ran.stderr and "obsray export --cluster" in ran.stderr
    (audit,) = cli_json("audit")
    assert audit["archive"]["owed"]["events"] == audit["stored"] and not audit["archive"]["up"]
    refused = run_cli("export", check=False)
    assert refused.returncode == 1 and "still owed" in refused.stdout
    assert "left out" in run_cli("list", "clusters", env={"OBSRAY_ARCHIVE": away}).stderr
    env = {"OBSRAY_ARCHIVE": f"s3://{bucket}"}
    assert "uploaded" in run_cli("export", env=env).stdout and "sent everything" in run_cli("audit").stdout
    assert cli_json("events", env={**env, "OBSRAY_HOME": str(tmp_path / "laptop")}) == cli_json("events")


class Cluster:
    """Two heads and a node, each on a machine of its own, with this process as a driver on the node."""

    def __init__(self, machines, database, connect, **variables):
        self.first, self.second = (machines(name, **variables) for name in ("first", "second"))
        self.node, self.reader = machines("node"), machines("reader", **variables)
        for head in (self.first, self.second):
            head.start_head("--state", database.url if head is self.second else database.fresh(), cpus=0)
        self.addresses = f"{self.first.address},{self.second.address}"
        self.node.start("--address", self.addresses, "--resources", '{"node": 10}')
        self.lost_id = self.first.node.node_id
        connect(self.node, self.addresses)

    def await_takeover(self):
        wait_until(lambda: not self.second.node.standby and self.second.node.raylet_address, 120)

    def end(self):
        obsray.shutdown()
        self.node.cli("stop")
        self.second.cli("stop")


@contextlib.contextmanager
def following(machine, *args):
    command = [
        sys.executable,
        "-m",
        "obsray",
        "events",
        "--follow",
        "--since",
        "1h",
        "--name",
        "task.finished",
    ]
    with Program(
        [*command, "--format", "json", *args], env=os.environ | machine.env, stdout=subprocess.PIPE
    ) as run:
        yield lambda count: [json.loads(run.stdout.readline()) for _ in range(count)]
        run.kill()


def assert_whole(cluster, tasks):
    audit, events = audit_of(cluster.reader), cluster.reader.json("events")
    assert audit["written"] == audit["stored"] == len(events) == len({event["id"] for event in events})
    assert (audit["lost"], audit["missing_heads"], audit["ended"]) == (0, [], "SHUTDOWN")
    assert {writer["node_id"] for writer in audit["unsealed_writers"]} <= {cluster.lost_id}
    assert {event["entity_id"] for event in events if event["name"] == "task.finished"} == tasks
    assert sum(event["name"] == "node.alive" for event in events) == 3
    return events


def test_a_new_head_carries_on_the_history_its_sinks_and_its_followers(
    s3_server, bucket, database, machines, connect, tmp_path
):
    sink = tmp_path / "sink.jsonl"
    variables = {"OBSRAY_ARCHIVE": f"s3://{bucket}", "OBSRAY_EXPORTERS": f"file://{sink}"}
    cluster = Cluster(machines, database, connect, **variables)
    first, early = cluster.first, work("early", 300)

    def delivered():
        lines = [json.loads(line) for line in sink.read_text().split("\n")[:-1]] if sink.exists() else []
        return [line["entity_id"] for line in lines if line.get("name") == "task.finished"]

    with following(cluster.node) as on_node, following(first) as on_head:
        wait_until(lambda: len(delivered()) == len(early))
        # The archive knows of a process from its first record. The aggregator's first are rows of metrics.
        wait_until(lambda: obsray.events.open_history().snapshot.count("metrics"))
        obsray.events.emit("after_the_sink")
        await_upload(first)
        os.kill(first.pid_of("archiver"), signal.SIGSTOP)
        unarchived = work("unarchived", 300)
        seen = [read(600) for read in (on_node, on_head)]
        first.kill()
        first.wipe()
        cluster.await_takeover()
        late = work("late")
        for before, read in zip(seen, (on_node, on_head), strict=True):
            after = read(len(late))
            assert {event["entity_id"] for event in after} == late
            assert after[0]["cursor"] > max(CURSORS_PER_EPOCH, before[-1]["cursor"])
    assert len(list(obsray.events.query(name="task.finished"))) == 620
    unknown = wait_until(lambda: audit_of(cluster.second)["unsealed_writers"])
    assert {"raylet", "aggregator"} <= {writer["source"] for writer in unknown}
    cluster.end()
    events = assert_whole(cluster, early | unarchived | late)
    (continued,) = (event for event in events if event["name"] == "telemetry.history_continued")
    assert continued["attributes"] == {"epoch": 2, "source": "archive", "withdrawn": 0}
    assert set(delivered()) == early | unarchived | late
    assert sum(task in early for task in delivered()) == len(early)
    (account,) = audit_of(cluster.reader)["sinks"]
    assert account["waiting"] == 0 and account["stored"] == len(events)
    assert not list(cluster.node.home.glob("*/journals/*/*"))


def test_a_takeover_does_not_wait_for_an_archive_that_is_away(database, machines, connect, tmp_path):
    archive, aside = tmp_path / "archive", tmp_path / "aside"
    cluster = Cluster(machines, database, connect, OBSRAY_ARCHIVE=str(archive / "mount"))
    first, second, early = cluster.first, cluster.second, work("early", 300)
    await_upload(first)
    first.pause()
    archive.rename(aside)
    archive.write_text("not a folder")
    cluster.await_takeover()
    during = work("during")
    assert {event.entity_id for event in obsray.events.query(label="during")} == during
    wait_until(lambda: second.json("events", "--name", "telemetry.archive_down"))
    audit = audit_of(second)
    assert audit["missing_heads"] == [1] and audit["archive"]["owed"]["events"] and not audit["archive"]["up"]
    assert "OBSRAY_ARCHIVE" in second.cli("why", check=False).stdout
    assert "\nobsray_archive_up 0" in fetch(second.node.head.metrics_url)

    archive.unlink()
    aside.rename(archive)
    wait_until(lambda: audit_of(second)["missing_heads"] == [])
    first.wake()
    wait_until(first.has_ended)
    late = work("late")
    assert "\nobsray_archive_up 1" in wait_until(lambda: fetch(second.node.head.metrics_url))
    cluster.end()
    events = assert_whole(cluster, early | during | late)
    assert (
        first.json("events") == events
    )  # The old head's machine reads the archive, which is ahead of its disk.


def test_without_an_archive_the_new_head_says_what_is_missing(database, machines, connect):
    import psycopg

    cluster = Cluster(machines, database, connect)

    @obsray.remote(num_cpus=0, resources={"node": 1})
    class Old:
        def ping(self):
            return 1

    actor = Old.options(name="old").remote()
    group = obsray.util.placement_group([{"node": 1}])
    obsray.get([actor.ping.remote(), group.ready()])
    for _ in range(
        150
    ):  # Enough events for the GCS's first journal file to go, and the database's copy with it.
        obsray.util.remove_placement_group(obsray.util.placement_group([{"node": 0.1}]))
    work("early", 300)
    obsray.events.flush()
    with psycopg.connect(database.url, autocommit=True) as connection:
        wait_until(lambda: connection.execute("select min(number) from obsray_events").fetchone()[0] > 10)
    cluster.first.kill()
    cluster.first.wipe()
    cluster.await_takeover()
    late = work("late")
    assert {event.entity_id for event in obsray.events.query(label="late")} == late
    (listed,) = wait_until(lambda: cluster.second.json("list", "actors"))
    assert (listed["state"], listed["attributes"]["name"], listed["inferred"]) == ("ALIVE", "old", True)
    for kind, state, count in (
        ("nodes", "ALIVE", 2),
        ("jobs", "RUNNING", 1),
        ("placement-groups", "CREATED", 1),
    ):
        assert sum(each["state"] == state for each in cluster.second.json("list", kind)) == count
    assert "is alive on node" in cluster.second.cli("why", "old").stdout
    assert [each.state for each in obsray.util.state.list_actors()] == ["ALIVE"]
    said = cluster.second.cli("audit", check=False)
    assert said.returncode == 1 and "head number 1" in said.stdout and "1 earlier head" in said.stderr
    audit, gaps = audit_of(cluster.second), cluster.second.json("events", "--name", "telemetry.gap")
    assert audit["written"] == audit["stored"] + audit["pending"] + audit["lost"]
    assert {gap["reason"] for gap in gaps} == {"HEAD_LOST"} and "no OBSRAY_ARCHIVE" in gaps[0]["message"]
    assert sum(gap["attributes"]["count"] for gap in gaps) == audit["lost"] > 0


def test_a_resumed_head_carries_on_from_its_own_disk(machines, connect, tmp_path):
    variables = {"OBSRAY_ARCHIVE": str(tmp_path / "archive")}
    head, node, reader = machines("head", **variables), machines("node"), machines("reader", **variables)
    head.start_head(cpus=0)
    node.start("--address", head.address, "--resources", '{"node": 10}')
    connect(node, head.address)
    early = work("early")
    await_upload(head)
    head.kill()
    assert head.json("events", "--reason", "CLUSTER_LOST")
    head.start("--head", "--resume")
    late = work("late")
    obsray.shutdown()
    node.cli("stop")
    head.cli("stop")
    events = reader.json("events")
    assert {event["entity_id"] for event in events if event["name"] == "task.finished"} == early | late
    assert not [event for event in events if event["reason"] == "CLUSTER_LOST"]
    assert "Nothing is lost" in reader.cli("audit").stdout
