"""Requests that reach the proxy together share a call to their replica, and nothing else."""

import asyncio
import contextlib
import http.client
import json
import os
import select
import threading
import time
import urllib.parse
from unittest import mock

import psutil
import pytest
from opentelemetry import baggage, trace
from starlette.responses import Response

import obsray
from obsray import serve
from obsray.serve import wire
from obsray.serve.proxy.convoy import MAX_BYTES, MAX_REQUESTS
from obsray.serve.replica.reply_stream import ReplyStream
from obsray.serve.replica.streams import Streams
from obsray.serve.replica.turnstile import Turnstile
from tests.serve.helpers import light, opened, total
from tests.support.waiting import wait_until


@pytest.fixture
def together(url, clean):
    """Sends requests, each a path and its headers, while the proxy is stopped. Returns their connections."""
    (node,) = serve.proxy_urls()
    actor = obsray.get_actor(f"SERVE_PROXY_ACTOR-{node}", namespace=wire.NAMESPACE)
    proxy = psutil.Process(obsray.get(actor.__ray_call__.remote(lambda _: os.getpid())))

    def send(*requests):
        connections = [http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc) for _ in requests]
        for connection in connections:
            stack.callback(connection.close)
            connection.request("GET", "/warm")
            connection.getresponse().read()
        proxy.suspend()
        try:
            wait_until(lambda: proxy.status() == psutil.STATUS_STOPPED)
            for connection, (path, headers) in zip(connections, requests, strict=True):
                connection.request("GET", path, headers=headers)
        finally:
            proxy.resume()
        return connections

    with contextlib.ExitStack() as stack:
        yield send


def answer(connection):
    response = connection.getresponse()
    return response.status, response.read()


def test_each_keeps_its_own_trace_baggage_and_id(together):
    @light(max_ongoing_requests=100)
    async def who(request):
        trace_id = trace.get_current_span().get_span_context().trace_id
        return [trace_id, baggage.get_baggage("user"), obsray.get_runtime_context().get_task_id()]

    serve.run(who.bind(), name="who")
    numbers = range(1, 2 * MAX_REQUESTS + 2)
    headers = [{"traceparent": f"00-{n:032x}-{n:016x}-01", "baggage": f"user={n}"} for n in numbers]
    *seen, bare = [json.loads(answer(c)[1]) for c in together(*(("/", h) for h in headers), ("/", {}))]
    assert [each[:2] for each in seen] == [[n, str(n)] for n in numbers]
    assert bare[0] not in numbers and bare[1] is None
    assert len({each[2] for each in seen}) == len(seen)


def test_one_that_is_slow_large_or_broken_leaves_the_others_alone(together, tmp_path):
    @light(max_ongoing_requests=100)
    async def mixed(request):
        path = request.url.path
        if path == "/slow":
            await opened(tmp_path / "go")
        elif path == "/raise":
            raise ValueError("broken")
        elif path == "/unpicklable":
            response = Response("never sent")
            response.raw_headers.append((b"lock", threading.Lock()))
            return response
        return "x" * int(request.query_params.get("size", 1))

    serve.run(mixed.bind(), name="mixed")
    sizes = [1, 1 << 20, *[30_000] * 6, 2]
    paths = ["/slow", "/raise", "/unpicklable", *(f"/?size={size}" for size in sizes)]
    slow, raising, unpicklable, *others = together(*((path, {}) for path in paths))
    assert [answer(each) for each in others] == [(200, b"x" * size) for size in sizes]
    assert answer(raising)[0] == answer(unpicklable)[0] == 500
    (tmp_path / "go").touch()
    assert answer(slow) == (200, b"x")


@pytest.mark.parametrize("padding", [1, MAX_BYTES], ids=["in one call", "in two"])
def test_a_response_leaves_before_the_next_request_takes_the_event_loop(together, tmp_path, padding):
    @light(max_ongoing_requests=100)
    class Computes:
        def __init__(self):
            self.seconds = iter([0.02, None])

        async def __call__(self, request):
            if request.url.path != "/warm":
                if seconds := next(self.seconds):
                    time.sleep(seconds)
                else:
                    wait_until((tmp_path / "go").exists, timeout=600)
            return "done"

    serve.run(Computes.bind(), name="computes")
    connections = together(*[("/", {"padding": "x" * padding})] * 2)
    try:
        wait_until(lambda: select.select([each.sock for each in connections], [], [], 0)[0])
    finally:
        (tmp_path / "go").touch()
    assert [answer(each) for each in connections] == [(200, b"done")] * 2


