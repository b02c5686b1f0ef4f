"""The proxy's ASGI application: find the route, hand the request to a replica, relay what comes back."""

import asyncio
import contextlib
import contextvars
import json
import pickle
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

import obsray
from obsray.serve.config import HTTPOptions
from obsray.serve.context import DeploymentID
from obsray.serve.exceptions import refusal_for
from obsray.serve.proxy.convoy import HttpCall
from obsray.serve.proxy.request import HUNG_UP, ProxiedRequest
from obsray.serve.routing.call import Call
from obsray.serve.routing.link import ControllerLink
from obsray.serve.routing.router import Router
from obsray.serve.wire import INGRESS, Route

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

WATCH_AFTER_S = 0.02
"""Most requests are over by then, and never need a task that listens for a hang-up."""
GOODBYE_S = 5.0
"""How long a WebSocket's handler may go on after its client has left."""

REQUEST_BYTES = 16 << 10
"""What a waiting request costs the proxy besides its headers and body."""
PART_BYTES = 1 << 20
"""A body moves to the object store in parts of this size while it arrives, so that it is never held twice."""
INLINE_BYTES = 64 << 10
"""The end of a body travels in the call itself if it is no larger than this."""

_ASGI = {"version": "3.0", "spec_version": "2.4"}


class _TooLarge(Exception):
    pass


class _Full(Exception):
    pass


