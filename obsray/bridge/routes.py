"""Where a Ray cluster sends its events."""

import hmac
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from obsray.bridge import address
from obsray.explain.pages.site import Site

OWN_AUTH = (address.PREFIX,)


def routes(site: Site) -> list[BaseRoute]:
    bridge: Any = site.context.components.get("bridge") if site.context else None
    if bridge is None:
        return []
    secret = address.secret(site.token).encode()

    async def ingest(request: Request) -> Response:
        if not hmac.compare_digest(request.path_params["secret"].encode(errors="replace"), secret):
            return PlainTextResponse("Wrong secret. Use the URL that `obsray start` printed.", 401)
        try:
            if request.method != "POST":
                job = bytes.fromhex(request.query_params.get("job", ""))
                return JSONResponse(
                    await run_in_threadpool(bridge.progress, request.query_params.get("session", ""), job)
                )
            # Ray sends a refused batch again for ever, so one that is malformed is counted, and accepted.
            reading = await run_in_threadpool(bridge.receive, await _body(request))
        except (ValueError, ClientDisconnect):
            return PlainTextResponse("The request is incomplete.", 400)
        except OSError as error:
            return PlainTextResponse(f"The events cannot be stored now: {error}", 503)
        return JSONResponse(
            {"accepted": len(reading.envelopes), "skipped": reading.skipped, "bad": reading.bad}
        )

    return [Route(address.PREFIX + "{secret}", ingest, methods=["GET", "POST"])]


async def _body(request: Request) -> bytes | None:
    """`None` if it is over the limit."""
    from obsray.bridge.envelopes import MAX_BODY

    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= MAX_BODY:
            body += chunk
    return bytes(body) if size <= MAX_BODY else None
