from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import logging
import random
import socket
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from starlette.responses import JSONResponse, StreamingResponse

import obsray
from obsray import serve
from obsray.serve.exceptions import RayServeException
from tests.serve.helpers import light, opened, samples, spans, total
from tests.support.programs import require_module
from tests.support.waiting import wait_until

require_module("fastapi")

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket, WebSocketDisconnect  # noqa: E402
from pydantic import BaseModel  # noqa: E402
from websockets.exceptions import ConnectionClosed, InvalidStatus  # noqa: E402
from websockets.sync.client import connect  # noqa: E402

DURATION = "http_server_request_duration_seconds_count"


class Item(BaseModel):
    name: str
    count: int = 1


@pytest.fixture(scope="module")
def http_options():
    return {"max_request_body_bytes": 1 << 20}


def shop():
    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"currency": "EUR"}

    api, admin = FastAPI(lifespan=lifespan), APIRouter()

    @api.get("/plain")
    def plain(request: Request):
        return request.state.currency

    class Base:
        @api.get("/inherited")
        def inherited(self):
            return self.price

    class Shop(Base):
        def __init__(self, price):
            self.price, self.goodbyes = price, []

        @api.post("/items/{shelf}", status_code=201)
        async def add(self, shelf: int, item: Item, tax: float = Depends(lambda: 0.5)):
            if shelf < 0:
                raise HTTPException(409, "no such shelf")
            return {"shelf": shelf, "total": item.count * self.price + tax}

        @api.get("/things/{name}")
        async def thing(self, name: str):
            return name

        @admin.get("/goodbyes/{index}")
        def goodbye(self, index: int):
            return self.goodbyes[index:]

        @api.websocket("/talk")
        async def talk(self, socket: WebSocket):
            await socket.accept()
            try:
                while (text := await socket.receive_text()) != "crash":
                    await socket.send_bytes(text.upper().encode())
            except WebSocketDisconnect as goodbye:
                self.goodbyes.append(goodbye.code)
            else:
                raise RuntimeError("crash")

    api.include_router(admin, prefix="/admin")
    return light(serve.ingress(api)(Shop)).bind(3)


def plain():
    @light
    async def reader(request):
        return len(await request.body())

    @light
    class Plain:
        def __init__(self, reader):
            self.reader = reader

        async def __call__(self, request):
            async def parts(fail):
                yield "first\n"
                await opened(request.query_params["gate"])
                if fail:
                    raise OSError("midway")
                yield "second\n"

            return await {
                "text": lambda: asyncio.sleep(0, "héllo"),
                "none": lambda: asyncio.sleep(0),
                "array": lambda: asyncio.sleep(0, {"values": np.arange(3), "mean": np.float64(1.5)}),
                "response": lambda: asyncio.sleep(0, JSONResponse([request.method], 202, {"x-own": "1"})),
                "object": lambda: asyncio.sleep(0, object()),
                "body": request.body,
                "passed": lambda: self.reader.remote(request),
                "stream": lambda: asyncio.sleep(0, StreamingResponse(parts(False))),
                "generator": lambda: asyncio.sleep(0, parts(False)),
                "cut": lambda: asyncio.sleep(0, StreamingResponse(parts(True))),
            }[request.url.path.rpartition("/")[2]]()

    return Plain.bind(reader.bind())


@pytest.fixture(scope="module", autouse=True)
def applications(url):
    serve.run_many([serve.RunTarget(shop(), "shop", "/shop"), serve.RunTarget(plain(), "plain", "/shop/v2")])


def test_the_longest_prefix_wins_at_a_slash_and_the_proxy_describes_itself(client):
    assert client.get("/-/routes").json() == {"/shop": "shop", "/shop/v2": "plain"}
    assert client.get("/-/healthz").text == "success"
    assert client.get("/shop/v2/text").text == "héllo"
    assert client.get("/shop/v2x/text").json() == {"detail": "Not Found"}
    missing = client.get("/shopping")
    assert missing.status_code == 404 and "/-/routes" in missing.text
    with pytest.raises(RayServeException, match="'shop' has it"):
        serve.run(plain(), name="other", route_prefix="/shop")


def test_return_values_become_responses(client):
    assert client.get("/shop/v2/none").content == b""
    assert client.get("/shop/v2/array").json() == {"values": [0, 1, 2], "mean": 1.5}
    own = client.put("/shop/v2/response", headers={"x-request-id": "mine"})
    assert (own.status_code, own.json(), own.headers["x-own"], own.headers["x-request-id"]) == (
        202,
        ["PUT"],
        "1",
        "mine",
    )
    assert client.head("/shop/v2/text").content == b""
    for path in ("object", "unknown"):
        failed = client.get(f"/shop/v2/{path}")
        assert (failed.status_code, failed.text) == (500, "Internal Server Error")


