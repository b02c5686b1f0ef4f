"""Puts the REST routes and the pages behind the guard."""

import importlib
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from obsray.base import libraries
from obsray.base.lingering import Lingering
from obsray.dashboard import rendering
from obsray.dashboard.guard import Guard
from obsray.dashboard.rendering import Roots
from obsray.explain.evidence import Evidence
from obsray.explain.pages.site import Site
from obsray.explain.profiles import flame
from obsray.history.model import HistoryError
from obsray.history.readers import attempt_table
from obsray.telemetry import parts


def _place_of(request: Request) -> tuple[str | None, str, Roots]:
    """The other cluster that the URL names, if any; the path within the cluster; and the ways back up."""
    name, path = request.path_params.get("cluster"), f"/{request.path_params.get('path', '')}"
    depth = request.scope["path"].count("/") - 1
    return name, path, Roots(*("../" * up or "./" for up in (depth, depth - 2 * (name is not None))))


def _pulse(site: Site) -> Response:
    """Whether the cluster runs. It reads no history, so a page can ask often."""
    return PlainTextResponse("live" if site.is_live() else "ended")


def evidence_of(site: Site) -> Evidence:
    history = site.history()
    attempt_table.keep_in_memory(history)
    return Evidence(history)


def _without_prefix(app: ASGIApp) -> ASGIApp:
    """For a proxy that leaves its sub-path on the URL, and names it in `X-Forwarded-Prefix`."""

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        prefix = Headers(scope=scope).get("x-forwarded-prefix", "").rstrip("/") if "headers" in scope else ""
        if prefix and scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return stripped


def build(site: Site, hosts: list[str]) -> ASGIApp:
    def page(request: Request) -> Response:
        if site.config and not site.config.include_dashboard:
            return PlainTextResponse(
                "This cluster was started without its dashboard. Run `obsray dashboard`.\n", 404
            )
        name, path, roots = _place_of(request)
        try:
            shown = site if name is None else site.other(name)
        except HistoryError as error:
            return PlainTextResponse(f"Not found: {error}\n", 404)
        if path == "/pulse":
            return _pulse(shown)
        return rendering.respond(lambda: evidence_of(shown), path, request.query_params, shown, roots)

    table: list[BaseRoute] = []
    for library, module in libraries.registered("routes").items():
        with parts.guarded(f"{library} REST API"):
            table += importlib.import_module(module).routes(site)
    table.append(Mount("/api", PlainTextResponse("No such route.\n", 404)))
    table.append(Mount("/static/flame", StaticFiles(directory=flame.STATIC)))
    table.append(Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")))
    # Only pages are served for another cluster. No REST route reaches it.
    table += [Route("/cluster/{cluster}/{path:path}", page), Route("/{path:path}", page)]
    return Lingering(Guard(_without_prefix(Starlette(routes=table)), site.token, hosts))
