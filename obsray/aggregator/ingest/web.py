"""The aggregator's HTTP server: health, metrics and remote reading. Other paths go to the dashboard."""

import hmac
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from obsray.aggregator.component import Component, Context
from obsray.aggregator.ingest import sharing
from obsray.history.liveness import CATCH_UP_SECONDS

_SCRAPE_CATCH_UP = 2.0


class _Front:
    def __init__(self, context: Context, make_rest: Callable[[], ASGIApp]) -> None:
        self._context, self._make_rest = context, make_rest
        self._rest: ASGIApp | None = None
        self._loading = threading.Lock()
        self._handlers: dict[str, Callable[[Request], Response]] = {
            "/healthz": lambda request: PlainTextResponse("ok\n"),
            "/metrics": self._metrics,
            "/api/history/read": self._read,
            "/api/history/catch-up": self._catch_up,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._handlers.get(scope["path"]) if scope["type"] == "http" else None
        if handler is None:
            app = self._rest or await run_in_threadpool(self._load_rest)
        elif scope["method"] not in ("GET", "HEAD"):
            app = PlainTextResponse("use GET\n", 405, {"Allow": "GET, HEAD"})
        elif scope["path"].startswith("/api/") and not self._has_token(Request(scope)):
            app = PlainTextResponse("wrong or missing token\n", 401)
        else:
            app = await run_in_threadpool(handler, Request(scope))
        await app(scope, receive, send)

    def _load_rest(self) -> ASGIApp:
        with self._loading:
            self._rest = self._rest or self._make_rest()
            return self._rest

    def _has_token(self, request: Request) -> bool:
        given = request.headers.get("authorization", "").encode("latin-1")
        return hmac.compare_digest(given, f"Bearer {self._context.config.token}".encode())

    def _metrics(self, request: Request) -> Response:
        self._context.catch_up(_SCRAPE_CATCH_UP)
        metrics = self._context.components.get("metrics") or Component()
        body, content_type = metrics.scrape(request.headers.get("accept", ""))
        return Response(body, headers={"Content-Type": content_type})

    def _read(self, request: Request) -> Response:
        query = request.query_params
        try:
            data = sharing.read(self._context, query["name"], int(query["start"]), int(query["end"]))
        except (KeyError, ValueError):
            return PlainTextResponse("give name, start and end\n", 400)
        except FileNotFoundError:
            return PlainTextResponse("the store has no such file\n", 404)
        return Response(data, media_type="application/octet-stream")

    def _catch_up(self, request: Request) -> Response:
        return PlainTextResponse("stored" if self._context.catch_up(CATCH_UP_SECONDS) else "behind")


def serve(context: Context, listener: socket.socket, make_rest: Callable[[], ASGIApp]) -> None:
    """Serve until the process ends."""
    config = uvicorn.Config(
        _Front(context, make_rest), interface="asgi3", loop="asyncio", lifespan="off", log_config=None,
        log_level="error", access_log=False, server_header=False, proxy_headers=False,
    )  # fmt: skip
    uvicorn.Server(config).run([listener])