class _Delayed:
    """Calls functions after one to two periods, with one timer for all. It belongs to uvicorn's event loop."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._newest: set[Callable[[], None]] | None = None

    def add(self, loop: asyncio.AbstractEventLoop, function: Callable[[], None]) -> set[Callable[[], None]]:
        """A function that is taken out of the returned set is not called."""
        if self._newest is None:
            self._newest = set()
            loop.call_later(self._period, self._close, loop, self._newest, context=contextvars.Context())
        self._newest.add(function)
        return self._newest

    def _close(self, loop: asyncio.AbstractEventLoop, functions: set[Callable[[], None]]) -> None:
        self._newest = None
        if functions:
            loop.call_later(self._period, self._call, functions)

    def _call(self, functions: set[Callable[[], None]]) -> None:
        while functions:
            functions.pop()()


class ProxyApp:
    """Serves requests on uvicorn's thread. The actor's thread only replaces the routes."""

    def __init__(self, options: HTTPOptions) -> None:
        self.draining = False
        self._options = options
        self._root = options.root_path.rstrip("/")
        self._routes: dict[str, Route] | None = None
        self._held = 0
        self._watches = _Delayed(WATCH_AFTER_S)
        self._routers: dict[Route, Router] = {}

    def set_routes(self, routes: Iterable[Route]) -> None:
        self._routes = {route.prefix: route for route in routes}

    def match(self, path: str) -> Route | None:
        """The longest prefix that ends at a `/` of the path."""
        routes = self._routes or {}
        path = path[: max(map(len, routes), default=0) + 1] if len(path) > 256 else path
        while path:
            if (route := routes.get(path)) is not None:
                return route
            path = path.rpartition("/")[0]
        return routes.get("/")

    async def __call__(
        self, scope: Message, receive: Receive, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        path = scope["path"]
        if path in ("/-/healthz", "/-/routes") and scope["type"] == "http":
            return await self._describe(path, send)
        route = self.match(path)
        request = ProxiedRequest(scope, send, route)
        try:
            if route is None:
                await request.refuse(
                    404, "No application serves this path. /-/routes lists those that are served."
                )
            else:
                await self._serve(scope, receive, request, route)
        except _TooLarge:
            limit = self._options.max_request_body_bytes
            await request.refuse(413, f"The body is over {limit} bytes (max_request_body_bytes).", close=True)
        except _Full:
            text = f"The proxy already holds {self._options.max_buffered_bytes} bytes of requests (max_buffered_bytes)."
            await request.refuse(503, text, BufferError(text), 1, close=True)
        except Exception as error:
            status, text, wait = refusal_for(error) or (500, "Internal Server Error", None)
            await request.refuse(status, text, error, wait)
        finally:
            request.end()

    async def _describe(self, path: str, send: Callable[[Message], Awaitable[None]]) -> None:
        status, kind, body = 200, b"text/plain", b"success"
        if self.draining or self._routes is None:
            status, body = (
                503,
                b"This node is draining." if self.draining else b"The routes are not known yet.",
            )
        elif path == "/-/routes":
            kind, body = b"application/json", json.dumps({p: r.app for p, r in self._routes.items()}).encode()
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _new_router(self, route: Route) -> Router:
        key = DeploymentID(INGRESS, route.app)
        router = self._routers[route] = ControllerLink.current().router(key, prefer_local=True)
        return router

    async def _serve(self, scope: Message, receive: Receive, request: ProxiedRequest, route: Route) -> None:
        loop, task, timeout = (
            asyncio.get_running_loop(),
            asyncio.current_task(),
            self._options.request_timeout_s,
        )
        assert task is not None
        router = self._routers.get(route) or self._new_router(route)
        call = HttpCall(router, loop, "http", "__call__", request.model, route.prefix)
        call.request_id = request.request_id = request.request_id or call.id
        websocket = scope["type"] == "websocket"
        pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        body: list[Any] = []
        unwatched: set[Callable[[], None]] | None = None
        verdict = 0

        def interrupt(status: int) -> None:
            nonlocal verdict
            if not verdict and (status == HUNG_UP or not (websocket and request.status)):
                verdict = status
                task.cancel()

        def watch() -> None:
            listener = (
                _forward(receive, call, request, interrupt)
                if websocket
                else _await_hang_up(receive, interrupt)
            )
            pending.append(loop.create_task(listener))

        try:
            if timeout:
                pending.append(loop.call_later(timeout, interrupt, 408))
            self._hold(
                request,
                REQUEST_BYTES
                + request.header_bytes
                + 2 * len(scope["raw_path"])
                + len(scope["query_string"]),
            )
            if request.length and not websocket and not await self._read(receive, request, body):
                return request.hung_up()
            size = None if websocket else request.held - REQUEST_BYTES + 3 * len(request.model)
            call.begin_http((self._forwarded(scope, route), *body), size, request.trace)
            if websocket:
                watch()
            else:
                unwatched = self._watches.add(loop, watch)
            body.clear()
            messages = await call.reply()
            self._held, request.held = self._held - request.held, 0
            while True:
                await request.relay(messages)
                if not call.more:
                    break
                messages = await call.pull()
        except asyncio.CancelledError:
            if not verdict:
                raise
            task.uncancel()
        except Exception as error:
            call.note_error(error)
            raise
        finally:
            # An error's traceback keeps this frame for as long as the refused client goes on sending.
            body.clear()
            self._held -= request.held
            if not call.error and (request.status >= 500 or verdict == 408):
                call.error = f"status {verdict or request.status}"
            if unwatched is not None:
                unwatched.discard(watch)
            for waiting in pending:
                waiting.cancel()
            request.queued = call.queued
            call.close()
        if verdict == 408:
            await request.refuse(
                408, f"The request took over {timeout:g} s (request_timeout_s).", TimeoutError()
            )
        elif verdict:
            request.hung_up()

    def _hold(self, request: ProxiedRequest, size: int) -> None:
        """Count bytes that stay in memory until a replica has answered. One request alone always fits."""
        if size > 0 and self._held + size > self._options.max_buffered_bytes and self._held > request.held:
            raise _Full
        self._held += size
        request.held += size

    async def _read(self, receive: Receive, request: ProxiedRequest, body: list[Any]) -> bool:
        """Add the body's parts to `body`, as bytes or references. Returns whether the client sent it all."""
        limit = self._options.max_request_body_bytes
        if request.length > limit:
            raise _TooLarge
        if request.length > 0:  # Refuse it unread. But a client that only promises bytes holds none.
            self._hold(request, request.length)
            self._hold(request, -request.length)
        part, size, more = bytearray(), 0, True
        try:
            while more:
                message = await receive()
                if message["type"] != "http.request":
                    return False
                more, count = message.get("more_body", False), len(message["body"])
                if (size := size + count) > limit:
                    raise _TooLarge
                self._hold(request, count)
                part += message.pop("body")
                if len(part) >= PART_BYTES or (not more and len(part) > INLINE_BYTES):
                    body.append(obsray.put(pickle.PickleBuffer(part)))
                    part = bytearray()
            body.append(bytes(part))
            return True
        finally:
            part, message = bytearray(), {}  # These too would stay with a traceback.

    def _forwarded(self, scope: Message, route: Route) -> dict[str, Any]:
        root = self._root
        forwarded = {
            "type": scope["type"],
            "asgi": _ASGI,
            "http_version": scope["http_version"],
            "scheme": scope["scheme"],
            "root_path": root + route.prefix.rstrip("/"),
            "path": scope["path"],
            "raw_path": scope["raw_path"],
            "query_string": scope["query_string"],
            "headers": scope["headers"],
            "client": scope.get("client"),
            "server": scope.get("server"),
        }
        if root:
            forwarded["path"], forwarded["raw_path"] = root + scope["path"], root.encode() + scope["raw_path"]
        if scope["type"] == "websocket":
            forwarded["subprotocols"] = scope.get("subprotocols", [])
            forwarded["extensions"] = {"websocket.http.response": {}}
        else:
            forwarded["method"] = scope["method"]
        return forwarded


async def _await_hang_up(receive: Receive, interrupt: Callable[[int], None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    interrupt(HUNG_UP)


async def _forward(
    receive: Receive, call: Call, request: ProxiedRequest, interrupt: Callable[[int], None]
) -> None:
    """A WebSocket's messages, one at a time, so that a slow handler slows its client."""
    await receive()  # websocket.connect, which the replica makes for itself
    with contextlib.suppress(Exception):  # A lost replica is reported by the other direction.
        while (message := await receive())["type"] != "websocket.disconnect":
            await call.actor.push.remote(call.id, message)
        if call.more:
            request.client_left = True
            call.actor.push.remote(call.id, message)
            await asyncio.sleep(GOODBYE_S)
        interrupt(HUNG_UP)
