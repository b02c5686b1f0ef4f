"""Whatever a plug-in sink, the dashboard or the watcher does, every event is stored and other sinks get it."""

import http.client
import json
import os
import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from starlette.testclient import TestClient

import obsray
from obsray.base import layout
from obsray.dashboard import app
from obsray.explain.pages.site import Site
from obsray.runtime.node import launch
from obsray.telemetry import recorder
from tests.support.programs import cli_json, run_cli, run_script, write_plugin
from tests.support.waiting import wait_until

PLUGIN = """
import ctypes, json, os, time
from pathlib import Path
from obsray.events.exporter import Exporter

class Sink(Exporter):
    def __init__(self, url, env):
        self.path = Path(env["SINK_FOLDER"], url.removeprefix("odd://"))
        self.signals = ("events", "metrics") if self.path.name == "good" else ("events",)

    def export(self, batch):
        if batch.signal == "metrics":
            return self.path.with_suffix(".pb").write_bytes(batch.otlp())
        if not self.path.with_suffix(".cured").exists():
            if self.path.name == "segfault":
                ctypes.string_at(0)
            if self.path.name == "hang":
                ctypes.PyDLL(None).sleep(600)
            while self.path.name == "wait" and not self.path.with_suffix(".cured").exists():
                time.sleep(0.05)
            if self.path.name == "memory":
                held = b"x" * (320 << 20)
                time.sleep(600)
        with open(self.path, "a") as file:
            file.writelines(json.dumps(record) + "\\n" for record in batch.records())
"""


@pytest.fixture
def env(tmp_path):
    write_plugin(tmp_path, "odd", PLUGIN, "[obsray.exporters]\nodd = odd:Sink")
    return {"PYTHONPATH": str(tmp_path), "SINK_FOLDER": str(tmp_path), "OBSRAY_EXPORT_DETAIL": "all"}


def cursors(path):
    return {json.loads(line)["cursor"] for line in path.read_text().splitlines()}


def pids():
    (node,) = layout.running_nodes()
    return {process.role: process.pid for process in node.processes}


def failures():
    return "\n".join(event.message for event in obsray.events.query(name="telemetry.part_failed"))


def problems():
    return "\n".join(problem.summary for problem in obsray.why().problems)


def test_sinks_that_crash_hang_or_grow_stop_nothing_and_get_everything_once_cured(env, tmp_path, monkeypatch):
    bad = {"segfault": "SIGSEGV", "memory": "more than 300 MiB", "hang": "did not respond"}
    bad["wait"] = "has not returned"
    urls = [f"file://{tmp_path}/file", *(f"odd://{name}" for name in ("good", *bad))]
    env |= {"OBSRAY_EXPORTERS": ",".join(urls), "OBSRAY_SIDE_MEMORY": "300MiB", "OBSRAY_SIDE_TIMEOUT": "5s"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)

    def sinks():
        return {
            sink["name"].partition("//")[2]: sink for sink in obsray.events.open_history().audit()["sinks"]
        }

    obsray.init(num_cpus=1)
    try:
        before = pids()
        assert sum(role.startswith("exporter-odd-") for role in before) == 5
        assert sum(obsray.get([obsray.remote(lambda x: x).remote(n) for n in range(20)])) == 190
        for name, words in bad.items():
            wait_until(lambda: words in (sinks().get(name, {}).get("error") or ""))  # noqa: B023
            assert (words in failures()) == (name != "wait") and words in problems()
            assert sinks()[name]["waiting"] and not sinks()[name]["delivered"]
            (tmp_path / f"{name}.cured").touch()
        assert pids()["aggregator"] == before["aggregator"]
        wait_until(lambda: all(sink["up"] and sink["delivered"] for sink in sinks().values()))
        last = pids()
    finally:
        obsray.shutdown()
    assert not any(map(psutil.pid_exists, last.values()))
    report = obsray.events.open_history().audit()
    assert (report["written"], report["lost"], report["unsealed"]) == (report["stored"], 0, 0)
    for name in ("file", "good", *bad):
        assert cursors(tmp_path / name) == set(range(1, report["stored"] + 1)), name
    totals = (tmp_path / "good.pb").read_bytes()
    assert b"obsray-aggregator" in totals and b"FINISHED" in totals


