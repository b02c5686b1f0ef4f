"""`start`, `status`, `drain`, `stop` and `demo`."""

import socket
import sys

import httpx
import pytest

from obsray.base import layout
from obsray.cli.main import run
from tests.support.ports import free_port
from tests.support.programs import cli_json, run_cli, run_script
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def stopped(home):
    yield
    run_cli("stop")


def test_a_cluster_from_start_to_stop(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    started = run_cli("start", "--head", "--port", address.split(":")[1], "--num-cpus", 0)
    assert f"obsray start --address {address}" in started.stdout
    run_cli(
        "start", "--address", address, "--num-cpus", 1, "--resources", '{"disk": 2}', "--labels", '{"z": "a"}'
    )
    program = """
        import obsray
        obsray.init("auto")
        task = obsray.remote(resources={"disk": 1}, label_selector={"z": "a"})
        print(obsray.get(task(lambda: obsray.get_runtime_context().get_node_id()).remote()))
    """
    node_id = run_script(program, tmp_path).stdout.strip()

    (status,) = cli_json("status")
    assert status["address"] == address and len(status["nodes"]) == 2 and status["demand"] == []
    roles = {(process["role"], process["node_id"] == node_id) for process in status["processes"]}
    assert roles >= {
        ("gcs", False),
        ("aggregator", False),
        ("raylet", False),
        ("raylet", True),
        ("relay", True),
    }
    assert node_id[:8] in run_cli("status").stdout

    (head_id,) = {process["node_id"] for process in status["processes"]} - {node_id}
    assert run_cli("drain", head_id, check=False).returncode == 1
    run_cli("drain", node_id[:8].upper(), "--reason", "new disk", "--deadline", "10s")
    wait_until(lambda: cli_json("events", "--name", "node.dead", "--for", node_id))
    assert cli_json("why", node_id)[0]["reason"] == "DRAINED"
    assert "new disk" in run_cli("why", node_id).stdout

    assert "Stopped" in run_cli("stop").stdout
    assert "No node is running" in run_cli("stop").stdout
    assert run_cli("audit").returncode == 0


def test_a_wrong_start_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, status, words in (
            ([], 2, "--head"),
            (["--address", "nowhere"], 2, "host:port"),
            (["--head", "--resources", "[1]"], 2, "JSON object"),
            (["--head", "--port", port], 1, str(port)),
            (["--head", "--port", 0, "--dashboard-port", port], 1, str(port)),
        ):
            done = run_cli("start", *arguments, check=False)
            assert (done.returncode, done.stderr.count("\n")) == (status, 1) and words in done.stderr


def test_the_demo_shows_a_retry_a_restart_and_a_drain():
    shown = run_cli("demo").stdout
    assert all(name in shown for name in ("task.failed", "actor.restarting", "node.draining", "obsray why"))
    assert run_cli("audit").returncode == 0


def test_the_token_is_printed_only_to_a_person(capsys, monkeypatch):
    piped = [run_cli("start", "--head", "--port", 0, "--num-cpus", 0)]
    piped += [run_cli("status", "--format", format) for format in ("table", "json", "csv")]
    piped.append(run_cli("dashboard"))
    token = layout.clusters()[-1].token()
    assert not [done.args for done in piped if token in done.stdout + done.stderr]
    assert httpx.get(piped[-1].stdout.strip(), trust_env=False, timeout=60).status_code == 200
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for ci in ("", "true"):
        monkeypatch.setenv("CI", ci)
        for command in ("status", "dashboard"):
            assert run([command]) == 0
            assert (token in capsys.readouterr().out) == (not ci)
