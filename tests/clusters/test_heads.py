"""A cluster that outlives its head: by `--resume` from SQLite, and by a standby with PostgreSQL."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

import obsray
from obsray.base import layout
from obsray.experimental import internal_kv
from tests.clusters.test_security import certify
from tests.support import heads
from tests.support.heads import PASSWORD, TOKEN
from tests.support.ports import free_port
from tests.support.programs import start_script
from tests.support.waiting import wait_until

database, machines = heads.database, heads.machines
pytestmark = pytest.mark.timeout(300)
ON_NODE = ("--resources", '{"node": 10}')
ON_HEAD = ("--resources", '{"head": 10}')


def counter(**options):
    @obsray.remote(num_cpus=0)
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    return Counter.options(**options).remote()


def add(actor):
    return obsray.get(actor.add.remote(), timeout=120)


@pytest.fixture
def connect(monkeypatch):
    def init(machine, address, **options):
        for name, value in machine.env.items():
            monkeypatch.setenv(name, value)
        obsray.init(address, namespace="test", **options)

    yield init
    obsray.shutdown()


def health(port, path="/healthz/active"):
    try:
        return (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"http://127.0.0.1:{port}{path}")
            .status
        )
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def named(machine, name):
    return machine.json("events", "--name", name)


def test_a_resumed_head_carries_the_cluster_on(machines, connect, tmp_path):
    head, node, neighbour = machines("head"), machines("node"), machines("head")
    head.start_head(*ON_HEAD)
    node.start("--address", head.address, *ON_NODE)
    neighbour.start("--address", head.address)
    before = head.node.head
    assert "still running" in head.cli("start", "--head", "--resume", check=False).stderr
    connect(node, head.address)
    kept = counter(resources={"node": 1})
    restarting = counter(resources={"head": 1}, name="again", lifetime="detached", max_restarts=1)
    once = counter(resources={"head": 1}, name="once", lifetime="detached")
    assert [add(kept), add(restarting), add(once)] == [1, 1, 1]
    internal_kv._internal_kv_put(b"key", b"value")
    source = "import obsray, signal; obsray.init('auto'); print('up'); signal.pause()"
    with start_script(source, tmp_path, env=head.env) as driver:
        assert driver.stdout.readline() == "up\n"
        neighbour.kill()
        head.kill()
        driver.kill()
    assert add(kept) == 2
    new = counter(resources={"node": 1})
    head.cli("why")  # A reader takes the cluster for lost, and the next head must put that right.

    head.start("--head", "--resume")
    after = head.node.head
    assert (after.cluster_id, after.address, after.dashboard_url) == (
        before.cluster_id,
        before.address,
        before.dashboard_url,
    )
    assert [add(kept), add(new), add(obsray.get_actor("again"))] == [3, 1, 1]
    with pytest.raises(obsray.exceptions.RayActorError):
        add(once)
    assert internal_kv._internal_kv_get(b"key") == b"value"
    assert sorted(each["Alive"] for each in obsray.nodes()) == [False, False, True, True]
    assert node.node.head.aggregator_address == after.aggregator_address
    (resumed,) = named(head, "head.resumed")
    assert resumed["attributes"]["cause"] == "HEAD_DIED" and resumed["attributes"]["seconds"] > 0
    assert sorted(job["state"] for job in head.json("list", "jobs")) == ["FAILED", "RUNNING"]
    assert "lost its processes" in head.cli("why", "head").stdout
    assert "lost its processes" in head.cli("why", "once").stdout
    assert sorted(each["state"] for each in head.json("list", "actors")) == [
        "ALIVE",
        "ALIVE",
        "ALIVE",
        "DEAD",
    ]

    obsray.shutdown()
    head.cli("stop")
    wait_until(node.has_ended)
    assert "was shut down" in head.cli("start", "--head", "--resume", check=False).stderr


def test_jobs_that_end_without_a_head_are_recorded_as_they_ended(machines, tmp_path):
    head, node, laptop = machines("head"), machines("node"), machines("laptop")
    head.start_head()
    node.start("--address", head.address, *ON_NODE)
    go, done, lines = tmp_path / "go", tmp_path / "done", 100_000  # More than a pipe holds.
    command = f"echo up; until [ -e {go} ]; do sleep 0.1; done; seq {lines}; touch {done}"
    options = ("--no-wait", "--submission-id", "chatty", "--entrypoint-resources", '{"node": 1}')
    head.cli("job", "submit", *options, "--", command)
    wait_until(lambda: head.cli("job", "logs", "chatty").stdout)
    source = f"""
