"""Lets in only requests that name this machine, come from no other site, and prove the token."""

import hashlib
import hmac
import ipaddress
import socket
import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from obsray.dashboard import tickets
from obsray.telemetry.catalogue.dashboard import DASHBOARD_HOSTS

_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_NO_TOKEN = (
    "This needs the cluster's token. In a browser, open the link that `obsray dashboard` prints, once. "
    "From a program, send the header `Authorization: Bearer TOKEN`.\n"
)


class Guard:
    """Browsers send a cookie to every port of its host. So the cookie is not the token, and it only reads."""

    def __init__(self, app: ASGIApp, token: str, hosts: Iterable[str] = ()) -> None:
        self._app = app
        self._token = token
        self._hosts = {
            "localhost",
            socket.gethostname().lower(),
            *map(str.lower, hosts),
            *DASHBOARD_HOSTS.get(),
        }
        self._pass = hmac.new(token.encode(), b"dashboard", hashlib.sha256).hexdigest()
        self._cookie = f"obsray-{hashlib.sha256(self._pass.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        linked = self._admits(request.query_params.get("token", ""), request)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "private, no-cache" if "etag" in headers else "no-store")
                if linked and refusal is None:
                    is_secure = "https" in (scope["scheme"], request.headers.get("x-forwarded-proto"))
                    cookie = f"{self._cookie}={self._pass}; Path=/; HttpOnly; SameSite=Lax"
                    headers.append("set-cookie", cookie + "; Secure" * is_secure)
            await send(message)

        refusal = self._refusal(request, linked)
        if refusal is None:
            await self._app(scope, receive, send_guarded)
        else:
            await (refusal if scope["type"] == "http" else WebSocketClose(1008))(scope, receive, send_guarded)

    def _refusal(self, request: HTTPConnection, linked: bool) -> PlainTextResponse | None:
        host = request.headers.get("host", "").lower()
        if not self._is_ours(host):
            return PlainTextResponse(
                "Unknown host name. To accept it, add it to OBSRAY_DASHBOARD_HOSTS.\n", 421
            )
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Requests from other sites are refused.\n", 403)
        reads = request.scope.get("method") in ("GET", "HEAD")
        if (
            linked
            or any(
                self._is_bearer(request.headers.get(name, ""), request)
                for name in ("authorization", "x-ray-authorization")
            )
            or (reads and _same(request.cookies.get(self._cookie), self._pass))
        ):
            return None
        return PlainTextResponse(_NO_TOKEN, 401, {"www-authenticate": "Bearer"})

    def _is_bearer(self, header: str, request: HTTPConnection) -> bool:
        scheme, _, token = header.partition(" ")
        return scheme.lower() == "bearer" and self._admits(token.strip(), request)

    def _admits(self, given: str, request: HTTPConnection) -> bool:
        reads = request.scope.get("method") in ("GET", "HEAD")
        return _same(given, self._token) or (reads and tickets.is_valid(given, self._token, time.time()))

    def _is_ours(self, host: str) -> bool:
        """Another site can point a name of its own at this machine, but not an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return "@" not in host and (name in self._hosts or bool(ipaddress.ip_address(name)))
        except ValueError:
            return False


def _same(given: str | None, secret: str) -> bool:
    return bool(given) and hmac.compare_digest((given or "").encode(), secret.encode())
