"""HTTP and WebSockets inside a replica: a plain `__call__`, or the user's own ASGI application."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Iterable, MutableMapping
from typing import Any

from obsray.serve.exceptions import refusal_for
from obsray.serve.replica.encoding import TEXT, encode, to_json
from obsray.serve.replica.reply_stream import ReplyStream
from obsray.serve.replica.servable import Servable, is_stream
from obsray.serve.replica.turnstile import Turnstile

Message = MutableMapping[str, Any]


class AsgiChannel:
    """The ASGI `receive` and `send` of one request."""

    __slots__ = ("_body", "_replies", "_scope", "started")

    def __init__(self, scope: Message, body: bytes | None, replies: ReplyStream) -> None:
        self.started = False
        self._scope = scope
        self._body = body
        self._replies = replies

    async def __call__(self) -> Message:
        body, self._body = self._body, None
        if self._scope["type"] == "websocket":
            return {"type": "websocket.connect"} if body is not None else await self._replies.inbox.get()
        if body is not None:
            return {"type": "http.request", "body": body, "more_body": False}
        # A client that hangs up cancels the task, so the only end left to report is our own.
        if not self._replies.finished:
            await self._replies.inbox.get()
        return {"type": "http.disconnect"}

    def __reduce__(self) -> tuple[Any, ...]:
        """A Starlette request may be passed on through a handle, and takes its body along."""
        return _replay, (self._body or b"",)

    async def send(self, message: Message) -> None:
        kind, replies = message["type"], self._replies
        if replies.finished:
            return
        if not self.started:
            # A framework sends its 500 while it handles the exception, and raises that only afterwards.
            if (
                message.get("status") == 500
                and kind == "http.response.start"
                and self.refuse(sys.exception())
            ):
                return
            self.started, replies.status = True, message.get("status", 0)
            message = {**message, "route": self._template()}
        if kind == "http.response.start":
            replies.add(message)
        elif kind == "websocket.close" or (kind.endswith("response.body") and not message.get("more_body")):
            replies.finish_with(len(message.get("body") or b""), message)
            if kind != "websocket.close":
                replies.inbox.put_nowait(None)
        else:
            payload = message.get("body") or message.get("bytes") or message.get("text") or b""
            await replies.put(message, len(payload))

    def _template(self) -> str | None:
        """The matched route's pattern, never the path itself: labels must stay few."""
        if "route" not in self._scope and "fastapi" not in self._scope:
            return None
        included = (self._scope.get("fastapi") or {}).get("effective_route_context")
        return getattr(included, "path", None) or getattr(self._scope.get("route"), "path", None)

    def refuse(self, error: BaseException | None) -> bool:
        """Answer as the proxy would, if the error says that another deployment is full or unavailable."""
        if (refusal := refusal_for(error)) is None:
            return False
        status, text, wait = refusal
        self.respond(status, text.encode(), TEXT, [] if wait is None else [(b"retry-after", b"%d" % wait)])
        return True

    def respond(
        self, status: int, body: bytes, content_type: bytes, more: Iterable[tuple[bytes, bytes]] = ()
    ) -> None:
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *more]
        start = {
            "type": "http.response.start",
            "status": status,
            "headers": headers,
            "route": self._template(),
        }
        self.started, self._replies.status = True, status
        self._replies.finish_with(len(body), start, {"type": "http.response.body", "body": body})


def _replay(body: bytes) -> Any:
    async def receive() -> Message:
        return {"type": "http.request", "body": body, "more_body": False}

    return receive


class HttpHandler:
    """Passes HTTP requests to the user's code, and runs its ASGI application's lifespan."""

    def __init__(self, servable: Servable) -> None:
        self._servable = servable
        self._turnstile = Turnstile()
        self._app: Any = None
        self._state: dict[str, Any] = {}
        self._lifespan: asyncio.Task[None] | None = None
        self._orders: asyncio.Queue[Message] = asyncio.Queue()
        self._answers: asyncio.Queue[Message | None] = asyncio.Queue()

    async def start(self, app: Any) -> None:
        self._app = app
        if app is not None:
            self._lifespan = asyncio.create_task(self._live())
            await self._order("lifespan.startup")

    async def stop(self) -> None:
        if self._lifespan is not None and not self._lifespan.done():
            await self._order("lifespan.shutdown")

    async def _live(self) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self._state}
        with contextlib.suppress(Exception):  # ASGI: raising here says that it has no lifespan.
            await self._app(scope, self._orders.get, self._answers.put)
        self._answers.put_nowait(None)

    async def _order(self, kind: str) -> None:
        self._orders.put_nowait({"type": kind})
        answer = await self._answers.get()
        if answer is not None and answer["type"].endswith(".failed"):
            raise RuntimeError(f"The ASGI application's {kind} failed: {answer.get('message', '')}")

    async def handle(self, scope: Message, body: bytes, replies: ReplyStream) -> None:
        channel = AsgiChannel(scope, body, replies)
        await self._turnstile.enter()
        try:
            if self._app is not None:
                # The proxy has already counted this request. FastAPI would do so again, under the same name.
                scope.update({"state": dict(self._state), "fastapi.telemetry": None})
                await self._app(scope, channel, channel.send)
            elif scope["type"] == "websocket":
                await channel.send({"type": "websocket.close", "code": 1003})
            else:
                await self._call(scope, channel)
            if scope["type"] == "http" and not replies.finished:
                raise RuntimeError("The application returned without finishing its response.")
        except Exception as error:
            if scope["type"] == "http" and not channel.started and not channel.refuse(error):
                channel.respond(500, b"Internal Server Error", TEXT)
            raise
        finally:
            self._turnstile.leave(replies)

    async def _call(self, scope: Message, channel: AsgiChannel) -> None:
        from starlette.exceptions import HTTPException
        from starlette.requests import Request
        from starlette.responses import JSONResponse, Response, StreamingResponse

        method = self._servable.method("__call__")
        try:
            args = (Request(scope, channel),) if method.takes_arguments else ()
            result = await self._servable.call(method, args, {})
        except HTTPException as error:
            result = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        if is_stream(result):
            result = StreamingResponse(self._chunks(result), media_type="text/plain")
        if isinstance(result, Response):
            await result(scope, channel, channel.send)
        else:
            channel.respond(200, *encode(result))

    async def _chunks(self, source: Any) -> AsyncIterator[bytes]:
        async for item in self._servable.iterate(source):
            yield encode(item)[0] if isinstance(item, str | bytes) else to_json(item) + b"\n"
