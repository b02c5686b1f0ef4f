"""Versions and canaries, on real processes."""

import asyncio
import collections
import os
import socket
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from opentelemetry import baggage, context as otel_context

import obsray
from obsray import serve
from obsray.serve import schema
from obsray.serve.control.records import PendingEvent
from obsray.serve.control.store import ClusterKeyValues
from obsray.serve.exceptions import DeploymentUnavailableError
from tests.serve import deploys
from tests.serve.helpers import dashboard, deployment_status, light, opened, samples, total
from tests.support.programs import cli_json, run_cli
from tests.support.runtime import Gate
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("clean")


@pytest.fixture(scope="module")
def runtime(module_home):
    yield obsray.init(num_cpus=4, resources={"slot": 6})
    obsray.shutdown()


@pytest.mark.parametrize("seed", [1, 2])
def test_no_answer_mixes_versions_while_the_controller_and_replicas_are_killed(url, seed):
    answers, _ = deploys.run_seed(seed, 6, url, deploys=2)
    assert answers > 0 and deploys.endings_written_twice() == []


def test_a_new_controller_writes_only_those_stored_events_that_the_history_lacks():
    def pending(change):
        fields = {"label": "old", "reason": "DELETED", "attributes": {"version": 1}}
        return PendingEvent(change, "replica.stopped", change * 16, fields)

    values = ClusterKeyValues()
    obsray.events.record("replica.stopped", "a" * 16, label="old", attributes={"change": "a"})
    values.put(b"events-in-doubt", msgspec.json.encode([pending("a"), pending("b")]))
    deploys.kill_controller()
    wait_until(lambda: values.get(b"events-in-doubt") is None)
    written = obsray.events.query(name="replica.stopped", label="old")
    assert sorted(event.attributes["change"] for event in written) == ["a", "b"]


def back(value, **options):
    class Back:
        def __call__(self, *earlier):
            if value == "failing":
                raise KeyError("scale")
            if value == "dying":
                os._exit(3)
            return value

        def items(self):
            yield value

    return light(Back, version=value, **options).bind()


def front(behind, gates, **options):
    @obsray.remote(num_cpus=0)
    def task(handle):
        return (handle or serve.get_deployment_handle("Back", "default")).remote().result()

    @obsray.remote(num_cpus=0)
    class Helper:
        def __init__(self, handle):
            self.handle, self.pool = handle, ThreadPoolExecutor(1)

        def call(self):
            return self.handle.remote().result()

        def call_on_threads(self):
            seen = []
            thread = threading.Thread(target=lambda: seen.append(self.call()))
            thread.start()
            thread.join()
            return seen[0] if seen[0] == self.pool.submit(self.call).result() else "mixed"

    @light(version="1", **options)
    class Front:
        async def __init__(self, behind):
            self.behind, self.helper = behind, Helper.remote(behind)
            self.threaded = Helper.options(max_concurrency=2).remote(behind)
            self.pool = ThreadPoolExecutor(1)

        async def __call__(self):
            return await self.behind.remote()

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=0.2)
        async def batched(self, items):
            return [await self.behind.remote()] * len(items)

        @serve.multiplexed
        async def load(self, model_id):
            return await self.behind.remote()

        async def after(self, gate):
            (gates / f"{gate}-began").touch()
            await opened(gates / gate)
            return await self.behind.remote()

        async def every_way(self, gate):
            first, loop = await self.after(gate), asyncio.get_running_loop()
            ways = [
                self.batched(0), self.load(gate), task.remote(self.behind), task.remote(None),
                self.helper.call.remote(), serve.get_deployment_handle("Back").remote(),
                serve.get_app_handle("default").remote(), self.behind.remote(self.behind.remote()),
                self.threaded.call_on_threads.remote(),
                anext(self.behind.options(stream=True).items.remote()),
                loop.run_in_executor(None, lambda: self.behind.remote().result()),
                loop.run_in_executor(self.pool, lambda: self.behind.remote().result()),
                loop.run_in_executor(self.pool, lambda: obsray.get(task.remote(None))),
            ]  # fmt: skip
            return {first, *[await way for way in ways]}, os.getpid()

    return Front.bind(behind)


