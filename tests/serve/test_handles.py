import asyncio
import os
import threading
import time

import numpy as np
import pytest

import obsray
from obsray import serve
from obsray.serve.exceptions import (
    BackPressureError,
    DeploymentUnavailableError,
    RayServeException,
    RequestCancelledError,
)
from tests.serve.helpers import light, opened
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def handle(url):
    @light(max_ongoing_requests=20)
    class Back:
        async def __init__(self, extra):
            self.extra, self.notes = extra, []

        def __call__(self, value):
            return value + self.extra

        async def hang(self):
            self.notes.append("began")
            try:
                await asyncio.Event().wait()
            finally:
                self.notes.append("cancelled")

        def take_notes(self):
            return self.notes

    @light(max_ongoing_requests=20)
    class Front:
        def __init__(self, parts):
            self.back, self.produced = parts["back"], 0

        async def __call__(self, value):
            return await self.back.remote(self.back.remote(value))

        def blocking(self, value):
            return self.back.remote(value=value).result()

        async def hang(self):
            await self.back.hang.remote()

        def fail(self):
            raise KeyError("missing")

        def where(self):
            context = serve.get_replica_context()
            sibling = serve.get_deployment_handle("Back").remote(0).result()
            return context.app_name, context.deployment, context.servable_object is self, sibling

        def growing(self, count):
            items = []
            for n in range(count):
                items.append(n)
                yield items
            raise OSError("the end")

        async def endless(self):
            try:
                while True:
                    self.produced += 1
                    yield self.produced
            finally:
                self.produced = -1

        def count(self):
            return self.produced

    return serve.run(Front.bind({"back": Back.bind(10)}), name="pair", route_prefix=None)


def test_calls_compose_from_sync_and_async_code(handle):
    async def awaited():
        response = handle.remote(2)
        with pytest.raises(RuntimeError, match="await"):
            handle.hang.options(method_name="blocking").remote(0).result()
        return await response

    assert handle.remote(1).result() == 21
    assert handle.blocking.remote(handle.remote(0)).result() == 30
    assert asyncio.run(awaited()) == 22
    assert handle.where.remote().result() == ("pair", "Front", True, 10)


def test_handles_refs_and_large_values_travel(handle):
    @obsray.remote
    def elsewhere(passed):
        return passed.remote(obsray.put(5)).result()

    assert obsray.get(elsewhere.remote(handle)) == 25
    assert handle.remote(np.zeros(1_000_000)).result().sum() == 20_000_000
    assert serve.get_app_handle("pair").remote(0).result() == 20


def test_errors_keep_their_class_and_mistakes_name_their_remedy(handle):
    with pytest.raises(KeyError, match="missing"):
        handle.remote(handle.fail.remote()).result()
    with pytest.raises(AttributeError, match="It has: __call__, blocking"):
        handle.blokcing.remote().result()
    with pytest.raises(TypeError, match="stream=True"):
        handle.growing.remote(1).result()
    with pytest.raises(TypeError, match="not a generator"):
        next(handle.count.options(stream=True).remote())
    with pytest.raises(KeyError, match="Nobody"):
        serve.get_deployment_handle("Nobody", "pair")
    with pytest.raises(RayServeException, match="does not exist"):
        serve.get_app_handle("nothing")
    with pytest.raises(RayServeException, match="inside a deployment"):
        serve.get_replica_context()


def test_a_stream_gives_each_item_as_it_was_yielded_and_then_the_error(handle):
    async def collect(items):
        async for item in handle.options(stream=True).growing.remote(3):
            items.append(item)

    stream = handle.growing.options(stream=True).remote(3)
    for consume in (lambda items: asyncio.run(collect(items)), lambda items: items.extend(stream)):
        items = []
        with pytest.raises(OSError, match="the end"):
            consume(items)
        assert items == [[0], [0, 1], [0, 1, 2]]


