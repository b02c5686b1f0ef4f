"""Serve's REST routes: scaling from outside, and the status."""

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


class _Scale(msgspec.Struct):
    target_num_replicas: int


def _error(status: int, text: str) -> Response:
    return JSONResponse({"error": text}, status)


def _forward(site: Site, order: admin.Request) -> Response:
    assert site.config is not None
    try:
        with GcsClient(site.config.head.address, site.token) as gcs:
            address = gcs.call(KvGet(wire.NAMESPACE, wire.ADMIN_KEY), Blob).value
        if address is None:
            return _error(503, "Serve is not running on this cluster.")
        status, body = admin.ask(address, order)
    except OSError as error:
        return _error(503, f"Serve's controller cannot be reached, and may be restarting: {error}")
    return JSONResponse(body, status)


def routes(site: Site) -> list[BaseRoute]:
    async def scale(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                return _error(400, f"The body is over {MAX_BODY} bytes.")
        try:
            count = msgspec.json.decode(body, type=_Scale).target_num_replicas
        except msgspec.DecodeError as error:
            return _error(400, f'The body must be {{"target_num_replicas": n}}: {error}')
        if not 0 <= count <= config.MAX_REPLICAS:
            return _error(400, f"target_num_replicas must be from 0 to {config.MAX_REPLICAS}.")
        order = admin.Request(request.path_params["application"], request.path_params["deployment"], count)
        return await run_in_threadpool(_forward, site, order)

    def status(request: Request) -> Response:
        return _forward(site, admin.Request())

    if site.config is None:
        return []
    return [
        Route(
            "/api/v1/applications/{application:path}/deployments/{deployment}/scale", scale, methods=["POST"]
        ),
        Route("/api/serve/applications/", status),
    ]