def test_a_request_keeps_its_version_through_every_kind_of_handle(client, tmp_path):
    handle = serve.run(front(back("one"), tmp_path, graceful_shutdown_timeout_s=120))
    full = otel_context.attach(baggage.set_baggage("filler", "x" * 8180))
    old = handle.every_way.remote("go")
    otel_context.detach(full)
    wait_until((tmp_path / "go-began").exists)
    serve._run(front(back("two"), tmp_path, graceful_shutdown_timeout_s=120), _blocking=False)
    wait_until(lambda: handle.remote().result() == client.get("/").text == "two")
    assert client.get("/", headers={"baggage": "obsray.serve.version.default=1:0"}).text == "two"
    new = handle.every_way.remote("later")
    wait_until((tmp_path / "later-began").exists)
    (tmp_path / "go").touch(), (tmp_path / "later").touch()
    (old_answers, pid), (new_answers, same_pid) = old.result(), new.result()
    assert (old_answers, new_answers, pid) == ({"one"}, {"two"}, same_pid)
    wait_until(lambda: serve.status().applications["default"].status == "RUNNING")
    assert "restores version 1" in run_cli("serve", "rollback", "default").stdout
    assert handle.remote().result() == "one"
    listed = cli_json("serve", "versions", "default")
    assert [each["state"] for each in listed] == ["REPLACED", "REPLACED", "CURRENT"]
    assert listed[1]["changes"] == ["Back: new replicas, version from one to two"]
    waits = "obsray_serve_downstream_wait_seconds_count"
    wait_until(lambda: {own["version"] for own, _ in samples(waits, deployment="Front")} >= {"1", "2", "3"})


def test_a_request_that_outlasts_its_version_fails_and_never_reaches_the_new_one(tmp_path):
    def app(value):
        return front(back(value, graceful_shutdown_timeout_s=0.2), tmp_path, graceful_shutdown_timeout_s=0.2)

    late = serve.run(app("one")).after.remote("go")
    wait_until((tmp_path / "go-began").exists)
    serve.run(app("two"))
    (tmp_path / "go").touch()
    with pytest.raises(DeploymentUnavailableError, match="began in version 1"):
        late.result()


def test_an_actors_thread_that_outlives_its_call_goes_on_in_the_next_version(tmp_path):
    gate = Gate(tmp_path)

    @obsray.remote(num_cpus=0, max_concurrency=2)
    class Helper:
        def begin(self, handle):
            def later():
                gate.wait()
                self.answer = handle.remote().result()

            self.thread = threading.Thread(target=later)
            self.thread.start()

        def end(self):
            self.thread.join()
            return self.answer

    @light(version="1", graceful_shutdown_timeout_s=0.2)
    class Front:
        def __init__(self, behind):
            self.behind = behind

        async def __call__(self, helper):
            await helper.begin.remote(self.behind)
            await asyncio.Event().wait()

    helper = Helper.remote()
    endless = serve.run(Front.bind(back("one", graceful_shutdown_timeout_s=0.2))).remote(helper)
    wait_until(gate.arrivals)
    serve.run(Front.bind(back("two", graceful_shutdown_timeout_s=0.2)))
    gate.open()
    assert obsray.get(helper.end.remote()) == "two"
    endless.cancel()


def test_nothing_is_left_of_the_user_config_of_a_failed_version():
    @light(version="1", graceful_shutdown_wait_loop_s=0.1)
    class Model:
        def __init__(self, behind=None):
            self.behind, self.settings = behind, {}

        def reconfigure(self, config):
            self.settings |= config
            assert "broken" not in config

        async def __call__(self):
            return [self.settings, *(await self.behind.remote() if self.behind else ())]

    def app(first, second):
        return Model.options(user_config=first).bind(Model.options(name="Back", user_config=second).bind())

    handle = serve.run(app({"a": 1}, {"a": 1}))
    with pytest.raises(RuntimeError, match="reconfigure raised AssertionError"):
        serve.run(app({"b": 2}, {"broken": True}))
    assert handle.remote().result() == [{"a": 1}, {"a": 1}]