def test_bodies_arrive_whole_up_to_the_limit(client, url):
    body = random.Random(0).randbytes(1 << 20)
    assert client.post("/shop/v2/body", content=body).content == body
    assert client.post("/shop/v2/body", content=iter([b"a", b"b"])).content == b"ab"
    assert client.post("/shop/v2/passed", content=b"12345").json() == 5
    announced = b"Content-Length: 9999999999\r\n\r\n"
    chunked = b"Transfer-Encoding: chunked\r\n\r\n100001\r\n" + body + b"x\r\n"
    for rest in (announced, chunked):
        with raw(url, "/shop/v2/body", "POST", rest) as connection:
            assert connection.recv(1000).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(("path", "status"), [("/shop/v2/body", 413), ("/-/healthz", 200)])
def test_a_client_that_sends_all_before_it_reads_gets_the_answer(client, url, path, status):
    with contextlib.closing(
        http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    ) as connection:
        connection.request("POST", path, bytes(32 << 20), {"Connection": "close"})
        assert connection.getresponse().status == status


@pytest.mark.parametrize("kind", ["stream", "generator"])
def test_a_streamed_part_arrives_before_the_next_is_made(client, tmp_path, kind):
    with client.stream("GET", f"/shop/v2/{kind}", params={"gate": tmp_path / "go"}) as response:
        lines = response.iter_lines()
        assert next(lines) == "first"
        (tmp_path / "go").touch()
        assert list(lines) == ["second"]


def test_a_stream_that_fails_midway_does_not_look_complete(client, tmp_path):
    with pytest.raises(httpx.RemoteProtocolError):
        client.get("/shop/v2/cut", params={"gate": tmp_path})


def test_fastapi_routes_validation_lifespan_and_docs_work(client):
    added = client.post("/shop/items/4", json={"name": "tea", "count": 2})
    assert (added.status_code, added.json()) == (201, {"shelf": 4, "total": 6.5})
    assert client.post("/shop/items/4", json={}).status_code == 422
    assert client.post("/shop/items/-1", json={"name": "tea"}).status_code == 409
    assert [client.get(f"/shop/{path}").json() for path in ("plain", "inherited")] == ["EUR", 3]
    assert "/shop/openapi.json" in client.get("/shop/docs").text
    parameters = client.get("/shop/openapi.json").json()["paths"]["/admin/goodbyes/{index}"]["get"][
        "parameters"
    ]
    assert [parameter["name"] for parameter in parameters] == ["index"]
    assert serve.get_app_handle("shop").thing.remote("by handle").result() == "by handle"


def test_websockets_talk_both_ways_and_each_side_hears_the_other_close(client, url):
    address = url.replace("http", "ws")
    with connect(f"{address}/shop/talk", proxy=None) as talk:
        for n in range(50):
            talk.send(f"word {n}")
        assert [talk.recv() for _ in range(50)] == [b"WORD %d" % n for n in range(50)]
        talk.close(4001)
    wait_until(lambda: client.get("/shop/admin/goodbyes/0").json() == [4001])
    with connect(f"{address}/shop/talk", proxy=None) as talk, pytest.raises(ConnectionClosed, match="1011"):
        talk.send("crash")
        talk.recv()
    for path, status in (("/shop/v2", "403"), ("/nowhere", "404")):
        with pytest.raises(InvalidStatus, match=status), connect(address + path, proxy=None):
            pass
    wait_until(lambda: total("obsray_serve_ongoing_requests", application="shop") == 0)


def test_distinct_paths_make_no_new_series_and_no_events(url):
    def series():
        return {tuple(labels.values()) for labels, _ in samples(DURATION)}

    def request(numbers):
        for n in numbers:
            for method, path in (("GET", f"/shop/things/{n}"), ("GET", f"/shop/{n}"), ("PURGE", f"/{n}")):
                connection.request(method, path)
                connection.getresponse().read()
        wait_until(lambda: total(DURATION, http_route="/shop/things/{name}") == numbers.stop)
        wait_until(lambda: total(DURATION, http_request_method="_OTHER") == numbers.stop)

    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)) as connection:
        request(range(1))
        before, cursor = series(), list(obsray.events.query(limit=1))[-1].cursor
        request(range(1, 700))
    assert series() == before
    assert [
        event.name for event in obsray.events.query(after=cursor) if event.entity in ("task", "queue")
    ] == []


def raw(url, path, method="GET", rest=b"\r\n"):
    address = urllib.parse.urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), 60)
    connection.sendall(f"{method} {path} HTTP/1.1\r\nHost: here\r\n".encode() + rest)
    return connection