def test_a_sink_that_crashes_as_a_short_script_ends_is_named_and_can_be_served_later(env, tmp_path):
    env["OBSRAY_EXPORTERS"] = "odd://good,odd://segfault"
    done = run_script("import obsray; obsray.init(num_cpus=1)", tmp_path, env=env)
    (complaint,) = [line for line in done.stderr.splitlines() if "Still waiting" in line]
    assert "odd://segfault" in complaint and "SIGSEGV" in complaint
    (tmp_path / "segfault.cured").touch()
    run_cli("export", env=env | {"OBSRAY_EXPORTERS": "odd://segfault"})
    stored = obsray.events.open_history().cursor
    assert cursors(tmp_path / "good") == cursors(tmp_path / "segfault") == set(range(1, stored + 1))


def test_the_dashboard_and_the_watcher_start_on_first_use_and_come_back(monkeypatch):
    monkeypatch.setenv("OBSRAY_SIDE_TIMEOUT", "5s")

    def get(path):
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        assert response.status == 200
        return response.read()

    obsray.init(num_cpus=2)
    try:
        (node,) = layout.running_nodes()
        url, token = urlsplit(node.head.dashboard_url), launch.folder_of(node).token()
        connection, first = http.client.HTTPConnection(url.netloc, timeout=60), pids()
        with socket.create_connection((url.hostname, url.port), 60) as slow:
            slow.sendall(b"GET /hea")
            assert b"obsray_events_total" in get("/metrics")
            slow.sendall(b"lthz HTTP/1.0\r\n\r\n")
            with slow.makefile("rb") as answer:
                assert answer.read().endswith(b"ok\n")
        assert not {"dashboard", "watcher"} & pids().keys()

        assert b"<html" in get("/")
        for number, words in ((signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "did not respond")):
            os.kill(pids()["dashboard"], number)
            obsray.events.emit("user.meanwhile")
            assert get("/healthz") == b"ok\n" and b"obsray_events_total" in get("/metrics")
            assert json.loads(get("/api/jobs/"))
            assert words in failures() and words in problems()

        assert os.path.isfile(failures().rpartition("its output is in ")[2])

        @obsray.remote
        class Loop:
            def outer(self, own):
                obsray.get(own.outer.remote(own))

        loop = Loop.remote()
        loop.outer.remote(loop)
        os.kill(wait_until(lambda: pids().get("watcher")), signal.SIGKILL)
        wait_until(lambda: list(obsray.events.query(name="task.deadlocked")))
        (status,) = cli_json("status")
        assert {"dashboard", "watcher"} <= {process["role"] for process in status["processes"]}
        last = pids()
        assert last["aggregator"] == first["aggregator"]
    finally:
        obsray.shutdown()
    assert not any(map(psutil.pid_exists, last.values()))
    history = obsray.events.open_history()
    assert (history.name_counts()["user.meanwhile"], history.name_counts()["task.deadlocked"]) == (2, 1)
    assert history.notes == []


def test_a_plug_in_that_crashes_as_it_loads_is_refused_before_the_cluster_starts(tmp_path, monkeypatch):
    write_plugin(tmp_path, "odd", "import ctypes; ctypes.string_at(0)", "[obsray.exporters]\nodd = odd:Sink")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OBSRAY_EXPORTERS", "odd://any")
    with pytest.raises(
        launch.NodeStartError, match=r"checks the sinks' settings was killed by SIGSEGV.*OBSRAY_EXPORTERS"
    ):
        launch.start_node(launch.NodeOptions(parent_pid=os.getpid()))


def test_routes_that_cannot_be_loaded_are_reported_and_the_rest_is_served(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(app.libraries, "registered", lambda part: {"oven": "obsray.oven.routes"})
    monkeypatch.setattr(recorder, "record", lambda name, _, **fields: told.append((name, fields["label"])))
    served = app.build(Site(layout.ClusterFolder(tmp_path), "secret"), [])
    assert TestClient(served, "http://localhost").get("/static/style.css?token=secret").status_code == 200
    assert told == [("telemetry.part_failed", "oven REST API")]