def test_a_user_config_waits_for_running_requests_and_a_constructor_calls_its_own_version(tmp_path):
    @light(version="1")
    class Model:
        def reconfigure(self, config):
            self.value = config

        async def __call__(self, gate=None):
            before = self.value
            (tmp_path / "began").touch()
            await opened(gate or tmp_path)
            return before, self.value, os.getpid()

    @light
    class Warm:
        async def __init__(self, model, value):
            self.seen = await model.remote()

        def __call__(self):
            return self.seen

    def app(value):
        return Warm.bind(Model.options(user_config=value).bind(), value)

    pid = serve.run(app(1)).remote().result()[2]
    (tmp_path / "began").unlink()
    slow = serve.get_deployment_handle("Model", "default").remote(tmp_path / "go")
    wait_until((tmp_path / "began").exists)
    handle = serve._run(app(2), _blocking=False)
    wait_until(lambda: not serve.versions()[0].share)
    (tmp_path / "go").touch()
    assert slow.result() == (1, 1, pid)
    wait_until(lambda: handle.remote().result() == (2, 2, pid))


@pytest.mark.parametrize("way", ["method", "route", "to_thread"])
def test_a_user_config_waits_for_the_thread_of_a_cancelled_request(url, tmp_path, way):
    from fastapi import Depends, FastAPI

    async def note_cancellation():
        task = asyncio.current_task()

        def look():
            if task.cancelling():
                (tmp_path / "cancelled").touch()
            else:
                task.get_loop().call_later(0.01, look)

        look()

    api = FastAPI(dependencies=[Depends(note_cancellation)])

    @light(version="1", graceful_shutdown_timeout_s=120)
    @serve.ingress(api)
    class Model:
        def reconfigure(self, config):
            self.value = config

        @api.get("/route")
        def slow(self):
            before = self.value
            (tmp_path / "began").touch()
            while not (tmp_path / "go").exists():
                time.sleep(0.01)
            deadline = time.monotonic() + 2  # A reconfigure that does not wait gets its chance.
            while self.value == before and time.monotonic() < deadline:
                time.sleep(0.01)
            (tmp_path / f"saw-{before}-{self.value}").touch()

        @api.get("/to_thread")
        async def in_thread(self):
            await asyncio.to_thread(self.slow)

    handle = serve.run(Model.options(user_config=1).bind())
    if way == "method":
        slow = handle.slow.remote()
        wait_until((tmp_path / "began").exists)
        slow.cancel()
    else:
        address = urllib.parse.urlsplit(url)
        with socket.create_connection((address.hostname, address.port), 60) as connection:
            connection.sendall(f"GET /{way} HTTP/1.1\r\nhost: a\r\n\r\n".encode())
            wait_until((tmp_path / "began").exists)
        wait_until((tmp_path / "cancelled").exists)
    serve._run(Model.options(user_config=2).bind(), _blocking=False)
    if way != "route":  # A route's request is still running, so its replica is not even asked to update.
        wait_until(lambda: "UPDATING" in deployment_status("default", "Model").replica_states)
    (tmp_path / "go").touch()
    assert wait_until(lambda: [path.name for path in tmp_path.glob("saw-*")]) == ["saw-1-1"]
    wait_until(lambda: serve.status().applications["default"].status == "RUNNING")


class Steady:
    """Requests over HTTP, counted by their answer."""

    def __init__(self, client):
        self.answers, self._client, self._done = [], client, threading.Event()
        self._thread = threading.Thread(target=self._repeat)

    def _repeat(self):
        while not self._done.wait(0.005):
            self.answers.append((time.time_ns(), self._client.get("/").text))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


def last(name):
    return list(obsray.events.query(name=name))[-1]