def test_a_full_queue_answers_503(clean, client, url, tmp_path):
    @light(max_ongoing_requests=1, max_queued_requests=1, backpressure_config={"retry_after_s": 2})
    async def narrow(request):
        await opened(tmp_path / "go")

    serve.run(narrow.bind(), name="narrow")
    with raw(url, "/") as running:
        wait_until(lambda: total("obsray_serve_ongoing_requests", application="narrow") == 1)
        with raw(url, "/") as queued:
            wait_until(lambda: total("obsray_serve_queued_requests", application="narrow") == 1)
            refused = client.get("/")
            (tmp_path / "go").touch()
            assert running.recv(12) == queued.recv(12) == b"HTTP/1.1 200"
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
    assert "max_queued_requests=1" in refused.text


def test_clients_that_hang_up_at_any_moment_leave_nothing_behind(clean, client, url, tmp_path):
    @light(max_ongoing_requests=8)
    class Crowded:
        @serve.batch(max_batch_size=4)
        async def together(self, items):
            await asyncio.sleep(0.02)
            return items

        async def __call__(self, request):
            async def endless():
                while True:
                    yield await self.together("part")

            kind = await self.together(request.url.path)
            if kind == "/stuck":
                await asyncio.Event().wait()
            return endless() if kind == "/endless" else kind

    async def visitor(randomness):
        address = urllib.parse.urlsplit(url)
        await asyncio.sleep(randomness.uniform(0, 1))
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        path = randomness.choice(["/quick", "/stuck", "/endless"])
        rest = randomness.choice(["", "", "", "Content-Length: 10\r\n"])
        writer.write(f"POST {path} HTTP/1.1\r\nHost: here\r\n{rest}\r\n".encode())
        await asyncio.sleep(randomness.choice([0, 0.001, 0.01, 0.03, 0.1, 0.3]))
        writer.close()

    async def per_node():
        await asyncio.gather(*(visitor(random.Random(seed)) for seed in range(200)))

    serve.run(Crowded.bind(), name="crowded")
    asyncio.run(per_node())
    wait_until(lambda: total(DURATION, application="crowded") == 200)
    assert total(DURATION, application="crowded", http_response_status_code="499") > 100
    for gauge in (
        "http_server_active_requests",
        "obsray_serve_queued_requests",
        "obsray_serve_ongoing_requests",
    ):
        wait_until(
            lambda gauge=gauge: [value for _, value in samples(gauge, application="crowded")] == [0],
            what=gauge,
        )
    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(lambda _: client.get("/quick").text, range(24))) == {"/quick"}


def test_requests_that_share_a_batch_keep_their_own_traces_and_log_lines(clean, client):
    @obsray.remote(num_cpus=0)
    def follow_up(name):
        return name

    @light
    class Traced:
        @serve.batch(max_batch_size=4, batch_wait_timeout_s=60)
        async def infer(self, names):
            await follow_up.options(name="from the batch").remote("")
            return names

        async def __call__(self, request):
            name = await self.infer(request.query_params["name"])
            logging.getLogger("obsray.serve").info("answering %s", name)
            return await follow_up.remote(name)

    def send(trace_id):
        return client.get(
            "/", params={"name": trace_id}, headers={"traceparent": f"00-{trace_id}-{'ab' * 8}-01"}
        ).text

    serve.run(Traced.bind(), name="traced")
    traces = [f"{n}" * 32 for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, traces)) == traces
    wait_until(lambda: all("GET /" in [span["name"] for span in spans(trace)] for trace in traces))
    by_trace = {trace: {span["name"]: span for span in spans(trace)} for trace in traces}
    tasks = list(obsray.events.query(name="task.finished"))
    lines = {log.body: log.trace_id for log in obsray.events.open_history().logs()}
    for trace, named in by_trace.items():
        server, replica, batched = named["GET /"], named["Traced.__call__"], named["batched infer"]
        parents = [span["parent_span_id"] for span in (server, replica, batched)]
        assert parents == ["ab" * 8, server["span_id"], replica["span_id"]]
        assert {"http.route": "/", "http.response.status_code": 200}.items() <= server["attributes"].items()
        (task,) = [event for event in tasks if event.trace_id == trace and event.label == "follow_up"]
        assert task.attributes["parent_span"] == replica["span_id"]
        assert lines[f"answering {trace}"] == trace
    (batch,) = [named["batch infer"] for named in by_trace.values() if "batch infer" in named]
    assert all(trace in json.dumps(batch["links"]) for trace in traces)
    (inner,) = [event for event in tasks if event.label == "from the batch"]
    assert inner.attributes["parent_span"] == batch["span_id"]