import os, time, obsray
from obsray.runtime.session import driver
obsray.init({head.address!r})
print(obsray.get_runtime_context().get_job_id())
while not os.path.exists({str(go)!r}):
    time.sleep(0.1)
driver._FINISH_SECONDS = 3.0
"""
    with start_script(source, tmp_path, env=laptop.env) as driver:
        job_id = driver.stdout.readline().strip()
        head.kill()
        go.touch()
        assert driver.wait() == 0
    wait_until(done.exists)
    for command in ("status", "why"):
        assert "--resume" in head.cli(command, check=False).stderr
    head.start("--head", "--resume")
    wait_until(lambda: not layout.running_nodes(laptop.home))
    assert head.cli("job", "logs", "chatty", "--follow").stdout.split() == [
        "up",
        *map(str, range(1, lines + 1)),
    ]
    (resumed,) = named(head, "head.resumed")
    succeeded = named(head, "job.succeeded")
    ours = [each for each in succeeded if each["entity_id"] == job_id or each["label"] == "chatty"]
    running = [each for each in named(head, "job.running") if each["label"] == "chatty"]
    assert len(ours) == 2 and all(each["time"] < resumed["time"] for each in [*ours, *running])
    assert named(head, "job.failed") == []
    assert "resources of" not in head.cli("why").stdout
    head.cli("audit")
    head.cli("stop")
    assert "--resume" not in head.cli("status", check=False).stderr + head.cli("why").stderr


def test_a_head_without_the_tls_of_its_cluster_is_refused(database, machines, tmp_path):
    url, plain = database.fresh(), machines("plain")
    secure = machines("secure", **certify(tmp_path / "keys"))
    secure.start_head("--state", url)
    assert "has TLS" in plain.cli("start", "--head", "--state", url, check=False).stderr
    secure.kill()
    plain.start_head()
    plain.kill()
    again = machines("plain", **{**secure.env, "OBSRAY_HOME": str(plain.home)})
    assert "has no TLS" in again.cli("start", "--head", "--resume", check=False).stderr


def test_resume_refuses_what_it_cannot_do_and_outlives_a_killed_supervisor(machines):
    head = machines("head")
    refused = head.cli("start", "--head", "--resume", check=False)
    assert refused.returncode == 1 and "nothing to resume" in refused.stderr
    head.start_head()
    cluster_id = head.node.head.cluster_id
    assert "is alive" in head.cli("why", "head").stdout
    os.kill(head.pid_of("supervisor"), signal.SIGKILL)
    wait_until(head.has_ended)
    other = machines("head", OBSRAY_TOKEN="another")
    assert "not the token" in other.cli("start", "--head", "--resume", check=False).stderr
    head.start("--head", "--resume")
    assert (head.node.head.cluster_id, head.node.head.epoch) == (cluster_id, 2)


def test_a_standby_on_another_disk_takes_over(database, machines, connect, tmp_path):
    url, port = database.fresh(), free_port()
    first, second, node = machines("first"), machines("second", OBSRAY_TOKEN=""), machines("node")
    first.start_head("--state", url, *ON_HEAD)
    node.start("--address", first.address, *ON_NODE)
    assert "stands by" in second.start("--head", "--state", url, "--dashboard-port", port, *ON_HEAD)
    (status,) = node.json("status", "--address", second.address)
    assert [(each["address"], each["state"]) for each in status["heads"]] == [
        (first.address, "ACTIVE"),
        (second.address, "STANDBY"),
    ]
    assert health(port) == 503
    (code := tmp_path / "code").mkdir()
    (code / "shipped.py").write_text("ANSWER = 42")
    connect(node, f"{first.address},{second.address}", runtime_env={"working_dir": str(code)})
    kept = counter(resources={"node": 1})
    moved = counter(resources={"head": 1}, name="moved", lifetime="detached", max_restarts=1)
    assert [add(kept), add(moved)] == [1, 1]

    first.kill()
    first.wipe()
    assert add(kept) == 2
    assert add(counter(resources={"node": 1})) == 1
    assert [add(kept), add(obsray.get_actor("moved"))] == [3, 1]
    on_the_new_head = obsray.remote(resources={"head": 1})(lambda: __import__("shipped").ANSWER)
    assert obsray.get(on_the_new_head.remote()) == 42
    assert health(port) == 200
    assert obsray.get_runtime_context().gcs_address == second.address
    (takeover,) = node.json(
        "events", "--name", "head.took_over", "--address", f"{first.address},{second.address}"
    )
    assert takeover["attributes"]["cause"] == "LEASE_EXPIRED"
    assert takeover["attributes"]["previous_address"] == first.address
    assert len(named(second, "head.active")) == 1, "the first head's own events came through the database"
    with urllib.request.urlopen(second.node.head.metrics_url) as page:
        assert b'obsray_head_changes_total{cause="LEASE_EXPIRED"} 1' in page.read()


@pytest.mark.parametrize("paused", ["everything", "gcs"])
def test_a_paused_head_on_the_same_machine_is_replaced_and_ends(database, machines, connect, paused):
    url = database.fresh()
    first, second = (machines("one", OBSRAY_HEAD_LEASE="3s") for _ in range(2))
    for head in (first, second):
        head.start("--head", "--state", url)
    connect(first, None)
    old = counter(name="old", lifetime="detached", max_restarts=1, num_cpus=1)
    assert add(old) == 1
    first.pause() if paused == "everything" else os.kill(first.pid_of("gcs"), signal.SIGSTOP)
    assert add(counter(name="new", lifetime="detached", num_cpus=0)) == 1
    wait_until(lambda: named(second, "head.took_over"))
    first.wake()
    wait_until(first.has_ended)
    assert add(obsray.get_actor("old")) == 1
    assert second.json("status")[0]["epoch"] == 2


def test_stopping_a_head_hands_over_and_the_last_one_ends_the_cluster(database, machines, connect):
    url = database.fresh()
    first, second, node = (machines(name, OBSRAY_HEAD_LEASE="1h") for name in ("first", "second", "node"))
    assert "nothing to resume" in first.cli("start", "--head", "--resume", "--state", url, check=False).stderr
    first.start_head("--state", url, *ON_HEAD)
    second.start_head("--state", url, *ON_HEAD)
    cluster_id = first.node.head.cluster_id
    node.start("--address", second.address)
    connect(node, first.address)
    moved = counter(resources={"head": 1}, max_restarts=1, max_task_retries=-1)
    assert add(moved) == 1
    assert "goes on" in first.cli("stop").stderr
    assert add(moved) == 1
    first.start_head("--state", url, *ON_HEAD)
    os.kill(second.pid_of("supervisor"), signal.SIGTERM)
    wait_until(second.has_ended)
    assert add(moved) == 1, "a handover uses no restart"
    assert {each["attributes"]["cause"] for each in named(first, "head.took_over")} == {"HANDED_OVER"}
    obsray.shutdown()
    first.cli("stop")
    wait_until(node.has_ended)
    assert "was shut down" in first.cli("start", "--head", "--resume", "--state", url, check=False).stderr
    first.start_head("--state", url)
    assert first.node.head.cluster_id != cluster_id


def test_work_goes_on_while_postgres_is_away(database, machines, connect):
    url, quick = database.fresh(), {"OBSRAY_NODE_TIMEOUT": "4s", "OBSRAY_GCS_TIMEOUT": "1s"}
    first, second, node = (machines(name, **quick) for name in ("first", "second", "node"))
    first.start_head("--state", url)
    second.start_head("--state", url)
    node.start("--address", first.address, *ON_NODE)
    connect(node, first.address)
    kept = counter(resources={"node": 1})
    assert add(kept) == 1
    database.stop()
    try:
        (waiting,) = wait_until(lambda: named(first, "head.waiting"))
        call = (new := counter(resources={"node": 1})).add.remote()
        assert add(kept) == 2
        assert obsray.get(obsray.remote(lambda: 7).remote()) == 7
        assert not obsray.wait([call], timeout=8)[0], "longer than the lease, and than every time-out here"
        assert obsray.why(call).root.reason == "STATE_UNREACHABLE"
        assert "PostgreSQL" in node.cli("why").stdout
        assert "New work waits" in node.cli("status").stdout
        assert waiting["reason"] == "STATE_UNREACHABLE" and PASSWORD not in str(waiting)
    finally:
        database.start()
    assert [obsray.get(call, timeout=120), add(new), add(kept)] == [1, 2, 3]
    assert named(first, "head.reconnected") and not named(first, "node.dead")
    assert second.node.standby and "PostgreSQL" not in node.cli("why").stdout


def test_a_head_that_alone_loses_postgres_is_replaced_and_ends(database, machines, connect):
    url = database.fresh()
    first, second, node = (machines(name, OBSRAY_HEAD_LEASE="3s") for name in ("first", "second", "node"))
    with contextlib.closing(heads.Wire(database.port)) as wire:
        first.start_head("--state", url.replace(f":{database.port}/", f":{wire.port}/"))
        second.start_head("--state", url)
        node.start("--address", first.address, *ON_NODE)
        connect(node, first.address)
        kept = counter(resources={"node": 1})
        assert add(kept) == 1
        wire.cut = True
        assert [add(counter(resources={"node": 1})), add(kept)] == [1, 2]
        wait_until(first.has_ended)
    assert (
        first.json("events", "--cluster", second.node.head.cluster_id, "--name", "telemetry.part_failed")
        == []
    )
    obsray.shutdown()
    first.start_head("--state", url)
    assert len(named(first, "head.took_over")) == 1, "its own history is an old one"
    connect(node, f"ray://{first.address},{second.address}")
    assert add(counter()) == 1


def test_remote_drivers_follow_a_standby_and_wait_for_its_takeover(database, machines, connect, monkeypatch):
    url = database.fresh()
    first, second, laptop = (machines(name) for name in ("first", "second", "laptop"))
    first.start_head("--state", url)
    second.start_head("--state", url)
    monkeypatch.setenv("OBSRAY_RECONNECT_TIMEOUT", "1h")
    connect(laptop, f"ray://{second.address}")
    old = counter()
    assert add(old) == 1
    first.kill()
    laptop.cli("status", "--address", both := f"ray://{first.address},{second.address}")
    with pytest.raises(obsray.exceptions.ConnectionLostError, match=f"{second.address} has taken over"):
        add(old)
    obsray.shutdown()
    connect(laptop, both)
    assert add(counter()) == 1


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the stored class is 3.11 bytecode")
def test_the_state_of_the_first_release_is_resumed(machines, connect):
    """The dump is of a head that was killed with a job, a detached actor and a detached placement group."""
    head, port = machines("head"), free_port()
    folder = layout.ClusterFolder(head.home / "c853931b064a825e")
    for path in (folder.history, folder.private):
        layout.make_private(path)
    layout.write_json(folder.history / "cluster.json", layout.ClusterInfo(folder.history.name, 1, "0.1.0"))
    addresses = {"address": f"127.0.0.1:{port}", "aggregator_address": "127.0.0.1:1"}
    layout.write_json(
        folder.private / "head.json",
        {"cluster_id": folder.history.name, "node_id": "8eb8f8e8ecbc2638", **addresses},
    )
    (folder.private / "token").write_text(TOKEN)
    with contextlib.closing(sqlite3.connect(folder.private / "gcs.sqlite")) as db:
        db.executescript(Path(__file__).with_name("killed-head-format-1.sql").read_text())
    head.start("--head", "--resume", "--num-cpus", 1, "--object-store-memory", "50MiB")
    connect(head, addresses["address"])
    assert add(obsray.get_actor("kept")) == 11
    assert obsray.util.get_placement_group("gang").wait(60)
    assert internal_kv._internal_kv_get(b"key") == b"value"
    assert [(each["label"], each["reason"]) for each in named(head, "job.failed")] == [
        ("old.py", "DRIVER_DIED")
    ]


def test_the_password_is_shown_nowhere(database, machines, connect):
    url = database.fresh()
    head = machines("head", MY_DATABASE=url)
    for wrong in (
        url.replace("@", "x@"),
        url.replace("@", "@x@"),
        url.replace("@", "/x@"),
        url.replace("@", "%zz@"),
        url.replace("postgresql", "mysql"),
        f"{url}?nonsense=1",
        database.url_of("postgres", free_port()),
    ):
        refused = head.cli("start", "--head", "--state", wrong, check=False)
        assert refused.returncode and refused.stderr.count("\n") == 1 and PASSWORD not in refused.stderr
    command = [sys.executable, "-m", "obsray", "start", "--head", "--block", "--num-cpus=1", f"--state={url}"]
    with subprocess.Popen(command, env=os.environ | head.env, stdout=subprocess.PIPE, text=True) as blocked:
        try:
            assert "is running" in blocked.stdout.readline()
            connect(machines("head"), "auto")
            assert PASSWORD not in obsray.get(obsray.remote(lambda: str(os.environ)).remote())
            own = psutil.Process(blocked.pid)
            assert "--state=postgresql://127.0.0.1" in " ".join(own.cmdline())
            for process in (own, *own.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    assert PASSWORD not in str((process.cmdline(), process is own or process.environ()))
            obsray.shutdown()
        finally:
            blocked.send_signal(signal.SIGINT)
        assert PASSWORD not in blocked.stdout.read()
    assert blocked.returncode == 0
    assert PASSWORD not in head.cli("events", "--format", "json").stdout
    assert not [
        path for path in head.home.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()
    ]
    assert layout.clusters(head.home)[0].token() == TOKEN