def test_bad_canaries_undo_themselves_and_a_good_one_outlives_the_controller(client):
    serve.run(back("one"))
    with pytest.raises(RuntimeError, match="too few requests to judge it: 0 for it"):
        serve.run(back("unused"), canary=serve.Canary(seconds=0.1))
    with Steady(client) as load:
        with pytest.raises(RuntimeError, match=r"requests failed \(100.0%\)"):
            serve.run(back("failing"), canary=serve.Canary(share=0.1, seconds=600))
        began, verdict = last("application.canary_started"), last("application.rolled_back")
        during = collections.Counter(text for at, text in load.answers if began.time <= at <= verdict.time)
        assert 0 < during["Internal Server Error"] < 0.15 * during.total()
        assert verdict.reason == obsray.why("default").reason == "CANARY_ERRORS"
        assert verdict.attributes["errors"] >= 5 and verdict.attributes["old_errors"] == 0
        example = last("replica.request_failed")
        assert example.message == "KeyError: 'scale'"
        assert f'{__file__}", line' in example.attributes["traceback"]
        wait_until(
            lambda: total("obsray_serve_request_duration_seconds_count", version="3", error_type="KeyError")
        )
        assert load.answers[-1][1] == "one"
        with pytest.raises(RuntimeError, match="requests failed"):
            serve.run(back("dying"), canary=serve.Canary(share=0.5, seconds=600))
        assert last("deployment.crash_looping").attributes["exit_code"] == 3
        canary = serve.Canary(share=0.5, seconds=3, max_latency_ratio=1000, min_requests=3)
        serve._run(back("two"), canary=canary, _blocking=False)
        wait_until(lambda: [text for _, text in load.answers].count("two") >= 5)
        deploys.kill_controller()
        wait_until(lambda: serve.status().applications["default"].status == "RUNNING")
    assert client.get("/").text == "two" and last("application.canary_passed").attributes["requests"] >= 3


def test_the_rest_api_deploys_a_config_and_describes_it(client, tmp_path):
    (tmp_path / "greeter.py").write_text(
        "from obsray import serve\n@serve.deployment\ndef greet():\n    return 'hello'\napp = greet.bind()"
    )
    entry = schema.ServeApplicationSchema(
        name="rest", import_path="greeter:app", canary=serve.Canary(),
        runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}},
        deployments=[schema.DeploymentSchema(name="greet", ray_actor_options={"num_cpus": 0})],
    )  # fmt: skip
    body = schema.ServeDeploySchema(applications=[entry]).model_dump(exclude_unset=True)
    assert dashboard("PUT", "/api/serve/applications/", json=body, headers={}).status_code == 401
    assert dashboard("PUT", "/api/serve/applications/", content=b"{").status_code == 400
    refused = dashboard("PUT", "/api/serve/applications/", json={"applications": [{"import_path": "no:app"}]})
    assert refused.status_code == 400 and "No module named 'no'" in refused.json()["error"]
    assert dashboard("PUT", "/api/serve/applications/", json=body).status_code == 200
    wait_until(lambda: client.get("/").text == "hello")
    answer = dashboard("GET", "/api/serve/applications/?api_type=declarative")
    found = schema.ServeInstanceDetails(**answer.json()).applications["rest"]
    assert found.deployments["greet"].replicas[0].state == "RUNNING"
    assert found.deployed_app_config.import_path == "greeter:app" and str(tmp_path) not in answer.text


def test_a_request_that_reaches_a_drained_replica_as_it_is_killed_goes_to_another(tmp_path, monkeypatch):
    class Leaving:
        def __call__(self):
            return "old"

        async def __del__(self):
            # From here on its loop reads no request, but it still tells the controller that it has drained.
            (tmp_path / "drained").touch()
            while not (tmp_path / "sent").exists():
                time.sleep(0.01)
            asyncio.get_running_loop().call_soon(time.sleep, 600)

    handle = serve.run(light(Leaving, name="Back", graceful_shutdown_timeout_s=60).bind())
    assert handle.remote().result() == "old"
    router, late = handle._router, []
    with monkeypatch.context() as patch:
        patch.setattr(router, "update", late.append)  # As while it looks for a restarted controller.
        serve.run_many([serve.RunTarget(back("new"))], wait_for_applications_running=False)
        wait_until((tmp_path / "drained").exists)
        response = handle.remote()
    for table in late:
        router.update(table)
    (tmp_path / "sent").touch()
    assert response.result(timeout_s=60) == "new"