def test_a_response_that_nobody_fetches_holds_up_no_request_for_good():
    turnstile, replies = Turnstile(), ReplyStream()
    replies.finish_with(0, {"type": "http.response.start", "status": 200})
    turnstile.leave(replies)
    asyncio.run(asyncio.wait_for(turnstile.enter(), 60))
    assert replies.items


def test_an_error_that_is_no_exception_fails_its_request_like_any_other(together):
    class Abort(BaseException):
        pass

    @light(max_ongoing_requests=100)
    class Aborts:
        async def __call__(self, request):
            if request.url.path == "/abort":
                raise Abort

        async def items(self):
            yield 1
            raise Abort

    handle = serve.run(Aborts.bind(), name="aborts")
    assert [answer(each)[0] for each in together(("/abort", {}), ("/", {}))] == [500, 200]
    items = handle.options(stream=True).items.remote()
    assert next(items) == 1
    with pytest.raises(obsray.exceptions.RayTaskError, match="Abort"):
        next(items)
    labels = {"application": "aborts", "outcome": "error", "error_type": "Abort"}
    wait_until(lambda: total("obsray_serve_request_duration_seconds_count", **labels) == 2)


def test_a_hang_up_cancels_that_request_and_its_tasks_only(together, tmp_path):
    @obsray.remote(num_cpus=0)
    class Helper:
        async def work(self, name):
            (tmp_path / f"{name} began").touch()
            try:
                await opened(tmp_path / "go")
            except asyncio.CancelledError:
                (tmp_path / f"{name} cancelled").touch()
                raise
            return name

    helper = Helper.remote()

    @light(max_ongoing_requests=100)
    async def waits(request):
        return None if (name := request.url.path[1:]) == "warm" else await helper.work.remote(name)

    serve.run(waits.bind(), name="waits")
    leaving, staying = together(("/a", {}), ("/b", {}))
    wait_until(lambda: (tmp_path / "a began").exists() and (tmp_path / "b began").exists())
    leaving.close()
    wait_until((tmp_path / "a cancelled").exists)
    wait_until(lambda: total("obsray_serve_ongoing_requests", application="waits") == 1)
    (tmp_path / "go").touch()
    assert answer(staying) == (200, b"b")


def test_one_that_had_begun_when_its_replica_died_is_not_run_again(together, tmp_path):
    @light(max_ongoing_requests=100)
    async def dies(request):
        if request.url.path == "/die":
            with (tmp_path / "runs").open("a") as runs:
                runs.write("x")
            await opened(tmp_path / "go")
            os._exit(1)

    serve.run(dies.bind(), name="dies")
    dying, quick = together(("/die", {}), ("/", {}))
    assert answer(quick)[0] == 200
    wait_until((tmp_path / "runs").exists)
    (tmp_path / "go").touch()
    assert answer(dying)[0] == 500
    assert (tmp_path / "runs").read_text() == "x"


def test_those_that_find_the_replica_full_of_another_callers_wait_their_turn(together, tmp_path):
    @light(max_ongoing_requests=3)
    class Shared:
        async def hold(self):
            await opened(tmp_path / "go")

        async def __call__(self, request):
            return request.url.path

    handle = serve.run(Shared.bind(), name="shared")
    held = [handle.hold.remote() for _ in range(2)]
    wait_until(lambda: total("obsray_serve_ongoing_requests", application="shared") == 2)
    answers = [answer(each) for each in together(*((f"/{n}", {}) for n in range(6)))]
    assert answers == [(200, b"/%d" % n) for n in range(6)]
    (tmp_path / "go").touch()
    assert [each.result() for each in held] == [None, None]


def test_a_reply_is_ended_only_when_its_caller_is_silent_and_no_call_waits_for_it():
    loop, streams = mock.Mock(), Streams()
    for name in ("silent", "renewed", "awaited"):
        streams[name] = ReplyStream()
        streams[name].task = mock.Mock()
    with mock.patch("asyncio.get_running_loop", return_value=loop):
        streams.lease(streams["silent"])
        streams.lease(streams["renewed"])
        waited = 0
        while "silent" in streams:
            ((delay, sweep), _), waited_before = loop.call_later.call_args, waited
            waited += delay
            streams.renew(["renewed"])
            sweep()
    assert waited_before == wire.STREAM_LEASE_S
    assert list(streams) == ["renewed", "awaited"]
