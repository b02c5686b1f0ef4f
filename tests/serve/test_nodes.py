import asyncio
import os
import signal
import socket
import time

import httpx
import psutil
import pytest

import obsray
from obsray import serve
from obsray.api.actor import has_lost_caller, has_unsent_replies
from obsray.serve.exceptions import RayServeException
from tests.serve.helpers import Load, dashboard, light, wait_for_replicas
from tests.support.programs import run_cli
from tests.support.runtime import Gate
from tests.support.waiting import wait_until


def test_draining_a_node_with_a_task_and_a_busy_replica_fails_no_request(cluster, monkeypatch, tmp_path):
    @serve.deployment(num_replicas=2, graceful_shutdown_wait_loop_s=0.1)
    async def where(request):
        await asyncio.sleep(0.02)
        return obsray.get_runtime_context().get_node_id()

    @obsray.remote(num_cpus=0, resources={"doomed": 1})
    def chore():
        (tmp_path / "began").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return "done"

    def node_events(name):
        return [event for event in obsray.events.query(name=name) if event.entity_id == doomed]

    monkeypatch.setenv("OBSRAY_SERVE_PROXY_DRAIN", "3s")
    cluster.add_node(num_cpus=0)
    cluster.add_node(num_cpus=2, resources={"doomed": 1})
    cluster.add_node(num_cpus=2)
    obsray.init(address=cluster.address)
    (doomed,) = [node["NodeID"] for node in obsray.nodes() if "doomed" in node["Resources"]]
    serve.start(http_options={"port": 0})
    handle, task, urls = serve.run(where.bind()), chore.remote(), serve.proxy_urls()
    assert len(urls) == 3
    assert {httpx.get(urls[doomed], trust_env=False, timeout=60).text for _ in range(2)} == {doomed}
    wait_until((tmp_path / "began").exists)
    with Load(next(iter(urls.values())), handle) as load, httpx.Client(trust_env=False, timeout=60) as client:
        assert len(load.more(60)) == 2
        assert dashboard("GET", "/api/serve/applications/").json()["proxies"][doomed]["status"] == "HEALTHY"
        run_cli("drain", doomed, "--reason", "kernel upgrade", "--deadline", "120s")
        wait_until(lambda: "proxy.draining" in [e.name for e in obsray.events.query(node=doomed)])
        wait_until(lambda: doomed not in load.more())
        (tmp_path / "go").touch()
        assert obsray.get(task) == "done"
        (dead,) = wait_until(lambda: node_events("node.dead"))
        wait_for_replicas("default", "where", 2)
        assert client.get(next(iter(urls.values())) + "/-/healthz").status_code == 200
    (draining,) = node_events("node.draining")
    remaining = " ".join(each["label"] for each in draining.attributes["remaining"])
    assert draining.attributes["drain_reason"] == "kernel upgrade" and draining.attributes["deadline"]
    assert "chore" in remaining and "where" in remaining
    assert dead.reason == "DRAINED"
    assert list(obsray.events.query(severity="error")) == []
    order = [event.name for event in obsray.events.query(entity="replica") if event.state][4:]
    assert order == [
        f"replica.{state}" for state in ("pending_migration", "starting", "running", "stopping", "stopped")
    ]
    serve.shutdown()


def test_a_drain_can_tell_that_a_caller_on_another_node_lacks_its_reply(cluster, tmp_path):
    @obsray.remote(resources={"far": 1})
    class Replica:
        def answer(self, gate):
            gate.wait()
            return bytes(90_000)

        def state(self):
            return has_unsent_replies(), has_lost_caller(600)

    @obsray.remote(resources={"near": 1})
    class Caller:
        def ask(self, replica, gate):
            self.refs = [replica.answer.remote(gate) for _ in range(10)]
            return os.getpid()

    cluster.add_node(num_cpus=1, resources={"near": 1})
    cluster.add_node(num_cpus=1, resources={"far": 1})
    obsray.init(address=cluster.address)
    replica, caller, gate = Replica.options(max_concurrency=11).remote(), Caller.remote(), Gate(tmp_path)
    pid = obsray.get(caller.ask.remote(replica, gate))
    wait_until(lambda: len(gate.arrivals()) == 10)
    wait_until(lambda: obsray.get(replica.state.remote()) == (False, False))
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        gate.open()
        wait_until(lambda: obsray.get(replica.state.remote()) == (True, False))
    finally:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: obsray.get(replica.state.remote()) == (False, True))


def test_packed_replicas_share_a_node_and_move_when_it_dies(cluster, monkeypatch):
    @serve.deployment(num_replicas=2, graceful_shutdown_wait_loop_s=0.1)
    def where():
        return obsray.get_runtime_context().get_node_id()

    monkeypatch.setenv("OBSRAY_SERVE_PACK", "1")
    cluster.add_node(num_cpus=0)
    small = cluster.add_node(num_cpus=2)
    cluster.add_node(num_cpus=3)
    obsray.init(address=cluster.address)
    serve.start(proxy_location="Disabled")
    handle = serve.run(where.bind())
    assert {handle.remote().result() for _ in range(20)} == {small.node_id}
    assert serve.proxy_urls() == {}
    cluster.remove_node(small, allow_graceful=False)
    wait_until(lambda: len(list(obsray.events.query(name="replica.running"))) == 4)
    assert handle.remote().result() != small.node_id
    serve.shutdown()


def test_a_taken_port_is_named_and_serve_starts_again_with_a_request_timeout(tmp_path):
    @light
    async def slow(request):
        try:
            await asyncio.Event().wait()
        finally:
            (tmp_path / "cancelled").touch()

    obsray.init(num_cpus=1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(
            RayServeException, match=f"cannot listen on 127.0.0.1:{port}: Address already in use"
        ):
            serve.start(http_options={"port": port})
    assert serve.status().applications == {}
    assert (
        dashboard(
            "POST", "/api/v1/applications/a/deployments/b/scale", json={"target_num_replicas": 1}
        ).status_code
        == 503
    )
    serve.start(http_options={"port": 0, "request_timeout_s": 1})
    handle = serve.run(slow.bind())
    (url,) = serve.proxy_urls().values()
    with httpx.Client(trust_env=False, timeout=60) as client:
        wait_until(lambda: client.get(url).status_code == 408 and (tmp_path / "cancelled").exists())
    assert dashboard("DELETE", "/api/serve/applications/").status_code == 200
    assert dashboard("GET", "/api/serve/applications/").json()["applications"] == {}
    serve.start(proxy_location="Disabled")
    handle = serve.run(slow.bind())
    waiting = handle.remote(None)
    obsray.shutdown()
    with pytest.raises((RayServeException, obsray.exceptions.RayError)):
        waiting.result(timeout_s=60)
    with pytest.raises(RayServeException, match="not connected"):
        wait_until(lambda: handle.remote(None).result(timeout_s=60))