def test_an_unread_stream_waits_and_a_dropped_one_is_cancelled(handle):
    stream = handle.endless.options(stream=True).remote()
    assert [next(stream) for _ in range(1500)] == list(range(1, 1501))
    wait_until(lambda: handle.count.remote().result() == handle.count.remote().result())
    assert handle.count.remote().result() < 3500
    del stream
    wait_until(lambda: handle.count.remote().result() == -1)


def test_cancelling_a_request_cancels_the_calls_that_it_made(handle):
    notes = serve.get_deployment_handle("Back", "pair").take_notes
    response = handle.hang.remote()
    wait_until(lambda: notes.remote().result() == ["began"])
    with pytest.raises(TimeoutError, match="is running"):
        response.result(timeout_s=0.01)
    response.cancel()
    with pytest.raises(RequestCancelledError):
        response.result()
    assert response.cancelled()
    wait_until(lambda: notes.remote().result() == ["began", "cancelled"])


def test_max_ongoing_requests_holds_across_callers_and_none_starves(clean):
    @light(max_ongoing_requests=2)
    class Narrow:
        now = most = 0

        async def __call__(self):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.03)
            self.now -= 1
            return self.most

    @obsray.remote
    def burst(handle):
        return max(response.result() for response in [handle.remote() for _ in range(15)])

    narrow = serve.run(Narrow.bind())
    assert obsray.get([burst.remote(narrow) for _ in range(3)]) == [2, 2, 2]


def test_a_full_queue_refuses_and_a_cancelled_request_frees_its_place(clean, tmp_path):
    @light(max_ongoing_requests=1, max_queued_requests=1)
    async def gated(path):
        await opened(path)
        return "done"

    gate = serve.run(gated.bind())
    gate.remote(tmp_path).result()
    running, queued, refused = (gate.remote(tmp_path / "go") for _ in range(3))
    with pytest.raises(BackPressureError, match="max_queued_requests=1"):
        refused.result()
    queued.cancel()
    wait_until(queued.cancelled)
    later = gate.remote(tmp_path / "go")
    (tmp_path / "go").touch()
    assert (running.result(), later.result()) == ("done", "done")


def test_plain_methods_run_side_by_side_and_a_blocked_loop_passes_its_health_checks(clean):
    @light(health_check_period_s=0.01, health_check_timeout_s=0.5)
    class Busy:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            return self.barrier.wait(60)

        async def compute(self, seconds):
            time.sleep(seconds)
            return os.getpid()

    busy = serve.run(Busy.bind())
    assert sorted(response.result() for response in [busy.meet.remote() for _ in range(3)]) == [0, 1, 2]
    assert busy.compute.remote(2).result() == busy.compute.remote(0).result()


def test_models_stay_on_their_replica_and_the_least_recently_used_goes(clean, client):
    @light(num_replicas=2)
    class Zoo:
        def __init__(self):
            self.loads = 0

        @serve.multiplexed(max_num_models_per_replica=1)
        async def load(self, model_id):
            self.loads += 1
            return model_id.upper()

        async def __call__(self, request=None):
            return [await self.load(serve.get_multiplexed_model_id()), os.getpid(), self.loads]

    zoo = serve.run(Zoo.bind())
    first = {model: zoo.options(multiplexed_model_id=model).remote().result() for model in "ab"}
    assert first["a"][0] == "A" and first["a"][1] != first["b"][1]
    for model in "abba":
        assert zoo.options(multiplexed_model_id=model).remote().result() == first[model]
        assert client.get("/", headers={"serve_multiplexed_model_id": model}).json() == first[model]
    assert zoo.options(multiplexed_model_id="c").remote().result()[::2] == ["C", 2]
    with pytest.raises(ValueError, match="serve_multiplexed_model_id"):
        zoo.remote().result()


def test_a_handle_fails_while_its_application_is_gone_and_works_once_it_is_back(clean):
    @light
    def hello():
        return "hello"

    old = serve.run(hello.bind())
    assert old.remote().result() == "hello"
    serve.delete("default")
    with pytest.raises(DeploymentUnavailableError, match="'hello'"):
        old.remote().result()
    serve.run(hello.bind())
    assert old.remote().result() == "hello"
