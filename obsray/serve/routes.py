"""Serve's REST routes: reading the status, deploying a config, shutting down, and scaling from outside."""

import asyncio
import os
import subprocess
import sys
import tempfile
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from obsray.explain.pages.site import Site
from obsray.serve import admin, config, wire
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import Blob, KvGet

MAX_BODY = 4096
MAX_CONFIG = 4 << 20

_SOURCES = ("imperative", "declarative")


class _Scale(msgspec.Struct):
    target_num_replicas: int


def _error(status: int, text: str) -> Response:
    return JSONResponse({"error": text}, status)


def _ask(site: Site, order: admin.Request) -> tuple[int, Any] | None:
    """An HTTP status and its body, or `None` if Serve is not running."""
    assert site.config is not None
    try:
        with GcsClient(site.config.head.address, site.token) as gcs:
            address = gcs.call(KvGet(wire.NAMESPACE, wire.ADMIN_KEY), Blob).value
        return None if address is None else admin.ask(address, order)
    except OSError as error:
        return 503, {"error": f"Serve's controller cannot be reached, and may be restarting: {error}"}


def _run_command(site: Site, command: str, *arguments: str) -> str:
    """Returns why `obsray serve COMMAND` failed, if it did.

    It needs a driver and runs the user's code, and neither belongs in the dashboard's process.
    """
    assert site.config is not None
    done = subprocess.run(
        [sys.executable, "-m", "obsray", "serve", command, *arguments, "--address", site.config.head.address],
        env={**os.environ, "OBSRAY_TOKEN": site.token}, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE, text=True, errors="replace", check=False,
    )  # fmt: skip
    return (done.stderr.strip().rpartition("\n")[2] or "The command failed.") if done.returncode else ""


def _deploy(site: Site, body: bytes) -> Response:
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(body)
        file.flush()
        fault = _run_command(site, "deploy", file.name)
    return _error(400, fault.replace(file.name, "The body")) if fault else Response()


async def _read(request: Request, limit: int) -> bytes | None:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)


def routes(site: Site) -> list[BaseRoute]:
    in_turn = asyncio.Lock()

    async def scale(request: Request) -> Response:
        if (body := await _read(request, MAX_BODY)) is None:
            return _error(400, f"The body is over {MAX_BODY} bytes.")
        try:
            count = msgspec.json.decode(body, type=_Scale).target_num_replicas
        except msgspec.DecodeError as error:
            return _error(400, f'The body must be {{"target_num_replicas": n}}: {error}')
        if not 0 <= count <= config.MAX_REPLICAS:
            return _error(400, f"target_num_replicas must be from 0 to {config.MAX_REPLICAS}.")
        order = admin.Request(request.path_params["application"], request.path_params["deployment"], count)
        if (answer := await run_in_threadpool(_ask, site, order)) is None:
            return _error(503, "Serve is not running on this cluster.")
        return JSONResponse(answer[1], answer[0])

    def get(request: Request) -> Response:
        if (source := request.query_params.get("api_type", "").lower()) not in ("", *_SOURCES):
            return _error(400, f"api_type must be one of: {', '.join(_SOURCES)}.")
        status, body = _ask(site, admin.Request()) or (
            200,
            {"proxies": {}, "applications": {}, "target_capacity": None},
        )
        if source and status == 200:
            body["applications"] = {
                name: app for name, app in body["applications"].items() if app["source"] == source
            }
        return JSONResponse(body, status)

    async def put(request: Request) -> Response:
        if (body := await _read(request, MAX_CONFIG)) is None:
            return _error(413, f"The body is over {MAX_CONFIG} bytes.")
        try:
            body = msgspec.json.encode(msgspec.json.decode(body))  # Now YAML's reader takes it the same way.
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            return _error(400, f"The body must be a Serve config, as JSON: {error}")
        async with in_turn:
            return await run_in_threadpool(_deploy, site, body)

    async def delete(request: Request) -> Response:
        async with in_turn:
            fault = await run_in_threadpool(_run_command, site, "shutdown", "--yes")
        return _error(503, fault) if fault else Response()

    if site.config is None:
        return []
    return [
        Route(
            "/api/v1/applications/{application:path}/deployments/{deployment}/scale", scale, methods=["POST"]
        ),
        Route("/api/serve/applications/", get),
        Route("/api/serve/applications/", put, methods=["PUT"]),
        Route("/api/serve/applications/", delete, methods=["DELETE"]),
    ]
