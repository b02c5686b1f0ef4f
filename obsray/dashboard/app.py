"""Puts the REST routes and the pages behind the guard."""

import importlib
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from obsray.base import libraries
from obsray.base.lingering import Lingering
from obsray.dashboard import rendering
from obsray.dashboard.guard import Guard
from obsray.explain.evidence import Evidence
from obsray.explain.pages.site import Site
from obsray.telemetry import parts


def build(site: Site, hosts: list[str]) -> ASGIApp:
    def page(request: Request) -> Response:
        if site.config and not site.config.include_dashboard:
            return PlainTextResponse(
                "This cluster was started without its dashboard. Run `obsray dashboard`.\n", 404
            )
        return rendering.respond(
            lambda: Evidence(site.history()), request.scope["path"], request.query_params
        )

    table: list[BaseRoute] = []
    for library, module in libraries.registered("routes").items():
        with parts.guarded(f"{library} REST API"):
            table += importlib.import_module(module).routes(site)
    table.append(Mount("/api", PlainTextResponse("No such route.\n", 404)))
    table.append(Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")))
    table.append(Route("/{path:path}", page))
    return Lingering(Guard(Starlette(routes=table), site.token, hosts))
