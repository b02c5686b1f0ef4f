"""Finding a cluster's REST API, and making requests to it."""

import base64
import http.client
import os
import socket
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import BinaryIO

import msgspec

from obsray.base import addresses, current, layout, settings, uris
from obsray.base.backoff import Backoff
from obsray.base.layout import HeadInfo
from obsray.wire import tls
from obsray.wire.messages.control import ClusterState, GetClusterState

_TIMEOUT = 120
_ATTEMPTS = 4
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class RequestRefused(RuntimeError):
    """The REST API answered with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"Request failed with status code {status}: {text}")
        self.status = status
        self.text = text


class Endpoint:
    """The URL of one cluster's REST API, with the token for it."""

    def __init__(self, address: str | None, headers: Mapping[str, str], verify: bool | str) -> None:
        self.url, token, login = _locate(address)
        self._headers = {name.title(): value.strip() for name, value in headers.items()}
        if login:
            basic = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            self._headers.setdefault("Authorization", f"Basic {basic}")
        if token:
            # A proxy in front of the cluster may need the usual header for itself.
            name = "X-Ray-Authorization" if "Authorization" in self._headers else "Authorization"
            self._headers.setdefault(name, f"Bearer {token.strip()}")
        for name, value in self._headers.items():
            if not value.isprintable():  # http.client's own error would show the value.
                raise ValueError(f"the header {name!r} has a line break or another control character in it")
        self._opener = _opener(self.url, verify)

    def request(
        self, method: str, path: str, body: bytes | BinaryIO | None = None, *, repeatable: bool = True
    ) -> bytes:
        """A `repeatable` request that is cut off, as by a restart of the server, is sent again."""
        attempt = 1
        while True:
            try:
                with self._opener.open(self._prepared(method, path, body), timeout=_TIMEOUT) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                with error:
                    text = error.read(4000).decode(errors="replace").strip()
                if error.code == 401:
                    text = f"{self.url} refused the token. Set OBSRAY_TOKEN to the cluster's."
                raise RequestRefused(error.code, text) from None
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "reason", error)
                cut_off = isinstance(
                    cause, ConnectionResetError | BrokenPipeError | http.client.IncompleteRead
                )
                if not (cut_off and repeatable and attempt < _ATTEMPTS):
                    raise ConnectionError(
                        f"Failed to connect to obsray at {self.url}: {cause}. Is the head running there?"
                    ) from None
            time.sleep(Backoff(0.2, 1.0).delay(attempt))
            attempt += 1

    def _prepared(self, method: str, path: str, body: bytes | BinaryIO | None) -> urllib.request.Request:
        request = urllib.request.Request(self.url + path, body, method=method)
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        if isinstance(body, bytes):
            request.add_header("Content-Type", "application/json")
        elif body is not None:
            request.add_header("Content-Type", "application/octet-stream")
            request.add_header("Content-Length", str(body.seek(0, os.SEEK_END)))
            body.seek(0)
        return request


def default_headers() -> dict[str, str]:
    try:
        return msgspec.json.decode(os.environ.get("RAY_JOB_HEADERS") or "{}", type=dict[str, str])
    except msgspec.DecodeError as error:
        raise ValueError(
            f'RAY_JOB_HEADERS must be a JSON object of strings, such as {{"Name": "value"}}: {error}'
        ) from None


def _opener(url: str, verify: bool | str = True) -> urllib.request.OpenerDirector:
    handlers: list[urllib.request.BaseHandler] = []
    if urllib.parse.urlsplit(url).hostname in _LOOPBACK:
        handlers.append(urllib.request.ProxyHandler({}))
    if isinstance(verify, str):
        where = {"capath" if os.path.isdir(verify) else "cafile": verify}
        context = ssl.create_default_context(cafile=where.get("cafile"), capath=where.get("capath"))
        handlers.append(urllib.request.HTTPSHandler(context=context))
    elif verify and (files := tls.files()):
        (context := ssl.create_default_context()).load_verify_locations(files[0])
        handlers.append(urllib.request.HTTPSHandler(context=context))
    elif not verify:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        handlers.append(urllib.request.HTTPSHandler(context=context))
    return urllib.request.build_opener(*handlers)


def _url_of(head: HeadInfo) -> str:
    parts = urllib.parse.urlsplit(head.dashboard_url or head.metrics_url or "")
    return f"{parts.scheme}://{parts.netloc}"


def _locate(address: str | None) -> tuple[str, str | None, str]:
    """The API's URL, the token, and the `user:password` that the address had for a proxy."""
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS", "").strip() or None
    if address is None and (session := current.session):
        return _url_of(session.head), session.token, ""
    rays = os.environ.get("RAY_ADDRESS", "")
    # As `host:port`, that variable names a Ray cluster that `obsray run --engine ray` joins.
    fallback = rays if rays.startswith(("http://", "https://")) else "auto"
    address = (address or settings.ADDRESS.get() or fallback).rstrip("/")
    address, login = uris.without_login(address)
    return *_at(address), login


def _at(address: str) -> tuple[str, str | None]:
    """A token that is found on this machine goes only to its own cluster."""
    given = settings.TOKEN.get() or None
    heads = [node.head for node in reversed(layout.running_nodes())]
    if head := next(iter(heads), None) if address == "auto" else addresses.head_at(address, heads):
        return _url_of(head), given or layout.ClusterFolder(layout.home() / head.cluster_id).token()
    if address == "auto":
        raise ConnectionError(
            "No cluster runs on this machine. Start one with `obsray start --head`, or give its address."
        )
    given = given or os.environ.get("RAY_AUTH_TOKEN") or None
    if "://" not in address:
        return _behind(address, given), given
    if not address.startswith(("http://", "https://")):
        raise ValueError(f"the address {address} is neither an http:// or https:// URL nor host:port")
    return address, given


def _behind(address: str, token: str | None) -> str:
    """`host:port` may be the dashboard's, or the address that nodes join."""
    url = f"http://{address}"
    try:
        _opener(url).open(f"{url}/healthz", timeout=10).close()
    except urllib.error.HTTPError as error:
        error.close()
    except (OSError, http.client.HTTPException) as error:
        if not isinstance(getattr(error, "reason", None), ConnectionRefusedError | socket.gaierror):
            from obsray.wire.gcs_client import GcsClient

            with GcsClient(address, token or "") as gcs:
                return _url_of(gcs.call(GetClusterState(), ClusterState).head)
    return url
