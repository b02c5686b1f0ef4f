"""What the proxy does with too much, and with clients that stall."""

import asyncio
import contextlib
import hashlib
import random
import socket
import tracemalloc
import urllib.parse
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from websockets.sync.client import connect

from obsray import serve
from obsray.serve import metrics
from obsray.serve.config import HTTPOptions
from obsray.serve.proxy.app import ProxyApp
from obsray.serve.wire import Route
from tests.serve.helpers import light, opened, samples
from tests.support.programs import require_module
from tests.support.waiting import wait_until

require_module("fastapi")

from fastapi import FastAPI, Request, WebSocket  # noqa: E402


@pytest.fixture(scope="module")
def http_options():
    return {"keep_alive_timeout_s": 1, "max_buffered_bytes": 1 << 20}


@pytest.fixture(scope="module", autouse=True)
def shop(url):
    api = FastAPI()

    @light(max_ongoing_requests=1, max_queued_requests=1, backpressure_config={"retry_after_s": 7})
    async def narrow(gate):
        await opened(gate)

    @light(max_ongoing_requests=20)
    @serve.ingress(api)
    class Shop:
        def __init__(self, behind):
            self.behind, self.orders = behind, metrics.Counter("shop_orders", tag_keys=("route", "size"))
            self.orders.set_default_tags({"size": "small"})

        @api.post("/hold")
        async def hold(self, gate: str):
            self.orders.inc()
            await opened(gate)

        @api.post("/digest")
        async def digest(self, request: Request):
            return hashlib.sha256(await request.body()).hexdigest()

        @api.get("/through")
        async def through(self, gate: str):
            await self.behind.remote(gate)

        @api.get("/grouped")
        async def grouped(self, gate: str):
            async with asyncio.TaskGroup() as group:
                group.create_task(self.through(gate))

        @api.websocket("/echo")
        async def echo(self, socket: WebSocket):
            await socket.accept()
            await socket.send_text(await socket.receive_text())

    @light(max_ongoing_requests=20)
    class Plain:
        def __init__(self):
            self.behind = serve.get_deployment_handle("narrow", "default")

        async def __call__(self, request):
            await self.behind.remote(request.query_params["gate"])

    serve.run(Shop.bind(narrow.bind()))
    serve.run(Plain.bind(), name="plain", route_prefix="/plain")


def first_refusal(send, count, gate):
    """Of requests that wait for the gate, the first answer is a refusal. Also returns all their statuses."""
    with ThreadPoolExecutor(count) as pool:
        responses = [pool.submit(send) for _ in range(count)]
        first = next(as_completed(responses)).result()
        gate.touch()
    return first, {response.result().status_code for response in responses}


@pytest.mark.parametrize("path", ["/through", "/grouped", "/plain"])
def test_a_full_queue_downstream_is_503(client, tmp_path, path):
    gate = tmp_path / "go"
    refusal, statuses = first_refusal(lambda: client.get(path, params={"gate": gate}), 4, gate)
    assert (refusal.status_code, refusal.headers["retry-after"], statuses) == (503, "7", {200, 503})


def test_the_proxy_holds_only_so_many_bytes_and_gets_them_back(client, tmp_path):
    def post(size):
        return client.post("/hold", params={"gate": tmp_path / "go"}, content=bytes(size))

    refusal, statuses = first_refusal(lambda: post(400_000), 3, tmp_path / "go")
    assert statuses == {200, 503} and "max_buffered_bytes" in refusal.text
    assert [post(2 << 20).status_code for _ in range(2)] == [200, 200]
    ((labels, _),) = wait_until(lambda: samples("shop_orders_total"))
    assert {
        "application": "default",
        "deployment": "Shop",
        "route": "/",
        "size": "small",
    }.items() <= labels.items()


@pytest.mark.parametrize("size", [0, 1, 65536, 65537, 1 << 20, (3 << 20) + 5])
def test_a_body_arrives_whole_however_it_is_divided(client, size):
    body = random.Random(size).randbytes(size)
    for content in (body, (body[start : start + 70_001] for start in range(0, size, 70_001))):
        assert client.post("/digest", content=content).json() == hashlib.sha256(body).hexdigest()


def test_uploads_are_neither_copied_nor_kept_once_they_are_refused():
    proxy, statuses = ProxyApp(HTTPOptions(max_buffered_bytes=32 << 20)), []
    proxy.set_routes([Route("/", "default")])

    async def upload(all_answered):
        left = 96

        async def receive():
            nonlocal left
            await asyncio.sleep(0 if left else 600)
            left -= 1
            return {"type": "http.request", "body": bytes(256 << 10), "more_body": bool(left)}

        async def send(message):
            if "status" in message:
                statuses.append(message["status"])
                await all_answered.wait()

        scope = {
            "type": "http", "http_version": "1.1", "method": "POST", "scheme": "http", "path": "/digest",
            "raw_path": b"/digest", "query_string": b"", "headers": [(b"transfer-encoding", b"chunked")],
        }  # fmt: skip
        await proxy(scope, receive, send)

    async def uploads():
        all_answered = asyncio.Barrier(6)
        await asyncio.gather(*(upload(all_answered) for _ in range(6)))

    tracemalloc.start()
    try:
        asyncio.run(uploads())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(statuses) == [200] + [503] * 5
    assert peak < 16 << 20


def test_connections_that_stall_are_closed_but_a_slow_answer_and_a_websocket_are_not(url, tmp_path):
    address = urllib.parse.urlsplit(url)
    health = b"GET /-/healthz HTTP/1.1\r\nhost: a\r\n\r\n"
    hold = f"POST /hold?gate={tmp_path}/go HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:

        def sent(data):
            made = stack.enter_context(socket.create_connection((address.hostname, address.port), 60))
            made.sendall(data)
            return made

        slow, talk = sent(hold + b"ab"), stack.enter_context(connect(f"ws://{address.netloc}/echo"))
        second = sent(health)
        while not second.recv(1000).endswith(b"success"):
            pass
        second.sendall(b"GET / HT")
        for stalled in (sent(b""), sent(b"GET / HTTP/1.1\r\nhost"), sent(hold + b"a"), second):
            assert stalled.recv(1) == b""
        endless = sent(b"GET / HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                endless.sendall(b"x" * 65536)
        (tmp_path / "go").touch()
        talk.send("still here")
        assert slow.recv(12) == b"HTTP/1.1 200" and talk.recv() == "still here"
