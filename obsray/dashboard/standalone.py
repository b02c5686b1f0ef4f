"""The dashboard as a server of its own, for a history whose head is gone."""

import socket

import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from obsray.dashboard import app, usage
from obsray.explain.pages.site import Site
from obsray.history.readers import attempt_table
from obsray.wire import handover, tls

DEFAULT_PORT = 8265


def listen(host: str, port: int | None) -> socket.socket:
    """With no port asked for, the usual one, or any if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError:
        if port is not None:
            raise
        return socket.create_server((host, 0), family=family)


def link(listener: socket.socket, token: str) -> str:
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"{'https' if tls.files() else 'http'}://{host}:{port}/?token={token}"


def read_ahead(site: Site) -> None:
    """Read the newest attempts, which is most of what the first page of a large history would take."""
    room = attempt_table.MOST_KEPT
    for rows in usage.attempts_of(app.evidence_of(site)).ended():
        if (room := room - len(rows)) <= 0:
            return


def server(site: Site, host: str) -> uvicorn.Server:
    routes = [Route("/healthz", PlainTextResponse("ok\n")), Mount("/", app.build(site, [host]))]
    return handover.server(Starlette(routes=routes), *(tls.files() or ())[1:])
