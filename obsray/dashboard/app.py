"""Puts the REST routes and the pages behind the guard."""

from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from obsray.base import libraries
from obsray.base.lingering import Lingering
from obsray.dashboard.guard import Guard
from obsray.explain.pages.site import Site

if TYPE_CHECKING:
    from obsray.aggregator.component import Context


def create_app(context: "Context") -> ASGIApp:
    """For the aggregator, which answers `/healthz` and `/metrics` itself."""
    head = context.config.head
    addresses = (f"//{head.address}", head.dashboard_url or "", head.metrics_url or "")
    hosts = [name for address in addresses if (name := urlsplit(address).hostname)]
    return build(Site(context.folder, context.config.token, context), hosts)


def build(site: Site, hosts: list[str]) -> ASGIApp:
    def page(request: Request) -> Response:
        if site.config and not site.config.include_dashboard:
            return PlainTextResponse(
                "This cluster was started without its dashboard. Run `obsray dashboard`.\n", 404
            )
        from obsray.dashboard import rendering
        from obsray.explain.evidence import Evidence

        return rendering.respond(
            lambda: Evidence(site.history()), request.scope["path"], request.query_params
        )

    apis = libraries.load("routes")
    table: list[BaseRoute] = [route for module in apis for route in module.routes(site)]
    table.append(Mount("/api", PlainTextResponse("No such route.\n", 404)))
    table.append(Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")))
    table.append(Route("/{path:path}", page))
    own_auth = [prefix for module in apis for prefix in getattr(module, "OWN_AUTH", ())]
    return Lingering(Guard(Starlette(routes=table), site.token, hosts, own_auth))
