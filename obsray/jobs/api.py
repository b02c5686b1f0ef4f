"""Ray's Jobs REST API over a `JobManager`. The token is checked before a request gets here."""

import asyncio
import contextlib
import functools
import io
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, BinaryIO

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from obsray.base.daemon import DaemonConfig
from obsray.base.version import __version__
from obsray.jobs.model import JobRequest, NoSuchJob, Output
from obsray.telemetry import parts
from obsray.telemetry.catalogue.runtime_env import PACKAGE_LIMIT

if TYPE_CHECKING:
    from obsray.history.readers.history import History
    from obsray.jobs.manager import JobManager

RAY_VERSION = "2.61.0"
"""The version whose API this is. Ray's client refuses options that it takes a server to be too old for."""

_REQUEST_LIMIT = 1 << 20
_PIECE = 1 << 18
_POLL = 0.1
_LONGEST_WAIT = 5.0

Handler = Callable[[Request], Awaitable[Response]]


class _TooLarge(Exception):
    pass


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _answering(handler: Handler) -> Handler:
    @functools.wraps(handler)
    async def answer(request: Request) -> Response:
        try:
            return await handler(request)
        except NoSuchJob as error:
            return PlainTextResponse(str(error), 404)
        except _TooLarge as error:
            return PlainTextResponse(str(error), 413)
        except (ValueError, TypeError, msgspec.MsgspecError) as error:
            return PlainTextResponse(str(error), 400)
        except OSError as error:
            return PlainTextResponse(str(error), 503)

    return answer


async def _receive(request: Request, file: BinaryIO, limit: int, name: str) -> None:
    refusal = _TooLarge(f"the request is larger than {limit:,} bytes ({name})")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    async for chunk in request.stream():
        if file.tell() + len(chunk) > limit:
            raise refusal
        await run_in_threadpool(file.write, chunk)
    file.seek(0)


class JobsApi:
    """The handlers of the Jobs REST API."""

    def __init__(self, config: DaemonConfig, history: Callable[[], "History"]) -> None:
        self._config = config
        self._history = history

    @functools.cached_property
    def _jobs(self) -> "JobManager":
        """Made at the first request, so that a cluster which is only looked at loads none of it."""
        from obsray.jobs.manager import JobManager

        return JobManager(self._config, self._history)

    def take_over(self) -> None:
        """Waiting jobs start, and running ones are followed, without anybody having to ask."""
        work = parts.guarded("takeover of submitted jobs")(self._jobs.take_over)
        threading.Thread(target=work, name="obsray-jobs", daemon=True).start()

    def routes(self) -> list[BaseRoute]:
        table: list[tuple[str, str, Handler]] = [
            ("GET", "/api/version", self.version),
            ("GET", "/api/packages/gcs/{name}", self.has_package),
            ("PUT", "/api/packages/gcs/{name}", self.put_package),
            ("POST", "/api/jobs/", self.submit),
            ("GET", "/api/jobs/", self.all),
            ("GET", "/api/jobs/{job}", self.details),
            ("DELETE", "/api/jobs/{job}", self.delete),
            ("POST", "/api/jobs/{job}/stop", self.stop),
            ("GET", "/api/jobs/{job}/logs", self.logs),
        ]
        plain = [Route(path, _answering(handler), methods=[method]) for method, path, handler in table]
        return [*plain, WebSocketRoute("/api/jobs/{job}/logs/tail", self.tail)]

    async def version(self, request: Request) -> Response:
        names = {"ray_version": RAY_VERSION, "ray_commit": "", "session_name": self._config.head.cluster_id}
        return _json(
            {
                "version": "4",
                **names,
                "obsray_version": __version__,
                "several_heads": self._config.head.shared,
            }
        )

    async def has_package(self, request: Request) -> Response:
        if await run_in_threadpool(self._jobs.has_package, name := request.path_params["name"]):
            return Response()
        return PlainTextResponse(f"Package gcs://{name} does not exist", 404)

    async def put_package(self, request: Request) -> Response:
        with tempfile.TemporaryFile(dir=self._config.folder.private) as file:
            await _receive(request, file, PACKAGE_LIMIT.get(), PACKAGE_LIMIT.variable)
            await run_in_threadpool(self._jobs.put_package, request.path_params["name"], file)
        return Response()

    async def submit(self, request: Request) -> Response:
        await _receive(request, body := io.BytesIO(), _REQUEST_LIMIT, "the limit for a job")
        job, key = msgspec.json.decode(body.read(), type=JobRequest), request.headers.get("idempotency-key")
        name = await run_in_threadpool(self._jobs.submit, job, key)
        return _json({"job_id": name, "submission_id": name})

    async def all(self, request: Request) -> Response:
        return _json(await run_in_threadpool(self._jobs.all))

    async def details(self, request: Request) -> Response:
        return _json(await run_in_threadpool(self._jobs.details, request.path_params["job"]))

    async def delete(self, request: Request) -> Response:
        await run_in_threadpool(self._jobs.delete, request.path_params["job"])
        return _json({"deleted": True})

    async def stop(self, request: Request) -> Response:
        job, user = request.path_params["job"], request.query_params.get("cancelled_by")
        return _json({"stopped": await run_in_threadpool(self._jobs.stop, job, user)})

    async def logs(self, request: Request) -> Response:
        """With `offset`, the next piece, waiting a little for one: following then survives a restart."""
        job = request.path_params["job"]
        if "offset" not in request.query_params:
            whole = await run_in_threadpool(self._jobs.output, job, 0, 1 << 40)
            return _json({"logs": whole.logs})
        offset = request.query_params["offset"]
        if not (offset.isascii() and offset.isdigit() and len(offset) < 16):
            raise ValueError("offset must be a number of bytes")
        return _json(await self._next_piece(job, int(offset)))

    async def tail(self, socket: WebSocket) -> None:
        job, offset = socket.path_params["job"], 0
        try:
            await run_in_threadpool(self._jobs.output, job, 0, 0)
        except (NoSuchJob, ValueError) as error:
            status = 404 if isinstance(error, NoSuchJob) else 400
            await socket.send_denial_response(PlainTextResponse(str(error), status))
            return
        await socket.accept()
        hung_up = asyncio.ensure_future(socket.receive())
        with contextlib.suppress(WebSocketDisconnect, NoSuchJob):
            while not hung_up.done():
                piece = await self._next_piece(job, offset)
                offset = piece.offset
                if piece.logs and not hung_up.done():
                    await socket.send_text(piece.logs)
                if piece.ended and not hung_up.done():
                    await socket.close()
                    break
        hung_up.cancel()

    async def _next_piece(self, job: str, offset: int) -> Output:
        deadline = time.monotonic() + _LONGEST_WAIT
        while True:
            piece = await run_in_threadpool(self._jobs.output, job, offset, _PIECE)
            if piece.logs or piece.ended or time.monotonic() > deadline:
                return piece
            await asyncio.sleep(_POLL)
